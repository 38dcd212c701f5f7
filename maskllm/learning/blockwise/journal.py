"""The bookkeeping of a blockwise run: its clock, its events, and a checkpoint for each block."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.learning.blockwise.lessons import Lessons
from maskllm.learning.blockwise.sparse_block import SparseBlock, Version
from maskllm.learning.identity import Identity, require_same
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.record.checkpoints import Checkpoints, SavedState, stored_identity
from maskllm.learning.record.events import Event
from maskllm.learning.record.mask_statistics import MaskStatistics
from maskllm.learning.record.recorder import REPORT_SECONDS

log = logging.getLogger(__name__)

LOOK_EVERY = 10  # steps. Agreeing on the clock takes as long as a small block's step


@dataclass(frozen=True)
class BlockEvent(Event):
    """Its steps count those of all blocks, and its loss is the error of this block's output."""

    block: int | None = None
    # The rest are on validation text, at the block's end.
    start_error: float | None = None  # with the block's prior, after the learned blocks before it
    error: float | None = None
    rerouted: float | None = None  # the share of choices of experts that differ from the dense model's
    rare_experts: int | None = None


class Journal:
    """Every worker makes the same calls."""

    def __init__(
        self,
        folder: Location | None,
        identity: Identity,
        workers: Group,
        observe: Callable[[Event], None],
        should_stop: Callable[[], bool],
    ) -> None:
        self._folder, self._identity, self._workers = folder, identity, workers
        self._observe, self._should_stop = observe, should_stop
        if folder and (begun := stored_identity(folder)):  # each checkpoint is compared in full, in its turn
            require_same(begun, begun | {"recipe": identity["recipe"]}, folder)
        self.history: list[BlockEvent] = []
        self.seconds, self._ticked = 0.0, time.monotonic()
        self._checkpoints: list[Checkpoints] = []
        self._began, self._steps_taken = 0.0, 0

    def restore(self, block: SparseBlock, prior: Version) -> tuple[Version, int, BlockEvent | None]:
        """What the block has learned already, in how many steps, and the event of its end."""
        self._earlier_seconds = 0.0
        if not self._folder:
            return prior, 0, None
        place = self._folder / f"block-{block.index:04}"
        self._checkpoints.append(Checkpoints(place, self._identity, self._workers, keep=1))
        version = Version(prior.choices.clone(), prior.values)
        if not (saved := self._checkpoints[-1].restore(_state(block, version))):
            return prior, 0, None
        self._earlier_seconds = saved["seconds"]
        self.seconds += saved["seconds"]
        return version, saved["step"], BlockEvent(**saved["event"])

    def begin(self, lessons: Lessons, start: Version, done: int, blocks: int) -> None:
        """A block that has had `done` steps takes the rest. `blocks` counts all that are pruned."""
        self._lessons, self._total = lessons, blocks * lessons.options.steps
        self._step = self._reported_step = len(self.history) * lessons.options.steps + done
        self._pace = 1 - done / lessons.options.steps  # an extension adds so much to each block
        self._statistics = MaskStatistics(lessons.optimizer, start.choices)
        if not self._began and self.history and self._workers.rank == 0:
            log.info("Resuming at block %d.", lessons.block.index)
        self._began = self._began or time.monotonic()
        self._reported = time.monotonic()

    def after_step(self) -> bool:
        """Report if that is due, and say whether to stop."""
        self._step, self._steps_taken = self._step + 1, self._steps_taken + 1
        if self._step % LOOK_EVERY or self._step % self._lessons.options.steps == 0:
            return False
        stop, due = self._workers.any(self._should_stop(), time.monotonic() - self._reported > REPORT_SECONDS)
        if due:
            self.tell(self.event())
        return stop

    def event(self, **figures: Any) -> BlockEvent:
        lessons, options, schedule = self._lessons, self._lessons.options, self._lessons.optimizer.schedule
        loss = lessons.read_loss() / (self._step - self._reported_step)
        if not math.isfinite(loss):
            raise UserError(
                f"The error of block {lessons.block.index} or its gradient stopped being finite. Start a new "
                "run with a lower --learning-rate, or with --dtype float32."
            )
        self._reported, self._reported_step = time.monotonic(), self._step
        rate = self._steps_taken / (self._reported - self._began)
        figures.update(self._statistics.figures())
        tokens = options.batch_size * lessons.text.batches[0].labels.shape[1]
        return BlockEvent(
            step=self._step,
            steps=self._total,
            loss=loss,
            tokens_per_second=rate * tokens * options.steps / self._total,  # through all blocks
            seconds_left=(self._total - self._step) * self._pace / rate,
            temperature=schedule.temperature,
            scale=schedule.scale,
            learning_rate=lessons.plan.recipe.learning_rate * schedule.rate_factor,
            block=lessons.block.index,
            **figures,
        )

    def end(self, block: SparseBlock, version: Version, event: BlockEvent, is_new: bool) -> bool:
        """Keep a finished block, and say whether to stop."""
        self.history.append(event)
        self.finish_writing()
        if is_new:
            del self._lessons, self._statistics  # they hold the optimizer's state
            taken = time.monotonic() - self._ticked
            self.seconds += taken
            steps = self._identity["steps"]
            progress = {"step": steps, "seconds": self._earlier_seconds + taken, "event": asdict(event)}
            if self._folder:
                self._checkpoints[-1].save(steps, _state(block, version), progress)
            if event.step < event.steps:  # the last waits for the validation of the whole model
                self.tell(event)
        self._ticked = time.monotonic()
        return self._workers.any(self._should_stop())[0]

    def close(self, prior_loss: float, learned_loss: float) -> None:
        """With the whole model's losses on validation."""
        self.history[-1] = last = replace(self.history[-1], validation_loss=learned_loss)
        self.history.insert(0, BlockEvent(0, last.steps, 0, 0, 0, 0, 0, 0, 0, validation_loss=prior_loss))
        self.tell(last)

    def tell(self, event: Event) -> None:
        if self._workers.rank == 0:
            self._observe(event)

    def finish_writing(self) -> None:
        for checkpoints in self._checkpoints[-2:]:
            checkpoints.wait()


def _state(block: SparseBlock, version: Version) -> SavedState:
    tensors: dict[str, torch.Tensor] = {"choices": version.choices}
    return {block.flat.layout: tensors | ({"weights": version.values} if block.trained else {})}
