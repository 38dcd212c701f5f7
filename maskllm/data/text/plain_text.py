"""Plain text files, and long texts in pieces."""

import re
from collections.abc import Iterator
from typing import TextIO

from maskllm.data.text import streams
from maskllm.data.text.documents import Broken, Document, valid_text

PIECE = 100_000  # characters; a tokenizer needs a hundred times the memory of the text that it is given

_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\n(?=\w)", re.DOTALL)


def pieces(text: str) -> Iterator[str]:
    """Cut before a space between two words, where no token spans the cut; failing that, at a line's start."""
    start = 0
    while len(text) - start > PIECE:
        span = (text, start + PIECE // 2, start + PIECE)
        match = _LAST_WORD_GAP.match(*span) or _LAST_LINE_START.match(*span)
        cut = match.end() if match else start + PIECE
        yield text[start:cut]
        start = cut
    yield text[start:]


def plain_text(stream: TextIO, verbatim: bool) -> Iterator[Document | Broken]:
    """The file as one document. Editors differ on white space at the end, so only `verbatim` keeps it."""
    held: list[str] = []
    size, line, starts = 0, 1, True
    damage: list[Broken] = []
    try:
        for part in streams.lines(stream, PIECE):
            try:
                held.append(valid_text(part))
                size += len(part)
            except Broken as error:
                yield Broken(str(error), line)
            line += part.endswith("\n")
            if size > 2 * PIECE:
                *whole, rest = pieces("".join(held))
                for piece in whole:
                    yield Document(piece, starts=starts, ends=False)
                    starts = False
                held, size = [rest], len(rest)
    except Broken as error:
        damage.append(error)
    rest = "".join(held).removesuffix("\x1a")
    yield Document(rest if verbatim else rest.rstrip(), starts=starts)
    yield from damage
