import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.kernels import arrange, kernel_name, sparse_linear, stored, tuning
from maskllm.kernels.candidates import Gpu, candidates
from maskllm.kernels.fp8 import row_scales, to_fp8
from maskllm.kernels.packing import pack, unpack
from maskllm.kernels.tiles import to_tiles
from maskllm.kernels.variants import Ampere, Hopper, Operands, launch
from support.sparse import random_keep

H100, A100, RTX_3090 = Gpu(True, 132, 232448), Gpu(False, 108, 166912), Gpu(False, 82, 101376)
DTYPES = [torch.bfloat16, torch.float16]
# Between them they take every branch of both kernels.
VARIANTS = [
    Ampere(1, 1, 1, 1, 4, 4),
    Ampere(2, 4, 1, 2, 2, 4),
    Ampere(4, 8, 2, 2, 1, 3),
    Hopper(1, 1, 8, 2, 3),
    Hopper(2, 1, 16, 1, 4, split=4),
    Hopper(3, 1, 48, 2, 3, split=2, share_x=2),
    Hopper(2, 2, 128, 1, 4, split=2, share_w=2),
    Hopper(2, 2, 192, 1, 4, share_x=2, share_w=2),
]


def problem(rows, features, inputs, dtype=torch.bfloat16, device="cuda"):
    """Small integers: every sum is exact in fp32 in any order, so results must be equal, not just close."""
    torch.manual_seed(rows + features + inputs)
    x, weight, bias = (
        torch.randint(-4, 5, shape, device=device).to(dtype)
        for shape in [(rows, inputs), (features, inputs), (features,)]
    )
    keep = random_keep(features, inputs, device)
    return x, weight * keep, pack(weight, keep), bias


def exact(x, weight, bias=None):
    return (x.float() @ weight.float().T + (0 if bias is None else bias.float())).to(x.dtype)


def in_fp8(pair, fp8=True):
    """The pair and its scale. Small integers lose nothing."""
    scale = row_scales(pair[0]) if fp8 else None
    return (to_fp8(pair[0], scale), pair[1]) if fp8 else pair, scale


def check_variant(variant, rows, features, inputs, dtype):
    x, weight, pair, bias = problem(rows, features, inputs, dtype)
    pair, scale = in_fp8(pair, variant.fp8)
    # y sits inside a frame that must stay untouched.
    frame = torch.full((rows + 2, features + 16 + -features % 8), torch.inf, device="cuda", dtype=dtype)
    expected = frame.clone()
    expected[1:-1, 8 : 8 + features] = exact(x, weight, bias)
    launch(variant, Operands(x, frame[1:-1, 8 : 8 + features], *arrange(*pair, scale), scale, bias))
    frame[1:-1, 8 + features : -8] = torch.inf  # the padding of a row may be written
    assert torch.equal(frame, expected), (variant, rows, features, inputs)


@given(st.integers(0, 3), st.integers(1, 140), st.integers(1, 20), st.booleans())
def test_plain_paths_equal_the_dense_product_in_every_layout(rows, features, octets, fp8):
    x, weight, pair, bias = problem(rows, features, 8 * octets, torch.float32, "cpu")
    pair, scale = in_fp8(pair, fp8)
    for layout in pair, arrange(*pair, scale), to_tiles(*pair):
        assert torch.equal(sparse_linear(x, *layout, bias, features, scale), exact(x, weight, bias))
        assert all(map(torch.equal, stored(*layout, features, 8 * octets, scale), pair))


def test_the_operator_is_well_formed_and_differentiable():
    x, weight, pair, bias = problem(3, 70, 72, torch.float32, "cpu")
    arguments = x.requires_grad_(), *to_tiles(*pair), bias.requires_grad_(), 70, None
    torch.library.opcheck(torch.ops.maskllm.sparse_linear.default, arguments)
    gradients = torch.autograd.grad(sparse_linear(*arguments).square().sum(), (x, bias))
    torch.testing.assert_close(
        gradients, torch.autograd.grad(exact(x, weight, bias).square().sum(), (x, bias))
    )


def test_a_wrong_width_is_refused():
    x, _, pair, _ = problem(1, 64, 128, torch.float32, "cpu")
    with pytest.raises(ValueError, match="64 x 64 weight"):
        sparse_linear(x[:, :64], *to_tiles(*pair), None, 64)


def test_the_plain_path_says_why_it_is_taken():
    assert "need an NVIDIA GPU" in kernel_name("cpu", torch.bfloat16)


@given(st.sampled_from([H100, A100, RTX_3090]), st.sampled_from(tuning.ROW_COUNTS), st.data())
def test_every_product_has_candidates_that_fit(gpu, rows, data):
    features, tiles = data.draw(st.integers(1, 60_000)), data.draw(st.integers(1, 500))
    found = candidates(gpu, rows, features, 64 * tiles, fp8=data.draw(st.booleans()))
    assert found and all(variant.shared_bytes <= gpu.shared_bytes for variant in found)
    if gpu.hopper:
        assert all(tiles % v.depth == 0 and tiles // v.depth >= v.split and v.cluster <= 8 for v in found)


@pytest.mark.parametrize(
    ("variant", "dtype", "architecture"),
    [
        (VARIANTS[0], torch.bfloat16, "80"),
        (replace(VARIANTS[2], fp8=True), torch.float16, "80"),
        (VARIANTS[2], torch.bfloat16, "100"),
        (replace(VARIANTS[4], fp8=True), torch.float16, "90a"),
        (VARIANTS[7], torch.bfloat16, "90a"),
    ],
)
def test_kernels_compile_without_spills(variant, dtype, architecture, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (tmp_path / "kernel.cu").write_text(variant.source(dtype))
    target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    command = ["nvcc", "-cubin", "-std=c++17", target, "-Xptxas=-v", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert " 0 bytes spill stores" in done.stderr and "Performance Loss" not in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", VARIANTS + [replace(variant, fp8=True) for variant in VARIANTS], ids=str)
def test_each_variant_is_exact_at_ragged_edges(variant, dtype):
    if isinstance(variant, Hopper) and not tuning.describe_gpu(0).hopper:
        pytest.skip("needs a Hopper GPU")
    many_waves = 17 * variant.tokens + 1, 17 * variant.features - 5, 256
    for rows, features, inputs in (1, 1, 512), (37, 203, 1000), (300, 520, 640), many_waves:
        check_variant(variant, rows, features, inputs, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "variant", [Ampere(1, 1, 1, 1, 4, 4, fp8=True), Hopper(1, 1, 8, 2, 3, fp8=True)], ids=str
)
def test_every_fp8_number_at_every_scale_is_expanded_exactly(variant, dtype):
    if isinstance(variant, Hopper) and not tuning.describe_gpu(0).hopper:
        pytest.skip("needs a Hopper GPU")
    x = torch.eye(512, device="cuda", dtype=dtype)
    values = torch.arange(256, device="cuda").to(torch.uint8).repeat(23, 1)
    values[values % 128 == 127] = 0  # NaN
    scale, meta = torch.tensor([2.0**i for i in range(-15, 8)]).to(x), problem(0, 23, 512)[2][1]
    y = x.new_empty(512, 24)[:, :23]
    launch(variant, Operands(x, y, *arrange(values, meta, scale), scale, None))
    assert torch.equal(y.T, unpack(values, meta, scale))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("features", "inputs"), [(1536, 576), (4096, 4096), (28672, 4096)])
def test_every_candidate_is_exact(features, inputs, fp8):
    gpu = tuning.describe_gpu(0)
    found = {
        variant: rows
        for rows in tuning.ROW_COUNTS
        for kind in (gpu, gpu._replace(hopper=False))
        for variant in candidates(kind, rows, features, inputs, fp8)
    }
    tuning.build_all(found, torch.bfloat16, 0)
    for variant, rows in found.items():
        check_variant(variant, rows - 3, features, inputs, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_match_fp32_and_repeat_exactly(seed):
    pick = random.Random(seed)
    features, inputs, dtype = pick.randint(1, 3000), 8 * pick.randint(1, 400), DTYPES[seed % 2]
    _, weight, pair, bias = problem(0, features, inputs, dtype)
    pair, scale = in_fp8(pair, seed % 3 == 0)
    pair = arrange(*pair, scale)
    for rows in 0, 1, pick.randint(2, 130), pick.randint(130, 6000):
        x = torch.randn(rows, inputs, device="cuda", dtype=dtype)
        y = sparse_linear(x, *pair, bias, features, scale)
        torch.testing.assert_close(y, exact(x, weight, bias), rtol=torch.finfo(dtype).eps, atol=1e-2)
        assert y.is_contiguous() and torch.equal(y, sparse_linear(x, *pair, bias, features, scale))


@pytest.mark.gpu
def test_inputs_may_have_any_strides():
    x, weight, pair, _ = problem(6, 576, 896)
    pair, wide = arrange(*pair), torch.cat([x, x, x], dim=1)
    views = [wide[:, 896:1792], wide[:, 1:897], wide[:, ::3], x.T.contiguous().T, x[:1].expand(5, -1)]
    for view in *views, x[0], x.view(2, 3, -1).transpose(0, 1):
        assert torch.equal(sparse_linear(view, *pair, None, 576), exact(view, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 500])
def test_a_chain_is_right_in_a_graph_in_a_thread_and_compiled(rows):
    """Each product starts before the last one ends, and must still see its result."""
    x, _, _, _ = problem(rows, 1, 2048)
    shift = torch.eye(2048, device="cuda", dtype=x.dtype).roll(1, 0)
    pair = arrange(*pack(shift))

    def chain(x):
        for _ in range(20):
            x = sparse_linear(x, *pair, None, 2048)
        return x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # nothing has been tuned for this shape
        y = chain(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x.roll(20, 1))
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(chain, x).result(), y)
    assert torch.equal(torch.compile(chain, fullgraph=True, dynamic=True)(x), y)


@pytest.mark.gpu
def test_a_choice_is_read_back_from_disk_and_damage_is_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x, weight, pair, _ = problem(3, 200, 520)
    pair = arrange(*pair)

    def run_afresh():
        monkeypatch.setattr(tuning, "_chosen", {})
        assert torch.equal(sparse_linear(x, *pair, None, 200), exact(x, weight))
        return repr(*tuning._chosen.values())

    chosen = run_afresh()
    (record,) = tmp_path.rglob("*.txt")
    assert record.read_text() == chosen
    record.write_text(other := repr(candidates(tuning.describe_gpu(0), 8, 200, 520)[-1]))
    assert run_afresh() == other
    for path in record, *tmp_path.rglob("*.cubin"):
        path.write_bytes(path.read_bytes()[:-9])
    assert run_afresh() == record.read_text()
