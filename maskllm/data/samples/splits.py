"""Cutting each source into disjoint train, validation and test splits, and blending the sources."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from maskllm.config.data import DataOptions
from maskllm.config.decision import examples_needed
from maskllm.data.samples.base import Blend, Joined, Samples, Shuffled, Splits
from maskllm.data.samples.conversations import held_out_order
from maskllm.data.samples.objectives import Corrupted, Prefixed, span_layout
from maskllm.data.samples.packing import Packed
from maskllm.data.samples.windows import Windows
from maskllm.data.text.sources import find_sources, token_limits
from maskllm.data.tokens.corpus import Corpus, Ids, Stretch
from maskllm.data.tokens.from_sources import open_corpus
from maskllm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 0.05, 1 << 20  # for validation, and as much again for test
_MOST_TESTED = 1 / 3  # of the conversations, however many a decision needs
_VALIDATED = 1 / 4  # conversations for each that is tested
_LEEWAY = 0.25  # of the smaller split: how far a cut may move to fall between two documents
_ENOUGH_TIMES, _ENOUGH_AT_LEAST = 16, 1 << 20


def open_splits(
    options: DataOptions,
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    enough: int | None = None,
    at_least: int = _ENOUGH_AT_LEAST,
) -> Splits:
    """A caller that needs only `enough` tokens is spared tokenising far more text than that."""
    text_limit = None if enough is None else max(_ENOUGH_TIMES * enough, at_least)
    train, validation, test = split_sources(options, tokenizer, seq_len, text_limit)
    return Splits(
        _samples(train, options, tokenizer, seq_len, options.seed),
        _samples(validation, options, tokenizer, seq_len),
        _samples(test, options, tokenizer, seq_len),
        {"train": train, "validation": validation, "test": test},
    )


def open_samples(options: DataOptions, tokenizer: PreTrainedTokenizerBase, seq_len: int) -> Samples:
    """All of the data, in a fixed order."""
    return _samples(open_sources(options, tokenizer), options, tokenizer, seq_len)


def open_sources(options: DataOptions, tokenizer: PreTrainedTokenizerBase) -> list[Stretch]:
    return _open(options.data, options, tokenizer, options.max_tokens)


def split_sources(
    options: DataOptions, tokenizer: PreTrainedTokenizerBase, seq_len: int, text_limit: int | None = None
) -> tuple[list[Stretch], list[Stretch], list[Stretch]]:
    """Each source's part in training, in validation and in the test."""
    data = _open(options.data, options, tokenizer, options.max_tokens, text_limit)
    if options.validation_data:
        train, validation = data, _open(options.validation_data, options, tokenizer, None, text_limit)
        if options.test_data:
            test = _open(options.test_data, options, tokenizer, None, text_limit)
        else:
            halves = [
                _dealt(own, _conversations(own, options), [0.5, 0.5])
                or _cut(own, [len(own.span) / 2] * 2, seq_len)
                for own in validation
            ]
            validation, test = map(list, zip(*halves, strict=True))
    else:
        shares = options.shares()
        if shares and not all(shares):
            source = "its held-out share is halved" if any(shares[1:]) else "the default shares are held out"
            log.warning(
                "A validation and a test split are both needed. --split leaves one empty, so %s.", source
            )
        orders = [_conversations(own, options) for own in data]
        needed = options.test_examples or examples_needed(None)
        tested = min(_MOST_TESTED, needed / max(1, sum(order.max(initial=-1) + 1 for order in orders)))
        parts = [
            _dealt(own, order, _shares(len(own.span), shares, tested)) or _split(own, shares, seq_len)
            for own, order in zip(data, orders, strict=True)
        ]
        train, validation, test = map(list, zip(*parts, strict=True))
    return train, validation, test


def size_to_split(train: float, shares: list[float] | None) -> float:
    """The tokens that a source needs for `train` of them to be left for training."""
    if shares and any(shares[1:]):
        return train / shares[0]
    return min(train / (1 - 2 * _HELD_OUT_SHARE), train + 2 * _HELD_OUT_TOKENS)


def _open(
    words: Sequence[str],
    options: DataOptions,
    tokenizer: PreTrainedTokenizerBase,
    max_tokens: int | None,
    text_limit: int | None = None,
) -> list[Stretch]:
    sources, found = find_sources(words), []
    for source, limit in zip(sources, token_limits(sources, max_tokens), strict=True):
        corpus = open_corpus(source, options, tokenizer, min(filter(None, [limit, text_limit]), default=None))
        size = min(len(corpus.tokens), limit or len(corpus.tokens))
        if corpus.examples:
            size = corpus.start_of(corpus.documents_before(size))
        found.append(Stretch(corpus, range(size), source.weight))
    return found


def _samples(
    stretches: list[Stretch],
    options: DataOptions,
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    seed: int | None = None,
) -> Samples:
    """Held-out samples have no `seed`, so every run is scored on the same cuts and spans."""

    def rows(corpus: Corpus, span: range, chosen: Ids | None) -> Samples:
        if options.objective == "span":
            return Corrupted(corpus, span, span_layout(options, tokenizer, seq_len), seed or 0)
        plain = (
            Packed(corpus, span, seq_len, chosen)
            if corpus.examples
            else Windows(corpus, span, seq_len, options.document_ends)
        )
        return Prefixed(plain, seed or 0, not corpus.examples) if options.objective == "prefix" else plain

    parts = [rows(corpus, span, chosen) for corpus, span, _, chosen in stretches]
    weights = [stretch.weight for stretch in stretches if stretch.weight]
    if len(weights) > 1:
        if seed is not None:
            return Blend([Shuffled(part, seed + (n << 32)) for n, part in enumerate(parts)], weights)
        # A stored run must validate on the windows that it began with, and its stores show how old it is.
        stores = [stretch.corpus for stretch in stretches if stretch.corpus.origin]
        return Blend(parts, weights, whole=not stores or not all(store.has_first_rules for store in stores))
    whole = parts[0] if len(parts) == 1 else Joined(parts)
    return whole if seed is None else Shuffled(whole, seed)


def _conversations(stretch: Stretch, options: DataOptions) -> Ids:
    """The number of each example's conversation; nothing for a source that is cut in file order."""
    as_megatron = options.split and stretch.corpus.sequence_ends is not None
    in_order = options.test_examples == 0 or options.objective == "span" or as_megatron
    has_examples = stretch.corpus.examples and stretch.span
    return held_out_order(stretch) if has_examples and not in_order else np.empty(0, np.int64)


def _shares(tokens: int, given: list[float] | None, tested: float) -> list[float]:
    if given and any(given[1:]):
        return given if all(given) else [given[0], sum(given[1:]) / 2, sum(given[1:]) / 2]
    usual = min(_HELD_OUT_SHARE, _HELD_OUT_TOKENS / max(1, tokens))
    held_out = [max(usual, _VALIDATED * tested), max(usual, tested)]
    return [1 - sum(held_out), *held_out]


def _dealt(stretch: Stretch, conversations: Ids, shares: list[float]) -> list[Stretch]:
    """Whole conversations in these shares, the last split's first. Nothing if there is not one for each."""
    total = conversations.max(initial=-1) + 1
    if total < len(shares):
        return []
    cuts = [0]
    for left in range(len(shares) - 1, 0, -1):
        cuts.append(min(cuts[-1] + max(1, round(shares[left] * total)), total - left))
    sides = [(low <= conversations) & (conversations < high) for low, high in pairwise([*cuts, total])]
    return [stretch._replace(chosen=np.flatnonzero(side)) for side in reversed(sides)]


def _split(stretch: Stretch, shares: list[float] | None, seq_len: int) -> list[Stretch]:
    size = len(stretch.span)
    if not shares or not any(shares[1:]):
        held_out = min(_HELD_OUT_SHARE * size, _HELD_OUT_TOKENS)
        return _cut(stretch, [size - 2 * held_out, held_out, held_out], seq_len)
    shares = _shares(size, shares, 0)
    ends = stretch.corpus.sequence_ends
    if ends is None or size < len(stretch.corpus.tokens):
        return _cut(stretch, [share * size for share in shares], seq_len)
    # Exactly where Megatron cuts, so that what was held out there is held out here.
    counts = [round(share * len(ends)) for share in (shares[0], shares[0] + shares[1])]
    cuts = [0, *(int(ends[count - 1 : count][0]) if count else 0 for count in counts), size]
    for name, (start, stop) in zip(("train", "validation", "test"), pairwise(cuts), strict=True):
        if stop - start < seq_len:
            raise UserError(
                f"--split leaves {stop - start:,} tokens of {stretch.corpus.name} for the {name} split, and "
                f"one window needs {seq_len:,}. Give it a larger share, or leave out --split."
            )
    return [stretch._replace(span=range(*pair)) for pair in pairwise(cuts)]


def _cut(stretch: Stretch, sizes: list[float], seq_len: int) -> list[Stretch]:
    """Stretches of about these sizes, in file order. Each has at least a window, or an example."""
    corpus, stop = stretch.corpus, len(stretch.span)
    # Examples are counted whole, so that no cut falls inside one.
    total, least = (corpus.documents_before(stop), 1) if corpus.examples else (stop, seq_len)
    if total < least * len(sizes):
        found, each = ("examples", "one") if corpus.examples else ("tokens", f"a window of {seq_len:,}")
        fix = "Give more." if corpus.examples else "Give more text or a smaller --seq-len."
        raise UserError(
            f"Too little text in {corpus.name}: found {total:,} {found}, and {least * len(sizes):,} are "
            f"needed, {each} for each of {len(sizes)} splits. {fix}"
        )
    cuts = [total]
    for index in range(len(sizes) - 1, 0, -1):
        lowest, highest = least * index, cuts[0] - least
        cut = min(max(cuts[0] - round(sizes[index] * total / stop), lowest), highest)
        if not corpus.examples:
            leeway = _LEEWAY * min(cuts[0] - cut, max(sizes[index - 1], least))
            before = corpus.documents_before(cut)
            nearby = [corpus.start_of(n) for n in (before, min(before + 1, len(corpus.ends)))]
            allowed = [end for end in nearby if lowest <= end <= highest and abs(end - cut) <= leeway]
            cut = min((abs(end - cut), end) for end in allowed)[1] if allowed else cut
        cuts.insert(0, cut)
    places = [0, *(map(corpus.start_of, cuts) if corpus.examples else cuts)]
    return [stretch._replace(span=range(*pair)) for pair in pairwise(places)]
