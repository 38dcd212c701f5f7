"""A mask: one bit for each weight of the pruned layers, and enough of its model to refuse another."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch

from maskllm.errors import UserError
from maskllm.layers import Layer, prunable_layers
from maskllm.patterns import Pattern

PROBE_SIZE = 128
# Above what rounding to bfloat16 can do (2**-8), below what fine-tuning does.
PROBE_TOLERANCE = 0.005


@dataclass(frozen=True, eq=False)
class LayerMask:
    """The mask of one parameter."""

    bits: npt.NDArray[np.uint8]  # row-major in the parameter's shape, first weight in the highest bit
    shape: tuple[int, ...]  # flat when an .npz was read without its model
    transposed: bool = False
    probe: npt.NDArray[np.float32] | None = None  # the weights at `probe_places`, where they are known

    @classmethod
    def of(
        cls, keep: torch.Tensor, transposed: bool = False, weight: torch.Tensor | None = None
    ) -> LayerMask:
        bits = np.packbits(keep.detach().bool().cpu().numpy(), axis=None)
        # A tensor-parallel shard says nothing about the whole weight.
        probe = _probe(weight) if weight is not None and weight.shape == keep.shape else None
        return cls(bits, tuple(keep.shape), transposed, probe)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def keep(self) -> torch.Tensor:
        return torch.from_numpy(np.unpackbits(self.bits, count=self.size).view(np.bool_)).view(self.shape)

    def inputs_last(self) -> torch.Tensor:
        return self.keep().mT if self.transposed else self.keep()

    def kept(self) -> int:
        return int(np.count_nonzero(np.unpackbits(self.bits, count=self.size)))

    def belongs_to(self, weight: torch.Tensor) -> bool:
        """Whether `weight` is the probed one, in any float type, before or after masking."""
        found = _probe(weight)
        if self.probe is None or found is None:
            return True
        places = probe_places(self.size)
        kept = (self.bits[places // 8] >> (7 - places % 8)) & 1
        known = (kept == 1) & (self.probe != 0)  # a zero may be the work of an earlier mask
        error = np.linalg.norm((found - self.probe)[known])
        return bool(error <= PROBE_TOLERANCE * np.linalg.norm(self.probe[known]) + 1e-6)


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
        """Refuse `model` unless masking it gives the very model that this mask was made as."""
        self.layers(model)
        if self.weights_changed and self.first_foreign_layer(model):
            raise UserError(
                f"This mask ({self.method}) was made together with changed weights, which this model does "
                "not have, and it does not stand alone. Use the pruned model that it came with (a run's "
                "model/ folder) as --model."
            )

    @torch.no_grad()
    def apply(self, model: torch.nn.Module) -> None:
        """Zero the pruned weights of `model` in place. Kept weights keep every bit."""
        self.require_applicable(model)
        for layer in self._layers_by_shape(model):
            layer.weight.masked_fill_(~self[layer.name].to(layer.weight.device), 0)

    def bound_to(self, model: torch.nn.Module, weights_changed: bool = False) -> Mask:
        """The same bits, tied to the weights that `model` holds now. Only names and shapes must fit."""
        entries = {
            x.name: replace(self.entries[x.name], transposed=x.transposed, probe=_probe(x.weight))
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

    def save(self, path: str | Path) -> None:
        """Write `mask.safetensors`, atomically."""
        from maskllm.masks.native import write_native  # that module builds masks, so it imports this one

        write_native(self, Path(path))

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


def probe_places(size: int) -> npt.NDArray[np.int64]:
    """Flat positions spread over a tensor. The file format depends on them: never change them."""
    return np.arange(1, PROBE_SIZE + 1, dtype=np.int64) * 2_654_435_761 % size


def _probe(weight: torch.Tensor) -> npt.NDArray[np.float32] | None:
    if weight.is_meta:
        return None
    places = torch.from_numpy(probe_places(weight.numel())).to(weight.device)
    return weight.detach().take(places).float().cpu().numpy()
