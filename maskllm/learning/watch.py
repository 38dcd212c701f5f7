"""How the mask is moving, from a sample of about a million groups on each worker."""

import math

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import TILE, every_tile
from maskllm.learning.optimizer import SparseOptimizer

SAMPLED_TILES = 1024


class MaskWatch:
    def __init__(self, optimizer: SparseOptimizer, prior: Tensor) -> None:
        self.optimizer, device = optimizer, optimizer.values.device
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
        self.optimizer.flat.ranks.world.sum(sums)
        changed, churn, *rest = (sums[1:] / sums[0]).tolist()
        if not rest:
            return {"changed": changed, "churn": churn}
        hardness, mean, square = rest
        spread = math.sqrt(max(square - mean**2, 0))
        return {
            "changed": changed,
            "churn": churn,
            "hardness": hardness,
            "logit_mean": mean,
            "logit_spread": spread,
        }
