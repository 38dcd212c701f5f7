"""Rows for decoders that read a prompt both ways: text that is cut in two, and text with spans to fill in."""

from __future__ import annotations

import hashlib
import re
from bisect import bisect_right
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from maskllm.config.data import ObjectiveOptions
from maskllm.data.samples.base import Derived, Row, Samples
from maskllm.data.samples.windows import Windows
from maskllm.data.tokens.corpus import IGNORED, Corpus, Ids
from maskllm.errors import UserError
from maskllm.io.digest import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SENTINEL = re.compile(r"\W+(?:extra_id|sentinel|mask)\W?_?(\d+)\W+", re.IGNORECASE)
_SHORTEST_WINDOW = 6  # a kept token, a hidden one, its sentinel twice, and two separators


class _Prompted(Derived):
    def __init__(self, plain: Samples, seed: int, *settings: object) -> None:
        super().__init__([plain])
        self._seed, self.traits = seed, plain.traits._replace(prompted=True)
        self.fingerprint = digest(plain.fingerprint, seed, *settings)

    def _draws(self, position: int, count: int) -> Ids:
        """Random numbers that depend on no library's generator, and on no row that was read before."""
        noise = hashlib.shake_128(f"{self._seed} {position}".encode()).digest(4 * count)
        return np.frombuffer(noise, "<u4").astype(np.int64)


class Prefixed(_Prompted):
    """Examples keep their own prompts. With `cut`, each segment's start, up to a seeded place, is one."""

    def __init__(self, plain: Samples, seed: int, cut: bool) -> None:
        super().__init__(plain, seed, "prefix")
        self._cut = cut

    def row(self, position: int) -> Row:
        row = super().row(position)
        if not self._cut:
            return row
        sizes = np.diff(np.flatnonzero(row.position_ids == 0), append=self.seq_len)
        prompts = 1 + self._draws(position, len(sizes)) % np.maximum(sizes - 1, 1)
        return row._replace(labels=np.where(row.position_ids < prompts.repeat(sizes), IGNORED, row.labels))


class SpanLayout(NamedTuple):
    """What every window holds: `text` tokens, of which `hidden` are moved to the target, in so many spans."""

    text: int
    hidden: int
    sentinels: list[int]  # one for each span
    separator: int


def span_layout(options: ObjectiveOptions, tokenizer: PreTrainedTokenizerBase, seq_len: int) -> SpanLayout:
    if seq_len < _SHORTEST_WINDOW:
        raise UserError(f"--objective span needs a --seq-len of {_SHORTEST_WINDOW} or more.")
    separator = tokenizer.eos_token_id if tokenizer.sep_token_id is None else tokenizer.sep_token_id
    if separator is None:
        raise UserError(f"--objective span needs a separator. Give {tokenizer.name_or_path} an eos_token.")

    def hidden(text: int) -> int:
        return min(max(round(text * options.noise_density), 1), text - 1)

    def spans(text: int) -> int:
        return min(max(round(hidden(text) / options.mean_span_length), 1), text - hidden(text))

    # Each span adds two sentinels, so no length of text may fill the window at exactly the asked rates.
    lengths = range(2, seq_len)
    count = spans(lengths[bisect_right(lengths, seq_len, key=lambda n: n + 2 * spans(n) + 2) - 1])
    text = seq_len - 2 * count - 2
    sentinels = _sentinels(tokenizer, separator)
    if len(sentinels) < count:
        raise UserError(
            f"--objective span needs {count} sentinel tokens, such as <extra_id_0>, for a window of "
            f"{seq_len:,}, and {tokenizer.name_or_path or 'the tokenizer'} has {len(sentinels)}. Use the "
            "tokenizer that the model learned spans with, a smaller --seq-len or a larger --mean-span-length."
        )
    return SpanLayout(text, min(max(hidden(text), count), text - count), sentinels[:count], separator)


def _sentinels(tokenizer: PreTrainedTokenizerBase, separator: int) -> list[int]:
    """Those that are named as such, by their numbers; or else the special tokens that have no other job."""
    found = ((_SENTINEL.fullmatch(name), token) for name, token in tokenizer.get_added_vocab().items())
    if numbered := sorted((int(match[1]), token) for match, token in found if match):
        return [token for _, token in numbered]
    taken = {separator, *tokenizer.convert_tokens_to_ids(list(tokenizer.special_tokens_map.values()))}  # type: ignore[misc]
    return [token for token in tokenizer.all_special_ids if token not in taken]


class Corrupted(_Prompted):
    """T5's span corruption: text with a sentinel for each hidden span, then each sentinel and its span."""

    def __init__(self, corpus: Corpus, span: range, layout: SpanLayout, seed: int) -> None:
        super().__init__(Windows(corpus, span, layout.text), seed, "span", *layout)
        self._layout, self._bos_id = layout, corpus.bos_id
        self.seq_len = layout.text + 2 * len(layout.sentinels) + 2

    def row(self, position: int) -> Row:
        text, hidden, sentinels, separator = self._layout
        marked, draws = super().row(position).input_ids, self._draws(position, text)
        sizes = np.c_[_sizes(draws[hidden:], len(sentinels)), _sizes(draws[:hidden], len(sentinels))]
        # Kept text and hidden spans take turns. Examples, whose prompts are stored as ~id, are text here.
        pieces = np.split(np.maximum(marked, ~marked), sizes.cumsum()[:-1])
        marks = [[sentinel] for sentinel in sentinels]
        prompt = [part for pair in zip(pieces[::2], marks, strict=True) for part in pair]
        target = [part for pair in zip(marks, pieces[1::2], strict=True) for part in pair]
        ids, positions = np.concatenate([*prompt, [separator], *target, [separator]]), np.arange(self.seq_len)
        scored = positions > text - hidden + len(sentinels)
        if self._bos_id != separator:
            scored &= ids != self._bos_id
        return Row(ids, np.where(scored, ids, IGNORED), positions)


def _sizes(draws: Ids, parts: int) -> Ids:
    """`len(draws)` as a sum of so many positive parts. Every such sum is as likely as any other."""
    cuts = np.sort(1 + np.argsort(draws[1:], kind="stable")[: parts - 1])
    return np.diff(np.r_[0, cuts, len(draws)])
