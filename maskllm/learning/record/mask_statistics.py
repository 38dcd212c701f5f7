"""How the mask is moving, from a sample of about a million groups on each worker."""

import math

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import TILE, every_tile
from maskllm.learning.optim.mask_optimizer import FlatOptimizer

SAMPLED_TILES = 1024


class MaskStatistics:
    def __init__(self, optimizer: FlatOptimizer, prior: Tensor) -> None:
        self.optimizer, self.world, device = optimizer, optimizer.flat.ranks.world, optimizer.values.device
        self._stride = max(len(prior) // TILE // SAMPLED_TILES, 1)
        self._prior = self._last = every_tile(prior, self._stride).to(device, copy=True)
        real = torch.ones_like(prior, dtype=torch.bool)
        for span in optimizer.flat.layout.padding():
            real[span] = False
        self._real = every_tile(real, self._stride).to(device)

    def figures(self) -> dict[str, float]:
        """Fields of an `Event`, over all workers."""
        before, self._last = self._last, self.optimizer.choices(self._stride)
        sums = torch.stack([self._real, self._last != self._prior, self._last != before]).sum(1).float()
        if (logits := self.optimizer.logit_sums(self._stride, self._real)) is not None:
            sums = torch.cat([sums, logits])
        self.world.sum(sums)
        means = (sums[1:] / sums[0]).tolist()
        figures = dict(zip(("changed", "churn", "hardness", "logit_mean"), means, strict=False))
        if logits is not None:
            figures["logit_spread"] = math.sqrt(max(means[4] - means[3] ** 2, 0))
        return figures
