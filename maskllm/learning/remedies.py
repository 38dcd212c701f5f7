"""What to change in a run that cannot work. The plan tries each remedy before it suggests one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from maskllm.config.learn import WITHOUT_LOGITS, LearnOptions
from maskllm.errors import UserError
from maskllm.learning.parallel.expert_splitting import splittable_experts
from maskllm.learning.parallel.splitting import can_split
from maskllm.learning.recipes import recipe_of
from maskllm.model.attention_sizes import common_key_value_heads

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
    for split in (n for n in (2, 4, 8) if n > options.tensor_parallel and not options.by_blocks):
        more = replace(free, workers=split, tensor_parallel=split)  # experts are divided only if asked
        yield f"{first}use {split} GPUs with --tensor-parallel {split}", more, seq_len
    for window in _halves(seq_len, SHORTEST_WINDOW):
        yield f"{first}use --seq-len {window}", free, window


def layout_fault(model: Any, options: LearnOptions) -> str | None:
    workers, split, heads = options.workers, options.tensor_parallel, common_key_value_heads(model.config)
    if workers % split:
        return (
            f"--workers counts all workers, and {workers} is no multiple of --tensor-parallel {split}. "
            f"Use --workers {math.ceil(workers / split) * split}."
        )
    experts = splittable_experts(model)
    if experts % split:
        fix = max(n for n in range(1, split) if experts % n == workers % n == 0)
        return f"{split} workers cannot have equal shares of {experts} experts. Use --tensor-parallel {fix}."
    if split > 1 and not (experts or can_split(model)):
        return f"{type(model).__name__} cannot be split by tensor parallelism. Use --tensor-parallel 1."
    if split > heads and not experts:
        return (
            f"--tensor-parallel {split} would leave a worker without any of the model's {heads} key/value "
            f"heads. Use --tensor-parallel {max(n for n in range(1, heads + 1) if workers % n == 0)}."
        )
    replicas = workers // split
    if options.batch_size % (multiple := replicas * (options.micro_batch or 1)):
        each = f" in micro-batches of {options.micro_batch}" if options.micro_batch else ""
        return (
            f"A batch of {options.batch_size} windows cannot be divided among {replicas} data-parallel "
            f"workers{each}. Use --batch-size {math.ceil(options.batch_size / multiple) * multiple}."
        )
    return None


def by_blocks(options: L) -> L | None:
    """With the blockwise recipe, unless they have it already or another option rules it out."""
    try:
        other = not options.by_blocks and options.recipe not in WITHOUT_LOGITS
        return replace(options, recipe="blockwise") if other else None
    except UserError:
        return None


def _halves(number: int, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number
