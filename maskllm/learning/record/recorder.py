"""The bookkeeping of a run: its clock, its history, the best mask so far, and its checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from statistics import fmean

import torch
from torch import Tensor

from maskllm.config.prune import METHODS
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.learning.identity import Identity
from maskllm.learning.loops import struck_in
from maskllm.learning.optim.initial_logits import StartingPoint
from maskllm.learning.prior import Prior
from maskllm.learning.record.answers import WrittenTask, is_clearly_better, validated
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
    prior_loss: float = math.inf
    history: list[Event] = field(default_factory=list)
    best_scores: list[float] = field(default_factory=list)  # on the task, for each validation answer
    top_scores: list[float] = field(default_factory=list)  # those of the mask with the highest mean so far
    scored_by: str = ""  # as `WrittenTask.way`
    replies: list[list[int]] = field(default_factory=list)  # the own ones being learned; prompts as ~id

    def offer(self, rank: float, scores: list[float], scored_by: str) -> bool:
        """Whether this step's mask is the new best. The rank decides, unless a mask clearly scores lower.

        Both masks also meet the top scorer, or many small losses could add up unseen.
        """
        if scored_by != self.scored_by:
            self.best_scores, self.top_scores, self.scored_by = [], [], scored_by
        self.top_scores = max(scores, self.top_scores, key=sum)
        rivals = scores, self.best_scores, self.top_scores
        beaten, best_beaten = (any(is_clearly_better(x, own) for x in rivals) for own in rivals[:2])
        self.prior_loss = self.prior_loss if self.step else rank
        # Unlearning loops leads away from the teacher on purpose, so the later mask need only beat the prior.
        unlearning = any(struck_in([token for token in chat if token >= 0]) for chat in self.replies)
        if is_best := not beaten and (
            best_beaten or rank < (self.prior_loss if unlearning else self.best_loss)
        ):
            self.best_step, self.best_loss, self.best_scores = self.step, rank, scores
        return is_best


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        splits: Splits,
        prior: Prior,
        observe: Callable[[Event], None],
        should_stop: Callable[[], bool],
        model_name: str,
        task: WrittenTask | None = None,
    ) -> None:
        self.trainer, self.splits, self.observe, self.should_stop = trainer, splits, observe, should_stop
        self.options, self.optimizer, self.ranks = trainer.options, trainer.optimizer, trainer.ranks
        self.progress, self._task = Progress(), task
        # Writing replies takes as long as many steps.
        self._interval = self.options.validate_every or max(self.options.steps // (4 if task else 10), 100)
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
            self.checkpoints = Checkpoints(folder, identity, self.ranks.host, self.options.kept_checkpoints)
            saved = self.checkpoints.restore(self._state())
        if saved:
            self.progress = Progress(history=[Event(**event) for event in saved.pop("history")], **saved)
        else:
            self.optimizer.start_from(StartingPoint(self.best.choices, inputs, self._firm, self._learned))
        self._statistics.figures()  # churn counts from here
        self._first_step = self._reported_step = self.progress.step
        self._started = self._reported = self._saved = time.monotonic()
        if not (saved and self.checkpoints):
            self.report(validate=True)
            return
        self.checkpoints.save_best(self.progress.best_step, self.gathered_best)
        if self.ranks.host.rank == 0:
            step, steps, begun = self.progress.step, self.options.steps, self.progress.history[-1].steps
            log.info(
                "Resuming at step %d of %d%s.", step, steps, f", extended from {begun}" * (steps > begun)
            )

    def after_step(self, writing: tuple[float, float]) -> bool:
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
        validate = last or step % self._interval == 0
        # A report finds a NaN, so one comes before every checkpoint.
        if (save and self.checkpoints) or validate or quiet or self._in_history(step):
            self.report(validate, writing)
        if save and self.checkpoints:
            self.checkpoints.save(step, self._state(), asdict(self.progress))
            self.checkpoints.save_best(self.progress.best_step, self.gathered_best)
            self._saved = time.monotonic()
        if stop:
            self.finish_writing()
            self.ranks.host.any(False)  # nobody leaves until every file is written
        return stop and not last

    def report(self, validate: bool, writing: tuple[float, float] = (0, 0)) -> None:
        """`writing` is the seconds of own replies, spent and to come. They fall late, and unevenly."""
        progress, step = self.progress, self.progress.step
        loss = self._read_loss()
        validation_loss, validation_score = self._validate() if validate else (None, None)
        now = time.monotonic()
        progress.seconds += now - self._reported if step else 0
        done, (spent, coming) = step - self._first_step, writing
        rate, pace = done / (now - self._started), (now - self._started - spent) / max(done, 1)
        schedule = self.optimizer.schedule
        event = Event(
            step=step,
            steps=self.options.steps,
            loss=loss,
            tokens_per_second=rate * self.options.batch_size * self.splits.train.seq_len,
            seconds_left=(self.options.steps - step) * pace + coming if done else 0.0,
            temperature=schedule.temperature,
            scale=schedule.scale,
            learning_rate=self.trainer.recipe.learning_rate * schedule.rate_factor,
            validation_loss=validation_loss,
            validation_score=validation_score,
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

    def _validate(self) -> tuple[float, float | None]:
        choices = self.optimizer.choices() if self.progress.step else self.best.choices
        (loss, rank), scores = validated(self.trainer, self.splits, choices, self._task)
        self._require_finite(loss)
        if self.progress.offer(rank, scores, self._task.way if self._task else ""):
            self.best.update(choices)
        return loss, fmean(scores) if scores else None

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
