"""`maskllm plan`: what fits and what it costs, from the model's config alone."""

from dataclasses import asdict, replace

from maskllm.config import Config
from maskllm.learning import check_run
from maskllm.learning.costs import GIB
from maskllm.learning.plan import usable_memory
from maskllm.learning.recipes import recipe_of
from maskllm.models import load_config, window_length
from maskllm.tables import table
from ray_jobs.commands import Result

SOLD_GB = 0.99 * GIB  # a GPU sold with 80 GB has 79.2 GiB


def main(config: Config) -> Result:
    model_config = load_config(config)
    seq_len, gpu_bytes = window_length(model_config, config.seq_len), config.gpu_memory * SOLD_GB
    plan = check_run(model_config, replace(config, workers=config.gpus), seq_len, gpu_bytes)
    tokens, recipe = config.steps * config.batch_size * seq_len, recipe_of(config).name
    flags = (
        f"--workers {plan.workers} --tensor-parallel {plan.tensor_parallel} "
        f"--batch-size {config.batch_size} --micro-batch {plan.micro_batch} "
        f"--recompute {plan.recompute} --seq-len {seq_len}"
    )
    rows = [
        ("Run", f"{recipe} recipe, {config.steps:,} steps, {tokens:,} tokens"),
        ("Layout", plan),
        ("Memory on each GPU", f"{plan.memory / GIB:.1f} of {usable_memory(gpu_bytes) / GIB:.1f} usable GiB"),
        (
            "Time on H100s",
            f"{plan.h100_hours / plan.workers:,.2f} hours, or {plan.h100_hours:,.2f} GPU hours",
        ),
    ]
    text = (
        f"{table(('Plan', config.model), rows)}\n\n"
        "The time is at a large model's efficiency, with no waiting between GPUs.\n"
        f"`maskllm learn` makes the same choice by itself. To insist on it, add:\n  {flags}"
    )
    data = asdict(plan) | {
        "dtype": str(plan.dtype).removeprefix("torch."),
        "recipe": recipe,
        "tokens": tokens,
    }
    return Result(data | {"seq_len": seq_len}, text)
