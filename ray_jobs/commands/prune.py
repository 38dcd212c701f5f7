"""`maskllm prune`: a one-shot mask, and the model with it applied."""

import shlex
from dataclasses import replace

import torch

from maskllm import budget, models
from maskllm.config import Config
from maskllm.config.prune import METHODS
from maskllm.data import open_splits, require_segments
from maskllm.errors import UserError
from maskllm.exports.write import card_for, check_output, export_model
from maskllm.layers import prunable_layers
from maskllm.masks import MASK_FILE, load_mask
from maskllm.storage import Location
from ray_jobs.commands import Result
from ray_jobs.dispatch import dispatch


def main(config: Config) -> Result:
    result = dispatch(_prune, config)
    if not (Location(config.out) / MASK_FILE).exists():
        raise UserError(
            f"The result is in {config.out} on the worker alone: this node does not see it. Give an --out on "
            "shared storage, or an s3:// or gs:// URL."
        )
    return result


def _prune(config: Config) -> Result:
    out = Location(config.out)
    _require_output(out, config.model)
    device, hf_config = models.pick_device(config), models.load_config(config)
    models.require_dense(hf_config)
    seq_len = models.window_length(hf_config, config.seq_len)
    shapes = models.empty_model(hf_config, config.trust_remote_code)
    windows = budget.windows_needed(shapes, config, bool(config.data), "--data")
    tokenizer = models.load_tokenizer(config)
    splits = open_splits(config, tokenizer, seq_len, enough=windows * seq_len) if windows else None

    # --dtype is for computing only: the weights that are saved never pass through it.
    model = models.load_model(replace(config, dtype="auto"))
    if splits:
        require_segments(model, splits.train)
    pruned = budget.prune(model, splits, config, device, getattr(torch, config.dtype, None))
    mask = replace(pruned.mask, model=config.model)

    (out / "model").delete()  # an earlier model must not sit beside this mask if the export fails
    with (out / MASK_FILE).writing_file() as path:
        mask.save(path)
    card = card_for(mask, "hf", data=config.data if splits else ())
    with (out / "model").writing_folder() as folder:
        export_model(model, tokenizer, mask, folder, card=card)

    layers = prunable_layers(model)
    weights = sum(layer.weight.numel() for layer in layers)
    removed = sum(entry.size - entry.kept() for entry in mask.entries.values())
    data = {
        "method": mask.method,
        "pattern": str(mask.pattern or "unstructured"),
        "weights_changed": mask.weights_changed,
        "layers": len(mask.names),
        "dense_layers": [layer.name for layer in layers if layer.name not in mask],
        "sparsity": removed / weights,
        "mask": str(out / MASK_FILE),
        "model": str(out / "model"),
        "notes": pruned.notes,
    }
    lines = [
        f"Pruned {data['layers']} of {len(layers)} layers ({data['pattern']}, {mask.method}"
        f"{' with its weight update' * mask.weights_changed}): {removed / weights:.1%} of the blocks' "
        f"{weights:,} weights are removed.",
        *pruned.notes,
        f"Mask:  {data['mask']}",
        f"Model: {data['model']}",
        f"Next:  maskllm eval --model {shlex.quote(str(out / 'model'))} --data HELD_OUT_TEXT",
    ]
    return Result(data, "\n".join(lines))


def _require_output(out: Location, model: str) -> None:
    """Only an earlier `prune` may be replaced. A learned mask has the same name, and cost far more."""
    out.require_output(MASK_FILE)
    learned = (out / MASK_FILE).exists() and load_mask(str(out / MASK_FILE)).method not in METHODS
    if learned or (out / "checkpoints").exists():
        raise UserError(f"{out} holds a learned mask or its checkpoints. Choose a new or empty --out.")
    source, target = Location(model), out / "model"
    if source.is_local and target.is_local:
        source, target = Location(source.fetch().resolve()), Location(target.fetch().resolve())
    if source == target:
        raise UserError(f"Writing to {out} would replace --model itself. Choose another --out.")
    if target.is_local:
        check_output(target.fetch())
