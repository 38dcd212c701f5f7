import pytest
import torch
import torch.nn.functional as F

from maskllm.kernels.sparse_linear import arrange_experts, pack_experts, sparse_experts, stored_experts
from maskllm.kernels.sparse_linear.stacks import in_bands
from maskllm.kernels.sparse_linear.tiles import to_tiles
from maskllm.model.weight_format import WEIGHT_FORMATS, round_activations
from support.sparse import random_keep

each_format = pytest.mark.parametrize("format", WEIGHT_FORMATS.values(), ids=WEIGHT_FORMATS)


def random_stacks(experts, hidden, width, format, dtype=torch.float32, device="cpu"):
    torch.manual_seed(experts + hidden + width)

    def stack(rows, columns):
        weight = torch.randn(experts * rows, columns, device=device) * (2 / columns) ** 0.5
        weight *= random_keep(*weight.shape, device) * 2 ** torch.randint(2, (len(weight), 1), device=device)
        return format.round(weight.to(dtype)).view(experts, rows, columns)

    return stack(2 * width, hidden), stack(hidden, width)


def skewed_routing(tokens, experts, k, device="cpu"):
    """A few experts take most tokens, expert 1 is idle, and every fifth token is padding."""
    liking = torch.rand(experts, device=device) ** 4 + 1e-3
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


@each_format
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(0, 8, 8), (11, 72, 40), (7, 64, 128)])
def test_plain_experts_match_the_oracle_in_every_layout(tokens, hidden, width, format):
    dense = random_stacks(5, hidden, width, format)
    stack, x, routing = (
        pack_experts(*dense, format),
        torch.randn(tokens, hidden),
        skewed_routing(tokens, 5, 2),
    )
    banded = in_bands(stack)
    tiled = banded._make([*(to_tiles(weight, format.rounds_activations) for weight in banded[:2]), 5])
    for layout in stack, arrange_experts(stack), tiled:
        expected = oracle(x, *dense, *routing, format.rounds_activations)
        torch.testing.assert_close(sparse_experts(x, layout, *routing), expected, rtol=1e-4, atol=1e-4)
        for found, weight in zip(stored_experts(layout)[:2], stack[:2], strict=True):
            torch.testing.assert_close(found[:3], weight[:3], rtol=0, atol=0)
            assert found[3:] == weight[3:]
