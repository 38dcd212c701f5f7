"""The outcome of a run, gathered from its workers."""

import logging
from dataclasses import dataclass

from torch import Tensor

from maskllm.learning.record.recorder import Progress, Recorder
from maskllm.masks import Mask

log = logging.getLogger(__name__)

HARDENED = 0.9


@dataclass(kw_only=True)
class Learned(Progress):
    mask: Mask
    weights: dict[str, Tensor]  # by name, every tensor that was trained or rounded; `mask` is still to apply
    recipe: str
    tokens: int
    notes: list[str]


def result_of(recorder: Recorder) -> Learned | None:
    """Every worker calls this, and the first gets the result."""
    options, build = recorder.options, recorder.gathered_best()
    recorder.finish_writing()
    if recorder.ranks.host.rank > 0:
        return None
    best, notes = build(), _notes(recorder)
    for note in notes:
        log.warning(note)
    return Learned(
        **vars(recorder.progress),
        mask=best.mask,
        weights=dict(best.weights),
        recipe=recorder.trainer.recipe.name,
        tokens=options.steps * options.batch_size * recorder.splits.train.seq_len,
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
