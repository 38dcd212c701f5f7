"""What the mask kernels read and write."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from maskllm.model.patterns import Pattern

TILE = 1024  # groups; each tensor is padded to whole tiles, so that one launch serves all tensors
INT16_ONE = 32767  # int16 logits span -1 to 1
INT8_ONE = 32  # int8 momentum spans -4 to 4 roots of the second moment, which Adam keeps it within
TINY = 1e-20  # for a root of zero


def every_tile(groups: Tensor, stride: int) -> Tensor:
    """A sample of a tensor that has a row for each group: every so many tiles."""
    return torch.unflatten(groups, 0, (-1, TILE))[::stride].flatten(0, 1)


@dataclass(frozen=True)
class MaskState:
    """One worker's groups, from all tensors, end to end.

    A group has a logit for each pattern, or else one for each weight. Then a pattern's logit is the sum of
    its weights', the group shares one second moment, and the momentum is stored over that one's root.
    """

    pattern: Pattern
    tiles: Tensor  # int32 [tiles, 5]: where each tile lies in the whole model; see `noise.group_indices`
    weights: Tensor  # [groups, M]: W
    masked: Tensor  # [groups, M]: W * mask, which the model computes with
    gradient: Tensor  # [groups, M]: of the loss, by `masked`
    logits: Tensor  # [groups, K], int16 or float32
    logit_gradient: Tensor  # [groups, K]; may be the very tensor `gradient`
    squares: Tensor  # float32 [tiles]: each tile's sum of squared logit gradients
    second_moment: Tensor  # [groups, K] if `per_pattern`, else [groups, 1]
    momentum: Tensor | None  # [groups, K], int8 or float32
    per_pattern: bool
    weight_gradient: Tensor | None = None  # [groups, M]: by W, if it is trained; may be `masked` itself
    weight_squares: Tensor | None = None  # float32 [tiles]: each tile's sum of its squares

    @property
    def unit(self) -> float:
        """What a stored logit of 1 stands for."""
        return 1.0 if self.logits.is_floating_point() else 1 / INT16_ONE

    @property
    def chunk_tiles(self) -> int:
        """So few that the temporaries of plain PyTorch stay in a CPU's cache, or fit a GPU that is full."""
        values = 1 << (24 if self.logits.is_cuda else 19)
        return max(1, values // (TILE * math.comb(self.pattern.group, self.pattern.kept)))


@dataclass(frozen=True)
class WeightState:
    """Trained weights and their Adam moments, laid out as in `MaskState`."""

    weights: Tensor  # float32 [groups, M]
    gradient: Tensor  # [groups, M]
    squares: Tensor  # float32 [tiles]: each tile's sum of squared gradients
    momentum: Tensor  # [groups, M]
    second_moment: Tensor  # [groups, M]
    # Weights share learning rates by input or by row, so these are looked up; see `reference.weight_rates`.
    rates: Tensor  # float32 [entries, M]
    tiles: Tensor  # int32 [tiles, 4]

    @property
    def chunk_tiles(self) -> int:
        return 1 << (12 if self.weights.is_cuda else 6)


State = TypeVar("State", MaskState, WeightState)


def chunks(state: State) -> Iterator[State]:
    """Views of the state, a few tiles at a time."""
    count = state.chunk_tiles
    for first in range(0, len(state.tiles), count):
        tiles, groups = slice(first, first + count), slice(first * TILE, (first + count) * TILE)
        views: dict[str, Any] = {
            name: value[tiles if name.endswith(("tiles", "squares")) else groups]
            for name, value in vars(state).items()
            if isinstance(value, Tensor) and name != "rates"
        }
        yield replace(state, **views)


@dataclass(frozen=True)
class MaskDraw:
    """One draw of the mask: softmax((scale * logits + noise * Gumbel) / temperature)."""

    seed: int
    draw: int  # counts the masks drawn in the run
    scale: float
    temperature: float
    noise: float
    hard: bool  # run the likeliest pattern; the gradient is still the soft one


@dataclass(frozen=True)
class Adam:
    """One AdamW update."""

    seed: int
    step: int  # from 1
    learning_rate: float
    eps: float
    clip: Tensor  # the factor on the gradient, which stays on the device
    beta1: float
    weight_decay: float = 0.1
    beta2: float = 0.95
