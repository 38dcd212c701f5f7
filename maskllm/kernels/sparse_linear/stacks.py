"""A layer's packed experts, their layouts, and what they compute in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.errors import UserError
from maskllm.kernels.sparse_linear.linear import arrange, stored, why_plain
from maskllm.kernels.sparse_linear.packing import PackedWeight, pack, unpack
from maskllm.kernels.sparse_linear.routing import MOST_EXPERTS
from maskllm.kernels.sparse_linear.tiles import TILE
from maskllm.model.weight_format import PACKED, WeightFormat


class PackedExperts(NamedTuple):
    """Experts that each compute `down(silu(gate(x)) * up(x))`, stacked along the rows.

    Stored, `gate_up` is [experts * 2 * width, hidden], with each expert's gate before its up, and `down` is
    [experts * hidden, width].
    """

    gate_up: PackedWeight
    down: PackedWeight
    experts: int

    @property
    def hidden(self) -> int:
        return self.gate_up.columns

    @property
    def width(self) -> int:
        return self.down.columns

    @property
    def tiled(self) -> bool:
        return self.down.layout not in ("stored", "unpacked")


def pack_experts(gate_up: Tensor, down: Tensor, format: WeightFormat = PACKED) -> PackedExperts:
    """Pack 2:4 stacks of [experts, 2 * width, hidden] and [experts, hidden, width]."""
    first, second = (pack(stack.flatten(0, 1), format=format) for stack in (gate_up, down))
    return PackedExperts(first, second, len(down))


def arrange_experts(stack: PackedExperts) -> PackedExperts:
    """Turn stored experts into the form that is fastest on their device."""
    if stack.experts > MOST_EXPERTS:
        raise UserError(
            f"A GPU can hold {MOST_EXPERTS} packed experts a layer, not {stack.experts}. "
            "Spread them with expert parallelism."
        )
    if not why_plain(stack.down.values.device, stack.down.dtype):
        stack = in_bands(stack)
    return stack._replace(gate_up=arrange(stack.gate_up), down=arrange(stack.down))


def stored_experts(stack: PackedExperts) -> PackedExperts:
    """Undo `arrange_experts`, bit for bit."""
    weights = [stored(stack.gate_up), stored(stack.down)]
    for i, order in enumerate(_band_orders(stack) if stack.tiled else ()):
        places = torch.arange(len(order), device=order.device)
        first = places.new_zeros(stack.experts * (stack.hidden if i else 2 * stack.width))
        weights[i] = _take(weights[i], first.scatter_reduce(0, order, places, "amin", include_self=False))
    return PackedExperts(weights[0], weights[1], stack.experts)


def in_bands(stack: PackedExperts) -> PackedExperts:
    """Reorder stored experts' rows for the kernels."""
    gate_up, down = map(_take, (stack.gate_up, stack.down), _band_orders(stack))
    return PackedExperts(gate_up, down, stack.experts)


def reference_experts(
    x: Tensor, stack: PackedExperts, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None
) -> Tensor:
    """What the kernels compute, in plain PyTorch, for x of [tokens, hidden]."""
    rounds = stack.down.layout != "tiles"
    stack, ids = stored_experts(stack) if stack.tiled else stack, topk_ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids * known].where(known, -1)

    def product(x: Tensor, weight: PackedWeight, expert: int) -> Tensor:
        rows = weight.rows // stack.experts
        own = _take(weight, slice(expert * rows, (expert + 1) * rows))
        dense = own.values if own.layout == "unpacked" else unpack(own)
        return F.linear(weight.format.round_inputs(x) if rounds else x, dense)

    # A CUDA graph cannot read the routing back, so there every expert sees every token.
    captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    total, everyone = torch.zeros_like(x, dtype=torch.float32), torch.arange(len(x), device=x.device)
    for expert in range(stack.experts) if captured else ids.unique().tolist():
        if 0 <= expert < stack.experts:
            chosen = ids == expert
            tokens = everyone if captured else everyone[chosen.any(1)]
            gate, up = product(x[tokens], stack.gate_up, expert).chunk(2, dim=1)
            share = topk_weights.float().where(chosen, 0).sum(1, keepdim=True)[tokens]
            y = product(F.silu(gate) * up, stack.down, expert) * share
            total.index_add_(0, tokens, y.where(chosen.any(1, keepdim=True)[tokens], 0))
    return total.to(x.dtype)


def _band_orders(stack: PackedExperts) -> tuple[Tensor, Tensor]:
    """The stored row that each row of the tiles holds. Repeats pad each expert to whole bands.

    Gate and up take turns in eights, so that a thread holds both of the sums that the gate multiplies.
    """
    device = stack.down.values.device

    def padded(rows: int, unit: int) -> Tensor:
        return torch.arange(rows + -rows % unit, device=device).clamp(max=rows - 1)

    gate, expert = padded(stack.width, TILE // 2).view(-1, 8), padded(stack.experts, 1)[:, None]
    gate_up = torch.cat([gate, gate + stack.width], dim=1).flatten() + expert * 2 * stack.width
    return gate_up.flatten(), (padded(stack.hidden, TILE) + expert * stack.hidden).flatten()


def _take(weight: PackedWeight, rows: Tensor | slice) -> PackedWeight:
    taken = PackedWeight._make(part[rows] if isinstance(part, Tensor) else part for part in weight)
    return taken._replace(rows=len(taken.values))
