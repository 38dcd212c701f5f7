"""The bookkeeping of a run: its clock, its history, the best mask so far, and its checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache

import torch
from torch import Tensor

from maskllm.config.prune import METHODS
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.learning.identity import Identity
from maskllm.learning.optim.initial_logits import StartingPoint
from maskllm.learning.prior import Prior
from maskllm.learning.record.best import Best
from maskllm.learning.record.checkpoints import Checkpoints, SavedState
from maskllm.learning.record.events import Event
from maskllm.learning.record.mask_statistics import MaskStatistics
from maskllm.learning.trainer import Trainer

log = logging.getLogger(__name__)

HISTORY = 100  # events that a run keeps, beside its validations
REPORT_SECONDS = 5


@dataclass
class Progress:
    step: int = 0  # steps done; the place in the data is this times the batch size
    seconds: float = 0
    best_step: int = 0  # 0: nothing has beaten the prior
    best_loss: float = math.inf  # as `Validation.rank`
    history: list[Event] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)  # the own ones being learned; prompts as ~id


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        splits: Splits,
        prior: Prior,
        observe: Callable[[Event], None],
        should_stop: Callable[[], bool],
        model_name: str,
    ) -> None:
        self.trainer, self.splits, self.observe, self.should_stop = trainer, splits, observe, should_stop
        self.options, self.optimizer, self.ranks = trainer.options, trainer.optimizer, trainer.ranks
        self.progress = Progress()
        self.checkpoints: Checkpoints | None = None
        self.best = Best(trainer, prior, model_name)
        self._gathered: dict[int, Callable[[], Prior]] = {}
        self._firm, self._learned = bool(prior.weights), prior.mask.method not in METHODS
        self._statistics = MaskStatistics(trainer.optimizer, self.best.choices)

    def start(self, folder: Location | None, identity: Identity, inputs: Mapping[str, Tensor]) -> None:
        """Resume from `folder`, or else start at the prior. `inputs` is as `StartingPoint` has it."""
        if self.optimizer.updates and inputs:
            self.optimizer.updates.scale_by_inputs(inputs)
        saved = None
        if folder:
            self.checkpoints = Checkpoints(folder, identity, self.ranks.host, self.options.keep_checkpoints)
            saved = self.checkpoints.restore(self._state())
        if saved:
            self.progress = Progress(history=[Event(**event) for event in saved.pop("history")], **saved)
        else:
            self.optimizer.start_from(StartingPoint(self.best.choices, inputs, self._firm, self._learned))
        self._statistics.figures()  # churn counts from here
        self._first_step = self._reported_step = self.progress.step
        self._started = self._reported = self._saved = time.monotonic()
        if not saved:
            self.report(validate=True)
            return
        self._save_best()
        if self.ranks.host.rank == 0:
            step, steps, begun = self.progress.step, self.options.steps, self.progress.history[-1].steps
            log.info(
                "Resuming at step %d of %d%s.", step, steps, f", extended from {begun}" * (steps > begun)
            )

    def after_step(self) -> bool:
        """Do what is due, and say whether to stop. Clocks and signals differ, so the workers agree first."""
        self.progress.step += 1
        options, step, now = self.options, self.progress.step, time.monotonic()
        stop, late, quiet = self.ranks.host.any(
            self.should_stop(),
            now - self._saved > 60 * options.checkpoint_minutes,
            now - self._reported > REPORT_SECONDS,
        )
        last = step == options.steps
        save = stop or late or last or step % options.checkpoint_every == 0
        validate = last or step % (options.validate_every or max(options.steps // 10, 100)) == 0
        # A report finds a NaN, so one comes before every checkpoint.
        if (save and self.checkpoints) or validate or quiet or self._in_history(step):
            self.report(validate)
        if save and self.checkpoints:
            self.checkpoints.save(step, self._state(), asdict(self.progress))
            self._save_best()
            self._saved = time.monotonic()
        if stop:
            self.finish_writing()
            self.ranks.host.any(False)  # nobody leaves until every file is written
        return stop and not last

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
            **self._statistics.figures(),
        )
        self._reported, self._reported_step = now, step
        if step == 0:
            self._started = now
        if validate or self._in_history(step):
            progress.history.append(event)
        if self.ranks.host.rank == 0:
            self.observe(event)

    def finish_writing(self) -> None:
        if self.checkpoints:
            self.checkpoints.wait()

    def gathered_best(self) -> Callable[[], Prior]:
        """As `Best.gather`, but once for each best step."""
        if (step := self.progress.best_step) not in self._gathered:
            self._gathered = {step: cache(self.best.gather())}
        return self._gathered[step]

    def _save_best(self) -> None:
        assert self.checkpoints is not None
        if not self.checkpoints.holds_best(self.progress.best_step):
            self.checkpoints.save_best(self.progress.best_step, self.gathered_best())

    def _state(self) -> SavedState:
        state = {}
        for optimizer in self.trainer.optimizers:
            tensors = optimizer.tensors()
            if optimizer.updates:
                tensors["best_weights"] = self.best.weights[optimizer]
            if optimizer is self.optimizer:
                state[optimizer.flat.layout] = tensors | {"best": self.best.choices}
            else:
                state[optimizer.flat.layout] = {f"embedding_{name}": t for name, t in tensors.items()}
        return state

    def _in_history(self, step: int) -> bool:
        return step % max(self.options.steps // HISTORY, 1) == 0

    def _read_loss(self) -> float:
        """The mean since the last report. This waits for the GPU."""
        norms = [optimizer.norm for optimizer in self.trainer.optimizers]
        loss, *sums = self.ranks.world.sum(torch.stack([self.trainer.loss_sum, *norms])).tolist()
        self.trainer.loss_sum.zero_()
        self._require_finite(loss + sum(sums))
        return float(loss) / self.ranks.world.size / max(self.progress.step - self._reported_step, 1)

    def _validate(self) -> float:
        progress = self.progress
        choices = self.optimizer.choices() if progress.step else self.best.choices
        found = self.trainer.validate(self.splits.validation, choices)
        loss, rank = self.ranks.host.exchange(found)[0]  # one verdict, whatever the workers' rounding
        self._require_finite(loss)
        # Unlearning loops costs a little perplexity, so there the latest mask is the best.
        if rank < progress.best_loss or self.splits.train.traits.looping:
            progress.best_loss, progress.best_step = rank, progress.step
            self.best.update(choices)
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
