"""Tokenising each distinct word of a batch once. Four words in five of a megabyte of English are repeats."""

import json
import re
from array import array
from itertools import chain, pairwise
from typing import Any

import numpy as np

_GAP = re.compile(r" (?<=\S )")  # a space after something visible; the space comes first, to be found quickly
_SPACE = "\u0120"  # as byte-level vocabularies spell it
_ROW = 300  # words
_SPLITS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")  # Llama 3's and Qwen's
}


def splits_at_gaps(description: str) -> bool:
    """Whether a tokenizer.json is of a kind that is known to treat the two sides of any gap apart."""
    parts = json.loads(description)
    first = parts.get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])

    def splits(step: dict[str, Any]) -> bool:
        if step.get("type") == "Split":
            return step["pattern"].get("Regex") in _SPLITS and step["behavior"] == "Isolated"
        return step.get("type") == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]

    while steps and steps[0].get("type") == "Digits":
        steps = steps[1:]
    # Later steps see only what the first one has cut, so they cannot reach across a gap.
    return (
        bool(steps)
        and splits(steps[0])
        and all(step.get("type") == "ByteLevel" and not step["add_prefix_space"] for step in steps[1:])
        and steps[-1]["type"] == "ByteLevel"
        and (parts.get("normalizer") or {"type": "NFC"}) == {"type": "NFC"}
        and not any(
            t["rstrip"] or t["single_word"] or _GAP.search(t["content"]) for t in parts["added_tokens"]
        )
    )


class WordTokenizer:
    """Gives the same ids as from the whole texts, for a byte-level tokenizer that `splits_at_gaps`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        vocabulary = backend.get_vocab()
        self._opens_word = np.zeros(max(vocabulary.values()) + 1, bool)
        self._opens_word[[i for token, i in backend.get_vocab(False).items() if token.startswith(_SPACE)]] = (
            True
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        split = [_GAP.split(text) for text in texts]
        firsts = self._each([words.pop(0) for words in split])  # the only ones with no space before them
        look_up = self._table(set(chain.from_iterable(split))).__getitem__
        joined = (first + b"".join(map(look_up, words)) for first, words in zip(firsts, split, strict=True))
        return [np.frombuffer(ids, np.int32).tolist() for ids in joined]

    def _each(self, texts: list[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]

    def _table(self, words: set[str]) -> dict[str, bytes]:
        """A call for each word is slow. So most go in long rows, and are told apart by their one space."""
        plain = [word for word in words if word and " " not in word and not word[-1].isspace()]
        rows = [" " + " ".join(plain[start : start + _ROW]) for start in range(0, len(plain), _ROW)]
        ids = b"".join(self._each(rows))
        starts = (4 * np.flatnonzero(self._opens_word[np.frombuffer(ids, np.int32)])).tolist()
        table = {}
        if len(starts) == len(plain):  # fewer if a special token swallowed its space
            table = {
                word: ids[a:b] for word, (a, b) in zip(plain, pairwise([*starts, len(ids)]), strict=True)
            }
        others = list(words - table.keys())
        return table | dict(zip(others, self._each([" " + word for word in others]), strict=True))
