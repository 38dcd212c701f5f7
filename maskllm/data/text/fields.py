"""Finding the text, the prompt and target, or the chat in a record."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from maskllm.data.text.chats import Json, from_cell, is_turn, normal_messages, normal_tools
from maskllm.data.text.documents import Broken, Document, plain_name, valid_text
from maskllm.errors import UserError

MAX_EXAMPLE = 4_000_000  # characters; an example is tokenised whole

_TEXTS = ("text", "content", "body")
_CHATS = ("messages", "conversations", "conversation")
_RARE_CHATS = ("chat", "dialog", "dialogue", "turns", "contents")  # only if no other field has a known name
_PROMPTS = ("prompt", "instruction", "input", "inputs")
_QUESTIONS = (*_PROMPTS, "question", "query")
_TARGETS = ("completion", "target", "targets", "response", "output")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_WRAPPERS = ("data", "records", "rows", "items", "documents", "examples")
# Fields that describe a record, and are no part of what the model should read.
_LABELS = {"", "id", "idx", "index", "uuid", "source", "url", "category", "meta", "metadata", "unnamed: 0"}


class RecordFields(NamedTuple):
    text: str | None  # the running text, the chat or the target; None for a prompt without an answer
    prompt: str | None = None
    context: str | None = None  # what an instruction is about

    @property
    def fields(self) -> list[str]:
        return [name for name in self if name is not None]


def _among(names: Iterable[str], *wanted: str) -> list[str]:
    return [name for want in wanted for name in names if plain_name(name) == plain_name(want)]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


class Fields:
    """Turns records into documents, by the fields that the user named or else by well-known names.

    With `prompts`, a record needs no answer.
    """

    def __init__(self, text_field: str = "", prompt_field: str = "", prompts: bool = False) -> None:
        self._text, self._prompt, self.prompts = text_field, prompt_field, prompts
        self.layouts = lru_cache(maxsize=64)(self._layouts)

    def _layouts(self, names: tuple[str, ...]) -> list[RecordFields]:
        """The ways to read a record that has these fields. A chat beats a pair, and a pair beats text."""

        def named(wanted: str) -> list[str]:
            return [name for name in names if name == wanted] or _among(names, wanted)

        def alone(*wanted: str) -> list[RecordFields]:
            return [RecordFields(name) for name in _among(names, *wanted)]

        if self._text and not self._prompt:
            return [RecordFields(text) for text in named(self._text)]
        instructed = _among(named(self._prompt) if self._prompt else names, "instruction")
        contexts = [name for name in _among(names, "input", "context") if name not in named(self._text)]
        context = contexts[0] if instructed and contexts else None

        def pairs(prompts: list[str], targets: Iterable[str | None]) -> list[RecordFields]:
            return [RecordFields(t, p, context) for t in targets for p in prompts if p != context]

        if self._prompt:
            return pairs(named(self._prompt), named(self._text))
        questions = _among(names, *_QUESTIONS) if self.prompts else []
        return (
            alone(*_CHATS)
            or pairs(_among(names, *_PROMPTS), _among(names, *_TARGETS))
            or pairs(questions, [None])[:1]
            or alone(*_TEXTS)
            or alone(*_RARE_CHATS)
        )

    def layout(self, names: tuple[str, ...]) -> RecordFields:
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

    def is_running_text(self, layout: RecordFields) -> bool:
        """Whether the field's name alone says so."""
        return layout.prompt is None and plain_name(layout.text or "") in _TEXTS

    def unwrap(self, value: object) -> Iterable[object]:
        """The records in a whole table, as pandas or an export writes one, or else the value itself."""
        if isinstance(value, list) and value and is_turn(value[0]):
            return value if self._text and self.layouts(tuple(value[0])) else [{"messages": value}]
        if not isinstance(value, dict) or not value:
            return [value]
        known, first = self.layouts(tuple(value)), next(iter(value.values()))
        if isinstance(first, dict) and all(isinstance(inner, dict) for inner in value.values()):
            if not known and self.layouts(tuple(first)):
                return value.values()  # {row: {column: cell}}
            is_table = all(inner.keys() == first.keys() for inner in value.values()) and not is_turn(first)
            if is_table and (len(value) > 1 or all(map(str.isdigit, first))):  # {column: {row: cell}}
                return ({name: column[row] for name, column in value.items()} for row in first)
        for name in [] if known else _among(value, *_WRAPPERS):
            if isinstance(rows := value[name], list) and rows:
                if isinstance(names := value.get("columns"), list) and all(type(r) is list for r in rows):
                    return (dict(zip(map(str, names), row, strict=False)) for row in rows)
                return rows
        return [value]

    def document(self, record: object, line: int) -> Document:
        if isinstance(record, str):
            return (
                Document("", line, valid_text(record)) if self.prompts else Document(valid_text(record), line)
            )
        if not isinstance(record, dict):
            raise Broken(f"expected an object with a text field, found {str(record)[:40]}")
        if not self._text and "role" in record and "content" in record:
            raise Broken('a chat message on its own; a chat is a list of them, or {"messages": [...]}')
        layout = self.layout(tuple(record))
        if layout.prompt is None and layout.text and not self._holds_chat(layout.text, record[layout.text]):
            return Document(_text_of(record, layout.text), line)
        rest = {name: value for name, value in record.items() if name not in layout.fields}
        turns = _turns(record, layout)
        document = self._chat(turns, rest) if turns is not None else self._pair(record, layout)
        if len(document.text) + len(document.prompt or "") > MAX_EXAMPLE:
            raise Broken(f"an example longer than the limit of {MAX_EXAMPLE:,} characters")
        unused = [name for name in rest if not _is_empty(rest[name]) and plain_name(name) not in _LABELS]
        notes = [f"the field {name[:40]!r} is not used" for name in unused]
        text = next((rest[name] for name in _among(unused, *_TEXTS) if isinstance(rest[name], str)), None)
        plain = valid_text(text) if text and turns is not None and not self._text else None
        return document._replace(line=line, notes=(*document.notes, *notes), plain=plain)

    def _holds_chat(self, name: str, value: object) -> bool:
        if isinstance(value, list) or not value:
            return isinstance(value, list)
        if plain_name(name) in _TEXTS:
            return False
        return plain_name(name) in _CHATS or not self._text or _as_turns(value) is not None

    def _pair(self, record: Json, layout: RecordFields) -> Document:
        target = _text_of(record, layout.text)
        if not target.strip() and not self.prompts:
            raise Broken(f"the target {layout.text!r} is empty")
        return Document(target, prompt=_text_of(record, layout.prompt))

    def _chat(self, turns: object, rest: Json) -> Document:
        """Takes the fields that belong to the chat out of `rest`."""

        def take(*wanted: str) -> Any:
            name = next((name for name in _among(rest, *wanted) if not _is_empty(rest[name])), None)
            return None if name is None else rest.pop(name)

        unused: list[str] = []
        listed = from_cell(turns)
        messages = normal_messages(
            [*_history(take("history")), *listed] if type(listed) is list else turns, unused
        )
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


def _turns(record: Json, layout: RecordFields) -> object:
    """The record as a chat, or None if it is a bare prompt and target."""
    answer = None if layout.text is None else record[layout.text]
    if layout.prompt is None:
        return answer
    before = _as_turns(record[layout.prompt])
    after = _as_turns(answer) if before is not None or not isinstance(answer, str) else None
    if before is None and after is None and plain_name(layout.prompt) != "instruction":
        return None
    if before is None:
        request = filter(None, [_text_of(record, layout.prompt), _text_of(record, layout.context)])
        before = [{"role": "user", "content": "\n\n".join(request)}]
    if after is None:
        text = _text_of(record, layout.text)
        after = [{"role": "assistant", "content": text}] if text.strip() else []
    return before + after


def _history(value: object) -> list[Any]:
    """Earlier turns, given as such or as pairs of a question and its answer."""
    found, turns = from_cell(value) or [], []
    for item in found if isinstance(found, list) else [found]:
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return turns
