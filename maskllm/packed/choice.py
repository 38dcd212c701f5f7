"""Which of a model's 2:4 layers get packed, and so rounded. It reads only names and shapes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from maskllm.kernels.sparse_linear.packing import COLUMNS_PER_BYTE
from maskllm.model.layers import Layer
from maskllm.packed.layer import packable
from maskllm.packed.spec import fused_set


def packable_layers(model: Any, layers: Sequence[Layer]) -> list[Layer]:
    reasons = reasons_to_stay_dense(model, layers, {})
    return [layer for layer in layers if layer.name not in reasons]


def reasons_to_stay_dense(model: Any, layers: Sequence[Layer], known: Mapping[str, str]) -> dict[str, str]:
    """By layer name. `known` has those that the caller has found itself."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(parameter) for parameter in parameters.values())
    reasons = dict(known)
    for layer in layers:
        if layer.weight.dim() != 2 or "experts" in layer.name.split("."):
            reasons[layer.name] = "engines run experts through kernels of their own"
        elif layer.attribute != "weight" or not packable(layer.module):
            reasons[layer.name] = f"{type(layer.module).__name__} is not a plain linear layer"
        elif layer.inputs_last(layer.weight).shape[1] % COLUMNS_PER_BYTE:
            reasons[layer.name] = f"the input width is not a multiple of {COLUMNS_PER_BYTE}"
        elif uses[id(layer.weight)] > 1:
            reasons[layer.name] = "the weight is shared between layers"
    packed = {layer.name for layer in layers} - reasons.keys()
    for name in sorted(packed):
        members = fused_set(name)
        if not parameters.keys() & members <= packed:
            leaves = ", ".join(member.split(".")[-2] for member in members)
            reasons[name] = f"engines fuse {leaves}, and not all of them can be packed"
    return reasons
