"""The transformers engine: one thread decodes all running sequences as a batch, which waiting ones join."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve.engines.base import Sampling, Step
from serve.engines.batch import Batch, require_plain_cache
from serve.engines.sampler import Sampler, score
from serve.errors import ApiError, engine_down

log = logging.getLogger(__name__)

_JOINS_PER_STEP = 8  # reading a prompt stalls the running sequences


@dataclass(eq=False)
class _Sequence:
    prompt: list[int]
    sampling: Sampling
    sampler: Sampler
    last: int
    generated: int = 0
    done: bool = False
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    outbox: asyncio.Queue[Step | ApiError | None] = field(default_factory=asyncio.Queue)

    def send(self, item: Step | ApiError | None) -> None:
        """Anything but a step ends the sequence."""
        if not self.done:
            self.loop.call_soon_threadsafe(self.outbox.put_nowait, item)
        if not isinstance(item, Step):
            self.done = True

    def advance(self, logits: Tensor) -> None:
        """Take the next token from the last row of `logits`. Earlier rows are the prompt's."""
        sampling = self.sampling
        try:
            scoring = sampling.score_prompt and not self.generated
            prompt = score(logits[:-1], self.prompt[1:], sampling.logprobs or 0) if scoring else []
            tokens = [self.sampler.pick(logits[-1], self.last)] if sampling.max_tokens else []
        except ApiError as error:
            self.send(error)
            return
        self.send(Step(tokens, prompt))
        for token in tokens:
            self.last, self.generated = token.id, self.generated + 1
        if self.generated == sampling.max_tokens or self.last in sampling.stop_ids:
            self.send(None)


class TransformersEngine:
    name = "transformers"
    lacks = frozenset({"response_format"})

    def __init__(self, model: PreTrainedModel, max_running: int) -> None:
        with torch.inference_mode():
            require_plain_cache(model)
        self.device, self._max_running = model.device, max_running
        self._batch = Batch(model)
        self._running: list[_Sequence] = []
        self._waiting: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Step]:
        sequence = _Sequence(prompt, sampling, Sampler(sampling, self.device), prompt[-1])
        self._waiting.put(sequence)
        try:
            # Checked after the put: the thread sets the flag before it empties the queue.
            if self._stopped:
                raise engine_down()
            while (item := await sequence.outbox.get()) is not None:
                if isinstance(item, ApiError):
                    raise item
                yield item
        finally:
            sequence.done = True

    @torch.inference_mode()
    def _work(self) -> None:
        while not self._stopped:
            try:
                self._admit()
                self._decode()
            except torch.OutOfMemoryError:
                log.warning("Out of memory with %d sequences. Lower --max-running.", len(self._running))
                self._fail(ApiError("The server ran out of memory. Try again, or send less at once.", 503))
            except Exception:
                log.exception("The engine failed.")
                self._stopped = True
        while not self._waiting.empty():
            self._running += filter(None, [self._waiting.get()])
        self._fail(engine_down())

    def _admit(self) -> None:
        for _ in range(min(_JOINS_PER_STEP, self._max_running - len(self._running))):
            if self._running and self._waiting.empty():
                return
            if (sequence := self._waiting.get()) is None:
                return
            if not sequence.done:
                self._running.append(sequence)
                sequence.advance(self._batch.add(sequence.prompt, sequence.sampling.score_prompt))
                self._drop_finished()

    def _decode(self) -> None:
        if self._running:
            logits = self._batch.step([sequence.last for sequence in self._running])
            for sequence, row in zip(self._running, logits, strict=True):
                sequence.advance(row[None])
            self._drop_finished()

    def _drop_finished(self) -> None:
        rows = [row for row, sequence in enumerate(self._running) if not sequence.done]
        self._batch.keep(rows)
        self._running = [self._running[row] for row in rows]

    def _fail(self, error: ApiError) -> None:
        for sequence in self._running:
            sequence.send(error)
        self._drop_finished()

    def sequences(self) -> int:
        return len(self._running) + self._waiting.qsize()

    def alive(self) -> bool:
        return not self._stopped

    def close(self) -> None:
        self._stopped = True
        self._waiting.put(None)
        self._thread.join()
