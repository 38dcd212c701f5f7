"""What the API asks of an engine. Engines deal in token ids; text is the caller's business."""

import math
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from serve.errors import not_finite

if TYPE_CHECKING:
    import torch

MAX_SEED = 2**63 - 1
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for an impossible token: JSON has no infinity


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """vLLM answers OpenAI's routes by itself, so its engine reads only what the other routes set."""

    max_tokens: int  # 0 only scores the prompt
    min_tokens: int = 0  # before which nothing ends it
    stop_ids: frozenset[int] = frozenset()  # the only tokens that end a sequence
    ignore_eos: bool = False  # the EOS is then among them only by the client's wish
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives go with each token's own log-probability
    score_prompt: bool = False
    top_p_decay: float = 0.0
    top_p_bound: float = 0.0
    banned_after: tuple[frozenset[int], frozenset[int]] | None = None  # after one of these, none of those

    def seeded(self, seed: int | None, offset: int) -> "Sampling":
        return replace(self, seed=None if seed is None else (seed + offset) & MAX_SEED)


class Token(NamedTuple):
    """Log-probabilities are the model's own: before temperature, penalties and filters."""

    id: int
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # likeliest first

    @classmethod
    def scored(cls, id: int, logprob: float, top: Iterable[tuple[int, float]]) -> "Token":
        if math.isnan(logprob):
            raise not_finite()
        return cls(id, max(logprob, LOWEST_LOGPROB), tuple((i, max(p, LOWEST_LOGPROB)) for i, p in top))


class Step(NamedTuple):
    tokens: list[Token]
    prompt: list[Token]  # with `score_prompt`, the first step scores every prompt token but the first


class Engine(Protocol):
    name: str
    device: "torch.device"
    context: int  # the most tokens in a sequence
    max_running: int  # sequences that it decodes at once

    def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Step]:
        """At least one step. Closing the generator frees the sequence. Failures are `ApiError`s."""

    def sequences(self) -> int:
        """How many sequences it holds, running or waiting."""

    def alive(self) -> bool: ...

    def close(self) -> None: ...
