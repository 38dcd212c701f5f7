"""Which fields of a record hold the text, the prompt and target, or the chat."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from maskllm.config.data import TextOptions
from maskllm.data.text.chats import is_turn
from maskllm.data.text.documents import Broken, plain_name
from maskllm.errors import UserError

TEXTS = ("text", "content", "body")
CHATS = ("messages", "conversations", "conversation")
_RARE_CHATS = ("chat", "dialog", "dialogue", "turns", "contents")  # only if no other field has a known name
_PROMPTS = ("prompt", "instruction", "inputs")
_QUESTIONS = ("question", "query", "input")  # only if there is no prompt, and the first that fits
TARGETS = ("completion", "target", "targets", "response", "output")
ANSWERS = ("answer", "expected", "reference", "label")  # only if there is no target, and the first that fits
_CONTEXTS = ("input", "context", "passage")
_CHOICES = ("choices", "options")  # beside a prompt, these are a log's reply and its settings
_WRAPPERS = ("data", "records", "rows", "items", "documents", "examples")


class RecordFields(NamedTuple):
    text: str | None  # the running text, the chat or the target; None for a prompt without an answer
    prompt: str | None = None
    contexts: tuple[str, ...] = ()  # what the prompt is about

    @property
    def fields(self) -> list[str]:
        return [name for name in (self.text, self.prompt, *self.contexts) if name is not None]


def among(names: Iterable[str], *wanted: str) -> list[str]:
    return [name for want in wanted for name in names if plain_name(name) == plain_name(want)]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


class Layouts:
    """Finds the fields that the user named, or else those with well-known names.

    With `prompts`, a record needs no answer, and one that lacks the named fields is read by well-known names:
    a run reads --data and --prompts with the same options.
    """

    def __init__(self, options: TextOptions, prompts: bool = False) -> None:
        self._text, self._prompt, self.prompts = options.text_field, options.prompt_field, prompts
        self.layouts = lru_cache(maxsize=64)(self._layouts)

    def _layouts(self, names: tuple[str, ...]) -> list[RecordFields]:
        """The ways to read a record that has these fields. A chat beats a pair, and a pair beats text."""

        def named(wanted: str) -> list[str]:
            return ([name for name in names if name == wanted] or among(names, wanted)) if wanted else []

        def alone(*wanted: str) -> list[RecordFields]:
            return [RecordFields(name) for name in among(names, *wanted)]

        def pairs(prompts: list[str], targets: list[str]) -> list[RecordFields]:
            answers: list[str | None] = [name for name in targets if name not in prompts]
            about = among(names, *_CONTEXTS, *(_CHOICES if among(prompts, "question") else ()))
            return [
                RecordFields(t, p, tuple(name for name in about if name not in (t, p)))
                for t in answers or [None] * self.prompts
                for p in prompts
            ]

        text, prompt = named(self._text), named(self._prompt)
        targets = among(names, *TARGETS) or among(names, *ANSWERS)[:1]
        if prompt:
            return pairs(prompt, text if self._text else targets)
        if text and not self._prompt:
            is_prompt = self.prompts and not among(text, *TEXTS, *CHATS, *_RARE_CHATS)
            return pairs(text, targets) if is_prompt else [RecordFields(name) for name in text]
        if (self._text or self._prompt) and not self.prompts:
            return []
        asked = among(names, *_PROMPTS) or among(names, *_QUESTIONS)[:1]
        found = pairs(asked, targets)
        has_target = self.prompts or among(names, *TARGETS)
        return alone(*CHATS) or (found if has_target else []) or alone(*TEXTS) or found or alone(*_RARE_CHATS)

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
            flag = "--prompt-field" if self.prompts else "--text-field"
            wanted = " and ".join(repr(name) for name in (self._prompt, self._text) if name) or "the text"
            raise Broken(f"no field for {wanted} among {_listed(names)}; {flag} names the right one")
        return found[0]

    def is_running_text(self, layout: RecordFields) -> bool:
        """Whether the field's name alone says so."""
        return layout.prompt is None and plain_name(layout.text or "") in TEXTS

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
        for name in [] if known else among(value, *_WRAPPERS):
            if isinstance(rows := value[name], list) and rows:
                if isinstance(names := value.get("columns"), list) and all(type(r) is list for r in rows):
                    return (dict(zip(map(str, names), row, strict=False)) for row in rows)
                return rows
        return [value]
