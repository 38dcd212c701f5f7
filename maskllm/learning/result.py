"""The outcome of a run, gathered from its workers."""

import logging
from dataclasses import dataclass

from torch import Tensor

from maskllm.learning.events import Event
from maskllm.learning.run import Run
from maskllm.masks import Mask

log = logging.getLogger(__name__)

HARDENED = 0.9


@dataclass(frozen=True)
class Learned:
    mask: Mask
    weights: dict[str, Tensor]  # the trained weights by name, before masking; empty where they were frozen
    recipe: str
    history: list[Event]
    prior_loss: float  # on validation, as is the next
    best_loss: float
    best_step: int  # 0: nothing beat the prior
    tokens: int
    seconds: float
    notes: list[str]


def result_of(run: Run, prior_method: str, model_name: str) -> Learned | None:
    """Every worker calls this, and the first gets the result."""
    flat, progress, options = run.trainer.flat, run.progress, run.options
    weights = {}
    if "best_weights" in run.best:
        for weight, values in flat.gather(run.best["best_weights"]):
            weights[weight.layer.name] = weight.shaped(values, weight.shape).to(weight.original.dtype)
    method = f"{prior_method}, then trained weights" if options.recipe == "fixed" else "learned"
    mask = Mask(flat.pattern, method, model_name, weights_changed=bool(weights))
    table = flat.pattern.table()
    for weight, choices in flat.gather(run.best["best"]):
        keep = weight.shaped(table.index_select(0, choices.int()), weight.shape)
        mask.add(weight.layer, keep, weights.get(weight.layer.name, weight.original))
    if run.ranks.host.rank > 0:
        return None
    notes = _notes(run)
    for note in notes:
        log.warning(note)
    return Learned(
        mask=mask,
        weights=weights,
        recipe=run.trainer.recipe.name,
        history=progress.history,
        prior_loss=progress.history[0].validation_loss or 0.0,
        best_loss=progress.best_loss,
        best_step=progress.best_step,
        tokens=options.steps * options.batch_size * run.splits.train.seq_len,
        seconds=progress.seconds,
        notes=notes,
    )


def _notes(run: Run) -> list[str]:
    history, recipe = run.progress.history, run.trainer.recipe
    notes = []
    if recipe.has_logits and history[-1].changed == history[0].changed:
        notes.append("Learning changed no group's pattern. Raise --learning-rate, or lower --prior-strength.")
    # A soft mask flatters: its loss can fall while the hard mask that it stands for is ruined.
    if not recipe.hard and (hardness := history[-1].hardness or 1) < HARDENED:
        notes.append(
            f"The soft mask never hardened: its likeliest patterns ended at a probability of {hardness:.2f}. "
            "Raise the end of --scale, lower the end of --temperature, or add --hard."
        )
    if run.progress.best_step == 0:
        fix = "Use more --steps"
        if recipe.has_logits and not recipe.hard and not recipe.saliency:
            fix = "The soft mask may not have hardened: use more --steps, or --recipe graded"
        elif run.options.update_weights:
            fix = "Use more --steps, or a lower --weight-learning-rate"
        elif recipe.has_logits:
            fix = "Use more --steps, or a lower --learning-rate"
        notes.append(f"No step beat the prior on validation, so the result is the prior. {fix}.")
    return notes
