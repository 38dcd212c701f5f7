"""Finding the text, the prompt and target, or the chat in a record."""

import json
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from maskllm.data.documents import Broken, Document
from maskllm.errors import UserError

MAX_EXAMPLE = 4_000_000  # characters; an example is tokenised whole

_TEXTS = ("text", "content", "body")
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "input", "inputs")
_TARGETS = ("completion", "target", "targets", "response", "output")
_WRAPPERS = ("data", "records", "rows", "items", "documents", "examples")
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Layout(NamedTuple):
    text: str
    prompt: str | None = None
    context: str | None = None  # what an instruction is about

    @property
    def fields(self) -> list[str]:
        return [name for name in self if name is not None]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().strip("\ufeff").casefold()


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) or "none"


class Fields:
    """Turns records into documents, by the fields that the user named or else by well-known names."""

    def __init__(self, text_field: str = "", prompt_field: str = "") -> None:
        self._text, self._prompt = text_field, prompt_field
        self.layouts = lru_cache(maxsize=64)(self._layouts)

    def _layouts(self, names: tuple[str, ...]) -> list[Layout]:
        """Every way to read a record that has these fields."""

        def among(*wanted: str) -> list[str]:
            return [name for want in wanted for name in names if _plain(name) == _plain(want)]

        def named(wanted: str) -> list[str]:
            return [name for name in names if name == wanted] or among(wanted)

        if self._prompt:
            return [Layout(text, prompt) for text in named(self._text) for prompt in named(self._prompt)]
        if self._text:
            return [Layout(text) for text in named(self._text)]
        context = next(iter(among("input", "context")), None) if among("instruction") else None
        prompts = [name for name in among(*_PROMPTS) if name != context]
        pairs = [Layout(target, prompt, context) for prompt in prompts for target in among(*_TARGETS)]
        return [Layout(name) for name in among(*_TEXTS, *_CHATS)] + pairs

    def layout(self, names: tuple[str, ...]) -> Layout:
        found = self.layouts(names)
        if len(found) > 1:
            ways = " or ".join(" with ".join(map(repr, layout.fields[::-1])) for layout in found)
            pairs = " (and --prompt-field)" if any(layout.prompt for layout in found) else ""
            raise UserError(
                f"the text could be in {ways}; the fields are {_listed(names)}. "
                f"Choose with --text-field{pairs}."
            )
        if not found:
            wanted = " and ".join(repr(name) for name in (self._prompt, self._text) if name) or "the text"
            raise Broken(f"no field for {wanted} among {_listed(names)}; --text-field names the right one")
        return found[0]

    def unwrap(self, value: object) -> Iterator[object]:
        """The records of an export such as {"data": [...]}, or else the value itself."""
        if isinstance(value, dict) and not self.layouts(tuple(value)):
            for name, inner in value.items():
                if isinstance(inner, list) and inner and _plain(name) in _WRAPPERS:
                    return iter(inner)
        return iter([value])

    def document(self, record: object, line: int) -> Document:
        if isinstance(record, str):
            return Document(valid_text(record), line)
        if not isinstance(record, dict):
            raise Broken(f"expected an object with a text field, found {str(record)[:40]}")
        if not self._text and "role" in record and "content" in record:
            raise Broken('a chat message on its own; a chat is {"messages": [...]}')
        layout = self.layout(tuple(record))
        value = record[layout.text]
        if layout.prompt is not None:
            document = _pair(record, layout, line)
        elif isinstance(value, list) or (_plain(layout.text) in _CHATS and value):
            document = _chat(_from_json(value), line, record.get("tools"))
        else:
            return Document(_text_of(record, layout.text), line)
        if len(document.text) + len(document.prompt or "") > MAX_EXAMPLE:
            raise Broken(f"an example longer than the limit of {MAX_EXAMPLE:,} characters")
        return document


def valid_text(text: str) -> str:
    """Readers keep undecodable bytes as lone surrogates, so that the record can be named."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.start + 1]
            raise Broken(
                f"bytes that are no character, at {near!a}; "
                "if the file is not UTF-8, --encoding names its own"
            ) from None
    return text


def _text_of(record: dict[str, Any], name: str | None) -> str:
    value = None if name is None else record[name]
    if value is not None and not isinstance(value, str):
        raise Broken(f"the field {name!r} holds {str(value)[:40]}, which is not text")
    return valid_text(value or "")


def _from_json(value: object) -> object:
    """A table holds a list as JSON in a cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _pair(record: dict[str, Any], layout: Layout, line: int) -> Document:
    assert layout.prompt is not None
    before, after = record[layout.prompt], record[layout.text]
    if isinstance(before, list) and isinstance(after, list):
        return _chat(before + after, line, record.get("tools"))
    prompt, target = _text_of(record, layout.prompt), _text_of(record, layout.text)
    if not target.strip():
        raise Broken(f"the target {layout.text!r} is empty")
    if _plain(layout.prompt) != "instruction":
        return Document(target, line, prompt=prompt)
    request = "\n\n".join(filter(None, [prompt, _text_of(record, layout.context)]))
    return _chat([{"role": "user", "content": request}, {"role": "assistant", "content": target}], line, None)


def _chat(turns: object, line: int, tools: object) -> Document:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Broken(f"expected text or a list of chat messages, found {str(turns)[:40]}")
    messages = [_message(turn) for turn in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise Broken("a chat in which the assistant never speaks, so nothing would be scored")
    text = "\n".join(message["content"] for message in messages)
    tools = _from_json(tools)
    return Document(text, line, messages=messages, tools=tools if isinstance(tools, list) else None)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    message = {_plain(name): value for name, value in turn.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise Broken(f"a chat message needs a role and text as its content, found {str(turn)[:60]}")
    return {**message, "role": _SPEAKERS.get(_plain(role), _plain(role)), "content": valid_text(content)}
