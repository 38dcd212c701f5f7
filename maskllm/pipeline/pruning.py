"""All of `maskllm prune`: for a model in memory, and from a stored model to an output folder."""

from dataclasses import replace
from typing import Any

import torch

from maskllm import oneshot
from maskllm.config import Config
from maskllm.config.prune import METHODS
from maskllm.data import check_sources, open_splits
from maskllm.errors import UserError
from maskllm.exports.destination import earlier_export, require_apart
from maskllm.exports.write import export_model
from maskllm.io.replacing import replacing
from maskllm.io.storage import Location
from maskllm.masks import MASK_FILE, load_mask
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.model.layers import prunable_layers
from maskllm.oneshot.sparsity_budget import spare_weights, within_budget


def prune_model(model: Any, tokenizer: Any, config: Config) -> oneshot.Pruned:
    """Prune `model` in place. `tokenizer` may be None where no text is needed."""
    windows = _windows_needed(model, config)
    device, selection, samples = loading.pick_device(config), oneshot.check(model, config), None
    if windows:
        if tokenizer is None:
            raise UserError(f"{config.method} calibrates on text. Give the model's tokenizer too.")
        seq_len = loading.window_length(model.config, config.seq_len)
        splits = fit_splits(model, open_splits(config, tokenizer, seq_len, enough=windows * seq_len))
        selection, samples = within_budget(model, selection, splits, config, device), splits.train
    return oneshot.prune(model, samples, config, device, getattr(torch, config.dtype, None), selection)


def prune_to_folder(config: Config) -> tuple[dict[str, Any], int]:
    """Write the mask and the pruned model. Returns the command's JSON, and the blocks' number of weights."""
    out = Location(config.out)
    require_apart(out / "model", {"--model": config.model})
    with replacing(out, _earlier_result) as folder:
        # Refuse what can be refused before the weights are downloaded.
        loading.pick_device(config)
        shapes = loading.empty_model(loading.load_config(config), config.trust_remote_code)
        if needs_text := _windows_needed(shapes, config):
            check_sources(config)
        # --dtype is for computing only: the weights that are saved never pass through it.
        tokenizer, model = loading.load_tokenizer(config), loading.load_model(replace(config, dtype="auto"))
        pruned = prune_model(model, tokenizer, config)
        mask = replace(pruned.mask, model=config.model)
        mask.save(folder / MASK_FILE)
        export_model(model, tokenizer, mask, folder / "model", data=config.data if needs_text else ())

    layers = prunable_layers(model)
    weights = sum(layer.weight.numel() for layer in layers)
    return {
        "method": mask.method,
        "pattern": str(mask.pattern or "unstructured"),
        "weights_changed": mask.weights_changed,
        "layers": len(mask.names),
        "dense_layers": [layer.name for layer in layers if layer.name not in mask],
        "sparsity": sum(entry.size - entry.kept() for entry in mask.entries.values()) / weights,
        "mask": str(out / MASK_FILE),
        "model": str(out / "model"),
        "notes": pruned.notes,
    }, weights


def _windows_needed(model: Any, config: Config) -> int:
    """Check the options against the model's shapes, and return how many windows of text are read."""
    loading.require_dense(model.config)
    loading.window_length(model.config, config.seq_len)
    measured = spare_weights(model, oneshot.check(model, config), config) > 0
    calibrated = oneshot.needs_data(config.method)
    if calibrated and not config.data:
        raise UserError(f"{config.method} calibrates on text. Give --data, or use magnitude pruning.")
    if measured and not config.data:
        raise UserError("--sparsity measures on text which layers to leave dense. Give --data.")
    return calibrated * config.calibration_samples + measured * config.score_windows


def _earlier_result(out: Location) -> list[str]:
    """Only an earlier `prune` may be replaced. A learned mask has the same name, and cost far more."""
    out.require_output(MASK_FILE)
    learned = (out / MASK_FILE).exists() and load_mask(str(out / MASK_FILE)).method not in METHODS
    if learned or (out / "checkpoints").exists():
        raise UserError(f"{out} holds a learned mask or its checkpoints. Choose a new or empty --out.")
    return [f"model/{name}" for name in earlier_export(out / "model")]
