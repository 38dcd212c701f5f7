import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.kernels.sparse_linear import tuning
from maskllm.kernels.sparse_linear.activations import activations_source, rounded_activations
from maskllm.kernels.sparse_linear.candidates import candidates
from maskllm.kernels.sparse_linear.linear import arrange, kernel_name, reference_linear, sparse_linear, stored
from maskllm.kernels.sparse_linear.packing import pack, unpack
from maskllm.kernels.sparse_linear.tiles import Encoding, to_tiles
from maskllm.kernels.sparse_linear.variants import Ampere, Hopper, Operands, launch
from maskllm.model.weight_format import FP8, FP8_DYNAMIC, INT4, PACKED, fp8_activations
from support.kernels import A100, DTYPES, H100, RTX_3090, check_compiles, needs_hopper
from support.sparse import random_keep

# Between them they take every branch of both kernels.
VARIANTS = [
    Ampere(1, 1, 1, 1, 4, 4),
    Ampere(2, 4, 1, 2, 2, 4),
    Ampere(6, 4, 2, 4, 1, 3),
    Hopper(1, 1, 8, 2, 3),
    Hopper(2, 1, 16, 1, 4, split=4),
    Hopper(3, 1, 48, 2, 3, split=2, share_x=2),
    Hopper(2, 2, 128, 1, 4, split=2, share_w=2),
    Hopper(2, 2, 192, 1, 4, share_x=2, share_w=2),
]
BITS_16, BITS_8, BITS_4 = Encoding(16), Encoding(8), Encoding(4)
FP8_X = Encoding(8, fp8_x=True)
FORMATS = {BITS_16: PACKED, BITS_8: FP8, FP8_X: FP8_DYNAMIC, BITS_4: INT4}
EVERY_VARIANT = [
    replace(variant, encoding=encoding)
    for variant in VARIANTS
    for encoding in FORMATS
    if isinstance(variant, Hopper) or encoding != FP8_X
]


def problem(rows, features, inputs, encoding=BITS_16, dtype=torch.bfloat16, device="cuda"):
    """Numbers of few bits: every sum is exact in any order, so results must be equal, not just close."""
    torch.manual_seed(rows + features + inputs)
    x, weight, bias = (
        torch.randint(-4, 5, shape, device=device).to(dtype)
        for shape in [(rows, inputs), (features, inputs), (features,)]
    )
    for matrix in x, weight:  # so that neighbouring rows have different scales
        matrix *= 2 ** torch.randint(2, (len(matrix), 1), device=device)
    keep = random_keep(features, inputs, device)
    if encoding == BITS_4:  # and neighbouring groups too
        weight *= INT4.spread(torch.randint(-2, 3, INT4.scales(weight).shape, device=device), inputs)
    return x, FORMATS[encoding].round(weight * keep), pack(weight, keep, FORMATS[encoding]), bias


def exact(x, weight, bias=None):
    return (x.float() @ weight.float().T + (0 if bias is None else bias.float())).to(x.dtype)


def check_variant(variant, rows, features, inputs, dtype):
    needs_hopper(isinstance(variant, Hopper))
    encoding, x_scale = variant.encoding, None
    x, weight, packed, bias = problem(rows, features, inputs, encoding, dtype)
    # y sits inside a frame that must stay untouched.
    frame = torch.full((rows + 2, features + 16 + -features % 8), torch.inf, device="cuda", dtype=dtype)
    expected = frame.clone()
    expected[1:-1, 8 : 8 + features] = exact(x, weight, bias)
    if encoding == FP8_X:
        x, x_scale = rounded_activations(x)
    tiled = to_tiles(packed, encoding.fp8_x)
    torch.cuda.synchronize()
    launch(variant, Operands(x, frame[1:-1, 8 : 8 + features], tiled, bias, x_scale))
    frame[1:-1, 8 + features : -8] = torch.inf  # the padding of a row may be written
    assert torch.equal(frame, expected), (variant, rows, features, inputs)


@given(st.integers(0, 3), st.integers(1, 140), st.integers(1, 20), st.sampled_from(list(FORMATS)))
def test_plain_paths_equal_the_dense_product_in_every_layout(rows, features, octets, encoding):
    x, weight, packed, bias = problem(rows, features, 8 * octets, encoding, torch.float32, "cpu")
    for layout in packed, arrange(packed), to_tiles(packed, encoding.fp8_x):
        assert torch.equal(sparse_linear(x, layout, bias), exact(x, weight, bias))
        torch.testing.assert_close(stored(layout)[:3], packed[:3], rtol=0, atol=0)
    tiled = to_tiles(packed, encoding.fp8_x)
    parts = [part for part in tiled[:3] if part is not None and part.dim() == 3]
    tile_bytes = sum(part.shape[2] * min(part.itemsize, 2) for part in parts)
    assert tile_bytes == encoding.tile_bytes


def test_a_wrong_width_is_refused():
    x, _, packed, _ = problem(1, 64, 128, device="cpu")
    with pytest.raises(ValueError, match="64 x 128 weight cannot take 64"):
        sparse_linear(x[:, :64], to_tiles(packed))


def test_the_plain_path_says_why_it_is_taken():
    assert "need an NVIDIA GPU" in kernel_name("cpu", torch.bfloat16)


@given(st.sampled_from([H100, A100, RTX_3090]), st.sampled_from(tuning.ROW_COUNTS), st.data())
def test_every_product_has_candidates_that_fit(gpu, rows, data):
    features, tiles = data.draw(st.integers(1, 60_000)), data.draw(st.integers(1, 500))
    encoding = data.draw(st.sampled_from([each for each in FORMATS if gpu.hopper or each != FP8_X]))
    found = candidates(gpu, rows, features, encoding.tile_inputs * tiles, encoding)
    assert len(found) > 1 and all(variant.shared_bytes <= gpu.shared_bytes for variant in found)
    if gpu.hopper:
        assert all(tiles % v.depth == 0 and tiles // v.depth >= v.split and v.cluster <= 8 for v in found)


@pytest.mark.parametrize(
    ("source", "architecture"),
    [
        (replace(VARIANTS[0], encoding=BITS_4).source(torch.float16), "80"),
        (replace(VARIANTS[2], encoding=BITS_8).source(torch.float16), "80"),
        (VARIANTS[2].source(torch.bfloat16), "100"),
        (replace(VARIANTS[4], encoding=BITS_4).source(torch.bfloat16), "90a"),
        (replace(VARIANTS[7], encoding=FP8_X).source(torch.bfloat16), "90a"),
        (activations_source(14336, torch.bfloat16), "90"),
    ],
    ids=lambda value: value if len(value) < 4 else "",
)
def test_kernels_compile_inlined_and_without_spills(source, architecture, tmp_path):
    check_compiles(source, architecture, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", EVERY_VARIANT, ids=str)
def test_each_variant_is_exact_at_ragged_edges(variant, dtype):
    many_waves = 17 * variant.tokens + 1, 17 * variant.features - 5, 512
    for rows, features, inputs in (1, 1, 512), (37, 203, 1000), (300, 520, 768), many_waves:
        check_variant(variant, rows, features, inputs, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("encoding", [BITS_8, FP8_X, BITS_4], ids=str)
@pytest.mark.parametrize("variant", [VARIANTS[0], VARIANTS[3]], ids=str)
def test_every_code_at_every_scale_comes_out_exactly(variant, encoding, dtype):
    needs_hopper(isinstance(variant, Hopper))
    scale = 2.0 ** torch.arange(-15, 8)
    if encoding == BITS_4:
        scale = (2.0 ** torch.arange(-24, 7)[:, None] * torch.arange(16, 32)).view(-1, 1) * torch.ones(16)
        scale[:, ::2] *= -1
    x = torch.eye(2048 // encoding.bits * 2, device="cuda", dtype=dtype)
    values = torch.arange(256, device="cuda").to(torch.uint8).repeat(len(scale), 1)
    if encoding.bits == 8:
        values[values % 128 == 127] = 0  # NaN
    packed = problem(0, len(scale), len(x), encoding, dtype)[2]._replace(values=values, scale=scale.to(x))
    y, fp8_x = x.new_empty(len(x), 512)[:, : len(scale)], encoding.fp8_x and isinstance(variant, Hopper)
    (x, x_scale), tiled = rounded_activations(x) if fp8_x else (x, None), to_tiles(packed, fp8_x)
    torch.cuda.synchronize()
    launch(replace(variant, encoding=encoding._replace(fp8_x=fp8_x)), Operands(x, y, tiled, None, x_scale))
    assert torch.equal(y.T, unpack(packed))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [8, 1000, 14336, 53248])
def test_activations_are_rounded_bit_for_bit_as_the_reference_does(inputs, dtype):
    needs_hopper()
    x = (torch.randn(40, inputs, device="cuda") * 2.0 ** torch.arange(-28, 12, device="cuda")[:, None]).to(
        dtype
    )
    x[0], x[20, -1], x[21, 0], x[22, 3] = 0, 30_000, -448, 450
    for found, expected in zip(rounded_activations(x), fp8_activations(x), strict=True):
        assert torch.equal(found.float(), expected.float())


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", [BITS_16, BITS_8, FP8_X, BITS_4], ids=str)
@pytest.mark.parametrize(("features", "inputs"), [(1536, 576), (4096, 4096), (28672, 4096)])
def test_every_candidate_is_exact(features, inputs, encoding):
    gpu = tuning.describe_gpu(0)
    found = {
        variant: rows
        for rows in tuning.ROW_COUNTS
        for kind in (gpu, gpu._replace(hopper=False))
        if kind.hopper or not encoding.fp8_x
        for variant in candidates(kind, rows, features, inputs, encoding)
    }
    tuning.build_all(found, torch.bfloat16, 0)
    for variant, rows in found.items():
        check_variant(variant, rows - 3, features, inputs, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("encoding", FORMATS, ids=str)
def test_random_shapes_with_outliers_match_the_reference_and_repeat_exactly(encoding, dtype):
    pick = random.Random(f"{encoding} {dtype}")
    features, inputs = pick.randint(1, 3000), 8 * pick.randint(1, 400)
    weight = torch.randn(features, inputs, device="cuda", dtype=dtype) * 0.05
    keep, bias = random_keep(features, inputs, "cuda"), torch.randn_like(weight[:, 0])
    packed = arrange(pack(weight, keep, FORMATS[encoding]))
    for rows in 0, 1, pick.randint(2, 130), pick.randint(130, 6000):
        x = torch.randn(rows, inputs, device="cuda", dtype=dtype)
        x[::3, pick.randrange(inputs)] *= 1000  # as a few channels of real models are
        y, plain = sparse_linear(x, packed, bias), stored(packed)
        wide = plain._replace(values=unpack(plain).float(), layout="unpacked")  # 16 bits would round it too
        expected = reference_linear(x.float(), wide, bias.float())
        # FP8 tensor cores keep their sums in about 14 bits, and drop small terms beside a large one.
        tolerance = 1e-2 if encoding.fp8_x else torch.finfo(dtype).eps
        assert ((y - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()
        assert y.is_contiguous() and torch.equal(y, sparse_linear(x, packed, bias))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("encoding", [BITS_16, FP8_X, BITS_4], ids=str)
def test_tensor_parallel_shards_of_the_stored_tensors_make_up_the_whole(encoding, device):
    x, weight, whole, _ = problem(5, 200, 384, encoding, device=device)

    def shard(axis, index):
        parts = [p if p is None or p.dim() <= axis else p.chunk(2, axis)[index] for p in whole[:3]]
        sizes = (100, 384) if axis == 0 else (200, 192)
        return arrange(whole._make([*parts, whole.format, *sizes, "stored"]))

    for index in 0, 1:
        assert torch.equal(sparse_linear(x, shard(0, index)), exact(x, weight.chunk(2)[index]))
        half, columns = x.chunk(2, 1)[index], weight.chunk(2, 1)[index]
        assert torch.equal(sparse_linear(half, shard(1, index)), exact(half, columns))


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", [BITS_16, FP8_X], ids=str)
def test_the_operator_is_well_formed_and_differentiable(encoding):
    x, weight, packed, bias = problem(3, 70, 72, encoding)
    packed, leaves = arrange(packed), (x.requires_grad_(), bias.requires_grad_())
    arguments = x, None, bias, *packed[:3], packed.format.name, *packed[4:]
    torch.library.opcheck(torch.ops.maskllm.sparse_linear.default, arguments)
    gradients = torch.autograd.grad(sparse_linear(x, packed, bias).sum(), leaves)
    torch.testing.assert_close(gradients, torch.autograd.grad(exact(x, weight, bias).sum(), leaves))


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", [BITS_16, FP8_X], ids=str)
def test_inputs_may_have_any_strides(encoding):
    x, weight, packed, _ = problem(6, 576, 896, encoding)
    packed, wide = arrange(packed), torch.cat([x, x, x], dim=1)
    views = [wide[:, 896:1792], wide[:, 1:897], wide[:, ::3], x.T.contiguous().T, x[:1].expand(5, -1)]
    for view in *views, x[0], x.view(2, 3, -1).transpose(0, 1):
        assert torch.equal(sparse_linear(view, packed), exact(view, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [PACKED, FP8_DYNAMIC], ids=lambda format: format.name)
@pytest.mark.parametrize("rows", [5, 500])
def test_a_chain_is_right_in_a_graph_in_a_thread_and_compiled(rows, format):
    """Each product starts before the last one ends, and must still see its result."""
    x = problem(rows, 1, 2048)[0]
    shift = arrange(pack(torch.eye(2048, device="cuda", dtype=x.dtype).roll(1, 0), format=format))

    def chain(x):
        for _ in range(20):
            x = sparse_linear(x, shift)
        return x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # nothing has been tuned for this shape
        y = chain(x)
    for _ in range(20):
        x.random_(-16, 16)
        graph.replay()
        assert torch.equal(y, x.roll(20, 1))
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(chain, x).result(), y)
    assert torch.equal(torch.compile(chain, fullgraph=True, dynamic=True)(x), y)


@pytest.mark.gpu
def test_a_choice_is_read_back_from_disk_and_damage_is_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x, weight, packed, _ = problem(3, 200, 520)
    packed = arrange(packed)

    def run_afresh():
        monkeypatch.setattr(tuning, "_chosen", {})
        assert torch.equal(sparse_linear(x, packed), exact(x, weight))
        return repr(*tuning._chosen.values())

    chosen = run_afresh()
    (record,) = tmp_path.rglob("*.txt")
    assert record.read_text() == chosen
    record.write_text(other := repr(candidates(tuning.describe_gpu(0), 8, 200, 520, BITS_16)[-1]))
    assert run_afresh() == other
    for path in record, *tmp_path.rglob("*.cubin"):
        path.write_bytes(path.read_bytes()[:-9])
    assert run_afresh() == record.read_text()
