"""Turn a masked transformers model into a packed one."""

from typing import Any

from maskllm.errors import UserError
from maskllm.exports.error_feedback import Calibration, round_with_feedback
from maskllm.kernels.sparse_linear.packing import COLUMNS_PER_BYTE, pack, pack_dense
from maskllm.masks import Mask
from maskllm.model.layers import Layer, by_reason
from maskllm.model.weight_format import FP8, PACKED, WeightFormat
from maskllm.packed.choice import packable_layers, reasons_to_stay_dense
from maskllm.packed.layer import SparseLinear, packable
from maskllm.packed.quantizer import PackedConfig
from maskllm.packed.spec import VERSION


def pack_model(
    model: Any,
    mask: Mask,
    format: WeightFormat = PACKED,
    fp8_head: bool = False,
    calibration: Calibration | None = None,
) -> list[str]:
    """Pack the masked layers in place, so that `save_pretrained` writes a packed export.

    A masked layer that cannot be packed keeps its dense form, with zeros. Returns notices that name those.
    Weights go to their nearest value in `format` or, with `calibration`, are rounded with error feedback.
    """
    if str(mask.pattern) != "2:4":
        raise UserError(
            f"Only a 2:4 mask can be packed, and this one is {mask.pattern or 'unstructured'}. "
            "Use --format hf."
        )
    layers = mask.layers(model)
    for layer in layers:
        layer.weight.data.masked_fill_(~mask[layer.name].to(layer.weight.device), 0)
    too_far = f"{format.name} would clip the weights, or round them to nothing"
    reasons = reasons_to_stay_dense(
        model, layers, {x.name: too_far for x in layers if not format.holds(x.weight)}
    )
    groups = by_reason({name.removesuffix(".weight"): reason for name, reason in reasons.items()})
    notices = [f"Stored dense, with zeros, because {reason}: {names}." for reason, names in groups.items()]
    if len(reasons) == len(layers):
        raise UserError(f"No layer of this model can be packed. {' '.join(notices)} Use --format hf.")
    layers = [layer for layer in layers if layer.name not in reasons]
    if calibration and format.rounds:
        round_with_feedback(model, layers, mask, format, calibration)
    modules = []
    while layers:  # dropping each layer as we go frees its dense weight
        layer = layers.pop(0)
        sparse = SparseLinear(layer.module, format)
        sparse.load(pack(layer.inputs_last(layer.weight), layer.inputs_last(mask[layer.name]), format))
        modules.append(layer.name.removesuffix(".weight"))
        model.set_submodule(modules[-1], sparse)
    head = _pack_head(model) if fp8_head else None
    if fp8_head and not head:
        notices.append("The output head is not rounded: --fp8-head needs a plain, untied one in FP8's range.")
    entry = {"version": VERSION, "format": format.name, "modules": modules, "head": head}
    model.config.quantization_config = PackedConfig(**entry)
    return notices


def packed_layers(model: Any, mask: Mask) -> list[Layer]:
    """The layers that an export would pack, and so round."""
    return packable_layers(model, mask.layers(model)) if str(mask.pattern) == "2:4" else []


def _pack_head(model: Any) -> str | None:
    """Round the output head to FP8 and return its name, unless the embeddings need the same weight."""
    head = model.get_output_embeddings()
    if head is None or not packable(head) or head.weight is model.get_input_embeddings().weight:
        return None
    if head.in_features % COLUMNS_PER_BYTE or not FP8.holds(head.weight):
        return None
    name: str = next(name for name, module in model.named_modules() if module is head)
    rounded = SparseLinear(head, FP8, sparse=False)
    rounded.load(pack_dense(head.weight))
    model.set_submodule(name, rounded)
    return name
