from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskllm.errors import UserError
from maskllm.kernels.sparse_linear import experts, tuning
from maskllm.kernels.sparse_linear.activations import activations_source, gathered_activations
from maskllm.kernels.sparse_linear.candidates import expert_candidates
from maskllm.kernels.sparse_linear.experts import sparse_experts, warm_up_experts
from maskllm.kernels.sparse_linear.routing import route, routing_source
from maskllm.kernels.sparse_linear.stacks import (
    arrange_experts,
    in_bands,
    pack_experts,
    reference_experts,
    stored_experts,
)
from maskllm.kernels.sparse_linear.tiles import Encoding, to_tiles
from maskllm.kernels.sparse_linear.variants import Ampere, Hopper, Operands, launch
from maskllm.model.weight_format import FP8_DYNAMIC, INT4, PACKED, WEIGHT_FORMATS, round_activations
from support.kernels import A100, DTYPES, H100, RTX_3090, check_compiles, needs_hopper
from support.sparse import random_keep

# Between them they take every branch of both kernels.
VARIANTS = [
    Ampere(2, 1, 1, 1, 4, 4),
    Ampere(4, 4, 2, 2, 1, 4),
    Hopper(1, 1, 8, 2, 3),
    Hopper(4, 1, 64, 1, 4),
    Hopper(2, 2, 160, 1, 3, share_x=2),
]
each_format = pytest.mark.parametrize("format", WEIGHT_FORMATS.values(), ids=WEIGHT_FORMATS)


def random_stacks(count, hidden, width, format, dtype=torch.float32, device="cpu", whole=False):
    """With `whole` numbers, every sum is exact in any order."""
    torch.manual_seed(count + hidden + width)

    def stack(rows, columns):
        weight = torch.randn(count * rows, columns, device=device)
        weight = weight.round().clamp(-4, 4) / 64 if whole else weight * (2 / columns) ** 0.5
        weight *= random_keep(*weight.shape, device) * 2 ** torch.randint(2, (len(weight), 1), device=device)
        return format.round(weight.to(dtype)).view(count, rows, columns)

    return stack(2 * width, hidden), stack(hidden, width)


def skewed_routing(tokens, count, k, device="cpu"):
    """A few experts take most tokens, expert 1 is idle, and every fifth token is padding."""
    liking = torch.rand(count, device=device) ** 4 + 1e-3
    liking[1] = 0
    ids = torch.multinomial(liking.expand(max(tokens, 1), -1), k)[:tokens]
    ids[4::5] = -1
    return ids, torch.rand(tokens, k, device=device)


def oracle(x, gate_up, down, ids, weights, rounds):
    """Every expert on every token, in float32."""
    rounded = round_activations if rounds else lambda x: x
    gate, up = torch.einsum("th,erh->etr", rounded(x.float()), gate_up.float()).chunk(2, dim=2)
    y = torch.einsum("etw,ehw->eth", rounded((F.silu(gate) * up).to(x.dtype).float()), down.float())
    shares = ((ids == torch.arange(len(down), device=x.device)[:, None, None]) * weights).sum(2)
    return (y * shares[..., None]).sum(0)


def tiled(stack, fp8_x):
    return stack._make([*(to_tiles(weight, fp8_x) for weight in in_bands(stack)[:2]), stack.experts])


def assert_near(found, expected, format):
    """In FP8, a last bit of the hidden layer can tip its rounding by a step of 1/8, in a few rows."""
    errors, sizes = (found.float() - expected).norm(dim=1), expected.float().norm(dim=1)
    assert (
        errors <= (1 / 8 if format.rounds_activations else 2 * torch.finfo(found.dtype).eps) * sizes
    ).all()
    assert errors.norm() <= 0.015 * sizes.norm()


def check_variant(variant, format, dtype, tokens, count, hidden, width):
    """Both products, each on whole numbers, into a result whose other rows must stay untouched."""
    needs_hopper(isinstance(variant, Hopper))
    fp8_x = format.rounds_activations and isinstance(variant, Hopper)
    dense = random_stacks(count, hidden, width, format, dtype, "cuda", whole=True)
    stack, ids = tiled(pack_experts(*dense, format), fp8_x), skewed_routing(tokens, count, 2, "cuda")[0]
    torch.cuda.synchronize()
    for gated, weight, matrices in zip((True, False), stack, dense, strict=False):
        x = torch.randint(-2, 3, (tokens, weight.columns), device="cuda").to(dtype)
        x *= 2 ** torch.randint(2, (tokens, 1), device="cuda")  # so that neighbours have different scales
        rows, runs = route(ids, count)
        gathered, scale = gathered_activations(x, rows, fp8_x)
        y = x.new_full((len(gathered), width if gated else hidden), torch.inf)
        operands, expected = Operands(gathered, y, weight, None, scale, runs, count, gated), y.clone()
        launch(replace(variant, encoding=operands.encoding), operands)
        sums = torch.einsum("ti,eri->ter", x.float(), matrices.float())
        sums = F.silu(sums[..., :width]) * sums[..., width:] if gated else sums
        token, slot = (ids >= 0).nonzero().T
        expected[rows[token, slot]] = sums[token, ids[token, slot]].to(dtype)
        torch.testing.assert_close(y, expected, rtol=torch.finfo(dtype).eps * gated, atol=1e-6 * gated)


@each_format
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(0, 8, 8), (11, 72, 40), (7, 64, 128)])
def test_plain_experts_match_the_oracle_in_every_layout(tokens, hidden, width, format):
    dense = random_stacks(5, hidden, width, format)
    stack, x, routing = (
        pack_experts(*dense, format),
        torch.randn(tokens, hidden),
        skewed_routing(tokens, 5, 2),
    )
    for layout in stack, arrange_experts(stack), tiled(stack, format.rounds_activations):
        expected = oracle(x, *dense, *routing, format.rounds_activations)
        torch.testing.assert_close(sparse_experts(x, layout, *routing), expected, rtol=1e-4, atol=1e-4)
        for found, weight in zip(stored_experts(layout)[:2], stack[:2], strict=True):
            torch.testing.assert_close(found[:3], weight[:3], rtol=0, atol=0)
            assert found[3:] == weight[3:]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", [PACKED, INT4], ids=lambda format: format.name)
def test_the_ranks_of_expert_and_tensor_parallelism_add_up_to_the_whole(format, device):
    gate_up, down = random_stacks(6, 64, 128, format, torch.float16, device)
    x, (ids, weights) = torch.randn(40, 64).to(down), skewed_routing(40, 6, 3, device)
    ids[0, 0], weights[4] = 6, torch.nan  # transformers' id for another rank's expert, and a padding token
    expected, by_expert, by_width = oracle(x, gate_up, down, ids, weights.nan_to_num(), False), 0, 0
    for rank in 0, 1:
        places = torch.tensor([i // 2 if i % 2 == rank else -1 for i in range(6)], device=device)
        own = arrange_experts(pack_experts(gate_up[rank::2], down[rank::2], format))
        by_expert += sparse_experts(x, own, ids, weights, places)
        half = gate_up.unflatten(1, (2, 2, -1))[:, :, rank].flatten(1, 2), down.chunk(2, 2)[rank]
        by_width += sparse_experts(x, arrange_experts(pack_experts(*half, format)), ids, weights)
    assert_near(by_expert, expected, format)
    assert_near(by_width, expected, format)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_reach_the_tokens_and_the_router_also_when_compiled(device):
    dense = random_stacks(4, 16, 8, PACKED, torch.float16, device)
    stack, (ids, weights) = arrange_experts(pack_experts(*dense)), skewed_routing(6, 4, 2, device)
    leaves = x, weights = torch.randn(6, 16).to(dense[0]).requires_grad_(), weights.requires_grad_()
    expected = torch.autograd.grad(oracle(x, *dense, ids, weights, False).sum(), leaves)
    for run in sparse_experts, torch.compile(sparse_experts, fullgraph=True, backend="aot_eager"):
        found = torch.autograd.grad(run(x, stack, ids, weights).sum(), leaves)
        torch.testing.assert_close(found, expected, rtol=0.01, atol=0.02)


def test_wrong_shapes_and_too_many_experts_are_refused():
    stack, (ids, weights) = pack_experts(*random_stacks(1025, 8, 8, PACKED)), skewed_routing(3, 4, 2)
    for x, shares in (torch.ones(3, 16), weights), (torch.ones(2, 8), weights), (torch.ones(3, 8), weights.T):
        with pytest.raises(ValueError, match=r"need \[tokens, 8\]"):
            sparse_experts(x, stack, ids, shares)
    with pytest.raises(UserError, match="1024 packed experts a layer, not 1025"):
        arrange_experts(stack)


@given(st.sampled_from([H100, A100, RTX_3090]), st.integers(1, 16), st.integers(1, 1024), st.data())
def test_every_layer_has_candidates_that_fit(gpu, power, count, data):
    format, tiles = data.draw(st.sampled_from(list(WEIGHT_FORMATS.values()))), data.draw(st.integers(1, 300))
    encoding = Encoding(format.bits, format.rounds_activations and gpu.hopper, grouped=True)
    found = expert_candidates(gpu, 2**power, count, encoding.tile_inputs * tiles, encoding)
    assert len(found) > 1 and all(variant.shared_bytes <= gpu.shared_bytes for variant in found)
    assert not gpu.hopper or all(tiles % variant.depth == 0 for variant in found)


@pytest.mark.parametrize(
    ("source", "architecture"),
    [
        (replace(VARIANTS[1], encoding=Encoding(8, grouped=True, gated=True)).source(torch.float16), "80"),
        (replace(VARIANTS[4], encoding=Encoding(4, grouped=True, gated=True)).source(torch.bfloat16), "90a"),
        (activations_source(2048, torch.float16, fp8=False, grouped=True), "80"),
        (routing_source(torch.float16), "80"),
    ],
    ids=["mma.sp", "wgmma", "gather", "routing"],
)
def test_kernels_compile_inlined_and_without_spills(source, architecture, tmp_path):
    check_compiles(source, architecture, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "count", "k"), [(1, 3, 1), (9, 128, 8), (3000, 1024, 7), (5000, 8, 2)])
def test_routing_gives_each_pair_a_row_of_its_own_in_its_experts_run(tokens, count, k):
    ids = skewed_routing(tokens, count, k, "cuda")[0]
    rows, runs = route(ids, count)
    assert torch.equal(rows < 0, ids < 0)
    places, order = rows[rows >= 0].sort()
    assert places.tolist() == list(range(len(places)))
    assert torch.equal(ids[ids >= 0][order], ids[ids >= 0].sort().values)
    busy, sizes = ids[ids >= 0].unique(return_counts=True)
    assert torch.equal(runs, F.pad(busy << 22 | sizes, (0, len(runs) - len(busy))).int())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@each_format
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_each_variant_is_exact_on_uneven_runs(variant, format, dtype):
    for sizes in (1, 4, 256, 256), (37, 9, 200, 232), (5 * variant.tokens + 3, 7, 512, 760):
        check_variant(variant, format, dtype, *sizes)


@pytest.mark.gpu
@each_format
def test_every_candidate_is_exact(format):
    found, own = {}, tuning.describe_gpu(0)
    for gpu in own, own._replace(hopper=False):
        encoding = Encoding(format.bits, format.rounds_activations and gpu.hopper, grouped=True)
        found |= {
            v: 4**power for power in range(1, 8) for v in expert_candidates(gpu, 4**power, 6, 1024, encoding)
        }
    gated = [replace(variant, encoding=variant.encoding._replace(gated=True)) for variant in found]
    tuning.build_all([*found, *gated], torch.bfloat16, 0)
    for variant, pairs in found.items():
        check_variant(variant, format, torch.bfloat16, pairs // 2, 6, 1024, 1024)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize(("count", "hidden", "width", "k"), [(32, 1024, 512, 8), (4, 72, 40, 2)])
def test_a_layer_matches_the_reference_and_repeats_exactly(count, hidden, width, k, format, monkeypatch):
    monkeypatch.setattr(experts, "MOST_PAIRS", 8192)
    dense = random_stacks(count, hidden, width, format, torch.bfloat16, "cuda")
    stack = arrange_experts(pack_experts(*dense, format))
    for tokens in 0, 1, 70, 1100:
        x = torch.randn(tokens, hidden + 1, device="cuda", dtype=torch.bfloat16)[:, 1:]
        routing = skewed_routing(tokens, count, k, "cuda")
        y = sparse_experts(x, stack, *routing)
        assert_near(y, oracle(x, *dense, *routing, stack.down.layout == "fp8 tiles"), format)
        plain = reference_experts(x, stack, *routing).float()  # it rounds to bf16 three times more
        assert (y - plain).norm() <= (0.03 if format.rounds_activations else 0.01) * plain.norm()
        assert torch.equal(y, sparse_experts(x, stack, *routing))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "dtype"), [(FP8_DYNAMIC, torch.bfloat16), (INT4, torch.bfloat16), (PACKED, torch.float32)]
)
def test_a_graph_of_several_layers_follows_new_routing(format, dtype):
    """Each kernel starts before the last one ends, and reuses its memory. float32 takes the plain path."""
    stack = arrange_experts(pack_experts(*random_stacks(16, 256, 128, format, dtype, "cuda"), format))
    warm_up_experts(stack)
    x, choices = torch.randn(50, 256, device="cuda", dtype=dtype), len(tuning._chosen)
    routings = [
        [ids.int(), weights] for ids, weights in (skewed_routing(50, 16, 4, "cuda") for _ in range(4))
    ]
    sparse_experts(x, stack, *routings[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [sparse_experts(x, stack, *routing) for routing in routings]
    assert len(tuning._chosen) == choices
    for turn in range(10):
        x.normal_()
        for ids, _ in routings:
            ids.copy_(skewed_routing(50, 16, 4, "cuda")[0] if turn else torch.tensor(-1))
        graph.replay()
        for y, routing in zip(outputs, routings, strict=True):
            close = 0 if stack.tiled else 1e-4
            torch.testing.assert_close(y, sparse_experts(x, stack, *routing), rtol=close, atol=close)
