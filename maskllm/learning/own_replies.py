"""The last phase: in a part of each batch, the sparse model's own replies take the place of the answers."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from maskllm.data import Batch, Samples, Splits, scored_runs
from maskllm.data.samples.base import Row, Shuffled
from maskllm.data.samples.packing import packed_examples
from maskllm.data.samples.segments import OneExamplePerRow
from maskllm.errors import UserError
from maskllm.learning.loops import broken_off, find_loop_tokens
from maskllm.learning.recipes import (
    FEWEST_REFRESHES,
    LONGEST_REPLY,
    OWN_WINDOWS,
    TOKENS_AT_ONCE,
)
from maskllm.learning.sampler import Question
from maskllm.learning.trainer import Trainer


class OwnReplies:
    """`written` holds the chats in use, with a prompt's tokens as ~id. Checkpoints keep that list."""

    def __init__(self, trainer: Trainer, splits: Splits, written: list[list[int]]) -> None:
        self._trainer, self._train, self._stops, self._written = trainer, splits.train, splits.stops, written
        steps, self._size = trainer.options.steps, trainer.options.batch_size
        length = 0 if splits.train.traits.prompted else int(trainer.recipe.own_replies * steps)
        self._first, self._rows = steps - length, math.ceil(OWN_WINDOWS * self._size)
        worth_it = math.ceil(TOKENS_AT_ONCE / self._rows / splits.train.seq_len)
        self._period = min(worth_it, math.ceil(length / FEWEST_REFRESHES))
        self._samples = self._packed()
        self._seconds: list[float] = []  # that each refresh took
        if length:
            _require_replies(trainer)

    def mixed_into(self, batch: Batch, step: int) -> Batch:
        """The batch that this step learns. Every worker calls this."""
        if step < self._first:
            self._written.clear()  # an extension finds those of the end before it
            return batch
        turn = (step - self._first) % self._period
        if not turn or not self._written:
            begun = time.monotonic()
            self._written[:] = self._answer(step, self._period - turn)
            self._samples = self._packed()
            self._seconds.append(time.monotonic() - begun)
        if self._samples is None:
            return batch
        own = self._samples.batch(turn * self._rows, self._rows)
        loop_tokens = torch.zeros_like(batch.labels, dtype=torch.bool)
        loop_tokens[: self._rows] = torch.from_numpy(find_loop_tokens(own.labels.numpy()))
        fields = {name: field for name, field in vars(batch).items() if field is not None}
        mixed = {name: torch.cat([getattr(own, name), field[self._rows :]]) for name, field in fields.items()}
        return replace(Batch(**mixed), loop_tokens=loop_tokens)

    def writing_seconds(self, step: int) -> tuple[float, float]:
        """Those spent since this process began, and those to come after `step`, once a refresh shows them."""
        if not self._seconds:
            return 0, 0
        coming = range(self._first, self._trainer.options.steps, self._period)
        return sum(self._seconds), statistics.fmean(self._seconds) * sum(turn > step for turn in coming)

    def _answer(self, step: int, steps: int) -> list[list[int]]:
        """Replies to the prompts of the windows that they will displace in so many steps."""
        trainer, train = self._trainer, self._train
        places = (n * self._size + row for n in range(step, step + steps) for row in range(self._rows))
        if not (chats := [chat for place in places for chat in _chats_in(train.row(place))]):
            return []
        limit = min(LONGEST_REPLY, 2 * max(len(answer) for _, answer in chats))
        requests = [Question(prompt, min(limit, train.seq_len - len(prompt))) for prompt, _ in chats]
        stops = self._stops or [statistics.mode(answer[-1] for _, answer in chats)]
        trainer.harden(trainer.optimizer.choices())
        return [
            [~token for token in prompt] + (reply if reply[-1] in stops else broken_off(reply, answer))
            for (prompt, answer), reply in zip(chats, trainer.sampler(requests, stops), strict=True)
        ]

    def _packed(self) -> Samples | None:
        if not self._written:
            return None
        tokens, ends = np.concatenate(self._written), np.cumsum(list(map(len, self._written)))
        rows = packed_examples("the sparse model's replies", tokens, ends, self._train.seq_len)
        return Shuffled(
            rows if self._train.traits.packed else OneExamplePerRow(rows), self._trainer.options.seed
        )


def _require_replies(trainer: Trainer) -> None:
    """Now, and not when most of the run is over."""
    try:
        trainer.sampler([Question([3, 4], 2)] * trainer.ranks.data.size, ())
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"This model cannot write replies while it learns ({error}). Use --own-replies 0."
        ) from error


def _chats_in(row: Row) -> Iterator[tuple[list[int], list[int]]]:
    """Each example's last answer, and all that stands before it. Running text has no prompt."""
    for ids, labels in row.segments():
        if (runs := scored_runs(labels))[0][0] > 1:
            start, stop = runs[-1]
            yield ids[:start].tolist(), ids[start:stop].tolist()
