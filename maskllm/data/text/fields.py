"""From the fields of a record to running text, a prompt with its target, or a chat."""

import json
from typing import Any

from maskllm.data.text.chats import Json, from_cell, is_turn, normal_messages, normal_tools
from maskllm.data.text.documents import Broken, Document, plain_name, valid_text
from maskllm.data.text.layouts import ANSWERS, CHATS, TARGETS, TEXTS, Layouts, RecordFields, among

MAX_EXAMPLE = 4_000_000  # characters; an example is tokenised whole

_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_OF_CHATS = (*_SYSTEMS, "history", "tools", "functions", "chat_template_kwargs")
# Fields that describe a record, and are no part of what the model should read.
_LABELS = {"", "id", "idx", "index", "uuid", "source", "url", "category", "meta", "metadata", "unnamed: 0"}


class Fields(Layouts):
    """Turns records into documents."""

    def document(self, record: object, line: int) -> Document:
        """An empty row gives a blank document."""
        if isinstance(record, str):
            document = (
                Document("", prompt=valid_text(record)) if self.prompts else Document(valid_text(record))
            )
        elif not isinstance(record, dict):
            raise Broken(f"expected an object with a text field, found {str(record)[:40]}")
        elif all(value in (None, "") for value in record.values()):
            return Document("", line)
        else:
            written = record.get("written") if isinstance(record.get("written"), dict) else None
            own = {name: value for name, value in record.items() if not (written and value is written)}
            document = self._read(own)._replace(written=written)
        if len(document.text) + len(document.prompt or "") > MAX_EXAMPLE and (
            document.is_example or self.prompts
        ):
            raise Broken(f"an example or prompt longer than the limit of {MAX_EXAMPLE:,} characters")
        if self.prompts and not _asks(document):
            return Document("", line)
        return document._replace(line=line, raw=record if self.prompts else None)

    def _read(self, record: Json) -> Document:
        if not self._text and "role" in record and "content" in record:
            raise Broken('a chat message on its own; a chat is a list of them, or {"messages": [...]}')
        # A list of accepted answers is no target, but a scorer can use it.
        lists = [name for name in among(record, *ANSWERS) if isinstance(record[name], list)]
        layout = self.layout(tuple(name for name in record if self._text or name not in lists))
        if layout.prompt is None and layout.text and not self._holds_chat(layout.text, record[layout.text]):
            return Document(_text_of(record, layout.text))
        if all(_is_empty(record[name]) for name in layout.fields):
            return Document("")
        rest = {name: value for name, value in record.items() if name not in layout.fields}
        turns = _turns(record, layout)
        document = self._chat(turns, rest) if turns is not None else self._pair(record, layout)
        unused = [name for name in rest if not _is_empty(rest[name]) and plain_name(name) not in _LABELS]
        notes = [f"the field {name[:40]!r} is not used" for name in unused]
        text = next((rest[name] for name in among(unused, *TEXTS) if isinstance(rest[name], str)), None)
        plain = None
        if text and turns is not None and not self._text:
            plain = Document(
                valid_text(text), notes=("the chat is not used, and its text field is read instead",)
            )
        elif document.messages and _is_bare(record, layout):
            plain = _as_pair(document.messages)
        return document._replace(notes=(*document.notes, *notes), plain=plain)

    def _holds_chat(self, name: str, value: object) -> bool:
        if isinstance(value, list) or not value:
            return isinstance(value, list)
        if plain_name(name) in TEXTS:
            return False
        return plain_name(name) in CHATS or not self._text or _as_turns(value) is not None

    def _pair(self, record: Json, layout: RecordFields) -> Document:
        target = _spelled(_target(record, layout))
        if not target.strip() and not self.prompts:
            raise Broken(f"the target {layout.text!r} is empty")
        return Document(target, prompt=_request(record, layout))

    def _chat(self, turns: object, rest: Json) -> Document:
        """Takes the fields that belong to the chat out of `rest`."""

        def take(*wanted: str) -> Any:
            name = next((name for name in among(rest, *wanted) if not _is_empty(rest[name])), None)
            return None if name is None else rest.pop(name)

        unused: list[str] = []
        listed = from_cell(turns)
        messages = normal_messages(
            [*_history(take("history")), *listed] if type(listed) is list else turns, unused
        )
        if messages and messages[-1]["role"] == "user":  # a logged request, with its reply beside it
            answer = take(*TARGETS, *(name for name in among(rest, *ANSWERS) if type(rest[name]) is not list))
            messages += normal_messages(_answer_turns(answer, in_chat=True), unused)
        if system := take(*_SYSTEMS):
            turn = system if isinstance(system, dict) else {"content": system}
            opening = normal_messages([turn | {"role": "system"}])
            messages = messages if messages[:1] == opening else opening + messages
        if not (messages if self.prompts else [m for m in messages if is_scored(m)]):
            raise Broken(
                "a chat in which the assistant never speaks, or only with weight 0, so nothing is scored"
            )
        options = from_cell(take("chat_template_kwargs")) or {}
        if not isinstance(options, dict):
            raise Broken(f"chat_template_kwargs must be an object, found {str(options)[:40]}")
        return Document(
            valid_text("\n".join(message["content"] for message in messages)),
            messages=messages,
            tools=normal_tools(take("tools", "functions")),
            template_options=options,
            notes=tuple(f"{what} are not used" for what in unused),
        )


def is_scored(message: Json) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and value in ("", "[]", "{}", [], {}))


def _text_of(record: Json, name: str | None) -> str:
    value = None if name is None else record[name]
    if value is not None and not isinstance(value, str):
        raise Broken(f"the field {name!r} holds {str(value)[:40]}, which is not text")
    return valid_text(value or "")


def _as_turns(value: object) -> list[Any] | None:
    found = from_cell(value)
    if is_turn(found):
        return [found]
    return found if isinstance(value, list) or (type(found) is list and any(map(is_turn, found))) else None


def _target(record: Json, layout: RecordFields) -> Any:
    return None if layout.text is None else record[layout.text]


def _spelled(value: object) -> str:
    """A number, a flag or an object is written as JSON spells it."""
    text = value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
    return valid_text(text or "")


def _answer_turns(answer: object, in_chat: bool) -> list[Any]:
    if (in_chat or not isinstance(answer, str)) and (turns := _as_turns(answer)) is not None:
        return turns
    return [{"role": "assistant", "content": text}] if (text := _spelled(answer)).strip() else []


def _request(record: Json, layout: RecordFields) -> str:
    """An instruction opens its request. Any other prompt closes it, since the answer goes on from its end."""
    contexts = (record[name] if type(record[name]) is list else [record[name]] for name in layout.contexts)
    about, prompt = [_spelled(part) for parts in contexts for part in parts], _text_of(record, layout.prompt)
    is_instruction = plain_name(layout.prompt or "") == "instruction"
    return "\n\n".join(filter(None, [prompt, *about] if is_instruction else [*about, prompt]))


def _is_bare(record: Json, layout: RecordFields) -> bool:
    """Whether the prompt and its target are plain text, which needs no chat template."""
    if layout.prompt is None or plain_name(layout.prompt) == "instruction":
        return False
    answer = _target(record, layout)
    return _as_turns(record[layout.prompt]) is None and (isinstance(answer, str) or _as_turns(answer) is None)


def _turns(record: Json, layout: RecordFields) -> object:
    """The record as a chat, or None if it is a bare prompt and target."""
    if layout.prompt is None:
        return _target(record, layout)
    if _is_bare(record, layout) and not among(record, *_OF_CHATS):
        return None
    before = _as_turns(record[layout.prompt])
    after = _answer_turns(_target(record, layout), in_chat=before is not None)
    return [*([{"role": "user", "content": _request(record, layout)}] if before is None else before), *after]


def _as_pair(messages: list[Json]) -> Document:
    texts = [message["content"] for message in messages]
    answer = texts.pop() if messages[-1]["role"] == "assistant" else ""
    return Document(answer, prompt="\n\n".join(texts))


def _asks(document: Document) -> bool:
    if document.messages is None:
        return bool((document.text if document.prompt is None else document.prompt).strip())
    turns = [message for message in document.messages if message["role"] != "system"]
    questions = [turn for turn in turns if turn["role"] != "assistant"]
    return any(turn["content"].strip() for turn in questions or turns)


def _history(value: object) -> list[Any]:
    """Earlier turns, given as such or as pairs of a question and its answer."""
    found, turns = from_cell(value) or [], []
    for item in found if isinstance(found, list) else [found]:
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return turns
