"""SR-STE (Zhou et al., 2021), as a baseline: no logits, and the mask is always the largest weights."""

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import every_tile
from maskllm.kernels.mask_step.twin import best_pattern
from maskllm.learning.optimizer import SparseOptimizer

DECAY = 2e-4  # pulls pruned weights towards zero, so that the mask settles


class SrSteOptimizer(SparseOptimizer):
    description = "plain PyTorch"

    def draw(self, round_: int) -> None:
        self.flat.write(self.values, self.choices())

    def collect(self, round_: int) -> None:
        assert self.updates is not None
        pruned = self.flat.owned(self.flat.masked) == 0
        self.updates.gradient.copy_(self.values).mul_(pruned).mul_(DECAY).add_(
            self.flat.owned(self.flat.gradient)
        )

    def choices(self, tile_stride: int = 1) -> Tensor:
        table = self.flat.pattern.table().to(self.values)
        parts = every_tile(self.values, tile_stride).split(self.flat.chunk // 8)
        return torch.cat([best_pattern(table @ part.abs().T) for part in parts])
