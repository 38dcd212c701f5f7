"""What can be checked in a reply without a judge: loops, JSON, tool calls and the expected answer."""

import json
import re
from collections.abc import Sequence
from typing import Any

from maskllm.inference.replies import Reply, ToolCall

PHRASE = 4  # tokens
SHORTEST_LOOP, ENDING = 16, 48  # tokens
ROUNDS = 4  # of one phrase at a reply's end
_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL | re.IGNORECASE)


def repetition(ids: Sequence[int | str], last: int = 0) -> float:
    """The share of four-token phrases that stood earlier in the reply: of all, or of the `last` so many."""
    phrases = [tuple(ids[start : start + PHRASE]) for start in range(len(ids) - PHRASE + 1)]
    earlier = phrases[:-last] if last else []
    return 1 - (len(set(phrases)) - len(set(earlier))) / (len(phrases) - len(earlier)) if phrases else 0.0


def loops(reply: Reply) -> bool:
    """Most of the reply repeats itself, or it was cut off while it did nothing else."""
    if len(pieces := reply.pieces) < SHORTEST_LOOP:
        return False
    if reply.stopped:  # a table or a list of records can be half repeats
        return repetition(pieces) >= 0.6
    return repetition(pieces) >= 0.45 or repetition(pieces, ENDING) >= 0.9 or _ends_in_rounds(pieces)


def _ends_in_rounds(pieces: Sequence[int | str]) -> bool:
    lengths = range(1, min(len(pieces), 2 * ENDING) // ROUNDS + 1)
    endings = ((length, pieces[-max(SHORTEST_LOOP, ROUNDS * length) :]) for length in lengths)
    return any(ending[length:] == ending[:-length] for length, ending in endings)


def valid_calls(reply: Reply, tools: Sequence[Any] | None) -> bool:
    """The reply makes calls. If the tools are known, each names one and has its required arguments."""
    functions = [tool.get("function", tool) for tool in tools or ()]
    required = {each.get("name"): (each.get("parameters") or {}).get("required") or [] for each in functions}
    known = all(
        name in required and arguments.keys() >= set(required[name]) for name, arguments in reply.calls
    )
    return bool(reply.calls) and (known or not tools)


def is_answer(reply: Reply, text: str | None, calls: Sequence[ToolCall] = ()) -> bool:
    """Text is compared without regard to case, spacing and a final period; JSON and calls by value."""
    if reply.unreadable or reply.error:
        return False
    if calls or reply.calls:
        return _typed(reply.calls) == _typed(calls)
    if (value := json_value(text or "")) is not None:
        return _typed(json_value(reply.text)) == _typed(value)
    return text is not None and _plain(reply.text) == _plain(text)


def json_value(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or array that the whole reply, or else its first code block, consists of."""
    for candidate in (text, *_FENCED.findall(text)[:1]):
        try:
            value = json.loads(candidate)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict | list):
            return value
    return None


def _typed(value: Any) -> object:
    """To Python, true equals 1. To a program that reads the reply, it does not."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    return isinstance(value, bool), value


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
