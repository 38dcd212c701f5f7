"""What the readers yield."""

import logging
import unicodedata
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from maskllm.errors import UserError
from maskllm.io.terminal import printable

log = logging.getLogger(__name__)

_SHOWN = 10  # skipped records that are named in the log


class Document(NamedTuple):
    """Running text, a target with its `prompt`, or a chat, whose `text` is its turns joined."""

    text: str
    line: int = 1
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None
    # A long text travels in pieces, so that memory does not grow with it. `read_documents` joins them.
    starts: bool = True
    ends: bool = True
    template_options: dict[str, Any] | None = None  # for the chat template, such as `enable_thinking`
    plain: "Document | None" = None  # a chat as text or as a pair, for a model that has no chat template
    notes: tuple[str, ...] = ()  # what the user should hear about this record
    written: Any = None  # in generated text, the tokens that the model wrote
    raw: Any = None  # of a prompt, the record as it was read
    file: str = ""  # of a prompt, the name of the file that held it

    @property
    def is_example(self) -> bool:
        return self.prompt is not None or self.messages is not None

    def as_chat(self) -> "Document":
        if self.prompt is None:
            return self
        turns = [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.text}]
        return self._replace(text=f"{self.prompt}\n{self.text}", prompt=None, messages=turns)

    def without_chat(self) -> "Document":
        return self.plain._replace(line=self.line, raw=self.raw) if self.plain else self

    def notices(self, file: str) -> list["Problem"]:
        return [Problem(f"{file}, line {self.line}: {note}.", "notice", note) for note in self.notes]


class Problem(NamedTuple):
    """Travels among the documents, so that it is met at the same place however many workers read ahead."""

    message: str
    kind: Literal["broken", "fatal", "notice"] = "broken"  # --skip-bad passes over the first kind only
    topic: str = ""  # of the notices with one topic, only the first is shown


class Record(NamedTuple):
    line: int
    value: object


class Broken(Exception):
    """What is wrong with a record, and where if the raiser knows."""

    def __init__(self, reason: str, line: int = 0) -> None:
        super().__init__(reason)
        self.line = line


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Field names and roles match in any letter case, and with spaces around them."""
    return unicodedata.normalize("NFC", name).strip().strip("\ufeff").casefold()


def valid_text(text: str) -> str:
    """Readers keep undecodable bytes as lone surrogates, so that the record can be named."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.start + 1]
            raise Broken(
                f"bytes that are no character, at {near!a}; "
                "if the file is not UTF-8, name its --encoding (Excel on Windows often writes cp1252)"
            ) from None
    return text


class Problems:
    """Stops at a problem, or counts it."""

    def __init__(self, skip_bad: bool, skipped: int = 0) -> None:
        self._skip_bad = skip_bad
        self._topics: set[str] = set()
        self.skipped = skipped

    def meet(self, problem: Problem) -> None:
        message = printable(problem.message)
        if problem.topic:
            if problem.topic not in self._topics and len(self._topics) < 5 * _SHOWN:
                self._topics.add(problem.topic)
                log.warning("%s Later records like it are not listed.", message)
        elif problem.kind == "fatal":
            raise UserError(message)
        elif not self._skip_bad:
            raise UserError(f"{message} Repair it, or pass --skip-bad to leave it out.")
        else:
            self.skipped += 1
            if self.skipped <= _SHOWN:
                log.warning("Skipped %s", message)

    def report(self) -> None:
        if self.skipped:
            log.warning("Broken records or files that were skipped: %s.", f"{self.skipped:,}")
