"""WikiText as the papers feed it to a model."""

import re

_BEFORE = [("s '", "s'"), (" @-@ ", "-"), (" @,@ ", ","), (" @.@ ", ".")]
_BEFORE += [(f" {mark} ", f"{mark} ") for mark in ":;.!?,"]
_PAIRS = ("()", "[]", "{}", '""', "''")
_AFTER = [(" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)]
_AFTER += [(" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")]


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
