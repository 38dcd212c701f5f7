"""Batches, and the orders in which windows of tokens are served."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskllm.data.order import interleave, shuffled_index

if TYPE_CHECKING:
    import torch

IGNORED = -100  # the label that Hugging Face models do not score
_BLEND_PERIOD = 1 << 16  # a blend's pattern repeats after about this many samples

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Windows of tokens, each tensor [B, L]. `labels` line up with `input_ids`: the model shifts them."""

    input_ids: torch.Tensor
    labels: torch.Tensor
    position_ids: torch.Tensor | None = None  # only in packed rows, where they restart at each segment

    def to(self, device: torch.device | str) -> Batch:
        positions = None if self.position_ids is None else self.position_ids.to(device)
        return Batch(self.input_ids.to(device), self.labels.to(device), positions)

    def inputs(self) -> dict[str, Any]:
        """The keyword arguments of a forward pass, without the labels.

        transformers finds segments in `position_ids` only if there is no cache and no attention mask.
        """
        positions = {} if self.position_ids is None else {"position_ids": self.position_ids}
        return {"input_ids": self.input_ids, "use_cache": False, **positions}


class Row(NamedTuple):
    input_ids: Ids
    labels: Ids
    position_ids: Ids


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Samples(ABC):
    """Windows of `seq_len` tokens. `len()` counts those of one epoch."""

    seq_len: int
    fingerprint: str  # changes if any batch would
    packed: bool  # whether batches carry position_ids
    endless = False
    joiner = "none"  # what stands between documents, and the rule for BOS, in words for a report
    bos = "as given"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, position: int) -> Row: ...

    def batch(self, start: int, count: int) -> Batch:
        """The windows from position `start`. Samples that are not endless give fewer at their end."""
        import torch

        stop = start + count if self.endless else min(start + count, len(self))
        fields = np.empty((3, max(0, stop - start), self.seq_len), dtype=np.int64)
        for position in range(start, stop):
            fields[:, position - start] = self.row(position)
        input_ids, labels, position_ids = map(torch.from_numpy, fields)
        return Batch(input_ids, labels, position_ids if self.packed else None)


@dataclass(frozen=True)
class Splits:
    """Disjoint samples: `train` is shuffled and endless, the others are in a fixed order."""

    train: Samples
    validation: Samples
    test: Samples


class _Derived(Samples):
    def __init__(self, parts: Sequence[Samples], *settings: object) -> None:
        self.parts = parts
        self.seq_len = parts[0].seq_len
        self.packed = any(part.packed for part in parts)
        self.joiner = "; ".join(dict.fromkeys(part.joiner for part in parts))
        self.bos = "; ".join(dict.fromkeys(part.bos for part in parts))
        self.fingerprint = digest([part.fingerprint for part in parts], *settings)

    def __len__(self) -> int:
        return sum(map(len, self.parts))


class Shuffled(_Derived):
    """Every sample once an epoch, in a new order each epoch, for ever."""

    endless = True

    def __init__(self, samples: Samples, seed: int) -> None:
        super().__init__([samples], "shuffled", seed)
        self._seed = seed

    def row(self, position: int) -> Row:
        return self.parts[0].row(shuffled_index(position, len(self), self._seed))


class Joined(_Derived):
    """One source after the other."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        super().__init__(parts, "joined")
        self._starts = [0, *accumulate(map(len, parts))]

    def row(self, position: int) -> Row:
        part = bisect_right(self._starts, position) - 1
        return self.parts[part].row(position - self._starts[part])


class Blend(_Derived):
    """Sources in proportion to their weights. A blend of finite sources ends before any would repeat."""

    def __init__(self, parts: Sequence[Samples], weights: Sequence[float]) -> None:
        shares = [weight / sum(weights) for weight in weights]
        self.endless = all(part.endless for part in parts)
        period = (
            _BLEND_PERIOD if self.endless else min(len(p) / s for p, s in zip(parts, shares, strict=True))
        )
        self._counts = [max(1, round(share * period)) for share in shares]
        self._sources, self._turns = interleave(self._counts)
        super().__init__(parts, "blend", self._counts)

    def __len__(self) -> int:
        return super().__len__() if self.endless else len(self._sources)

    def row(self, position: int) -> Row:
        periods, place = divmod(position, len(self._sources))
        source = int(self._sources[place])
        return self.parts[source].row(periods * self._counts[source] + int(self._turns[place]))
