"""JSON Lines, JSON arrays and indented JSON, a record at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from maskllm.data.text import streams
from maskllm.data.text.chats import is_turn
from maskllm.data.text.documents import Broken, Record

_DECODER = json.JSONDecoder(strict=False)  # a tab typed into a string means a tab
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # joined files leave byte-order marks, and DOS leaves a Ctrl-Z
_BLOCK = 1 << 16


def json_records(stream: TextIO, head: str) -> Iterator[Record | Broken]:
    first = head.lstrip().partition("\n")[0].rstrip()
    indented = first.endswith(("{", "[", ":")) or (first.endswith(",") and not first.endswith("},"))
    several = "\n" in head.strip()
    spans_lines = (first.startswith("[") and not (first.endswith("]") and several and _is_json(first))) or (
        indented and several
    )
    return _spanning_lines(stream) if spans_lines else _line_by_line(stream)


def _is_json(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(line) is not None
    return False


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
                is_array = isinstance(value, list) and not any(map(is_turn, value[:1]))
                values += [Record(number, each) for each in (value if is_array else [value])]
        except (ValueError, RecursionError) as error:
            yield Broken(_invalid(error), number)
        else:
            yield from values


def _spanning_lines(stream: TextIO) -> Iterator[Record]:
    """An array may be larger than memory. After a fault, the next record cannot be found, so reading ends."""
    text, place, line, in_array = "", 0, 1, False
    chat, chat_line, chat_size = list[object](), 0, 0  # an array of messages is one record
    while True:
        start = _skip(text, place)
        line, place = line + text.count("\n", place, start), start
        if text.startswith("]" if in_array else "[", place):
            if chat:
                yield Record(chat_line, chat)
            in_array, place, chat, chat_size = not in_array, place + 1, [], 0
            continue
        try:
            value, place = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            fault, text, place = getattr(error, "pos", start) - start, text[start:], 0
            streams.require_within_limit(len(text), line)
            cut_short = fault > len(text) - 16 or str(error).startswith("Unterminated")
            try:  # doubling, so that a long record is parsed only a few times
                more = stream.read(max(_BLOCK, len(text))) if cut_short else ""
            except Exception as damage:
                raise streams.damaged(damage, line) from damage
            if not more and text:
                line += text.count("\n", 0, fault)
                raise Broken(f"{_invalid(error)}, so nothing after it can be read", line) from error
            if not more and in_array:
                raise Broken("the JSON array is never closed, so the file is truncated", line) from None
            if not more:
                return
            text += more
        else:
            if in_array and (chat or is_turn(value)):
                chat_line, chat_size = chat_line if chat else line, chat_size + place - start
                streams.require_within_limit(chat_size, chat_line)
                chat.append(value)
            else:
                yield Record(line, value)
            line += text.count("\n", start, place)
