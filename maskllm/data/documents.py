"""What the readers yield."""

import logging
from typing import Any, Literal, NamedTuple

from maskllm.errors import UserError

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

    @property
    def is_example(self) -> bool:
        return self.prompt is not None or self.messages is not None


class Problem(NamedTuple):
    """Travels among the documents, so that it is met at the same place however many workers read ahead."""

    message: str
    kind: Literal["broken", "fatal", "notice"] = "broken"  # --skip-bad passes over the first kind only


class Record(NamedTuple):
    line: int
    value: object


class Broken(Exception):
    """What is wrong with a record, and where if the raiser knows."""

    def __init__(self, reason: str, line: int = 0) -> None:
        super().__init__(reason)
        self.line = line


class Problems:
    """Stops at a problem, or counts it."""

    def __init__(self, skip_bad: bool, skipped: int = 0) -> None:
        self._skip_bad = skip_bad
        self._notices = 0
        self.skipped = skipped

    def meet(self, problem: Problem) -> None:
        if problem.kind == "notice":
            self._notices += 1
            if self._notices <= _SHOWN:
                log.warning("%s", problem.message)
        elif problem.kind == "fatal":
            raise UserError(problem.message)
        elif not self._skip_bad:
            raise UserError(f"{problem.message} Repair it, or pass --skip-bad to leave it out.")
        else:
            self.skipped += 1
            if self.skipped <= _SHOWN:
                log.warning("Skipped %s", problem.message)

    def report(self) -> None:
        if self.skipped:
            log.warning("Broken records or files that were skipped: %s.", f"{self.skipped:,}")
