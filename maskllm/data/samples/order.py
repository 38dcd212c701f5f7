"""Orders of samples that are pure functions of a position, so that a run resumes anywhere without replay."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6


def shuffled_index(position: int, size: int, seed: int) -> int:
    """The sample at `position` of an endless order that holds each of `size` samples once an epoch.

    A Feistel network permutes the next power of four, and results beyond `size` go through it again. So
    no table is kept, and the order does not depend on any library's random generator.
    """
    epoch, index = divmod(position, size)
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(_ROUNDS):
            noise = hashlib.blake2b(f"{seed} {epoch} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & low)
        index = left << half | right
        if index < size:
            return index


def interleave(
    counts: Sequence[int], rates: Sequence[float] | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Spread `counts[s]` turns of each source, evenly or at `rates`: for each place, its source and turn."""
    sources = np.repeat(np.arange(len(counts)), counts)
    turns = np.concatenate([np.arange(count) for count in counts])
    order = np.argsort((turns + 0.5) / np.asarray(rates or counts)[sources], kind="stable")
    return sources[order], turns[order]
