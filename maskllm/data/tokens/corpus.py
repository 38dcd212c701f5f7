"""Tokenised documents end to end, wherever they are kept."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # the label that Hugging Face models do not score

Ids = NDArray[np.int64]


def scored_runs(labels: Ids) -> list[tuple[int, int]]:
    """The start and the stop of each unbroken run of scored tokens in one row."""
    edges = np.flatnonzero(np.diff(np.r_[False, labels != IGNORED, False])).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


class Column(Protocol):
    """A long run of integers of which only the slices asked for are in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> NDArray[Any]: ...


class Chain:
    """Arrays end to end, each fetched only when a slice reaches it. `starts` ends with their total length."""

    def __init__(self, starts: Sequence[int] | Ids, array: Callable[[int], NDArray[Any]]) -> None:
        self._starts, self._array = starts, array

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        start, stop, _ = span.indices(len(self))
        found = []
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            found.append(self._array(index)[start - self._starts[index] : stop - self._starts[index]])
            start += len(found[-1])
        return np.concatenate(found) if found else np.empty(0, np.int64)


@dataclass(frozen=True)
class Corpus:
    name: str
    fingerprint: str
    tokens: Column  # in examples, a token that is not scored is stored as ~id, which is negative
    ends: Column  # the place after each document's last token
    examples: bool = False  # prompt/target or chat records, which are packed whole
    bos_id: int | None = None  # never scored
    joiner: str = "none"
    bos: str = "as given"
    sequence_ends: Column | None = None  # Megatron cuts its splits by sequences
    origin: str = ""  # of a store: the data that it was made from
    has_first_rules: bool = False  # a store from before `manifest.RULES`

    def documents_before(self, place: int) -> int:
        """How many documents end at or before a place in `tokens`."""
        return bisect_right(range(1, len(self.ends) + 1), place, key=self.start_of)

    def start_of(self, document: int) -> int:
        return int(self.ends[document - 1 : document][0]) if document else 0


class Stretch(NamedTuple):
    """A source's tokens, or those of one of its splits."""

    corpus: Corpus
    span: range
    weight: float | None
    chosen: Ids | None = None  # of the span's examples, only those with these numbers

    def bounds(self) -> tuple[Ids, Ids]:
        """Where each example starts and ends."""
        corpus = self.corpus
        first = corpus.documents_before(self.span.start)
        ends = corpus.ends[first : corpus.documents_before(self.span.stop)].astype(np.int64)
        starts = np.r_[corpus.start_of(first), ends][:-1]
        return (starts, ends) if self.chosen is None else (starts[self.chosen], ends[self.chosen])

    def spans(self) -> list[range]:
        return [self.span] if self.chosen is None else list(map(range, *self.bounds()))
