"""What the readers of other tools' files share. Those files record neither a pattern nor a model."""

from dataclasses import replace
from pathlib import Path

import torch

from maskllm.errors import UserError
from maskllm.masks.layer_mask import LayerMask, infer_pattern
from maskllm.masks.mask import Mask
from maskllm.model.layers import prunable_layers

SUFFIX = ".mask"
MIN_ZEROS = 0.05  # a dense layer has a few weights that are exactly zero, but far fewer than this share


def binary(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A stored mask of any type as bool."""
    keep = tensor != 0
    if (keep & (tensor != 1)).any():
        raise UserError(
            f"{name} has values other than 0 and 1, as a soft mask does. Give the final, hard mask."
        )
    return keep


def nonzero_if_pruned(weight: torch.Tensor) -> torch.Tensor:
    """Where a sparse layer keeps its weights. All ones for a dense layer, whatever zeros it has by chance."""
    keep = weight != 0
    return keep if keep.count_nonzero() <= (1 - MIN_ZEROS) * keep.numel() else keep.fill_(True)


class Assembler:
    """Collects layers from a file, and checks each against the model where there is one."""

    def __init__(self, source: Path, model: torch.nn.Module | None) -> None:
        self.source, self.model = source, model
        self.layers = None if model is None else {layer.name: layer for layer in prunable_layers(model)}
        self.mask = Mask(None, f"imported from {source.name}", "not recorded")

    def add(self, name: str, entry: LayerMask) -> None:
        if name in self.mask or not name.isprintable():
            raise ValueError(f"{name!r} is repeated, or is no layer's name")
        if entry.kept() == entry.size:
            return
        if self.layers is not None:
            entry = replace(entry, transposed=self.mask.layer_named(name, self.layers).transposed)
        self.mask.entries[name] = entry

    def finish(self) -> Mask:
        mask = self.mask
        if not mask.entries:
            raise UserError(f"{self.source} prunes no layer. Give the mask of a pruned model.")
        if self.model is not None:
            # Only a file that holds weights as well can differ from the model's.
            mask.weights_changed = mask.first_foreign_layer(self.model) is not None
            mask.model = getattr(self.model, "name_or_path", "") or mask.model
        mask.pattern = infer_pattern(mask.entries.values())
        return mask
