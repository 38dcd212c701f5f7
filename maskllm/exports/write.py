"""Apply a mask to a model in memory, check the result, and write it all or nothing."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from maskllm.config.export import PACKED_FORMATS, FormatOptions
from maskllm.errors import UserError
from maskllm.exports.destination import earlier_export
from maskllm.exports.error_feedback import Calibration
from maskllm.exports.model_folder import save_model
from maskllm.exports.pack import pack_masked, require_packable
from maskllm.inference.turns import declare_turn_end
from maskllm.io.export_manifest import ExportManifest
from maskllm.io.files import DiskFull, atomic_folder, is_partial
from maskllm.io.storage import Location
from maskllm.masks import Mask
from maskllm.masks.formats.npz import NPZ_FILE, write_npz
from maskllm.model.host import make_writable
from maskllm.model.origin import shareable_name
from maskllm.model.stored_weights import require_finite
from maskllm.report.card import model_card
from maskllm.report.run import RunReport

log = logging.getLogger(__name__)


def export_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    mask: Mask,
    out: Path,
    format: str = "hf",
    dense_layers: str | None = None,
    fp8_head: bool = False,
    calibration: Calibration | None = None,
    report: RunReport | None = None,
    data: Sequence[str] = (),
    shard_size: str = "5GB",
) -> list[str]:
    """Write the folder `out`, which the caller holds, and return what the user should know about it.

    `model` is changed in place: it is masked, and packed if the format is, so that no second copy is made.
    `report` and `data` are for the model card.
    """
    earlier_export(Location(out))
    options = FormatOptions(format=format, dense_layers=dense_layers, fp8_head=fp8_head)
    if format in PACKED_FORMATS and mask.names:
        require_packable(model, mask.named_for(model), options)
    _prepare(model, mask, format)
    if format != "npz" and tokenizer.chat_template:
        declare_turn_end(model, tokenizer)
    notices = pack_masked(model, mask, options, calibration) if format in PACKED_FORMATS else []
    try:
        with atomic_folder(out) as folder:
            if format == "npz":
                write_npz(mask, folder / NPZ_FILE)
            else:
                notices += save_model(model, tokenizer, folder, shard_size)
            card = model_card(mask, options, report, data, str(model.name_or_path))
            (folder / "README.md").write_text(card, "utf-8", errors="replace")
            pattern = None if mask.pattern is None else str(mask.pattern)
            changed = mask.weights_changed or options.rounds
            ExportManifest(format, pattern, mask.method, shareable_name(mask.model), changed).save(folder)
    except (OSError, SafetensorError) as error:
        cause = "its disk is full" if isinstance(error, DiskFull) else error
        place = next(path for path in (out, *out.parents) if not any(map(is_partial, path.parts)))
        raise UserError(
            f"Cannot write {place}: {cause}. Nothing was kept. Make room, and export again from the mask."
        ) from error
    for notice in notices:
        log.warning(notice)  # which a Python program shows too
    return notices


def verify_weights(model: torch.nn.Module, mask: Mask) -> None:
    """Refuse a model that is not finite, not zero wherever `mask` prunes, or not in the mask's pattern."""
    for name, parameter in model.named_parameters():
        require_finite(name, parameter)
    for layer in mask.layers(model):
        weight = layer.weight.detach()
        nonzero = weight != 0
        if (nonzero & ~mask[layer.name].to(weight.device)).any():
            problem = "has weights where the mask prunes"
        elif mask.pattern is not None and not mask.pattern.holds(layer.inputs_last(nonzero)):
            problem = f"is not {mask.pattern} sparse"
        else:
            continue
        raise UserError(f"{layer.name} {problem}. Make the mask and the model again from the original.")


def _prepare(model: PreTrainedModel, mask: Mask, format: str) -> None:
    if not mask.names:
        raise UserError("The mask prunes no layer, so there is nothing to export. Make it again.")
    if format == "npz":
        if mask.weights_changed:
            raise UserError(
                f"This mask ({mask.method}) was made together with changed weights, and an .npz is applied "
                "to the original ones. Use --format hf or packed."
            )
        mask.layers(model)
        return
    make_writable(model)
    mask.apply(model)
    verify_weights(model, mask)
