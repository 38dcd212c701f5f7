"""Whole examples packed into windows, each in a segment of its own."""

from __future__ import annotations

import hashlib
import logging
from bisect import bisect_left, insort

import numpy as np

from maskllm.data.samples.base import Row, Samples, Traits
from maskllm.data.samples.order import shuffled_index
from maskllm.data.tokens.corpus import IGNORED, Corpus, Ids, Stretch
from maskllm.errors import UserError
from maskllm.io.digest import digest

log = logging.getLogger(__name__)


def best_fit(lengths: Ids, capacity: int) -> Ids:
    """A row for each length: longest first, each into the fullest row that still has room."""
    rows, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # sorted, and each the key of at least one row in `open_rows`
    open_rows: dict[int, list[int]] = {}
    order = np.argsort(-lengths, kind="stable")
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = open_rows[room].pop()
            if not open_rows[room]:
                del open_rows[room], rooms[place]
        rows[item] = row
        if left := room - length:
            if left not in open_rows:
                insort(rooms, left)
            open_rows.setdefault(left, []).append(row)
    return rows


class Packed(Samples):
    """The examples of `span`, or those `chosen`. One that is longer than a window loses its end.

    The few places that no example fills repeat the row's own tokens, unscored and in a segment of their own.
    Calibration sees every place, and a padding token there would skew its statistics.
    """

    def __init__(self, corpus: Corpus, span: range, seq_len: int, chosen: Ids | None = None) -> None:
        starts, ends = Stretch(corpus, span, None, chosen).bounds()
        lengths = ends - starts
        usable = lengths > 1
        long = np.flatnonzero(lengths > seq_len)
        for item in long:
            usable[item] = (corpus.tokens[starts[item] + 1 : starts[item] + seq_len] >= 0).any()
        if not usable.any():
            raise UserError(
                f"None of {len(ends):,} examples from {corpus.name} has a target in its first {seq_len:,} "
                "tokens. Give a larger --seq-len, or more examples."
            )
        if len(long):
            message = "%s: %d of %d examples are cut to the window of %d; %d of them lose their target."
            log.warning(message, corpus.name, len(long), len(ends), seq_len, (~usable[long]).sum())
        starts, lengths = starts[usable], np.minimum(lengths[usable], seq_len)
        rows = best_fit(lengths, seq_len)
        order = np.argsort(rows, kind="stable")
        self._starts, self._lengths = starts[order], lengths[order]
        self._firsts = np.r_[0, np.cumsum(np.bincount(rows))]
        self._corpus, self.seq_len = corpus, seq_len
        self.traits, self.name = Traits("separate segments", corpus.bos, True), corpus.origin or corpus.name
        which = [] if chosen is None else [hashlib.sha256(chosen.astype("<i8").tobytes()).hexdigest()]
        self.fingerprint = digest(corpus.fingerprint, span.start, span.stop, seq_len, "packed", *which)

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def row(self, position: int) -> Row:
        # Rows were filled longest first, and the first few of a split should be a fair sample of it.
        row = shuffled_index(position, len(self), seed=0)
        items = slice(self._firsts[row], self._firsts[row + 1])
        spans = zip(self._starts[items].tolist(), self._lengths[items].tolist(), strict=True)
        segments = [self._corpus.tokens[start : start + length].astype(np.int64) for start, length in spans]
        marked = np.concatenate(segments)
        spare = self.seq_len - len(marked)
        ids = np.resize(np.maximum(marked, ~marked), self.seq_len)
        positions = np.concatenate([np.arange(size) for size in [*map(len, segments), spare]])
        scored = np.r_[marked >= 0, np.zeros(spare, bool)] & (positions > 0) & (ids != self._corpus.bos_id)
        return Row(ids, np.where(scored, ids, IGNORED), positions)


def packed_examples(name: str, tokens: Ids, ends: Ids, seq_len: int) -> Packed:
    """Windows over examples in memory, with a prompt's tokens as ~id."""
    return Packed(Corpus(name, "", tokens, ends, examples=True), range(ends[-1]), seq_len)
