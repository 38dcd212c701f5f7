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
from serve.engines.batch import CachedBatch, fitting_context, prefill, require_plain_cache, rope_switches
from serve.engines.sampler import Sampler, score
from serve.errors import ApiError, engine_down, out_of_memory

log = logging.getLogger(__name__)

_JOINS_PER_STEP = 8  # reading a prompt stalls the running sequences


@dataclass(eq=False)
class _Sequence:
    ids: list[int]  # the prompt, then what has been generated
    sampling: Sampling
    sampler: Sampler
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
            prompt = score(logits[:-1], self.ids[1:], sampling.logprobs or 0) if scoring else []
            tokens = [self.sampler.pick(logits[-1], self.ids)] if sampling.max_tokens else []
        except ApiError as error:
            self.send(error)
            return
        self.send(Step(tokens, prompt))
        self.ids += [token.id for token in tokens]
        self.generated += len(tokens)
        if self.generated == sampling.max_tokens or self.ids[-1] in sampling.stop_ids:
            self.send(None)


@dataclass
class _Cohort:
    """Sequences that are decoded together, in the order of the batch's rows."""

    batch: CachedBatch
    members: list[_Sequence] = field(default_factory=list)

    def drop(self, leaving: list[_Sequence]) -> None:
        rows = [row for row, sequence in enumerate(self.members) if sequence not in leaving]
        self.batch.keep(rows)
        self.members = [self.members[row] for row in rows]


class TransformersEngine:
    name = "transformers"

    def __init__(self, model: PreTrainedModel, max_running: int, context: int | None = None) -> None:
        with torch.inference_mode():
            require_plain_cache(model)
        self.device, self.max_running = model.device, max_running
        self.context = context or fitting_context(model)
        self._model, self._switches = model, rope_switches(model)
        self._groups = [_Cohort(CachedBatch(model)) for _ in range(len(self._switches) + 1)]
        self._running: list[_Sequence] = []
        self._waiting: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Step]:
        sequence = _Sequence(list(prompt), sampling, Sampler(sampling, self.device))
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
                self._fail(out_of_memory())
            except Exception:
                log.exception("The engine failed.")
                self._stopped = True
        while not self._waiting.empty():
            self._running += filter(None, [self._waiting.get()])
        self._fail(engine_down())

    def _admit(self) -> None:
        for _ in range(min(_JOINS_PER_STEP, self.max_running - len(self._running))):
            if self._running and self._waiting.empty():
                return
            if (sequence := self._waiting.get()) is None:
                return
            if not sequence.done:
                self._running.append(sequence)
                self._join(sequence)
                self._drop_finished()

    def _group_of(self, sequence: _Sequence) -> _Cohort:
        """Only sequences on the same side of a RoPE switch share a batch, or one would change the other."""
        return self._groups[sum(len(sequence.ids) > length for length in self._switches)]

    def _join(self, sequence: _Sequence) -> None:
        group, scoring = self._group_of(sequence), sequence.sampling.score_prompt and not sequence.generated
        try:
            cache, logits = prefill(self._model, sequence.ids, scoring)
            sequence.advance(logits)
        except torch.OutOfMemoryError:  # no batch has been touched, so the others go on
            sequence.send(out_of_memory())
            return
        if not sequence.done:
            group.batch.add(cache)
            group.members.append(sequence)

    def _decode(self) -> None:
        for group in self._groups:
            # A sequence that has grown past a switch is read again, with the new frequencies.
            grown = [sequence for sequence in group.members if self._group_of(sequence) is not group]
            group.drop(grown)
            for sequence in grown:
                self._join(sequence)
            if group.members:
                logits = group.batch.step([sequence.ids[-1] for sequence in group.members])
                for sequence, row in zip(group.members, logits, strict=True):
                    sequence.advance(row[None])
        self._drop_finished()

    def _drop_finished(self) -> None:
        self._running = [sequence for sequence in self._running if not sequence.done]
        for group in self._groups:
            group.drop([sequence for sequence in group.members if sequence.done])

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
