"""Training the weights beside the mask: float32 copies of the owned weights, under Adam."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import TILE
from maskllm.learning.ranks import Ranks
from maskllm.learning.weights import FlatWeights

BETAS, EPS = (0.9, 0.95), 1e-8
MOST_SPEED = 2  # times the rate, for the weights of an input that is nearly silent


def clipping(squares: Tensor, shares: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """A gradient's norm over all workers, from its tiles' squares, and the factor that caps it at 1."""
    norm = ranks.world.sum((squares * shares).sum(dtype=torch.float64)).sqrt().float()
    return norm, norm.reciprocal().clamp(max=1)


class WeightUpdates:
    def __init__(self, flat: FlatWeights) -> None:
        self.flat, self._shares = flat, flat.norm_shares()
        self.values = flat.owned(flat.frozen).to(torch.float32, copy=True)  # `frozen` stays the teacher
        self.gradient, self.momentum, self.second_moment = (torch.zeros_like(self.values) for _ in range(3))
        # Each layer's rate follows the size of its weights, which differs tenfold between models.
        squares = torch.stack([view.float().square().sum() for view in flat.views(flat.frozen)])
        whole = torch.tensor([weight.shard.whole for weight in flat.weights], device=squares.device)
        totals = torch.where(whole, squares, flat.ranks.tensor.sum(squares.clone())).tolist()
        sizes = {
            w.layer.name: (s / w.shape.numel()) ** 0.5 for w, s in zip(flat.weights, totals, strict=True)
        }
        per_tile = flat.layout.per_tile([sizes[piece.shard.name] for piece in flat.layout.pieces])
        self._sizes = per_tile.to(self.values.device)[:, None]

    def scale_by(self, inputs: Mapping[str, Tensor]) -> None:
        """Divide each weight's rate by the size of its input, or a few huge inputs would cap it for all."""
        if not inputs:
            return
        flat, weights = self.flat, {weight.layer.name: weight for weight in self.flat.weights}
        sizes = torch.zeros_like(self.values, dtype=torch.bfloat16)
        for piece in flat.layout.pieces:
            weight, norms = weights[piece.shard.name], inputs[piece.shard.name].to(sizes.device)
            usual = norms.where(norms > 0, math.nan).nanmedian(-1, keepdim=True).values
            speeds = (usual / norms).nan_to_num_(1).clamp_(max=MOST_SPEED).unsqueeze(-2)
            turn = weight.layer.inputs_last
            sizes[piece.span] = flat.groups_of(piece, turn(speeds.expand_as(turn(weight.original))))
        self._sizes = sizes.view(len(self._sizes), -1).mul_(self._sizes)

    def collect_through_mask(self) -> None:
        """The chain rule through W * mask. A weight that is zero stays so."""
        flat = self.flat
        tensors = (self.gradient, self.values, flat.owned(flat.masked), flat.owned(flat.gradient))
        for total, values, masked, gradient in zip(*(t.split(flat.chunk) for t in tensors), strict=True):
            total.addcmul_(gradient, (masked / values).nan_to_num_(0))

    def step(self, step: int, rate: float) -> Tensor:
        """Update the weights, clear their gradient, and return its norm."""
        tensors = (self.values, self.gradient, self.momentum, self.second_moment)
        tiled = [t.view(len(self._sizes), -1) for t in tensors]
        norm, clip = clipping(tiled[1].norm(dim=1).square(), self._shares, self.flat.ranks)
        chunks = zip(*(t.split(self.flat.chunk // TILE) for t in (*tiled, self._sizes)), strict=True)
        for values, gradient, momentum, second, sizes in chunks:
            momentum.lerp_(gradient.mul_(clip), 1 - BETAS[0])
            second.lerp_(gradient.square(), 1 - BETAS[1])
            spread = (second / (1 - BETAS[1] ** step)).sqrt_().add_(EPS)
            values.addcdiv_(momentum * sizes, spread, value=-rate / (1 - BETAS[0] ** step))
        self.gradient.zero_()
        return norm

    def tensors(self) -> dict[str, Tensor]:
        return {
            "weights": self.values,
            "weight_momentum": self.momentum,
            "weight_second_moment": self.second_moment,
        }
