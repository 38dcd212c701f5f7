"""What a run must know about its chats and pairs before it tokenises them."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from maskllm.config.data import DataOptions
from maskllm.data.text.documents import Broken, Document
from maskllm.data.text.fields import Fields
from maskllm.data.text.reader import is_blank
from maskllm.data.text.sources import Source, find_sources
from maskllm.data.tokens.encoder import Encoder
from maskllm.data.tokens.from_sources import open_corpus
from maskllm.io.progress import progress_bar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GLANCE, _SURVEY = 100, 200_000  # records of a source
_OUTLIERS = 0.01  # of the examples may overflow, so that one huge chat does not set the cost of a run
_TOKENISED = 64  # of the longest that must fit; their size as text only hints at their tokens
_STEP = 256  # tokens


def holds_only_prompts(options: DataOptions) -> bool:
    """Whether --data is a log of requests: the first records of each source ask, and none is answered."""

    def is_unanswered(record: Document) -> bool:
        if record.messages is not None:
            return bool(record.messages[-1]["role"] != "assistant")
        return isinstance(record.raw, dict) and record.prompt is not None and not record.text.strip()

    def is_log(source: Source) -> bool:
        as_data = next(_documents(source, options, _GLANCE, prompts=False), None)
        if as_data and not as_data.is_example:
            return False  # running text, which could be read as prompts too
        return set(map(is_unanswered, _documents(source, options, _GLANCE, prompts=True))) == {True}

    return bool(options.data) and all(map(is_log, find_sources(options.data)))


def windows_needed(
    options: DataOptions, tokenizer: PreTrainedTokenizerBase, reply_tokens: int = 0
) -> list[int]:
    """For each source, a window that holds 99 % of its examples whole, or 0 for plain text.

    With `reply_tokens` the records are prompts, and the window leaves so much room after each.
    """
    lengths = (
        _longest(source, options, tokenizer, reply_tokens > 0) for source in find_sources(options.data)
    )
    return [-(-(longest + reply_tokens) // _STEP) * _STEP if longest else 0 for longest in lengths]


def _longest(source: Source, options: DataOptions, tokenizer: PreTrainedTokenizerBase, prompts: bool) -> int:
    if source.kind != "text":
        corpus = open_corpus(source, options, tokenizer, None)
        lengths = np.diff(corpus.ends[:_SURVEY], prepend=0) * corpus.examples
        return int(np.quantile(lengths, 1 - _OUTLIERS, method="inverted_cdf"))
    largest: list[tuple[int, int, Document]] = []
    records, count = _documents(source, options, _SURVEY, prompts), 0
    for count, found in enumerate(progress_bar(records, desc="Measuring", unit=" records"), 1):
        record = found if tokenizer.chat_template else found.without_chat()
        if not record.is_example:
            return 0
        size = len(ascii(record.messages or (record.prompt, record.text))) + len(ascii(record.tools))
        heapq.heappush(largest, (size, count, record))
        if len(largest) > _OUTLIERS * _SURVEY + _TOKENISED:
            heapq.heappop(largest)
    fitting = [record for *_, record in sorted(largest, reverse=True)[int(_OUTLIERS * count) :][:_TOKENISED]]
    encoder, longest = Encoder(tokenizer, chat=any(record.messages for record in fitting)), 0
    for record in fitting:
        if prompts and record.messages:
            record = record._replace(messages=[*record.messages, {"role": "assistant", "content": "A"}])
        with suppress(Broken):  # tokenising names it
            longest = max(longest, len(encoder.example(record)[0]))
    return longest


def _documents(source: Source, options: DataOptions, most: int, prompts: bool) -> Iterator[Document]:
    """The sound ones among a source's first records. Faults are left to whoever reads it in earnest."""
    for part in source.parts:
        with closing(part.read(Fields(options, prompts), options.encoding)) as items:
            for item in islice(items, most):
                most -= 1
                if isinstance(item, Document) and not is_blank(item):
                    yield item
        if not most:
            return
