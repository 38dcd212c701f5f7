"""What every engine takes and gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from maskllm.data import Document

MOST_AT_ONCE = 1024  # sequences on one GPU; more are no faster


class Prompt(NamedTuple):
    text: str = ""  # to show
    content: str | list[dict[str, Any]] = ""  # a text, or the turns of a chat
    tools: list[Any] | None = None
    answer: str | None = None
    template_options: dict[str, Any] | None = None
    has_end: bool = True  # False for running text, whose continuation need not stop
    ids: Sequence[int] = ()
    record: Document | None = None


class Reply(NamedTuple):
    ids: list[int]  # without the stop token
    text: str
    stopped: bool  # whether the model ended the reply itself, before the limit did


class Decoding(NamedTuple):
    """The model's own generation settings are ignored, since a repetition penalty would hide its loops."""

    temperature: float = 0.0
    seed: int = 0
    fewest: int = 0  # new tokens
    progress: bool = True


GREEDY = Decoding()


class TextEngine(Protocol):
    name: str

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        """One reply for each prompt, in their order, of up to `limit` tokens."""

    def close(self) -> None:
        """Give back the memory and the connections."""


def generate_replies(model: Any, tokenizer: Any, prompts: Sequence[Sequence[int]], limit: int) -> list[Reply]:
    from importlib import import_module

    engine = import_module("maskllm.inference.transformers_engine").InMemory(model, tokenizer)
    return list(engine([Prompt(ids=ids) for ids in prompts], limit))
