"""The tokens with which a reply goes round a loop. Learning strikes them from the teacher's predictions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskllm.data import scored_runs
from maskllm.inference.checks import loops
from maskllm.inference.replies import Reply

PHRASE = 11  # tokens; sound text often repeats a shorter phrase
MOST_LOOP_TOKENS = 16  # in a reply; with more, the loops would outweigh all other text


def repeats(ids: Sequence[int]) -> list[int]:
    """The first places at which a phrase ends that stood earlier."""
    first: dict[tuple[int, ...], int] = {}
    ends = range(PHRASE - 1, len(ids))
    found = [end for end in ends if first.setdefault(tuple(ids[end - PHRASE + 1 : end + 1]), end) < end]
    return found[:MOST_LOOP_TOKENS]


def broken_off(unended: list[int], answer: list[int]) -> list[int]:
    """A reply that never ended, up to the repeat that marks it as a loop, or else up to no repeat at all.

    Where the expected `answer` repeats itself as well, the task asks for that.
    """
    if not (places := repeats(unended)):
        return unended
    is_asked = len(answer) >= len(unended) and loops(Reply(answer[: len(unended)], "", stopped=False))
    if loops(Reply(unended, "", stopped=False)) and not is_asked:
        return unended[: places[-1] + 1]
    return unended[: max(set(range(len(unended))) - set(places)) + 1]


def struck_in(reply: Sequence[int]) -> list[int]:
    """The repeats of a reply that breaks off at one. One that ends by itself may repeat freely."""
    return places if (places := repeats(reply))[-1:] == [len(reply) - 1] else []


def find_loop_tokens(labels: NDArray[np.int64]) -> NDArray[np.bool_]:
    loop_tokens = np.zeros(labels.shape, bool)
    for row, marks in zip(labels, loop_tokens, strict=True):
        for start, stop in scored_runs(row):
            marks[start:stop][struck_in(row[start:stop].tolist())] = True
    return loop_tokens
