"""N:M sparsity patterns: N weights kept in each group of M neighbours along the input axis."""

import itertools
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from maskllm.errors import UserError

UNSTRUCTURED = "unstructured"
LARGEST_GROUP = 16  # 8:16 has 12,870 choices a group already


@dataclass(frozen=True)
class Pattern:
    kept: int
    group: int

    def __post_init__(self) -> None:
        if not 0 < self.kept < self.group <= LARGEST_GROUP:
            raise UserError(
                f"The pattern {self} is not possible. N:M keeps N of every M weights, "
                f"with 0 < N < M <= {LARGEST_GROUP}, as in 2:4."
            )

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        found = re.fullmatch(r"\s*([0-9]{1,4})\s*:\s*([0-9]{1,4})\s*", text)
        if not found:
            raise UserError(f"{text!r} is no N:M pattern. Write the weights kept and the group size: 2:4.")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.kept}:{self.group}"

    @property
    def accelerated(self) -> bool:
        """Whether the packed format and its kernels take it."""
        return (self.kept, self.group) == (2, 4)

    def table(self) -> Tensor:
        """Every way to fill a group: bool [choices, group]. For 2:4: 1100, 1010, 1001, 0110, 0101, 0011."""
        places = range(self.group)
        return torch.tensor(
            [[i in kept for i in places] for kept in itertools.combinations(places, self.kept)]
        )

    def top(self, scores: Tensor) -> Tensor:
        """Keep the highest scores of each group along the last axis. The earlier place wins a tie."""
        return top_share(scores.unflatten(-1, (-1, self.group)), 1 - self.kept / self.group).flatten(-2)

    def holds(self, nonzero: Tensor) -> bool:
        """Whether no group along the last axis has more than `kept` entries set. Fewer are fine."""
        if nonzero.shape[-1] % self.group:
            return False
        counts = nonzero.bool().unflatten(-1, (-1, self.group)).sum(-1, dtype=torch.uint8)
        return bool((counts <= self.kept).all())


Target = Pattern | float  # N:M, or the share to remove with no structure


def top_share(scores: Tensor, sparsity: float) -> Tensor:
    """Drop exactly that share of the last axis, the lowest scores. The earlier place wins a tie."""
    kept = scores.shape[-1] - round(sparsity * scores.shape[-1])
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)


def parse_pattern(text: str) -> Pattern | None:
    """An N:M pattern, or None for "unstructured"."""
    return None if text.strip().lower() == UNSTRUCTURED else Pattern.parse(text)
