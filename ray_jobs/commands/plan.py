"""`maskllm plan`: what fits and what it costs, from the model's config alone."""

import math
from dataclasses import asdict, replace
from typing import Any

from maskllm.config import Config
from maskllm.inference.engines import typical_cache_bytes
from maskllm.io.tables import table
from maskllm.learning import check_run, checkpoint_bytes
from maskllm.learning.costs import GIB, Shape
from maskllm.learning.plan import usable_memory
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import empty_model, load_config, window_length
from maskllm.pipeline import payback
from maskllm.pipeline.text import tokens_to_generate
from maskllm.report import speeds
from ray_jobs.commands import Result

SOLD_GB = 0.99 * GIB  # a GPU sold with 80 GB has 79.2 GiB
GPU = "H100 80GB"


def main(given: Config) -> Result:
    config = replace(given, workers=given.gpus, batch_size=_batch_size(given))
    model_config = load_config(config)
    seq_len, gpu_bytes = window_length(model_config, config.seq_len), config.gpu_memory * SOLD_GB
    plan = check_run(model_config, config, seq_len, gpu_bytes)
    model = empty_model(model_config, config.trust_remote_code)
    sizes = sum(weight.nbytes for weight in model.parameters()), checkpoint_bytes(model, config)
    data: dict[str, Any] = asdict(plan) | {
        "dtype": str(plan.dtype).removeprefix("torch."),
        "recipe": plan.recipe.name,
        "tokens": config.steps * config.batch_size * seq_len,
        "seq_len": seq_len,
        "batch_size": config.batch_size,
        "gpu": GPU,
        "disk": payback.disk_bytes(*sizes, config),
        "host_memory": payback.host_bytes(*sizes, plan.workers),
    }
    weights = _weights_per_token(model)
    written = tokens_to_generate(config, seq_len)
    data["generation_hours"] = payback.generation_hours(written, weights, typical_cache_bytes(model_config))
    rows = [
        ("Run", f"{data['recipe']} recipe, {config.steps:,} steps, {data['tokens']:,} tokens"),
        ("Layout", plan),
        ("Memory on each GPU", f"{plan.memory / GIB:.1f} of {plan.usable(gpu_bytes) / GIB:.1f} usable GiB"),
        ("Host memory", f"about {data['host_memory'] / GIB:,.0f} GiB, if all GPUs are in one node"),
        ("Disk", f"{data['disk'] / 1e9:,.1f} GB, and up to 4 bytes for each token of text"),
        (
            f"Time on {GPU}",
            f"{plan.h100_hours / plan.workers:,.2f} hours, or {plan.h100_hours:,.2f} GPU hours",
        ),
        ("Without --data", f"{data['generation_hours']:,.2f} GPU hours more, to generate the text with vLLM"),
    ]
    notes = [
        "The time is for learning alone, at a large model's efficiency and with no waiting between GPUs."
    ]
    if sizes[0] > usable_memory(gpu_bytes):
        notes.append(
            "The model is larger than one GPU. It is scored a block at a time, and to generate text it needs "
            "vLLM and --tensor-parallel."
        )
    if config.gpu_price:
        data["cost"] = plan.h100_hours * config.gpu_price
        more = f"and {data['generation_hours'] * config.gpu_price:,.2f} more without --data"
        rows.append(("Cost", f"{data['cost']:,.2f} at {config.gpu_price:,.2f} for a GPU hour, {more}"))
    if config.gpu_price and config.pattern == "2:4":
        repaid = payback.payback(plan.h100_hours, weights)
        data |= {"payback_tokens": repaid.tokens, "payback_format": repaid.format}
        when = f"after {repaid.tokens / 1e6:,.0f} million generated tokens" if repaid.tokens else "never"
        rows.append(
            ("Repaid against dense FP8", f"{when} ({repaid.format} is {repaid.speedup:.2f} times as fast)")
        )
        notes.append(
            f"Payback scales our benchmark ({speeds.BENCHMARK}, batch {speeds.BATCHES[-1]}) to this model's "
            "size. Small models gain less, and it leaves out generating text and the lost quality."
        )
    flags = (
        f"--workers {plan.workers} --tensor-parallel {plan.tensor_parallel} "
        f"--batch-size {config.batch_size} --micro-batch {plan.micro_batch} "
        f"--recompute {plan.recompute} --seq-len {seq_len}"
    )
    notes.append(f"To run with exactly this layout, add:\n  {flags}")
    return Result(data, "\n".join([table(("Plan", config.model), rows), "", *notes]))


def _batch_size(config: Config) -> int:
    """The default batch grows until every GPU gets an equal share. Any other is the user's own choice."""
    if config.batch_size != Config.batch_size:
        return config.batch_size
    shares = max(config.gpus // config.tensor_parallel, 1) * (config.micro_batch or 1)
    return math.ceil(config.batch_size / shares) * shares


def _weights_per_token(model: Any) -> int:
    shape = Shape.of(model, layers := prunable_layers(model), layers)
    return shape.active + shape.hidden * shape.vocabulary
