"""A model's mask: which weights each layer keeps, and which model the mask was made for."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.masks.layer_mask import LayerMask, group_counts, probe_of
from maskllm.masks.mask_file import write_mask_file
from maskllm.model.layers import Layer, bare_name, prunable_layers
from maskllm.model.origin import shareable_name
from maskllm.model.patterns import Pattern
from maskllm.model.placement import change_weight, goes_by_blocks


@dataclass(eq=False)
class Mask:
    """Which weights of a model are kept. A parameter that it does not name stays dense.

    `pattern` is None for unstructured sparsity. `weights_changed` says that the kept weights were adjusted
    along with the mask, so that the mask on the original weights is not the pruned model.
    """

    pattern: Pattern | None
    method: str
    model: str
    weights_changed: bool = False
    entries: dict[str, LayerMask] = field(default_factory=dict, repr=False)

    def add(self, layer: Layer, keep: torch.Tensor, weight: torch.Tensor | None = None) -> None:
        """Record `keep`, in the parameter's shape, for `layer`.

        The mask is tied to `weight` (by default what the layer holds now), whose kept entries must be final.
        """
        if self.pattern is not None and not self.pattern.holds(layer.inputs_last(keep.bool())):
            raise ValueError(f"The mask of {layer.name} is not {self.pattern} along its inputs.")
        weight = layer.weight if weight is None else weight
        self.entries[layer.name] = LayerMask.of(keep, layer.transposed, weight)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.entries[name].keep()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    @property
    def names(self) -> list[str]:
        return list(self.entries)

    def named_for(self, model: torch.nn.Module) -> Self:
        """With `model`'s names. They differ between a vision-language model and the text model inside it."""
        names = {bare_name(layer.name): layer.name for layer in prunable_layers(model)}
        return replace(self, entries={names.get(bare_name(k), k): entry for k, entry in self.entries.items()})

    def layers(self, model: torch.nn.Module) -> list[Layer]:
        """The layers of `model` that this mask covers. A mask of another model is refused."""
        layers = self._layers_by_shape(model)
        # A mask that came with changed weights is still a good prior for the original ones.
        if not self.weights_changed and (name := self.first_foreign_layer(model)):
            raise UserError(
                f"The mask was made for {self.model}, and this model has other weights in {name}. Use that "
                "model. To carry the mask over on purpose (to a fine-tune, say), write it out with "
                "`maskllm export --format npz`: that file is not tied to any weights."
            )
        return layers

    def first_foreign_layer(self, model: torch.nn.Module) -> str | None:
        """The first layer whose weights are not those that the mask was made with."""
        layers = self._layers_by_shape(model)
        return next((x.name for x in layers if not self.entries[x.name].belongs_to(x.weight)), None)

    def require_applicable(self, model: torch.nn.Module) -> None:
        """Refuse `model` unless it has the weights that this mask was made with."""
        self.layers(model)
        if self.weights_changed and self.first_foreign_layer(model):
            raise UserError(
                f"This mask ({self.method}) was made together with changed weights, which this model does "
                "not have, so it does not stand alone. Use the pruned model that it came with (a run's "
                "model/ folder) as --model."
            )

    @torch.no_grad()
    def apply(self, model: torch.nn.Module) -> None:
        """Zero the pruned weights of `model` in place. Kept weights keep every bit."""
        mask = self.named_for(model)
        if not goes_by_blocks(model):  # whose changed weights exist only while they are used
            mask.require_applicable(model)
        for layer in mask._layers_by_shape(model):
            change_weight(layer.weight, partial(mask._zero_pruned, layer.name))

    def _zero_pruned(self, name: str, weight: torch.Tensor) -> None:
        weight.masked_fill_(~self.entries[name].keep(weight.device), 0)

    def bound_to(self, model: torch.nn.Module, weights_changed: bool = False) -> Self:
        """The same bits, tied to the weights that `model` holds now. Only names and shapes must fit."""
        entries = {
            x.name: replace(self.entries[x.name], transposed=x.transposed, probe=probe_of(x.weight))
            for x in self._layers_by_shape(model)
        }
        return replace(self, weights_changed=weights_changed, entries=entries)

    def fingerprint(self) -> str:
        """A hash of the names and bits alone: the same for one mask in every file format."""
        digest = hashlib.sha256()
        for name in sorted(self.entries):
            bits = self.entries[name].bits
            digest.update(f"{name}\0{bits.size}\0".encode())
            digest.update(bits.data)
        return digest.hexdigest()[:16]

    def save(self, path: str | Path | Location) -> None:
        """Write `mask.safetensors`, atomically."""
        facts = {
            "method": self.method,
            "model": shareable_name(self.model),
            "weights_changed": self.weights_changed,
        }
        write_mask_file(Location(path), self.entries, self.pattern, facts)

    def _layers_by_shape(self, model: torch.nn.Module) -> list[Layer]:
        layers = {layer.name: layer for layer in prunable_layers(model)}
        for name, entry in self.entries.items():
            shape = tuple(self.layer_named(name, layers).weight.shape)
            if shape != entry.shape:
                raise self.another_model(f"{name} is {list(entry.shape)} in the mask but {list(shape)} here")
        return [layer for name, layer in layers.items() if name in self.entries]

    def layer_named(self, name: str, layers: dict[str, Layer]) -> Layer:
        if name not in layers:
            raise self.another_model(
                f"this one has no prunable layer {name} (embeddings, routers and the head stay dense)"
            )
        return layers[name]

    def another_model(self, reason: str) -> UserError:
        return UserError(
            f"The mask belongs to another model ({self.model}): {reason}. Use the model that it was made for."
        )


def compared_group(a: Mask, b: Mask) -> int:
    """The size of the groups in which two masks are compared: single weights unless both share one."""
    return a.pattern.group if a.pattern and b.pattern and a.pattern.group == b.pattern.group else 1


def difference(a: Mask, b: Mask) -> dict[str, float]:
    """For each layer, the share of groups that differ. A layer that a mask lacks counts as all ones."""
    if not set(a.names) & set(b.names):
        raise UserError("The two masks have no layer in common. Compare masks of the same model.")
    group, shares = compared_group(a, b), {}
    for name in dict.fromkeys(a.names + b.names):
        # An .npz that was read without its model is flat, and takes the other mask's shape.
        first, *other = sorted((m.entries[name] for m in (a, b) if name in m), key=lambda e: -len(e.shape))
        bits = ~first.bits
        for second in other:
            if second.bits.size != first.bits.size or second.shape not in (first.shape, (second.size,)):
                raise UserError(
                    f"{name} is {list(first.shape)} in one mask and {list(second.shape)} in the other. "
                    "Compare masks of the same model."
                )
            bits = first.bits ^ second.bits
        counts = group_counts(LayerMask(bits, first.shape, first.transposed).inputs_last(), group)
        shares[name] = int(counts.count_nonzero()) / counts.numel()
    return shares
