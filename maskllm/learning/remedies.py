"""Other options that might make a run fit. The plan tries each before it suggests one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from maskllm.config.learn import WITHOUT_LOGITS, LearnOptions
from maskllm.errors import UserError
from maskllm.learning.recipes import recipe_of

L = TypeVar("L", bound=LearnOptions)

SHORTEST_WINDOW = 512
FEWEST_SAMPLES = 16


def remedies(options: LearnOptions, seq_len: int) -> Iterator[tuple[str, LearnOptions, int]]:
    """Each in words, as options, and with its window. Those that cost the least come first."""
    free, first = replace(options, micro_batch=None, recompute=None), ""
    if free != options:
        first = "leave --micro-batch and --recompute unset"
        yield first, free, seq_len
        first += " and "
    if recipe_of(options).has_logits:
        lean = replace(free, state="lean", fresh_noise=False)
        flags = "--state lean --no-fresh-noise " * (recipe_of(lean) != recipe_of(free))
        yield f"{first}use {flags.strip()}", lean, seq_len
        yield f"{first}use {flags}--momentum 0", replace(lean, momentum=0), seq_len
    for count in _halves(options.calibration_samples, FEWEST_SAMPLES):
        yield f"{first}use --calibration-samples {count}", replace(free, calibration_samples=count), seq_len
    for workers in (n for n in (2, 4, 8, 16, 32, 64) if n > options.workers):
        batch = math.lcm(options.batch_size, workers)
        more = replace(free, workers=workers, batch_size=batch)
        yield f"{first}use {workers} GPUs with --batch-size {batch}", more, seq_len
    for window in _halves(seq_len, SHORTEST_WINDOW):
        yield f"{first}use --seq-len {window}", free, window


def by_blocks(options: L) -> L | None:
    """With the blockwise recipe, unless they have it already or another option rules it out."""
    try:
        other = options.recipe not in ("blockwise", *WITHOUT_LOGITS)
        return replace(options, recipe="blockwise") if other else None
    except UserError:
        return None


def _halves(number: int, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number
