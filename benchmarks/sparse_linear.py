"""Time `sparse_linear` against dense cuBLAS and tuned cuSPARSELt on Llama-3-8B's four linear shapes.

python benchmarks/sparse_linear.py [--rows 1 16 512] [--plot docs/images/sparse-linear.png]
"""

import argparse
import time
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F

from maskllm.bench.timing import seconds
from maskllm.kernels import arrange, kernel_name, sparse_linear
from maskllm.kernels.fp8 import row_scales, to_fp8
from maskllm.packed import pack
from maskllm.patterns import Pattern
from maskllm.tables import table

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # qkv, o, gate and up, down
# The odd counts spill one row into a further tile, the worst case.
ROWS = [1, 8, 16, 32, 64, 65, 128, 129, 256, 257, 385, 512, 513, 769, 1024, 2048, 4096]
GPU, FP8 = torch.device("cuda"), torch.float8_e4m3fn


def random_weight(rows, columns):
    """A random bf16 matrix with a random pattern in each group."""
    keep = Pattern(2, 4).table().to(GPU)[torch.randint(6, (rows, columns // 4), device=GPU)]
    return torch.randn(rows, columns, device=GPU, dtype=torch.bfloat16) * 0.02 * keep.view(rows, columns)


def packed_weight(weight, fp8=False):
    """Return (values, meta, scale), ready for `sparse_linear`."""
    values, meta = pack(weight)
    scale = row_scales(values) if fp8 else None
    return *arrange(to_fp8(values, scale) if fp8 else values, meta, scale), scale


def tuned_cusparselt(x, compressed):
    """Its best case: padding is not timed, and the result is left transposed."""
    x = F.pad(x, (0, 0, 0, -len(x) % 16)).T
    algorithm, split, mode, _ = torch._C._cusparselt.mm_search(compressed, x, None, None, None, False)
    return partial(torch._cslt_sparse_mm, dense_B=x, alg_id=algorithm, split_k=split, split_k_mode=mode)


def microseconds(product, weights, between=None):
    def work():
        for weight in weights:
            product(weight)
            if between is not None:
                between.add_(1)

    return seconds(work, GPU) * 1e6 / len(weights)


def time_shape(shape, row_counts, peer, totals):
    weight = random_weight(*shape)
    # Enough copies that even the smallest form is several times the L2 cache.
    copies = range(max(3, 12 * torch.cuda.get_device_properties(GPU).L2_cache_size // weight.nbytes + 1))
    dense, dense_fp8 = ([weight.to(kind, copy=True) for _ in copies] for kind in (weight.dtype, FP8))
    packed, packed_fp8 = ([packed_weight(weight, fp8) for _ in copies] for fp8 in (False, True))
    compressed = [torch._cslt_compress(weight) for _ in copies if peer]
    small, one = torch.zeros(4096, device=GPU), torch.ones((), device=GPU)
    for rows in row_counts:
        x = torch.randn(rows, shape[1], device=GPU, dtype=torch.bfloat16)
        x_fp8 = F.pad(x, (0, 0, 0, -rows % 16)).to(FP8)  # the peer is not charged for this

        def ours(weight, x=x):
            return sparse_linear(x, *weight[:2], None, shape[0], weight[2])

        def scaled(weight, x=x_fp8):
            return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

        exact = x.float() @ weight.float().T
        assert (ours(packed[0]) - exact).norm() < 4e-3 * exact.norm()
        assert (ours(packed_fp8[0]) - exact).norm() < 4e-2 * exact.norm()
        runs = {
            "dense": (partial(F.linear, x), dense, None),
            "ours": (ours, packed, None),
            "dense apart": (partial(F.linear, x), dense, small),
            "ours apart": (ours, packed, small),
            "dense fp8": (scaled, dense_fp8, None),
            "ours fp8": (ours, packed_fp8, None),
        }
        if peer:
            runs["peer"] = tuned_cusparselt(x, compressed[0]), compressed, None
        for name, (product, weights, between) in runs.items():
            time.sleep(0.1 if rows > 512 else 0)  # so that none inherits a clock that another's heat lowered
            totals[rows][name] += microseconds(product, weights[: None if rows <= 512 else 3], between)


def plot(path, row_counts, curves, title):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.5, 4.2), layout="constrained").subplots()
    for label, speedups in curves.items():
        axes.plot(row_counts, speedups, marker=".", label=label)
    axes.axhline(1, color="gray", linestyle="--", label="dense bf16")
    axes.set(xscale="log", xlabel="Rows (tokens in a step)", ylabel="Speed-up over dense", title=title)
    axes.set_xticks(ticks := [4**power for power in range(7)], map(str, ticks))
    axes.minorticks_off()
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    axes.figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--no-peer", action="store_true", help="Skip cuSPARSELt, whose tuning is slow.")
    parser.add_argument("--plot", help="Also draw the table into this image file.")
    arguments = parser.parse_args()
    totals = defaultdict(lambda: defaultdict(float))
    for shape in SHAPES:
        time_shape(shape, arguments.rows, not arguments.no_peer, totals)
    times = [totals[rows] for rows in arguments.rows]
    curves = {
        "maskllm": [t["dense"] / t["ours"] for t in times],
        "maskllm, a kernel between": [t["dense apart"] / t["ours apart"] for t in times],
    }
    curves["maskllm fp8"] = [t["dense"] / t["ours fp8"] for t in times]
    curves["dense fp8"] = [t["dense"] / t["dense fp8"] for t in times]
    if not arguments.no_peer:
        curves["cuSPARSELt, tuned"] = [t["dense"] / t["peer"] for t in times]
    columns = arguments.rows, [t["dense"] for t in times], [t["ours"] for t in times], *curves.values()
    print(f"{kernel_name(GPU, torch.bfloat16)}, torch {torch.__version__}")
    print(table(["Rows", "Dense µs", "maskllm µs", *curves], zip(*columns, strict=True)))
    if arguments.plot:
        plot(
            arguments.plot,
            arguments.rows,
            curves,
            f"Llama-3-8B's linear layers, {torch.cuda.get_device_name()}",
        )


if __name__ == "__main__":
    main()
