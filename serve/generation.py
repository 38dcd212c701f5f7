"""Running the engine for one request: counting its work, and turning its tokens into text."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TypeVar

from serve.engines.base import Sampling, Step, Token
from serve.metrics import Meter
from serve.model import ServedModel
from serve.text import Decoder, StopFilter

T = TypeVar("T")


@dataclass
class TextDelta:
    """What one sequence has added since its last chunk."""

    text: str = ""  # up to a stop string
    tokens: list[Token] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # each token's text, stop string included
    prompt: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the string or token that ended it, unless that was the EOS


@dataclass(frozen=True)
class Call:
    """One admitted request's use of the model."""

    model: ServedModel
    meter: Meter

    async def steps(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Step]:
        unread = len(prompt)
        async with aclosing(self.model.engine.generate(prompt, sampling)) as steps:
            async for step in steps:
                self.meter.count(unread, len(step.tokens))
                unread = 0
                yield step

    async def chunks(
        self, prompt: list[int], sampling: Sampling, stops: Sequence[str] = (), keep_stop: bool = False
    ) -> AsyncGenerator[TextDelta]:
        """The last chunk, and only that, has a finish reason."""
        vocabulary = self.model.vocabulary
        decoder, stop_filter, left = (
            Decoder(vocabulary, prompt),
            StopFilter(stops, keep_stop),
            sampling.max_tokens,
        )
        async with aclosing(self.steps(prompt, sampling)) as steps:
            async for step in steps:
                chunk = TextDelta(prompt=step.prompt, finish_reason=None if left else "length")
                for token in step.tokens:
                    left -= 1
                    ended = token.id in sampling.stop_ids
                    silent = token.id in vocabulary.special or (ended and not keep_stop)
                    piece = "" if silent else decoder.add(token.id)
                    if ended or not left:
                        piece += decoder.flush()
                    chunk.tokens.append(token)
                    chunk.pieces.append(piece)
                    chunk.text += stop_filter.add(piece, sampling.max_tokens - left > sampling.min_tokens)
                    if ended or stop_filter.stopped or not left:
                        chunk.text += stop_filter.held
                        chunk.finish_reason = "stop" if ended or stop_filter.stopped else "length"
                        is_eos = token.id == vocabulary.tokenizer.eos_token_id and not sampling.ignore_eos
                        chunk.stop_reason = stop_filter.stopped or (
                            token.id if ended and not is_eos else None
                        )
                        break
                yield chunk
                if chunk.finish_reason:
                    return
        yield TextDelta(stop_filter.held + decoder.flush(), finish_reason="stop")


async def interleave(
    streams: Sequence[AsyncGenerator[T]], at_once: int | None = None
) -> AsyncGenerator[tuple[int, T]]:
    """Items as they come, each with its stream's index. A failure, or closing this, closes every stream."""
    arrivals: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue()
    unstarted = iter(enumerate(streams))

    async def drain() -> None:
        try:
            for index, stream in unstarted:
                async with aclosing(stream):
                    async for item in stream:
                        arrivals.put_nowait((index, item))
        except Exception as error:
            arrivals.put_nowait(error)
        arrivals.put_nowait(None)

    workers = [asyncio.create_task(drain()) for _ in streams[:at_once]]
    try:
        for _ in workers:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


async def collect(streams: Sequence[AsyncGenerator[TextDelta]]) -> list[TextDelta]:
    """Each stream as one chunk."""
    wholes = [TextDelta() for _ in streams]
    async for index, chunk in interleave(streams):
        whole = wholes[index]
        whole.text += chunk.text
        whole.tokens += chunk.tokens
        whole.pieces += chunk.pieces
        whole.prompt += chunk.prompt
        whole.finish_reason, whole.stop_reason = chunk.finish_reason, chunk.stop_reason
    return wholes
