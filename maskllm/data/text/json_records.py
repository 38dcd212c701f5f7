"""JSON values one after another, a record at a time: JSON Lines, arrays and indented JSON alike."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from maskllm.data.text import streams
from maskllm.data.text.chats import is_turn
from maskllm.data.text.documents import Broken, Record

_DECODER = json.JSONDecoder(strict=False)  # a tab typed into a string means a tab
# Joined files leave byte-order marks between records, and DOS leaves a Ctrl-Z.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]|\Z")
_NEXT_RECORD = re.compile(r"(?<=\n)[^\s\]}]")  # where reading goes on after a fault
_BLOCK = 1 << 16


def json_records(stream: TextIO) -> Iterator[Record | Broken]:
    """An array may be larger than memory, so its items are parsed one by one."""
    text, place, line, array_line, lost = "", 0, 1, 0, False
    chat, chat_size = list[object](), 0  # an array of messages is one record
    while True:
        found = (_NEXT_RECORD if lost else _NEXT_VALUE).search(text, place + lost)
        start = found.start() if found else len(text) - 1
        line, place = line + text.count("\n", place, start), start
        if not found:
            if not (more := _read(stream, _BLOCK, line)):
                return
            text, place = text[-1] + more, 0
            continue
        lost = False
        if text.startswith("]" if array_line else "[", start):
            if chat:
                yield Record(array_line, chat)
            array_line, place, chat, chat_size = 0 if array_line else line, start + 1, [], 0
            continue
        try:
            value, place = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            fault, reason = getattr(error, "pos", start), str(getattr(error, "msg", error))
            streams.require_within_limit(len(text) - start, line)
            cut_short = fault > len(text) - 16 or reason.startswith("Unterminated")
            # Doubling, so that a long record is parsed only a few times.
            if cut_short and (more := _read(stream, max(_BLOCK, len(text) - start), line)):
                text, place = text[start:] + more, 0
            elif start < len(text):
                yield Broken(f"not valid JSON ({reason.removesuffix(' at')})", line)
                lost, chat, array_line = True, [], 0 if array_line == line else array_line
            elif array_line:
                raise Broken("the JSON array is never closed, so the file is truncated", line) from None
            else:
                return
        else:
            if array_line and (chat or is_turn(value)):
                streams.require_within_limit(chat_size := chat_size + place - start, array_line)
                chat.append(value)
            else:
                yield Record(line, value)
            line += text.count("\n", start, place)


def _read(stream: TextIO, size: int, line: int) -> str:
    try:
        return stream.read(size)
    except Exception as error:
        raise streams.damaged(error, line) from error
