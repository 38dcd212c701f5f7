"""Apply a mask to a model in memory, check the result, and write it all or nothing."""

import logging
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from maskllm.config.export import FORMATS
from maskllm.errors import UserError
from maskllm.files import atomic_folder, is_partial
from maskllm.layers import prunable_layers
from maskllm.manifest import MANIFEST, Manifest, list_files
from maskllm.masks import Mask
from maskllm.masks.npz import NPZ_FILE, write_npz
from maskllm.packed import pack_model
from maskllm.report import RunReport, model_card
from maskllm.storage import Location

log = logging.getLogger(__name__)

ROUNDED = "packed-fp8"  # the one format that changes the kept weights
# Several model licences ask that these travel with the weights.
LEGAL_FILES = ("licen", "notice", "use_policy")


def export_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    mask: Mask,
    out: Path,
    format: str = "hf",
    card: str | None = None,
    *,
    shard_size: str = "5GB",
) -> list[str]:
    """Write the folder `out`, and return what the user should know about it.

    `model` is changed in place: it is masked, and packed if the format is, so that no second copy is made.
    """
    if format not in FORMATS:
        raise UserError(f"There is no export format {format!r}. Use one of {', '.join(FORMATS)}.")
    check_output(out)
    notices = _prepare(model, mask, format)
    try:
        with atomic_folder(out) as folder:
            if format == "npz":
                write_npz(mask, folder / NPZ_FILE)
            else:
                _save_model(model, folder, shard_size)
                tokenizer.save_pretrained(folder)
            (folder / "README.md").write_text(card or card_for(mask, format), "utf-8", errors="replace")
            pattern = None if mask.pattern is None else str(mask.pattern)
            changed = mask.weights_changed or format == ROUNDED
            Manifest(format, pattern, mask.method, mask.model, changed, list_files(folder)).save(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {out}: {error}. Nothing was kept. Make room, and export again from the mask."
        ) from error
    for notice in notices:
        log.info(notice)
    return notices


def card_for(mask: Mask, format: str, report: RunReport | None = None, data: Sequence[str] = ()) -> str:
    rounded = format == ROUNDED
    return model_card(
        model=mask.model,
        method=f"{mask.method}, rounded to fp8" if rounded else mask.method,
        pattern=None if mask.pattern is None else str(mask.pattern),
        weights_changed=mask.weights_changed or rounded,
        format="packed" if rounded else format,
        data=report.data if report else data,
        report=None if rounded else report,  # a run's figures are not those of rounded weights
    )


def check_output(out: Path | Location) -> None:
    """An export replaces its whole folder, so that must hold nothing but an earlier export."""
    out = Location(out)
    out.require_output(MANIFEST)
    if (out / MANIFEST).exists() and (manifest := Manifest.find((out / MANIFEST).fetch().parent)):
        ours = {MANIFEST, *manifest.files}
        if others := sorted(p.name for p in out.children() if p.name not in ours and not is_partial(p.name)):
            raise UserError(
                f"{out} holds an earlier export and also something else ({', '.join(others[:3])}), which "
                "would be lost. Choose a new or empty --out."
            )


def verify_weights(model: torch.nn.Module, mask: Mask) -> None:
    """Refuse a model that is not finite, not zero wherever `mask` prunes, or not in the mask's pattern."""
    for layer in mask.layers(model):
        weight = layer.weight.detach()
        nonzero = weight != 0
        if not torch.stack(weight.aminmax()).isfinite().all():
            problem = "has weights that are not finite"
        elif (nonzero & ~mask[layer.name].to(weight.device)).any():
            problem = "has weights where the mask prunes"
        elif mask.pattern is not None and not mask.pattern.holds(layer.inputs_last(nonzero)):
            problem = f"is not {mask.pattern} sparse"
        else:
            continue
        raise UserError(f"{layer.name} {problem}. Make the mask and the model again from the original.")


def _prepare(model: PreTrainedModel, mask: Mask, format: str) -> list[str]:
    if not mask.names:
        raise UserError("The mask prunes no layer, so there is nothing to export. Make it again.")
    if format == "npz":
        if mask.weights_changed:
            raise UserError(
                f"This mask ({mask.method}) was made together with changed weights, and an .npz is applied "
                "to the original ones. Use --format hf or packed."
            )
        mask.layers(model)
        return []
    mask.apply(model)
    verify_weights(model, mask)
    return [] if format == "hf" else pack_model(model, mask, fp8=format == ROUNDED)


def _save_model(model: PreTrainedModel, folder: Path, shard_size: str) -> None:
    if not torch.cuda.is_available():  # saving imports DeepSpeed, which would warn that it finds no GPU
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # transformers loads, but refuses to save, settings such as a temperature without do_sample. Many
    # published models have those, and an export keeps them as they are.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with _shard_by_shard(model):
            model.save_pretrained(folder, max_shard_size=shard_size)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    for shard in folder.glob("*.safetensors"):  # written for their owner alone, which a server may not be
        shutil.copymode(folder / "config.json", shard)
    if model.name_or_path and (source := Path(model.name_or_path)).is_dir():
        for path in source.iterdir():
            if path.name.lower().startswith(LEGAL_FILES) and path.is_file():
                shutil.copyfile(path, folder / path.name)


@contextmanager
def _shard_by_shard(model: PreTrainedModel) -> Iterator[None]:
    """transformers splits fused experts for saving, all at once, which copies most of the model.

    It works one shard at a time if it takes the model for an offloaded one.
    """
    if hasattr(model, "hf_device_map") or all(layer.weight.ndim == 2 for layer in prunable_layers(model)):
        yield
        return
    vars(model)["hf_device_map"] = {"": "cpu"}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
            yield
    finally:
        del vars(model)["hf_device_map"]
