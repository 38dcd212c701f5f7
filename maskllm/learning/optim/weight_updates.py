"""Training weights: float32 copies of the owned ones, under Adam."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from maskllm.kernels.mask_step import kernels_for
from maskllm.kernels.mask_step.state import TILE, Adam, WeightState
from maskllm.learning.parallel.flat_weights import FlatWeights

MOMENTUM, EPS = 0.9, 1e-8
MOST_SPEED = 2  # times the rate, for the weights of an input that is nearly silent


class WeightUpdates:
    """On a GPU this takes 8 bytes a weight: the copy, and two moments in bfloat16."""

    def __init__(self, flat: FlatWeights, gradient: Tensor) -> None:
        self.flat, self.kernels = flat, kernels_for(gradient.device, flat.pattern)
        frozen = flat.owned(flat.frozen)
        # Each layer's rate follows the size of its weights, which differs tenfold between models.
        squares = torch.stack(
            [view.to(torch.float32, copy=True).square_().sum() for view in flat.views(flat.frozen)]
        )
        whole = torch.tensor([weight.shard.whole for weight in flat.weights], device=squares.device)
        totals = torch.where(whole, squares, flat.ranks.tensor.sum(squares.clone())).tolist()
        self._sizes = {
            w.layer.name: (s / w.shape.numel()) ** 0.5 for w, s in zip(flat.weights, totals, strict=True)
        }
        self.state = WeightState(
            weights=frozen.to(torch.float32, copy=True),  # `frozen` stays the teacher
            gradient=gradient,
            squares=torch.zeros(len(frozen) // TILE, device=frozen.device),
            momentum=torch.zeros_like(frozen),
            second_moment=torch.zeros_like(frozen),
            **self._rate_table({name: torch.full((1, 1, 1), size) for name, size in self._sizes.items()}),
        )

    def scale_by_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        """Divide each weight's rate by the size of its input, or a few huge inputs would cap it for all."""
        rates = {}
        for shard in self.flat.layout.shards:
            norms = inputs[shard.name]
            usual = norms.where(norms > 0, math.nan).nanmedian(-1, keepdim=True).values
            speeds = (usual / norms).nan_to_num_(1).clamp_(max=MOST_SPEED)
            # In bfloat16, since runs that are resumed had their rates so.
            whole = speeds.bfloat16().mul_(self._sizes[shard.name])
            groups = whole.view(-1, shard.full_width, self.flat.pattern.group)
            if len(groups) > 1:  # experts, of which a worker may hold a part
                each = shard.full_rows // len(groups)
                groups = groups.narrow(0, shard.first_row // each, shard.rows // each)
            rates[shard.name] = groups.narrow(1, shard.first_column, shard.width)
        self.state = replace(self.state, **self._rate_table(rates))

    def scale_by_rows(self) -> None:
        """Give each row a rate that follows its own size: the embeddings of tokens differ much in length."""
        rates = {}
        for weight, view in zip(self.flat.weights, self.flat.views(self.flat.frozen), strict=True):
            lengths = torch.linalg.vector_norm(view, dim=-1, dtype=torch.float32).cpu()
            rates[weight.layer.name] = lengths.view(-1, 1, 1) / math.sqrt(view.shape[-1])
        self.state = replace(self.state, **self._rate_table(rates))

    def measure_gradient(self) -> None:
        """Fill in `squares`, for a gradient that no kernel has written."""
        tiled = self.state.gradient.view(len(self.state.squares), -1)
        self.state.squares.copy_(torch.linalg.vector_norm(tiled, dim=1, dtype=torch.float32).square())

    def step(self, step: int, rate: float, clip: Tensor) -> None:
        self.kernels.update_weights(self.state, Adam(0, step, rate, EPS, clip, MOMENTUM, weight_decay=0))

    def tensors(self) -> dict[str, Tensor]:
        state = self.state
        moments = {"weight_momentum": state.momentum, "weight_second_moment": state.second_moment}
        return {"weights": state.weights, **moments}

    def _rate_table(self, rates: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From each shard's rates as [matrices or rows, groups of a row, M]. An axis of 1 is shared."""
        layout, group = self.flat.layout, self.flat.pattern.group
        table, rows, start = [torch.zeros(1, group)], [], 1  # never empty, even for a worker with no piece
        for piece in layout.pieces:
            runs, length, _ = rates[piece.shard.name].shape
            table.append(rates[piece.shard.name].float().expand(runs, length, group).flatten(0, 1))
            rows.append([start, piece.first, piece.shard.groups // runs, length])
            start += runs * length
        device = self.flat.frozen.device
        return {"rates": torch.cat(table).to(device), "tiles": layout.tile_table(rows, 4).to(device)}
