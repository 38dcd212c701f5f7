"""From the index's answers to the neighbour table, and from that table to the text to learn on."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from maskllm.data.samples.conversations import is_among
from maskllm.data.tokens.corpus import Ids
from maskllm.io.progress import progress_bar
from maskllm.retrieval.chunks import Chunks

NONE = -1
SHARED_TOKENS = 32  # a chunk that has so many in a row in common with held-out text is a copy of it


def saved_neighbours(found: Ids, queries: range, sample: Chunks, corpus: Chunks, count: int) -> Ids:
    """The first `count` of each row, less those from a document that equals the query's. `NONE` pads."""

    @cache
    def is_same(own: int, other: int) -> bool:
        return np.array_equal(sample.document_tokens(own), corpus.document_tokens(other))

    own, theirs = sample.documents(np.array(queries)), corpus.documents(np.maximum(found, 0))
    dropped = found == NONE
    for row, column in np.argwhere(sample.document_lengths[own][:, None] == corpus.document_lengths[theirs]):
        dropped[row, column] |= is_same(int(own[row]), int(theirs[row, column]))
    order = np.argsort(dropped, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(np.where(dropped, NONE, found), order, axis=1)


def chosen_chunks(table: Ids, corpus: Chunks, max_tokens: int | None, barred: Callable[[Ids], bool]) -> Ids:
    """Distinct chunks, in the corpus's order. Those that most queries rank highest are taken first."""
    chunks, places = np.unique(table[table != NONE], return_inverse=True)
    votes = np.bincount(places, 1 / (1 + np.nonzero(table != NONE)[1]))
    chosen, seen, total = [], set(), 0
    for chunk in progress_bar(chunks[np.argsort(-votes, kind="stable")].tolist(), desc="Choosing"):
        tokens = corpus.tokens(chunk)
        if (key := _key(tokens)) in seen or barred(tokens) or not corpus.texts([tokens])[0].strip():
            continue
        if (total := total + len(tokens)) > (max_tokens or total):
            break
        seen.add(key)
        chosen.append(chunk)
    return np.sort(np.array(chosen, np.int64))


def passages(chosen: Ids, corpus: Chunks) -> Iterator[tuple[dict[str, Any], int]]:
    """A record for each run of chunks that follow one another in a document, and its number of tokens."""
    breaks = np.flatnonzero((np.diff(chosen) != 1) | (np.diff(corpus.documents(chosen)) != 0))
    for run in np.split(chosen, breaks + 1):
        tokens = np.concatenate([corpus.tokens(chunk) for chunk in run.tolist()])
        place = {"document": int(corpus.documents(run[0])), "first_chunk": int(run[0]), "chunks": len(run)}
        yield {"text": corpus.texts([tokens])[0], **place}, len(tokens)


class HeldOut:
    """Finds copies of held-out text, wherever in a document they start."""

    def __init__(self, held_out: Chunks) -> None:
        documents = map(held_out.document_tokens, range(len(held_out.document_lengths)))
        self._runs = np.unique(np.concatenate([_run_hashes(tokens) for tokens in documents]))
        chunks = map(held_out.tokens, range(len(held_out)))
        self._short = {_key(tokens) for tokens in chunks if len(tokens) < SHARED_TOKENS}

    def __call__(self, tokens: Ids) -> bool:
        return bool(is_among(_run_hashes(tokens), self._runs).any()) or _key(tokens) in self._short


_WEIGHTS = np.frombuffer(hashlib.shake_128(b"").digest(8 * SHARED_TOKENS), np.int64)


def _run_hashes(tokens: Ids) -> Ids:
    return (
        sliding_window_view(tokens, SHARED_TOKENS) @ _WEIGHTS if len(tokens) >= SHARED_TOKENS else tokens[:0]
    )


def _key(tokens: Ids) -> bytes:
    return hashlib.blake2b(tokens.tobytes(), digest_size=16).digest()
