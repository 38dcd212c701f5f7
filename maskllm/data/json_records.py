"""JSON Lines, JSON arrays and indented JSON, a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from maskllm.data import streams
from maskllm.data.documents import Broken, Record

_DECODER = json.JSONDecoder(strict=False)  # a tab typed into a string means a tab
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # joined files leave byte-order marks, and DOS leaves a Ctrl-Z
_BLOCK = 1 << 20


def json_records(stream: TextIO, head: str) -> Iterator[Record | Broken]:
    first = head.lstrip().partition("\n")[0].rstrip()
    indented = first.endswith(("{", "[", ":")) or (first.endswith(",") and not first.endswith("},"))
    spans_lines = first.startswith("[") or (indented and "\n" in head.strip())
    return _spanning_lines(stream) if spans_lines else _line_by_line(stream)


def _invalid(error: Exception) -> str:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return f"not valid JSON ({reason})"


def _skip(text: str, place: int) -> int:
    match = _BETWEEN.match(text, place)
    assert match
    return match.end()


def _line_by_line(stream: TextIO) -> Iterator[Record | Broken]:
    for number, line in enumerate(streams.lines(stream), 1):
        values, place = [], 0
        try:
            while (place := _skip(line, place)) < len(line):
                value, place = _DECODER.raw_decode(line, place)
                values.append(Record(number, value))
        except (ValueError, RecursionError) as error:
            yield Broken(_invalid(error), number)
        else:
            yield from values


class _Buffer:
    """The unread text of a stream, and the line at which it starts."""

    def __init__(self, stream: TextIO) -> None:
        self._parts = streams.lines(stream, _BLOCK)
        self._damage: Broken | None = None
        self.text, self.place, self.line = "", 0, 1

    def advance(self, place: int) -> None:
        self.line += self.text.count("\n", self.place, place)
        self.place = place

    def extend(self) -> bool:
        """At least double what is held, so that a long record is parsed only a few times."""
        parts = [self.text[self.place :]]
        if len(parts[0]) > streams.MAX_RECORD:
            raise Broken(streams.too_long(), self.line)
        wanted = max(_BLOCK, len(parts[0]))
        try:
            while wanted > 0 and (part := next(self._parts, "")):
                parts.append(part)
                wanted -= len(part)
        except Broken as damage:
            self._damage = damage  # the records before it are good
        if len(parts) == 1 and self._damage:
            raise self._damage
        self.text, self.place = "".join(parts), 0
        return len(parts) > 1


def _spanning_lines(stream: TextIO) -> Iterator[Record]:
    """After a fault here there is no telling where the next record starts, so reading ends."""
    held, in_array = _Buffer(stream), False
    while True:
        held.advance(_skip(held.text, held.place))
        if held.place == len(held.text):
            if held.extend():
                continue
            if in_array:
                raise Broken("the JSON array is never closed, so the file is truncated", held.line)
            return
        if held.text[held.place] == ("]" if in_array else "["):
            in_array = not in_array
            held.advance(held.place + 1)
            continue
        try:
            value, end = _DECODER.raw_decode(held.text, held.place)
        except json.JSONDecodeError as error:
            line = held.line + held.text.count("\n", held.place, error.pos)
            cut_short = error.pos > len(held.text) - 16 or error.msg.startswith("Unterminated")
            if cut_short and held.extend():
                continue
            raise Broken(f"{_invalid(error)}, so nothing after it can be read", line) from error
        except (ValueError, RecursionError) as error:
            raise Broken(f"{_invalid(error)}, so nothing after it can be read", held.line) from error
        yield Record(held.line, value)
        held.advance(end)
