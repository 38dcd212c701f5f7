"""Turn a masked transformers model into a packed one, and back."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

from maskllm.errors import UserError
from maskllm.kernels.fp8 import row_scales, to_fp8
from maskllm.kernels.packing import COLUMNS_PER_BYTE, pack
from maskllm.layers import Layer, abbreviate
from maskllm.packed.layer import SparseLinear, packable
from maskllm.packed.quantizer import PackedConfig, PackedQuantizer
from maskllm.packed.spec import VERSION, fused_set, is_packed

if TYPE_CHECKING:
    from maskllm.masks import Mask


def pack_model(model: Any, mask: "Mask", fp8: bool = False) -> list[str]:
    """Pack the masked layers in place, so that `save_pretrained` writes a packed export.

    A masked layer that cannot be packed keeps its dense form, with zeros. Returns notices that name those.
    With `fp8` the kept values are rounded to 8 bits.
    """
    if str(mask.pattern) != "2:4":
        raise UserError(
            f"Only a 2:4 mask can be packed, and this one is {mask.pattern or 'unstructured'}. "
            "Use --format hf."
        )
    layers = mask.layers(model)
    reasons = _reasons_to_stay_dense(model, layers)
    notices = _notices(reasons)
    if len(reasons) == len(layers):
        raise UserError(f"No layer of this model can be packed. {' '.join(notices)} Use --format hf.")
    modules = []
    while layers:  # dropping each layer as we go frees its dense weight
        layer = layers.pop(0)
        keep = mask[layer.name].to(layer.weight.device)
        if layer.name in reasons:
            layer.weight.data.masked_fill_(~keep, 0)
            continue
        values, meta = pack(layer.inputs_last(layer.weight), layer.inputs_last(keep))
        scale = row_scales(values) if fp8 else None
        sparse = SparseLinear(layer.module, fp8)
        sparse.load(values if scale is None else to_fp8(values, scale), meta, scale)
        modules.append(layer.name.removesuffix(".weight"))
        model.set_submodule(modules[-1], sparse)
    model.config.quantization_config = PackedConfig(version=VERSION, modules=modules, fp8=fp8)
    return notices


def unpack_model(model: Any) -> None:
    """Make a packed model an ordinary one with zeros in place. Any other model is left as it is."""
    if is_packed(model.config):
        quantizer: Any = PackedQuantizer(model.config.quantization_config)
        quantizer.dequantize(model)


def _reasons_to_stay_dense(model: Any, layers: list[Layer]) -> dict[str, str]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(parameter) for parameter in parameters.values())
    reasons = {}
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


def _notices(reasons: dict[str, str]) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name.removesuffix(".weight"))
    return [
        f"Stored dense, with zeros, because {reason}: {abbreviate(names)}."
        for reason, names in by_reason.items()
    ]
