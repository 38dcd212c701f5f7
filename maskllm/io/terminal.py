"""Showing text that others wrote, such as the name of a downloaded file."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out each character that a terminal would obey, apart from line feeds and tabs."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
