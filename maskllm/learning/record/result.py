"""The outcome of a run, gathered from its workers."""

import logging
from dataclasses import dataclass

from torch import Tensor

from maskllm.learning.record.events import Event
from maskllm.learning.record.recorder import Recorder
from maskllm.masks import Mask

log = logging.getLogger(__name__)

HARDENED = 0.9


@dataclass(frozen=True)
class Learned:
    mask: Mask
    weights: dict[str, Tensor]  # by name, every tensor that was trained or rounded; `mask` is still to apply
    recipe: str
    history: list[Event]
    prior_loss: float  # on validation, as is the next
    best_loss: float
    best_step: int  # 0: nothing beat the prior
    tokens: int
    seconds: float
    notes: list[str]


def result_of(recorder: Recorder) -> Learned | None:
    """Every worker calls this, and the first gets the result."""
    progress, options, build = recorder.progress, recorder.options, recorder.gathered_best()
    recorder.finish_writing()
    if recorder.ranks.host.rank > 0:
        return None
    best, notes = build(), _notes(recorder)
    for note in notes:
        log.warning(note)
    return Learned(
        mask=best.mask,
        weights=dict(best.weights),
        recipe=recorder.trainer.recipe.name,
        history=progress.history,
        prior_loss=progress.history[0].validation_loss or 0.0,
        best_loss=progress.best_loss,
        best_step=progress.best_step,
        tokens=options.steps * options.batch_size * recorder.splits.train.seq_len,
        seconds=progress.seconds,
        notes=notes,
    )


def _notes(recorder: Recorder) -> list[str]:
    history, recipe = recorder.progress.history, recorder.trainer.recipe
    notes = []
    if recipe.has_logits and history[-1].changed == history[0].changed:
        notes.append("Learning changed no group's pattern. Raise --learning-rate, or lower --prior-strength.")
    # Training mixes patterns, so its loss can look good while the final mask is bad.
    if not recipe.hard and (hardness := history[-1].hardness or 1) < HARDENED:
        notes.append(
            f"The soft mask never hardened: its likeliest patterns ended at a probability of {hardness:.2f}. "
            "Raise the end of --scale, lower the end of --temperature, or add --hard."
        )
    if recorder.progress.best_step == 0:
        fix = "Use more --steps"
        if recipe.has_logits and not recipe.hard and not recipe.saliency:
            fix = "The soft mask may not have hardened: use more --steps, or --recipe graded"
        elif recorder.options.update_weights:
            fix = "Use more --steps, or a lower --weight-learning-rate"
        elif recipe.has_logits:
            fix = "Use more --steps, or a lower --learning-rate"
        notes.append(f"No step beat the prior on validation, so the result is the prior. {fix}.")
    return notes
