"""Brings a chat in any common dialect to one form: OpenAI's, as our server hands it to a chat template."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from maskllm.data.text.documents import Broken, plain_name

Json = dict[str, Any]

_CALL = "a call"  # no role, but what some dialects write in place of one
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "tool_response", "tool_result"], "tool"),
    **dict.fromkeys(["function_response", "function-response", "function_call_output"], "tool"),
    **dict.fromkeys(["function_call", "function-call", "tool_call"], _CALL),
}
_CONTENTS = ("content", "value", "parts", "text", "output")
REASONINGS = ("reasoning", "reasoning_content", "thinking")  # each template reads one of them
_WEIGHTS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training")
_TOOL_FIELDS = ("name", "description", "parameters", "strict")  # in the server's order


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    turn = _cleaned(value)
    role = plain_name(str(turn.get("role", turn.get("from"))))
    return role in _ROLES and any(name in turn for name in ("content", "value", "parts", "tool_calls"))


def from_cell(value: object) -> Any:
    """A list or an object that was saved as text: as JSON, or by pandas as Python would print it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(value.strip())
    if re.match(r"\[\{'(role|content|from)'", value):
        raise Broken("a chat that is cut short, or printed by numpy; save it as JSON Lines or Parquet")
    return value


def normal_messages(turns: object, unused: list[str] | None = None) -> list[Json]:
    """Each message has a `role` and text as its `content`. What cannot be kept is added to `unused`.

    A call has its `arguments` as an object, and an answer that is not to be scored has `weight` 0.
    """
    turns = from_cell(turns)
    if not isinstance(turns, list) or not all(isinstance(from_cell(turn), dict) for turn in turns):
        raise Broken(f"expected text or a list of chat messages, found {str(turns)[:40]}")
    messages: list[Json] = []
    for turn in turns:
        for message in _messages(from_cell(turn), [] if unused is None else unused):
            if message["role"] == _CALL and messages and messages[-1]["role"] == "assistant":
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                messages[-1] = message | messages[-1] | {"tool_calls": calls}
            else:
                messages.append(message | {"role": "assistant"} if message["role"] == _CALL else message)
    _number_calls(messages)
    return messages


def normal_tools(tools: object) -> list[Json] | None:
    found = from_cell(tools) or []
    listed = [from_cell(tool) for tool in (found if isinstance(found, list) else [found])]
    if not all(isinstance(tool, dict) for tool in listed):
        raise Broken(f"expected a list of tools, found {str(tools)[:40]}")
    groups = (tool.get("function_declarations") or tool.get("functionDeclarations") for tool in listed)
    return [
        _tool(each) for tool, group in zip(listed, groups, strict=True) for each in group or [tool]
    ] or None


def _tool(tool: Json) -> Json:
    function = from_cell(tool.get("function") or tool)
    if not isinstance(function, dict) or "name" not in function:
        return tool  # one that is built into the model
    function = function | {"parameters": from_cell(function.get("parameters", function.get("input_schema")))}
    fields = {name: function[name] for name in _TOOL_FIELDS if function.get(name) is not None}
    return {"type": "function", "function": fields}


def _cleaned(turn: Json) -> Json:
    return {plain_name(str(name)): value for name, value in turn.items() if value is not None}


def _take(turn: Json, *names: str) -> Any:
    """Remove all of these fields, and give the first that was there."""
    return next(iter([turn.pop(name) for name in names if name in turn]), None)


def _messages(given: Json, unused: list[str]) -> Iterator[Json]:
    """One message, after any tool results that the turn holds as parts."""
    turn = _cleaned(given)
    role = _take(turn, "role", "from", "type")
    content, calls = _take(turn, *_CONTENTS), from_cell(_take(turn, "tool_calls", "function_call")) or []
    reasoning, weight = _take(turn, *REASONINGS), _take(turn, *_WEIGHTS)
    role = _ROLES.get(plain_name(role), plain_name(role)) if isinstance(role, str) else None
    calls = list(calls) if isinstance(calls, list) else [calls]
    if role == _CALL and content is None:
        calls, turn = [turn], {}
    if role is None or (content is None and not calls and not reasoning):
        raise Broken(f"a chat message needs a role and text as its content, found {str(given)[:60]}")
    if role == _CALL and content is not None:
        thought, end, rest = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        content, calls = thought + end, found if isinstance(found := from_cell(rest), list) else [found]
    texts, results = list[str](), list[Json]()
    for kind, part in _parts(content, role):
        if kind == "text":
            texts.append(part)
        elif kind == "reasoning":
            reasoning = f"{reasoning}\n{part}" if reasoning else part
        else:
            (calls if kind == "call" else results).append(part)
    yield from results
    if results and not texts and not calls:
        return
    if "call_id" in turn:
        turn["tool_call_id"] = turn.pop("call_id")
    message = turn | {"role": role, "content": "\n".join(texts)}
    message |= {"tool_calls": [_call(call) for call in calls]} if calls else {}
    message |= dict.fromkeys(REASONINGS, str(reasoning)) if reasoning else {}
    masked = message.pop("masked", False) or str(weight).lower() in ("0", "0.0", "false")
    if role in ("assistant", _CALL) and masked:
        message["weight"] = 0
    elif not masked and weight is not None and (weight != 1 or role not in ("assistant", _CALL)):
        unused.append("weights other than 0 or 1 on an assistant turn")
    yield message


def _parts(content: object, role: str) -> Iterator[tuple[str, Any]]:
    """Each part of a turn's content, with its kind: text, reasoning, a call or a tool's result."""
    parts = content if isinstance(content, list) else [] if content is None else [content]
    found = [_part(part) for part in parts]
    if role == "tool" and not isinstance(content, str | None) and not (found and all(map(_is_tagged, parts))):
        yield "text", json.dumps(content, ensure_ascii=False, default=str)  # a result that is data
        return
    for part, each in zip(parts, found, strict=True):
        if each is None:
            raise Broken(f"a chat message needs text as its content, found {str(part)[:60]}")
        yield each


def _is_tagged(part: object) -> bool:
    return isinstance(part, dict) and _part(part) is not None and ("type" in part or len(_cleaned(part)) == 1)


def _part(given: object) -> tuple[str, Any] | None:
    if not isinstance(given, dict):
        return ("text", given) if isinstance(given, str) else None
    part = {name.replace("_", ""): value for name, value in _cleaned(given).items()}
    kind = str(part.pop("type", "text"))
    value = _take(part, "text", "value", "content", "thinking", "reasoning")
    if kind in ("tool_use", "tool_call") or "functioncall" in part:
        return "call", part.get("functioncall") or value or given
    if kind == "tool_result" or isinstance(part.get("functionresponse"), dict):
        result = part.get("functionresponse", {}).get("response", value)
        text = "\n".join(words for its_kind, words in _parts(result, "tool") if its_kind == "text")
        link = {"tool_call_id": part["tooluseid"]} if "tooluseid" in part else {}
        return "result", {"role": "tool", "content": text, **link}
    if isinstance(value, str) and (kind in ("reasoning", "thinking") or part.get("thought")):
        return "reasoning", value
    return ("text", value) if isinstance(value, str) and kind.endswith("text") else None


def _call(given: object) -> Json:
    call = from_cell(given)
    function = from_cell(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Broken(f"a tool call needs a name and arguments as JSON, found {str(given)[:60]}")
    arguments = from_cell(_take(_cleaned(function), "arguments", "args", "input", "parameters")) or {}
    if not isinstance(arguments, dict):
        raise Broken(f"the arguments of a tool call are no JSON object: {str(arguments)[:60]}")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("call_id") or call.get("id"), "type": "function", "function": function}


def _number_calls(messages: list[Json]) -> None:
    """Some dialects have no ids, and some templates need them. Results then answer the calls in order."""
    count, waiting = 0, list[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral's templates want nine characters
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
