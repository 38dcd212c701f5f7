"""Mask learning as an optimizer: it owns W and the logits, and the model sees only W * mask."""

from typing import Any

import torch
from torch import Tensor

from maskllm.kernels.mask_step import kernels_for, twin
from maskllm.kernels.mask_step.state import Adam, MaskState, Sampling
from maskllm.learning.recipes import Recipe, Schedule
from maskllm.learning.start import Start, set_logits
from maskllm.learning.weight_updates import WeightUpdates, clipping
from maskllm.learning.weights import FlatWeights


class SparseOptimizer(torch.optim.Optimizer):
    """A step is `draw`, backward passes and `collect`, for one or more rounds, and then `step`."""

    description: str

    def __init__(self, flat: FlatWeights, recipe: Recipe, update_weights: bool) -> None:
        super().__init__([weight.parameter for weight in flat.weights], {})
        self.flat, self.recipe = flat, recipe
        self.updates = WeightUpdates(flat) if update_weights else None
        self.values = self.updates.values if self.updates else flat.owned(flat.frozen)
        self.norm = torch.zeros((), device=flat.frozen.device)  # of the last gradient
        self.begin(0, 1)

    def begin(self, step: int, steps: int) -> None:
        self.steps_done, self.schedule = step, Schedule.at(self.recipe, step / steps)

    def start_from(self, start: Start) -> None:
        """Lean towards the prior's choices."""

    def draw(self, round_: int) -> None:
        """Write a new W * mask into the model."""
        raise NotImplementedError

    def collect(self, round_: int) -> None:
        """Take in the gradient of the mask that was drawn last."""
        raise NotImplementedError

    def step(self, closure: Any = None) -> Any:
        self.norm.zero_()
        if self.updates:
            rate = self.recipe.weight_learning_rate * self.schedule.rate_factor
            self.norm += self.updates.step(self.steps_done + 1, rate)

    def choices(self, tile_stride: int = 1) -> Tensor:
        """The owned groups' hard mask, as rows of the pattern table; of every so many tiles, if asked."""
        raise NotImplementedError

    def logit_sums(self, tile_stride: int, real: Tensor) -> Tensor | None:
        """See `twin.logit_sums`. None where there are no logits."""
        return None

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must hold. Each has a row for each owned group."""
        return self.updates.tensors() if self.updates else {}


class MaskOptimizer(SparseOptimizer):
    def __init__(
        self, flat: FlatWeights, recipe: Recipe, update_weights: bool, seed: int, rounds: int
    ) -> None:
        super().__init__(flat, recipe, update_weights)
        self.seed, self.rounds, self._shares = seed, rounds, flat.norm_shares()
        self.masks = _new_state(flat, self.values, recipe, rounds)
        self.kernels = kernels_for(self.masks)
        self.description = self.kernels.NAME

    def start_from(self, start: Start) -> None:
        set_logits(self.masks, self.flat, self.recipe, self.seed, start)

    def draw(self, round_: int) -> None:
        self.kernels.sample(self.masks, self._sampling(round_))
        self.flat.ranks.data.share(self.flat.masked)

    def collect(self, round_: int) -> None:
        if self.updates:
            self.updates.collect_through_mask()
        regularizer = self.schedule.regularizer / self.rounds
        self.kernels.pull_back(self.masks, self._sampling(round_), regularizer, add=round_ > 0)

    def step(self, closure: Any = None) -> Any:
        super().step()
        norm, clip = clipping(self.masks.squares, self._shares, self.flat.ranks)
        rate = self.recipe.learning_rate * self.schedule.rate_factor
        adam = Adam(self.seed, self.steps_done + 1, rate, self.recipe.eps, clip, self.recipe.momentum)
        self.kernels.update(self.masks, adam)
        self.norm += norm

    def choices(self, tile_stride: int = 1) -> Tensor:
        return twin.choices(self.masks, tile_stride)

    def logit_sums(self, tile_stride: int, real: Tensor) -> Tensor | None:
        return twin.logit_sums(self.masks, self.schedule.scale / self.schedule.temperature, tile_stride, real)

    def tensors(self) -> dict[str, Tensor]:
        names = ("logits", "second_moment") + (() if self.masks.momentum is None else ("momentum",))
        return super().tensors() | {name: getattr(self.masks, name) for name in names}

    def _sampling(self, round_: int) -> Sampling:
        draw, now = self.steps_done * self.rounds + round_, self.schedule
        return Sampling(self.seed, draw, now.scale, now.temperature, self.recipe.noise, self.recipe.hard)


def _new_state(flat: FlatWeights, values: Tensor, recipe: Recipe, rounds: int) -> MaskState:
    def zeros(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(len(values), width, dtype=dtype, device=values.device)

    lean, full = recipe.state == "lean", recipe.state == "full"
    width = len(flat.pattern.table()) if full else flat.pattern.group
    tiles, gradient = flat.layout.tiles().to(values.device), flat.owned(flat.gradient)
    return MaskState(
        pattern=flat.pattern,
        tiles=tiles,
        weights=values,
        masked=flat.owned(flat.masked),
        gradient=gradient,
        logits=zeros(width, torch.int16 if lean else torch.float32),
        # With a logit for each weight and one round, the logits' gradient fits where the weights' was.
        logit_gradient=gradient if lean and rounds == 1 else zeros(width),
        squares=torch.zeros(len(tiles), device=values.device),
        second_moment=zeros(width if full else 1, torch.bfloat16 if lean else torch.float32),
        momentum=zeros(width, torch.int8 if lean else torch.float32) if full or recipe.momentum else None,
        per_pattern=full,
    )
