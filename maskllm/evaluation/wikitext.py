"""WikiText as the papers feed it to a model."""

import re
from collections.abc import Iterable

_BEFORE = [("s '", "s'"), (" @-@ ", "-"), (" @,@ ", ","), (" @.@ ", ".")]
_BEFORE += [(f" {mark} ", f"{mark} ") for mark in ":;.!?,"]
_PAIRS = ("()", "[]", "{}", '""', "''")
_AFTER = [(" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)]
_AFTER += [(" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")]


def lines_of(texts: Iterable[str]) -> list[str]:
    """The file's lines, each with its newline, from the whole file or from the hub's row for each line."""
    return [f"{line}\n" for text in texts for line in text.removesuffix("\n").split("\n")]


def joined_rows(lines: Iterable[str]) -> str:
    """WikiText-2's stream: the hub's rows, in which a blank line is empty, joined by two newlines."""
    return "\n\n".join(line if line.strip() else "" for line in lines)


def raw_file(lines: Iterable[str]) -> str:
    """The text as the original file has it, where a blank line is one space."""
    return "".join(line if line.strip() else " \n" for line in lines)


def detokenise(text: str) -> str:
    """Undo the spaces that WikiText puts around punctuation, by the rules that GPT-2's figures rest on."""
    for spaced, plain in _BEFORE:
        text = text.replace(spaced, plain)
    for pair in _PAIRS:
        opening, closing = map(re.escape, pair)
        # Matching an unclosed pair to the end of the text keeps the search linear.
        text = re.sub(f"({opening})([^{closing}]*)({closing}|\\Z)", _tighten, text)
    for spaced, plain in _AFTER:
        text = text.replace(spaced, plain)
    return text


def _tighten(pair: re.Match[str]) -> str:
    return pair[1] + pair[2].strip() + pair[3] if pair[3] else pair[0]
