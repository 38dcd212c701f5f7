"""The bookkeeping of a run: its clock, its history, the best mask so far, and its checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from maskllm.config.prune import METHODS
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.learning.checkpoints import Checkpoints
from maskllm.learning.events import Event
from maskllm.learning.prior import Prior
from maskllm.learning.start import Start
from maskllm.learning.trainer import Trainer
from maskllm.learning.watch import MaskWatch
from maskllm.storage import Location

log = logging.getLogger(__name__)

HISTORY = 100  # events that a run keeps, beside its validations
REPORT_SECONDS = 5


@dataclass
class Progress:
    step: int = 0  # steps done; the place in the data is this times the batch size
    seconds: float = 0
    best_step: int = 0
    best_loss: float = math.inf
    history: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class Due:
    report: bool
    validate: bool
    save: bool
    stop: bool


class Run:
    def __init__(
        self,
        trainer: Trainer,
        splits: Splits,
        prior: Prior,
        observe: Callable[[Event], None],
        should_stop: Callable[[], bool],
    ) -> None:
        self.trainer, self.splits, self.observe, self.should_stop = trainer, splits, observe, should_stop
        self.options, self.optimizer, self.ranks = trainer.options, trainer.optimizer, trainer.ranks
        self.progress = Progress()
        self.checkpoints: Checkpoints | None = None
        # The best so far stays in host memory. It starts as the prior, so a run never returns anything worse.
        self.best = {"best": trainer.flat.choices_of(prior.mask)}
        if self.optimizer.updates:
            if prior.weights:
                trainer.flat.replace_kept(self.optimizer.values, self.best["best"], prior.weights)
            self.best["best_weights"] = self.optimizer.values.to("cpu", copy=True)
        self._firm, self._learned = bool(prior.weights), prior.mask.method not in METHODS
        self._watch = MaskWatch(self.optimizer, self.best["best"])

    def start(self, folder: Location | None, settings: dict[str, Any], inputs: Mapping[str, Tensor]) -> None:
        """Resume from `folder`, or else start at the prior. `inputs` is as `Start` has it."""
        if self.optimizer.updates:
            self.optimizer.updates.scale_by(inputs)
        saved = None
        if folder:
            layout, keep = self.trainer.flat.layout, self.options.keep_checkpoints
            self.checkpoints = Checkpoints(folder, settings, layout, self.ranks.host, keep)
            saved = self.checkpoints.restore(self._tensors())
        if saved:
            self.progress = Progress(history=[Event(**event) for event in saved.pop("history")], **saved)
        else:
            self.optimizer.start_from(Start(self.best["best"], inputs, self._firm, self._learned))
        self._watch.figures()  # churn counts from here
        self._first_step = self._reported_step = self.progress.step
        self._started = self._reported = self._saved = time.monotonic()
        if not saved:
            self.report(validate=True)
        elif self.ranks.host.rank == 0:
            log.info("Resuming at step %d of %d.", self.progress.step, self.options.steps)

    def due(self) -> Due:
        """What the last step calls for. Clocks and signals differ between workers, so they agree first."""
        options, step, now = self.options, self.progress.step, time.monotonic()
        stop, late, quiet = self.ranks.host.any(
            self.should_stop(),
            now - self._saved > 60 * options.checkpoint_minutes,
            now - self._reported > REPORT_SECONDS,
        )
        last = step == options.steps
        save = self.checkpoints is not None and (stop or late or last or step % options.checkpoint_every == 0)
        validate = last or step % (options.validate_every or max(options.steps // 10, 100)) == 0
        # A report finds a NaN, so one comes before every checkpoint.
        return Due(save or validate or quiet or self._in_history(step), validate, save, stop and not last)

    def report(self, validate: bool) -> None:
        progress, step = self.progress, self.progress.step
        loss = self._read_loss()
        validation_loss = self._validate() if validate else None
        now = time.monotonic()
        progress.seconds += now - self._reported if step else 0
        rate = (step - self._first_step) / (now - self._started)
        schedule = self.optimizer.schedule
        event = Event(
            step=step,
            steps=self.options.steps,
            loss=loss,
            tokens_per_second=rate * self.options.batch_size * self.splits.train.seq_len,
            seconds_left=(self.options.steps - step) / rate if rate else 0.0,
            temperature=schedule.temperature,
            scale=schedule.scale,
            learning_rate=self.trainer.recipe.learning_rate * schedule.rate_factor,
            validation_loss=validation_loss,
            **self._watch.figures(),
        )
        self._reported, self._reported_step = now, step
        if step == 0:
            self._started = now
        if validate or self._in_history(step):
            progress.history.append(event)
        if self.ranks.host.rank == 0:
            self.observe(event)

    def save(self) -> None:
        assert self.checkpoints is not None
        self.checkpoints.save(self.progress.step, self._tensors(), asdict(self.progress))
        self._saved = time.monotonic()

    def finish_writing(self) -> None:
        if self.checkpoints:
            self.checkpoints.wait()

    def _tensors(self) -> dict[str, Tensor]:
        return self.optimizer.tensors() | self.best

    def _in_history(self, step: int) -> bool:
        return step % max(self.options.steps // HISTORY, 1) == 0

    def _read_loss(self) -> float:
        """The mean since the last report. This waits for the GPU."""
        loss, norm = self.ranks.world.sum(torch.stack([self.trainer.loss_sum, self.optimizer.norm])).tolist()
        self.trainer.loss_sum.zero_()
        self._require_finite(loss + norm)
        return float(loss) / self.ranks.world.size / max(self.progress.step - self._reported_step, 1)

    def _validate(self) -> float:
        progress = self.progress
        choices = self.optimizer.choices() if progress.step else self.best["best"]
        loss = self.trainer.validate(self.splits.validation, choices)
        loss = self.ranks.host.exchange(loss)[0]  # one verdict, whatever the workers' rounding
        self._require_finite(loss)
        if loss < progress.best_loss:
            progress.best_loss, progress.best_step = loss, progress.step
            self.best["best"].copy_(choices)
            if self.optimizer.updates:
                self.best["best_weights"].copy_(self.optimizer.values)
        return loss

    def _require_finite(self, value: float) -> None:
        if math.isfinite(value):
            return
        if self.progress.step == 0:
            raise UserError(
                "The model's loss is not finite before any training. Check its weights with `maskllm eval`."
            )
        self.finish_writing()
        self.ranks.host.any(False)
        raise UserError(
            f"The loss or its gradient stopped being finite by step {self.progress.step}. Earlier "
            "checkpoints are intact. Start a new run with a lower --learning-rate, or with --dtype float32."
        )
