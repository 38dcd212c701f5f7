"""Two ways to train the weights with no logits, to compare mask learning with."""

import torch
from torch import Tensor

from maskllm.kernels.mask_step.reference import best_pattern
from maskllm.kernels.mask_step.state import every_tile
from maskllm.learning.optim.initial_logits import StartingPoint
from maskllm.learning.optim.mask_optimizer import FlatOptimizer
from maskllm.learning.parallel.flat_weights import FlatWeights
from maskllm.learning.recipes import Recipe

DECAY = 2e-4  # pulls SR-STE's pruned weights towards zero, so that its mask settles


class _HardMaskOptimizer(FlatOptimizer):
    def __init__(self, flat: FlatWeights, recipe: Recipe) -> None:
        super().__init__(flat, recipe, recipe.weight_learning_rate)
        self._choices = torch.zeros(len(self.values), dtype=torch.uint8, device=self.values.device)

    def draw(self, round_: int) -> None:
        self.flat.write(self.values, self._choices.copy_(self.choices()))

    def collect(self, round_: int) -> None:
        assert self.updates is not None
        table = self.flat.pattern.table().to(self.values.device)
        gradients = self.updates.state.gradient, self.flat.owned(self.flat.gradient)
        for out, gradient, values, chosen in self.flat.chunks(*gradients, self.values, self._choices):
            out.copy_(self.weight_gradient(gradient, values, table[chosen.int()]))
        self.updates.measure_gradient()

    def weight_gradient(self, gradient: Tensor, values: Tensor, kept: Tensor) -> Tensor:
        raise NotImplementedError


class FixedMaskOptimizer(_HardMaskOptimizer):
    """The mask stays the prior."""

    def start_from(self, start: StartingPoint) -> None:
        self._choices.copy_(start.prior)

    def weight_gradient(self, gradient: Tensor, values: Tensor, kept: Tensor) -> Tensor:
        return gradient * (kept & (values != 0))  # a weight that is zero stays so

    def choices(self, tile_stride: int = 1) -> Tensor:
        return every_tile(self._choices, tile_stride)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"choices": self._choices}


class SrSteOptimizer(_HardMaskOptimizer):
    """SR-STE (Zhou et al., 2021): the mask is always the largest weights, and all weights get a gradient."""

    def weight_gradient(self, gradient: Tensor, values: Tensor, kept: Tensor) -> Tensor:
        return gradient + DECAY * values * ~kept

    def choices(self, tile_stride: int = 1) -> Tensor:
        table = self.flat.pattern.table().to(self.values)
        parts = every_tile(self.values, tile_stride).split(self.flat.chunk // 8)
        return torch.cat([best_pattern(table @ part.abs().T) for part in parts])
