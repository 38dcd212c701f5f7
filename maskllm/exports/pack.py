"""Turn a masked transformers model into a packed one."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from maskllm.config.export import FormatOptions
from maskllm.errors import UserError
from maskllm.exports.error_feedback import Calibration, round_with_feedback
from maskllm.io.progress import progress_bar
from maskllm.kernels.sparse_linear.packing import COLUMNS_PER_BYTE, PackedWeight, pack, pack_dense
from maskllm.masks import Mask
from maskllm.model.host import kept
from maskllm.model.weight_format import CPU_VALUES, DENSE_FP8, WEIGHT_FORMATS, WeightFormat, weight_format
from maskllm.packed.choice import LayerFormats, choose, require_packable_experts
from maskllm.packed.experts import packed_module
from maskllm.packed.layer import PARTS, packable
from maskllm.packed.quantizer import PackedConfig
from maskllm.packed.spec import PackedSpec

GPU_VALUES = 1 << 24  # at once; packing takes some 20 bytes for each
LOSSLESS = FormatOptions(format="packed")


def pack_model(model: Any, mask: Mask, options: FormatOptions = LOSSLESS) -> list[str]:
    """Check and apply `mask`, and then do as `pack_masked`."""
    require_packable(model, mask, options)
    mask.apply(model)
    return pack_masked(model, mask, options, None)


def pack_masked(model: Any, mask: Mask, options: FormatOptions, calibration: Calibration | None) -> list[str]:
    """Pack the layers in place, so that `save_pretrained` writes a packed export.

    A masked layer that cannot be packed keeps its dense form, with zeros. Returns notices that name those.
    Weights go to their nearest value or, with `calibration`, are rounded with error feedback.
    """
    choice = choose(model, mask.layers(model), options, lambda format, layer: format.holds(layer.weight))
    if not choice.sparse:
        raise UserError(f"No layer of this model can be packed. {' '.join(choice.notices)} Use --format hf.")
    if calibration:
        round_with_feedback(model, choice, mask, calibration)
    notices, modules = choice.notices, _pack_layers(model, choice, mask)
    if options.fp8_head and (head := _roundable_head(model)):
        modules[head] = DENSE_FP8
        _put(model, head, [_packed(model.get_submodule(head).weight, None, DENSE_FP8)])
    elif options.fp8_head:
        notices.append("The output head is not rounded: --fp8-head needs a plain, untied one in FP8's range.")
    model.config.quantization_config = PackedConfig(**PackedSpec(choice.format, modules).entry())
    return notices


def require_packable(model: Any, mask: Mask, options: FormatOptions) -> None:
    if str(mask.pattern) != "2:4":
        raise UserError(
            f"Only a 2:4 mask can be packed, and this one is {mask.pattern or 'unstructured'}. "
            "Use --format hf."
        )
    require_packable_experts(model, mask.layers(model), options)


def choices_to_score(model: Any, mask: Mask, options: FormatOptions) -> list[LayerFormats]:
    """The packed exports that a run's report compares, its own first. None if nothing can be packed."""
    own = weight_format(options.format)
    # Weights that were learned for one rounding are not meant for another.
    others = [] if options.rounds else [name for name in WEIGHT_FORMATS if name != own.name]
    settings = (
        [options, *(FormatOptions(format=name) for name in others)] if str(mask.pattern) == "2:4" else []
    )
    return [choice for each in settings if (choice := choose(model, mask.layers(model), each)).sparse]


def _pack_layers(model: Any, choice: LayerFormats, mask: Mask) -> dict[str, WeightFormat]:
    formats, modules = choice.formats, {}
    layers = progress_bar(choice.sparse + choice.dense, desc="Packing", unit="layer")
    size = int(
        sum(x.weight.numel() * formats[x.name].bits_per_weight for x in choice.sparse + choice.dense) / 8
    )
    for name, group in groupby(layers, lambda layer: layer.name.rpartition(".")[0]):
        matrices = []
        for layer in group:  # a linear layer's weight, or the two stacks of a block's experts
            modules[name] = format = formats[layer.name]
            keep = layer.inputs_last(mask[layer.name]).flatten(0, -2) if format.sparse else None
            matrices.append(_packed(layer.inputs_last(layer.weight).flatten(0, -2), keep, format, size))
        _put(model, name, matrices)
    return modules


def _packed(matrix: Tensor, keep: Tensor | None, format: WeightFormat, total_bytes: int = 0) -> PackedWeight:
    step = max((CPU_VALUES if matrix.is_cpu else GPU_VALUES) // matrix.shape[1], 1)
    pieces = [
        pack_dense(matrix[rows], format) if keep is None else pack(matrix[rows], keep[rows], format)
        for rows in (slice(start, start + step) for start in range(0, len(matrix), step))
    ]
    parts: dict[str, Any] = {}
    for part in (part for part in PARTS if getattr(pieces[0], part) is not None):
        whole = torch.cat([getattr(piece, part) for piece in pieces])
        parts[part] = kept(whole, total_bytes) if whole.is_cpu else whole
    return pieces[0]._replace(rows=len(matrix), **parts)


def _put(model: Any, name: str, matrices: list[PackedWeight]) -> None:
    layer = packed_module(plain := model.get_submodule(name), matrices[0].format)
    assert layer is not None
    layer.load(*matrices)
    model.set_submodule(name, layer)
    plain._parameters.clear()  # frees the dense weights, though lists of layers still name the module


def _roundable_head(model: Any) -> str | None:
    """The output head's name, unless the embeddings need the same weight."""
    head = model.get_output_embeddings()
    if head is None or not packable(head) or head.weight is model.get_input_embeddings().weight:
        return None
    if head.in_features % COLUMNS_PER_BYTE or not DENSE_FP8.holds(head.weight):
        return None
    return str(next(name for name, module in model.named_modules() if module is head))
