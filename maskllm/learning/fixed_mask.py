"""Training the kept weights under a mask that does not move."""

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import every_tile
from maskllm.learning.optimizer import SparseOptimizer
from maskllm.learning.recipes import Recipe
from maskllm.learning.start import Start
from maskllm.learning.weights import FlatWeights


class FixedMaskOptimizer(SparseOptimizer):
    description = "plain PyTorch"

    def __init__(self, flat: FlatWeights, recipe: Recipe) -> None:
        super().__init__(flat, recipe, update_weights=True)
        self._choices = torch.zeros(len(self.values), dtype=torch.uint8, device=self.values.device)

    def start_from(self, start: Start) -> None:
        self._choices.copy_(start.prior)

    def draw(self, round_: int) -> None:
        self.flat.write(self.values, self._choices)

    def collect(self, round_: int) -> None:
        assert self.updates is not None
        self.updates.collect_through_mask()

    def choices(self, tile_stride: int = 1) -> Tensor:
        return every_tile(self._choices, tile_stride)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"choices": self._choices}
