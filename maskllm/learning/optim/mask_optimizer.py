"""Mask learning as an optimizer: it owns W and the logits, and the model sees only W * mask."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from maskllm.kernels.mask_step import kernels_for, reference
from maskllm.kernels.mask_step.state import Adam, MaskDraw, MaskState
from maskllm.learning.optim.initial_logits import StartingPoint, set_logits
from maskllm.learning.optim.weight_updates import WeightUpdates
from maskllm.learning.parallel.flat_weights import FlatWeights
from maskllm.learning.recipes import Recipe, Schedule


class FlatOptimizer(torch.optim.Optimizer):
    """A step is `draw`, backward passes and `collect`, for one or more rounds, and then `step`."""

    def __init__(
        self, flat: FlatWeights, recipe: Recipe, weight_rate: float, weight_gradient: Tensor | None = None
    ) -> None:
        """With a `weight_rate` of 0 the weights are frozen."""
        super().__init__([weight.parameter for weight in flat.weights], {})
        self.flat, self.recipe, self._norm_shares = flat, recipe, flat.norm_shares()
        # W * mask has served once the backward pass is over, so W's gradient can take its place.
        gradient = flat.owned(flat.masked) if weight_gradient is None else weight_gradient
        self.updates, self._weight_rate = WeightUpdates(flat, gradient) if weight_rate else None, weight_rate
        self.values = self.updates.state.weights if self.updates else flat.owned(flat.frozen)
        self.norm = torch.zeros((), device=flat.frozen.device)  # of the last gradient
        self.begin(0, 1)

    def begin(self, step: int, steps: int) -> None:
        self.steps_done, self.schedule = step, Schedule.at(self.recipe, step / steps)

    def start_from(self, start: StartingPoint) -> None:
        """Set the state of step 0."""

    def draw(self, round_: int) -> None:
        """Write a new W * mask into the model."""
        raise NotImplementedError

    def collect(self, round_: int) -> None:
        """Take in the gradient of the mask that was drawn last."""
        raise NotImplementedError

    def step(self, closure: Any = None) -> Any:
        self.norm.zero_()
        if self.updates:
            rate = self._weight_rate * self.schedule.rate_factor
            self.updates.step(self.steps_done + 1, rate, self.clip_factor(self.updates.state.squares))

    def clip_factor(self, squares: Tensor) -> Tensor:
        """The factor that caps a gradient's norm over all workers at 1, from its tiles' sums of squares."""
        norm = (
            self.flat.ranks.world.sum((squares * self._norm_shares).sum(dtype=torch.float64)).sqrt().float()
        )
        self.norm += norm
        return norm.reciprocal().clamp(max=1)

    def choices(self, tile_stride: int = 1) -> Tensor:
        """The owned groups' hard mask, as rows of the pattern table; of every so many tiles, if asked."""
        raise NotImplementedError

    def logit_sums(self, tile_stride: int, real: Tensor) -> Tensor | None:
        """See `reference.logit_sums`. None where there are no logits."""
        return None

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must hold. Each has a row for each owned group."""
        return self.updates.tensors() if self.updates else {}


class MaskOptimizer(FlatOptimizer):
    def __init__(self, flat: FlatWeights, recipe: Recipe, weight_rate: float, seed: int, rounds: int) -> None:
        summed = None
        if weight_rate and rounds > 1:
            summed = torch.zeros_like(flat.owned(flat.masked), dtype=torch.float32)
        super().__init__(flat, recipe, weight_rate, summed)
        self.seed, self.rounds = seed, rounds
        self.masks = _new_state(flat, self.values, recipe, rounds)
        if self.updates:
            state = self.updates.state
            self.masks = replace(self.masks, weight_gradient=state.gradient, weight_squares=state.squares)
        self.kernels = kernels_for(self.values.device, flat.pattern)

    def start_from(self, start: StartingPoint) -> None:
        set_logits(self.masks, self.flat, self.recipe, self.seed, start)

    def draw(self, round_: int) -> None:
        self.kernels.sample(self.masks, self._mask_draw(round_))
        self.flat.ranks.data.share(self.flat.masked)

    def collect(self, round_: int) -> None:
        regularizer = self.schedule.regularizer / self.rounds
        self.kernels.pull_back(self.masks, self._mask_draw(round_), regularizer, add=round_ > 0)

    def step(self, closure: Any = None) -> Any:
        super().step()
        clip = self.clip_factor(self.masks.squares)
        rate = self.recipe.learning_rate * self.schedule.rate_factor
        adam = Adam(self.seed, self.steps_done + 1, rate, self.recipe.eps, clip, self.recipe.momentum)
        self.kernels.update(self.masks, adam)

    def choices(self, tile_stride: int = 1) -> Tensor:
        return reference.choices(self.masks, tile_stride)

    def logit_sums(self, tile_stride: int, real: Tensor) -> Tensor | None:
        sharpness = self.schedule.scale / self.schedule.temperature
        return reference.logit_sums(self.masks, sharpness, tile_stride, real)

    def tensors(self) -> dict[str, Tensor]:
        names = ("logits", "second_moment") + (() if self.masks.momentum is None else ("momentum",))
        return super().tensors() | {name: getattr(self.masks, name) for name in names}

    def _mask_draw(self, round_: int) -> MaskDraw:
        draw, now = self.steps_done * self.rounds + round_, self.schedule
        return MaskDraw(self.seed, draw, now.scale, now.temperature, self.recipe.noise, self.recipe.hard)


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
