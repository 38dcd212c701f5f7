"""The pruned weights of one worker, as flat buffers that the model's parameters are views of."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskllm.kernels.mask_step.reference import best_pattern
from maskllm.learning.parallel.layout import Layout, Piece, Shard, assemble
from maskllm.learning.parallel.ranks import Ranks
from maskllm.masks import Mask
from maskllm.model.layers import Layer
from maskllm.model.patterns import Pattern

# Groups at a time: so few that temporaries fit a GPU that is full, or stay in a CPU's cache.
GPU_CHUNK, CPU_CHUNK = 1 << 22, 1 << 16


@dataclass(frozen=True)
class ModelWeight:
    layer: Layer
    parameter: nn.Parameter  # tensor parallelism replaces the layer's module, and shrinks this in place
    original: Tensor  # the whole weight as it was loaded: in host memory, and as a rule mapped from its file
    shard: Shard

    @classmethod
    def whole(cls, layer: Layer, pattern: Pattern) -> "ModelWeight":
        rows, width = layer.weight.numel() // layer.inputs, layer.inputs // pattern.group
        return cls(layer, layer.weight, layer.weight.data.cpu(), Shard(layer.name, rows, width, rows, width))

    @property
    def shape(self) -> torch.Size:
        return self.original.shape

    def shaped(self, groups: Tensor, shape: torch.Size) -> Tensor:
        """View [groups, M] as a parameter of this shape."""
        inputs_last = (*shape[:-2], shape[-1], shape[-2]) if self.layer.transposed else shape
        return self.layer.inputs_last(groups.view(inputs_last))


class FlatWeights:
    """`frozen` is W, `masked` is W * mask, and `gradient` is by `masked`. Each is [groups, M]."""

    def __init__(
        self,
        weights: Sequence[ModelWeight],
        pattern: Pattern,
        ranks: Ranks,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.weights, self.pattern, self.ranks = list(weights), pattern, ranks
        self.chunk = GPU_CHUNK if device.type == "cuda" else CPU_CHUNK
        self._layers = {weight.layer.name: weight.layer for weight in weights}
        self.layout = Layout([weight.shard for weight in weights], ranks.data)
        self.frozen = torch.zeros(self.layout.groups, pattern.group, device=device, dtype=dtype)
        for weight, view in zip(weights, self.views(self.frozen), strict=True):
            weight.parameter.data = view.copy_(weight.parameter.data)
        torch.cuda.empty_cache()  # the parameters' old memory, in pieces too small for the next buffers
        self.masked, self.gradient = self.frozen.clone(), torch.zeros_like(self.frozen)
        for weight, view in zip(weights, self.views(self.masked), strict=True):
            weight.parameter.data = view
        self._gradients = self.views(self.gradient)
        self.zero_grad()

    def views(self, flat: Tensor) -> list[Tensor]:
        return [
            weight.shaped(flat[start : start + weight.shard.groups], weight.parameter.shape)
            for weight, start in zip(self.weights, self.layout.starts, strict=True)
        ]

    def zero_grad(self) -> None:
        self.gradient.zero_()
        for weight, view in zip(self.weights, self._gradients, strict=True):
            weight.parameter.grad = view  # DeepSpeed drops them after each step

    def owned(self, flat: Tensor) -> Tensor:
        return flat[self.layout.owned]

    def chunks(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(tensor.split(self.chunk) for tensor in tensors), strict=True)

    def write(self, values: Tensor, choices: Tensor) -> None:
        """Make the model `values` under a hard mask. Both cover the owned groups."""
        table = self.pattern.table().to(self.masked.device)
        for out, part, chosen in self.chunks(self.owned(self.masked), values, choices):
            out.copy_(part * table[chosen.to(table.device).int()])
        self.ranks.data.share(self.masked)

    def choices_of(self, mask: Mask) -> Tensor:
        """A mask's nearest pattern in each owned group, on the CPU. Of equally near ones, the heaviest."""
        table, frozen = self.pattern.table().to(self.frozen.device, torch.float32), self.owned(self.frozen)
        choices = torch.zeros(len(frozen), dtype=torch.uint8)
        for piece in self.layout.pieces:
            keep = self.groups_of(piece, mask[piece.shard.name])
            for out, kept, values in self.chunks(choices[piece.span], keep, frozen[piece.span]):
                size = values.abs().float()
                out.copy_(best_pattern(table @ (kept.to(size.device) + size / (1 + size) / 2).T))
        return choices

    def replace_kept(self, values: Tensor, choices: Tensor, weights: Mapping[str, Tensor]) -> None:
        """Set the kept `values` to those of whole `weights`. The pruned ones stay, since they may return."""
        table = self.pattern.table()
        for piece in self.layout.pieces:
            mine, new = values[piece.span], self.groups_of(piece, weights[piece.shard.name])
            mine.copy_(new.to(mine).where(table[choices[piece.span].int()].to(mine.device), mine))

    def gather(self, owned: Tensor) -> Iterator[tuple[ModelWeight, Tensor]]:
        """On the first worker, each whole weight's rows of a tensor that is spread like the state."""
        pieces = {piece.shard.name: piece for piece in self.layout.pieces}
        for weight in self.weights:
            piece = pieces.get(weight.layer.name)
            # The clone is what keeps a slice from being sent with all of its storage.
            parts = self.ranks.host.gather([(piece, owned[piece.span].cpu().clone())] if piece else [])
            if parts:
                yield weight, assemble(part for worker in parts for part in worker)

    def norm_shares(self) -> Tensor:
        """For each owned tile, 1 or 0: a weight that tensor parallelism left whole counts once in a norm."""
        counted = [not piece.shard.whole or self.ranks.tensor.rank == 0 for piece in self.layout.pieces]
        return self.layout.tile_table([[share, 0] for share in counted], 2)[:, 0].to(self.frozen.device)

    def groups_of(self, piece: Piece, whole: Tensor) -> Tensor:
        """A piece's groups of a tensor that has the shape of the whole weight."""
        return piece.of(self._layers[piece.shard.name].inputs_last(whole).reshape(-1, self.pattern.group))
