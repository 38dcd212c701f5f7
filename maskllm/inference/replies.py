"""What every engine takes and gives."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from maskllm.data import Document

MOST_AT_ONCE = 1024  # sequences on one GPU; more are no faster
_PIECE = re.compile(r"[^\W\u2e80-\u9fff]{1,12}|\S")  # Chinese and Japanese put no spaces between words


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Prompt(NamedTuple):
    text: str = ""  # to show
    content: str | list[dict[str, Any]] = ""  # a text, or the turns of a chat
    tools: list[Any] | None = None
    answer: str | None = None  # the expected one, if any; empty where only calls are expected
    template_options: dict[str, Any] | None = None
    has_end: bool = True  # False for running text, whose continuation need not stop
    ids: Sequence[int] = ()
    calls: tuple[ToolCall, ...] = ()  # the expected ones
    source: str = ""
    record: Document | None = None


class Reply(NamedTuple):
    ids: list[int]  # all that the model wrote before `ending`; a server gives none
    text: str  # the answer, without the reasoning, the calls and their marks
    stopped: bool  # whether the model ended the reply itself, before the limit did
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    unreadable: bool = False  # it broke off in its reasoning or in a call, or a call is malformed
    error: str = ""  # why the request failed; this is then no reply at all
    ending: Sequence[int] = ()  # the tokens that ended the turn
    counted: int = 0  # tokens, by a server's word

    @property
    def shown(self) -> str:
        calls = [json.dumps(call._asdict(), ensure_ascii=False) for call in self.calls]
        reasoning = self.reasoning and f"<think>{self.reasoning}</think>"
        return "\n".join(filter(None, [reasoning, self.text, *calls]))

    @property
    def pieces(self) -> Sequence[int | str]:
        """The tokens or, where those are not known, the words and signs."""
        return self.ids or _PIECE.findall(self.shown)

    @property
    def length(self) -> int:
        return self.counted or len(self.pieces)


class Decoding(NamedTuple):
    """The model's own generation settings are ignored, since a repetition penalty would hide its loops."""

    temperature: float = 0.0
    seed: int = 0
    fewest: int = 0  # new tokens
    progress: bool = True
    role: str = "assistant"  # whose turn the model writes


GREEDY = Decoding()


class TextEngine(Protocol):
    name: str

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        """One reply for each prompt, in their order, of up to `limit` tokens."""

    def close(self) -> None:
        """Give back the memory and the connections."""
