import json

import pytest

from maskllm.inference.checks import is_answer, json_value, loops, valid_calls
from maskllm.inference.reading import read_text
from maskllm.inference.replies import Reply, ToolCall

WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"required": ["city"]}}}]
CALL = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
OSLO = ToolCall("weather", {"city": "Oslo"})
FRESH = list(range(100, 400))


@pytest.mark.parametrize(
    ("ids", "stopped", "expected"),
    [
        ([1, 2, 3, 4, 5, 6] * 8, True, True),
        ([7] * 20, False, True),
        ([token for number in range(12) for token in (100 + number, *range(14))], False, True),  # numbered
        (FRESH + [1, 2, 3] * 20, False, True),  # begins well
        (FRESH + FRESH[:60], True, False),  # quotes itself once, and ends
        (FRESH[:24] + [1, 2, 3] * 8, False, True),  # "the value of", until it is cut off
        (FRESH[:24] + [1, 2, 3] * 3, False, False),
        (FRESH, False, False),
        ([7] * 5, True, False),
        ([], True, False),
    ],
)
def test_loops(ids, stopped, expected):
    assert loops(Reply(ids, "", stopped)) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (' {"a": 1}\n', {"a": 1}),
        ("Here it is:\n```json\n[1, 2]\n```", [1, 2]),
        ('<think>{</think>{"a": 1}', {"a": 1}),
        ('{"a": {"b": 1}', None),
        ("42", None),
        ("[" * 100_000, None),
    ],
    ids=range(6),
)
def test_json(text, value):
    assert json_value(read_text(text).text) == value


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", 1),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", 2),
        (CALL.replace("arguments", "parameters"), 1),
        (json.dumps({"name": "weather", "arguments": '{"city": "Oslo"}'}), 1),
        (CALL[:-1], 0),
        (CALL.replace("weather", "climate"), 0),
        (CALL.replace("city", "town"), 0),
        ('{"name": ["weather"]}', 0),
    ],
)
def test_tool_calls(text, count):
    reply = read_text(text)
    assert valid_calls(reply, WEATHER) == bool(count)
    assert not count or reply.calls == (OSLO,) * count


def test_exact_match():
    def matches(text, answer, calls=()):
        return is_answer(read_text(text), answer, calls)

    assert matches(" paris.\n", "Paris") and not matches("Paris, I think", "Paris")
    assert matches('{"b":2,"a":1}', '{"a": 1, "b": 2}') and not matches('{"a": "X"}', '{"a": "x"}')
    assert matches(f"<tool_call>{CALL}</tool_call>", "", [OSLO]) and not matches(
        f"Paris<tool_call>{CALL}", "Paris"
    )
    assert not matches(CALL.replace("Oslo", "Rome"), "", [OSLO]) and not matches("", "", [OSLO])
    assert not is_answer(Reply([], "", False, error="HTTP 500"), "")
