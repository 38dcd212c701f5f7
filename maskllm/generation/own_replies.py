"""A sparse model's greedy replies, kept as tokens: as text, they would be tokenised differently."""

import json
from collections.abc import Sequence

import numpy as np

from maskllm.data import Samples
from maskllm.data.samples.base import Shuffled
from maskllm.data.samples.loops import repeats
from maskllm.data.samples.packing import Packed
from maskllm.data.tokens.corpus import Corpus
from maskllm.inference.checks import loops
from maskllm.inference.replies import Reply
from maskllm.io.digest import digest


def as_learned(ids: list[int], limit: int, end: int) -> list[int]:
    """A reply gains its `end` if the model ended it, and breaks off early in a loop that never ends."""
    if len(ids) < limit:
        return [*ids, end]
    places = repeats(ids) if loops(Reply(ids, "", stopped=False)) else []
    return ids[: places[-1] + 1] if places else ids


def samples_of(parts: Sequence[bytes], seq_len: int, seed: int) -> Samples:
    records = map(json.loads, b"".join(parts).splitlines())
    examples = [np.r_[~np.array(record["prompt_ids"]), record["reply_ids"]] for record in records]
    tokens, ends = np.concatenate(examples), np.cumsum(list(map(len, examples)))
    corpus = Corpus("the sparse model's replies", digest(ends.tolist()), tokens, ends, examples=True)
    rows = Packed(corpus, range(len(tokens)), seq_len)
    rows.traits = rows.traits._replace(looping=True)
    return Shuffled(rows, seed)
