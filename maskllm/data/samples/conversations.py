"""Which examples share a prompt or a conversation, found from their tokens alone.

A log that records each request holds a conversation once for each turn, and each record starts with the
prompt of the one before. So two examples belong together if the prompt of one opens the other. Stored runs
split their data by these rules when they resume, so neither they nor the hash may change.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from maskllm.data.tokens.corpus import Ids, Stretch

Hashes = NDArray[np.uint64]

_BLOCK = 1 << 20  # tokens in memory at a time
_LONGEST_INVITATION = 16  # tokens with which a template invites an answer
_COMMON = 0.05  # an opening that so many examples share is a preamble, such as worked examples


class Block:
    """Whole examples end to end. All places count from the first one's start."""

    def __init__(self, marked: NDArray[np.integer], lengths: Ids) -> None:
        self.ids, self.scored = np.maximum(marked, ~marked).astype(np.int64), marked >= 0
        self.ends = np.cumsum(lengths)
        self.starts = self.ends - lengths
        self.positions = np.arange(len(marked)) - self.starts.repeat(lengths)
        sums = np.cumsum(_mixed((self.ids << 32 | self.positions).astype(np.uint64)))
        # For each token, of all that its example holds up to it.
        self.hashes: Hashes = sums - np.r_[np.uint64(0), sums][self.starts].repeat(lengths)
        opens = self.scored[1:] & ~self.scored[:-1] & (self.positions[1:] > 0)
        self.answers: Ids = np.flatnonzero(opens) + 1
        # Where each example's first and last answers start. One with no prompt counts as all prompt.
        low, high = (self.answers.searchsorted(edges) for edges in (self.starts, self.ends))
        padded = np.r_[self.answers, 0]
        self.first: Ids = np.where(low < high, padded[low], self.ends)
        self.last: Ids = np.where(low < high, padded[high - 1], self.ends)


def _mixed(values: Hashes) -> Hashes:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def blocks(stretch: Stretch) -> Iterator[Block]:
    starts, ends = stretch.bounds()
    cuts = np.flatnonzero(np.diff(starts // _BLOCK, prepend=-1, append=-1))
    for low, high in pairwise(cuts.tolist()):
        lengths = ends[low:high] - starts[low:high]
        places = np.arange(lengths.sum()) + (ends[low:high] - starts[low] - lengths.cumsum()).repeat(lengths)
        yield Block(stretch.corpus.tokens[int(starts[low]) : int(ends[high - 1])][places], lengths)


def conversations(stretch: Stretch) -> Hashes:
    """For each example, a hash that it shares with its duplicates and the other turns of its conversation."""
    invitation, firsts, lasts = _invitation(next(blocks(stretch))), [], []
    for block in blocks(stretch):
        firsts.append(_questions(block, block.first, invitation))
        lasts.append(_questions(block, block.last, invitation))
    openings, counts = np.unique(np.concatenate(firsts), return_counts=True)
    known = np.unique(np.concatenate([*lasts, openings[counts <= _most_alike(counts.sum())]]))
    # Most tokens end no known prompt, and this table shows that far sooner than a search.
    possible, found = np.zeros(1 << 24, bool), []
    possible[known >> np.uint64(40)] = True
    for block in blocks(stretch):
        places = np.flatnonzero(possible[block.hashes >> np.uint64(40)])
        places = places[is_among(block.hashes[places], known)]
        # Of two prompts that open an example, the shorter opens the longer, so the shortest names them all.
        found.append(block.hashes[places[places.searchsorted(block.starts)]])
    return np.concatenate(found)


def held_out_order(stretch: Stretch) -> Ids:
    """Each example's conversation, numbered in an order that owes nothing to the file's.

    Very large conversations come last: one of them alone would fill a held-out split.
    """
    _, numbers, sizes = np.unique(conversations(stretch), return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(sizes > _most_alike(len(numbers)), kind="stable"))[numbers]


def is_among(hashes: NDArray[np.integer], known: NDArray[np.integer]) -> NDArray[np.bool_]:
    """`known` is sorted."""
    return np.asarray(known.searchsorted(hashes, "right") > known.searchsorted(hashes))


def _most_alike(examples: int) -> float:
    return max(2, _COMMON * examples)


def _invitation(block: Block) -> Ids:
    """The tokens in which all prompts end, from the last backwards."""
    longest = min(_LONGEST_INVITATION, (block.last - block.starts).min())
    tails = block.ids[block.last[:, None] - 1 - np.arange(longest)]
    return np.asarray(tails[0, np.logical_and.accumulate((tails == tails[0]).all(0))])


def _questions(block: Block, answers: Ids, invitation: Ids) -> Hashes:
    """Each prompt up to the invitation's first token, since a template may write the rest only at the end."""
    places = np.maximum(answers[:, None] - 1 - np.arange(len(invitation)), block.starts[:, None])
    invited = (block.ids[places] == invitation).all(1) & (answers - block.starts >= len(invitation))
    return np.asarray(block.hashes[answers - np.where(invited, max(1, len(invitation)), 1)])
