"""A response template for a model that ships none. Its chat template writes sample answers, to read back."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from maskllm.data.text.chats import REASONINGS
from maskllm.inference.formats import (
    AS_PYTHON,
    CALLS,
    NAME,
    REASONING,
    USUAL_CALLS,
    WRAPPING,
    Field,
    named_call,
)
from maskllm.inference.replies import ToolCall
from maskllm.inference.turns import ANSWER, as_written

PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError, SyntaxError)

_THOUGHT, _ID, _CITY = "Let me see.", "call0000", "Brest"
_SAMPLE = ToolCall("find_port", {"city": _CITY})
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_FUNCTION = {"name": _SAMPLE.name, "description": "Finds a port.", "parameters": _PARAMETERS}
_NAME_THEN_JSON = re.compile(r'(.*?)find_port(.*?)\{\s*"city":\s*"Brest"\s*\}', re.DOTALL)
_FIRST_MARK = re.compile(r"\s*(<[^>]+>|\[[^\]]+\])")


class ReplyFormat(NamedTuple):
    template: Any  # transformers' `ResponseTemplate`
    reasoning: dict[str, str]  # what opens it, and what closes it
    call_mark: str = ""  # what opens a call; left over in an answer, it shows one that was not read
    call_end: str = ""  # a special token that ends a turn of calls in place of the usual one


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))  # templates write true, false and null


def _arguments(given: Any) -> Any:
    if isinstance(given, dict) and AS_PYTHON in given:
        match ast.parse(f"f{given[AS_PYTHON]}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=named) if all(each.arg for each in named):
                given = json.dumps({x.arg: ast.literal_eval(_JsonWords().visit(x.value)) for x in named})
            case _:
                return None
    return json.loads(given) if isinstance(given, str) else given


def calls_in(message: dict[str, Any]) -> tuple[ToolCall, ...]:
    """The calls of a parsed message, or of a record's."""
    groups = [
        group for key, found in message.items() if key.startswith("tool_calls") for group in found or ()
    ]
    listed = [call for group in groups for call in (group if isinstance(group, list) else [group])]
    calls = tuple(
        ToolCall(each["function"]["name"], _arguments(each["function"]["arguments"])) for each in listed
    )
    if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
        raise ValueError("a call needs a name, and arguments by their names")
    return calls


def format_of(tokenizer: Any, end: str) -> ReplyFormat:
    """`end` is what ends the model's turn."""

    def written(**message: Any) -> str:
        text = as_written(tokenizer, **message)
        return text.partition(end)[0] if end else text

    before, _, after = written(content=ANSWER).partition(ANSWER)
    wrapping = [*WRAPPING, *(_loosely(mark) for mark in (before, after) if _FIRST_MARK.match(mark))]
    if "<response>" in str(tokenizer.chat_template):  # Granite's system prompt asks for it
        wrapping.append("</?response>")
    thinking = written(content=ANSWER, **dict.fromkeys(REASONINGS, _THOUGHT)).partition(ANSWER)[0]
    opens, _, closes = map(str.strip, thinking.partition(_THOUGHT))
    reasoning = ({opens: closes} if opens and closes else {}) | REASONING
    template = partial(_template, reasoning, wrapping)

    if not (whole := _sample_calls(tokenizer)):
        return ReplyFormat(template(USUAL_CALLS), reasoning)
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    call_end = next(filter(whole.endswith, special), "") if end and end not in whole else ""
    text = (whole.partition(end)[0] if end else whole).removesuffix(call_end)
    text = re.sub("|".join(rf"^\s*{re.escape(a)}\s*{re.escape(b)}" for a, b in reasoning.items()), "", text)
    mark, samples = found[1] if (found := _FIRST_MARK.match(text)) else "", (_SAMPLE,) * text.count(_CITY)
    for field in (*CALLS, *_call_like(text)):
        with suppress(*PARSE_ERRORS):
            if samples and calls_in(parse_response(text, template([field]), prefix="")) == samples:
                return ReplyFormat(template([field]), reasoning, mark, call_end)
    return ReplyFormat(template(USUAL_CALLS), reasoning, mark, call_end)


def _sample_calls(tokenizer: Any) -> str:
    """Two calls as the template writes them, or one if it refuses a second. Empty if it writes none."""
    calls = [{"id": f"{_ID}{n}", "type": "function", "function": _SAMPLE._asdict()} for n in range(2)]
    tools = [{"type": "function", "function": _FUNCTION}]
    texts = (as_written(tokenizer, tools, content="", tool_calls=calls[:count]) for count in (2, 1))
    return next((text for text in texts if _SAMPLE.name in text or _CITY in text), "")


def _call_like(text: str) -> Iterator[Field]:
    """The form of the sample calls in `text`, if each is a name and then its arguments as JSON."""
    if found := list(_NAME_THEN_JSON.finditer(text)):
        leads, between = [_loosely(each[1]) for each in found], _loosely(found[0][2])
        closing = rf"(?<=\}})(?:{_loosely(text[found[-1].end() :])}$|(?={leads[-1]}[\w.-]+{between}\{{))"
        yield named_call(rf"(?:{leads[0]}|(?<=\}}){leads[-1]}){NAME}{between}(?=\{{)", closing)


def _loosely(text: str) -> str:
    """A pattern for this text, with any spacing and any id of a call."""
    pattern = r"\s*".join(["", *map(re.escape, text.split()), ""])
    return re.sub(rf"{_ID}\d|(?<![\w])\d+(?![\w])", r"[\\w.:-]+", pattern)


def _template(reasoning: dict[str, str], wrapping: Sequence[str], calls: Sequence[Field]) -> Any:
    text = {"repeats": True, "join": "", "content_args": {"strip": False}}
    fields = {
        "content": text,
        "thinking": text | {"open": list(reasoning), "close": list(reasoning.values())},
        "wrapping": {"open_pattern": "|".join(wrapping), "close_pattern": ""},
    }
    fields |= {f"tool_calls_{number}": field for number, field in enumerate(calls)}
    return load_response_template({"start_anchor_pattern": "^", "fields": fields})


USUAL_FORMAT = ReplyFormat(_template(REASONING, WRAPPING, USUAL_CALLS), REASONING)  # for an unknown model
