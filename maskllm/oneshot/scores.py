"""The methods that only rank weights. Each takes a float32 [out, in] weight and returns what to keep."""

import torch
from torch import Tensor

from maskllm.patterns import Pattern

Target = Pattern | float  # N:M, or the share to remove with no structure


def magnitude(weight: Tensor, target: Target) -> Tensor:
    """Keep the largest weights; with no structure, those of the whole matrix."""
    if isinstance(target, Pattern):
        return target.top(weight.abs())
    return top_share(weight.abs().flatten(), target).view(weight.shape)


def wanda(weight: Tensor, input_squares: Tensor, target: Target) -> Tensor:
    """Keep the largest |weight| x input norm; with no structure, those of each row (Sun et al., 2023)."""
    # The floor lets a weight on a silent input still beat a weight that is zero.
    scores = weight.abs() * input_squares.sqrt().clamp(min=1e-12)
    return target.top(scores) if isinstance(target, Pattern) else top_share(scores, target)


def top_share(scores: Tensor, sparsity: float) -> Tensor:
    """Drop exactly that share of the last axis, the lowest scores. The earlier place wins a tie."""
    kept = scores.shape[-1] - round(sparsity * scores.shape[-1])
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
