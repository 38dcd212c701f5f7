"""Time the packed formats against dense bf16, FP8 and int4 on Llama-3-8B's four linear shapes.

The dense FP8 peer is the faster of cuBLASLt and vLLM's CUTLASS kernel for each shape and row count, and the
int4 peer the fastest of Humming, Machete and Marlin. It needs vLLM and a Hopper GPU.

python benchmarks/sparse_linear.py [--rows 1 16 512] [--mma-sp] [--plot docs/images/sparse-linear.png]
"""

import argparse
import itertools
import time
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F

from maskllm.bench.timing import seconds
from maskllm.io.tables import table
from maskllm.kernels.sparse_linear import tuning
from maskllm.kernels.sparse_linear.activations import rounded_activations
from maskllm.kernels.sparse_linear.candidates import candidates
from maskllm.kernels.sparse_linear.linear import arrange, reference_linear, sparse_linear
from maskllm.kernels.sparse_linear.packing import pack
from maskllm.kernels.sparse_linear.stacks import PackedExperts, arrange_experts
from maskllm.kernels.sparse_linear.tiles import Encoding
from maskllm.model.patterns import Pattern
from maskllm.model.weight_format import PACKED, WEIGHT_FORMATS

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # qkv, o, gate and up, down
# The odd count spills one row into a further tile, the worst case.
ROWS = [1, 16, 64, 128, 256, 257, 512, 2048, 4096]
GPU, FP8, PEER_GROUP = torch.device("cuda"), torch.float8_e4m3fn, 128
DYNAMIC, W4A8 = "packed-fp8-dynamic", "dense int4, FP8 activations"


def random_weight(rows, columns):
    """A random bf16 matrix with a random pattern in each group."""
    keep = Pattern(2, 4).table().to(GPU)[torch.randint(6, (rows, columns // 4), device=GPU)]
    return torch.randn(rows, columns, device=GPU, dtype=torch.bfloat16) * 0.02 * keep.view(rows, columns)


def random_experts(format, experts, hidden, width):
    """Copies of one expert, which are quicker to make and no quicker to run."""

    def stack(rows, columns):
        one = pack(random_weight(rows, columns), format=format)
        parts = [None if part is None else torch.cat([part] * experts) for part in one[:3]]
        return one._make([*parts, format, experts * rows, columns, "stored"])

    return arrange_experts(PackedExperts(stack(2 * width, hidden), stack(hidden, width), experts))


# Each form returns the arguments that hold its weight, and a product for each way to multiply by it.


def dense_bf16(weight):
    return (weight.clone(),), [F.linear]


def dense_fp8(weight):
    """Its products take activations that are rounded already."""
    from vllm import _custom_ops as ops

    def cublas(x, _, weight, one):
        return torch._scaled_mm(x, weight, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    def cutlass(x, x_scale, weight, one):
        return ops.cutlass_scaled_mm(x, weight, x_scale, one, torch.bfloat16)

    return ((weight * 1024).to(FP8).T, torch.ones(1, 1, device=GPU)), [cublas, cutlass]


# The int4 peers get random codes: their speed does not depend on the values.


def random_codes(weight):
    """Eight codes in each int32, and a scale for each group, both with the inputs along the first axis."""
    rows, columns = weight.shape
    codes = torch.randint(-(2**31), 2**31, (rows, columns // 8), device=GPU, dtype=torch.int32)
    return codes.T, weight.new_full((columns // PEER_GROUP, rows), 0.01)


def humming(weight):
    from vllm.model_executor.kernels.linear.mixed_precision import MPLinearLayerConfig
    from vllm.model_executor.kernels.linear.mixed_precision.humming import HummingLinearKernel
    from vllm.scalar_type import scalar_types

    (rows, columns), layer = weight.shape, torch.nn.Module()
    layer.codes, layer.scales = (part.T.contiguous() for part in random_codes(weight))
    layer.input_size, layer.output_partition_sizes = columns, [rows]
    layer.params_dtype, layer.has_bias = weight.dtype, False
    shape = columns, rows
    config = MPLinearLayerConfig(shape, shape, scalar_types.uint4b8, weight.dtype, PEER_GROUP, False)
    kernel = HummingLinearKernel(config, "codes", "scales")
    kernel.process_weights_after_loading(layer)
    return (layer,), [lambda x, layer: kernel.apply_weights(layer, x)]


def machete(weight):
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    (codes, scales), kind = random_codes(weight), scalar_types.uint4b8

    def product(x, codes, scales):
        return ops.machete_mm(x, codes, kind, b_group_scales=scales, b_group_size=PEER_GROUP)

    return (ops.machete_prepack_B(codes, weight.dtype, kind, weight.dtype), scales), [product]


def marlin(weight):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    (codes, scales), (rows, columns) = random_codes(weight), weight.shape
    no_zero_points, workspace = codes.new_empty(0), marlin_utils.marlin_make_workspace_new(GPU)

    def product(x, codes, scales):
        return marlin_utils.apply_gptq_marlin_linear(
            x, codes, scales, no_zero_points, workspace, scalar_types.uint4b8, rows, columns
        )

    return (ops.gptq_marlin_repack(codes.contiguous(), columns, rows, 4), scales), [product]


def int4_with_fp8_activations(weight):
    from vllm import _custom_ops as ops

    (codes, scales), ones = random_codes(weight), torch.ones(len(weight), 1, device=GPU)

    def cutlass(x, x_scale, codes, scales):
        return ops.cutlass_w4a8_mm(x, codes, scales, PEER_GROUP, ones, x_scale)

    return (ops.cutlass_encode_and_reorder_int4b(codes), ops.cutlass_pack_scale_fp8(scales.to(FP8))), [
        cutlass
    ]


INT4_PEERS = {"Humming": humming, "Machete": machete, "Marlin": marlin}


def packed(format, weight):
    return (arrange(pack(weight, format=format)),), [sparse_linear]


def microseconds(product, copies, rows):
    time.sleep(0.1 if rows > 256 else 0)  # so that none inherits a clock that another's heat lowered
    copies = copies if rows <= 512 else copies[:3]
    return seconds(lambda: [product(*arguments) for arguments in copies], GPU) * 1e6 / len(copies)


def ways_to_time(name, product, x):
    """FP8 products are timed with and without the kernel that rounds their activations."""
    if name in ("dense FP8", W4A8):
        x = F.pad(x, (0, 0, 0, -len(x) % 16)) if product.__name__ == "cublas" else x
        return {
            name: lambda *weight: product(*rounded_activations(x), *weight),
            f"{name}, product alone": partial(product, *rounded_activations(x)),
        }
    return {name: partial(product, x)}


def time_shape(shape, forms, row_counts, totals):
    weight = random_weight(*shape)
    # Enough copies that even the smallest form is several times the L2 cache.
    count = max(4, 16 * torch.cuda.get_device_properties(GPU).L2_cache_size // weight.nbytes + 1)
    int4 = defaultdict(list)
    for name, form in forms.items():
        made = [form(weight) for _ in range(count)]
        copies, products = [arguments for arguments, _ in made], made[0][1]
        for rows in row_counts:
            x, best = torch.randn(rows, shape[1], device=GPU, dtype=torch.bfloat16), defaultdict(list)
            if name in WEIGHT_FORMATS:
                expected = reference_linear(x, *copies[0]).float()
                assert (sparse_linear(x, *copies[0]) - expected).norm() < 6e-3 * expected.norm()
            for product in products:
                for label, call in ways_to_time(name, product, x).items():
                    best[label].append(microseconds(call, copies, rows))
            for label, times in best.items():
                totals[label][rows] += min(times)
            if name in INT4_PEERS:
                int4[rows] += best[name]
    for rows, times in int4.items():
        totals["dense int4"][rows] += min(times)


def compile_ahead(row_counts):
    """On all cores at once, where tuning would compile a few kernels at a time."""
    gpu = tuning.describe_gpu(0)
    encodings = {Encoding(f.bits, f.rounds_activations) for f in WEIGHT_FORMATS.values() if gpu.hopper}
    cases = itertools.product(map(tuning.tuned_rows, row_counts), SHAPES, encodings or [Encoding()])
    variants = [variant for rows, shape, each in cases for variant in candidates(gpu, rows, *shape, each)]
    tuning.build_all(variants, torch.bfloat16, 0)


def plot(path, totals):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.5, 4.6), layout="constrained").subplots()
    for label, times in totals.items():
        if "alone" not in label and label not in INT4_PEERS:
            speedups = [totals["dense bf16"][rows] / time for rows, time in times.items()]
            axes.plot(list(times), speedups, "--" if "dense" in label else ".-", label=label)
    axes.set(xscale="log", xlabel="Rows (tokens in a step)", ylabel="Speed-up over dense bf16")
    axes.set_title(f"Llama-3-8B's linear layers, {torch.cuda.get_device_name()}")
    axes.set_xticks(ticks := [4**power for power in range(7)], map(str, ticks))
    axes.minorticks_off()
    axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--mma-sp", action="store_true", help="Time the other GPUs' kernel against bf16.")
    parser.add_argument("--plot", help="Also draw the table into this image file.")
    arguments = parser.parse_args()
    forms = {"dense bf16": dense_bf16, "packed": partial(packed, PACKED)}
    ratios = [("packed", "dense bf16")]
    if arguments.mma_sp:
        gpu = tuning.describe_gpu(0)._replace(hopper=False)
        tuning.describe_gpu = lambda device: gpu
    else:
        forms |= {name: partial(packed, format) for name, format in WEIGHT_FORMATS.items()}
        forms |= {"dense FP8": dense_fp8, W4A8: int4_with_fp8_activations, **INT4_PEERS}
        ratios += [(DYNAMIC, "dense FP8"), (DYNAMIC, "dense FP8, product alone")]
        ratios += [("packed-fp8", "dense FP8, product alone"), ("packed-int4", "dense int4")]
        ratios += [("packed-int4", W4A8), (DYNAMIC, W4A8)]
    compile_ahead(arguments.rows)
    totals = defaultdict(lambda: defaultdict(float))
    for shape in SHAPES:
        time_shape(shape, forms, arguments.rows, totals)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\nMicroseconds")
    print(table(["Rows", *totals], [[rows, *(t[rows] for t in totals.values())] for rows in arguments.rows]))
    speedups = [[rows, *(totals[b][rows] / totals[a][rows] for a, b in ratios)] for rows in arguments.rows]
    print("\nSpeed-ups\n" + table(["Rows", *(f"{a} over {b}" for a, b in ratios)], speedups))
    if arguments.plot:
        plot(arguments.plot, totals)


if __name__ == "__main__":
    main()
