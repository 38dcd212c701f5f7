"""Scoring a model as if it were quantised: the numbers are rounded, and the arithmetic stays as it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from maskllm.model.layers import Layer
from maskllm.model.placement import later_changes
from maskllm.model.weight_format import FP8_LARGEST, WeightFormat, round_activations

INT4_GROUPS = (128, 64, 32)


class Rounding(NamedTuple):
    method: str  # in words, for a table
    bits_per_weight: float
    weights: Callable[[Tensor], Tensor]  # inputs along the last axis
    activations: Callable[[Tensor], Tensor] | None = None


def baseline_rounding(name: str, layers: Sequence[Layer]) -> Rounding:
    """The schemes that compressed-tensors calls FP8_DYNAMIC and W4A16, with no calibration."""
    if name == "fp8":
        return Rounding(
            "round to nearest, weights per row and activations per token", 8, round_fp8, round_fp8
        )
    group = next((n for n in INT4_GROUPS if not any(x.inputs % n for x in layers)), INT4_GROUPS[-1])
    method = f"round to nearest, weights in groups of {group}"
    return Rounding(method, 4 + 16 / group, partial(round_int4, group=group))


def packed_rounding(format: WeightFormat) -> Rounding:
    kind = {16: "unrounded", 8: "in FP8", 4: "in int4"}[format.bits]
    method = f"kept weights{' and activations' * format.rounds_activations} {kind}"
    return Rounding(
        method, format.bits_per_weight, format.round, round_activations if format.rounds_activations else None
    )


def round_fp8(rows: Tensor) -> Tensor:
    scale = _scale(rows, FP8_LARGEST)
    return (rows / scale).clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).to(rows.dtype) * scale


def round_int4(rows: Tensor, group: int) -> Tensor:
    groups = F.pad(rows, (0, -rows.shape[-1] % group)).unflatten(-1, (-1, group))
    scale = _scale(groups, 7.5)
    codes: Tensor = (groups / scale).clamp(-8, 7).round()
    return (codes * scale).flatten(-2)[..., : rows.shape[-1]]


def _scale(rows: Tensor, largest: float) -> Tensor:
    scale = rows.abs().amax(-1, keepdim=True) / largest
    return scale.masked_fill(scale == 0, 1)


@contextmanager
def rounded(layers: Sequence[Layer], rounding: Rounding) -> Iterator[None]:
    """Round `layers` for a while. Their own weights wait in host memory, so the GPU needs no more room."""

    def restore(weight: Tensor, original: Tensor) -> None:
        weight.data = original.to(weight.device)

    def values(layer: Layer, weight: Tensor) -> Tensor:
        return layer.inputs_last(rounding.weights(layer.inputs_last(weight)))

    with ExitStack() as stack:
        for layer in layers:
            if (changes := later_changes(layer.weight)) is None:
                stack.callback(restore, layer.weight, layer.weight.data.cpu())
                layer.weight.data = values(layer, layer.weight.data).contiguous()
            else:
                changes.append(partial(lambda layer, copy: copy.copy_(values(layer, copy)), layer))
                stack.callback(changes.pop)
            # Stacked experts take their inputs inside one module, where no hook reaches them.
            if rounding.activations and layer.weight.ndim == 2:
                stack.enter_context(round_inputs(layer.module, rounding.activations))
        yield


def round_inputs(
    module: nn.Module, rounding: Callable[[Tensor], Tensor] = round_activations
) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, args: (rounding(args[0]), *args[1:]))
