"""Scoring a model as if it were quantised: the numbers are rounded, and the arithmetic stays as it is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.model.host import kept
from maskllm.model.layers import Layer
from maskllm.model.placement import later_changes
from maskllm.model.rounded_inputs import round_inputs
from maskllm.model.weight_format import FP8_LARGEST
from maskllm.packed.choice import LayerFormats

INT4_GROUPS = (128, 64, 32)


class Rounding(NamedTuple):
    method: str  # in words, for a table
    bits_per_weight: float
    weights: Callable[[Tensor], Tensor] | None  # inputs along the last axis
    activations: Callable[[Tensor], Tensor] | None = None
    others: Mapping[str, "Rounding"] = {}  # by name, the layers that are rounded in another way


def baseline_rounding(name: str, layers: Sequence[Layer]) -> Rounding:
    """The schemes that compressed-tensors calls FP8_DYNAMIC and W4A16, with no calibration."""
    if name == "fp8":
        return Rounding(
            "round to nearest, weights per row and activations per token", 8, round_fp8, round_fp8
        )
    group = next((n for n in INT4_GROUPS if not any(x.inputs % n for x in layers)), INT4_GROUPS[-1])
    method = f"round to nearest, weights in groups of {group}"
    return Rounding(method, 4 + 16 / group, partial(round_int4, group=group))


def export_rounding(choice: LayerFormats) -> tuple[list[Layer], Rounding]:
    """The layers that a packed export changes, and how. The bits are their mean."""
    layers, each = choice.sparse + choice.dense, {}
    for name, format in choice.formats.items():
        inputs = format.round_inputs if format.rounds_activations else None
        each[name] = Rounding(
            format.name, format.bits_per_weight, format.round if format.rounds else None, inputs
        )
    bits = sum(x.weight.numel() * each[x.name].bits_per_weight for x in layers)
    return layers, Rounding(choice.method, bits / sum(x.weight.numel() for x in layers), None, None, each)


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

    def round_in_place(layer: Layer, rounding: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
        for matrix in layer.matrices(weight):  # an expert at a time
            matrix.copy_(rounding(matrix))
        return weight

    total, inputs = sum(layer.weight.nbytes for layer in layers), {}
    with ExitStack() as stack:
        for layer in layers:
            own, weight = rounding.others.get(layer.name, rounding), layer.weight
            # Stacked experts outside transformers' common interface multiply where nothing reaches them.
            if own.activations and (weight.ndim == 2 or hasattr(layer.module, "is_transposed")):
                inputs[layer.module] = own.activations
            if not own.weights:
                continue
            change = partial(round_in_place, layer, own.weights)
            if (changes := later_changes(weight)) is None:
                stack.callback(restore, weight, weight.data if weight.is_cpu else kept(weight.data, total))
                weight.data = change(kept(weight.data, total) if weight.is_cpu else weight.data.clone())
            else:
                changes.append(change)
                stack.callback(changes.pop)
        for module, activations in inputs.items():
            stack.enter_context(round_inputs(module, activations))
        yield
