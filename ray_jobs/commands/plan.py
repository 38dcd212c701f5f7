"""`maskllm plan`: what fits and what it costs, from the model's config alone."""

import math
from dataclasses import asdict, replace
from typing import Any

from maskllm.config import Config
from maskllm.config.export import PACKED_FORMATS
from maskllm.config.plan import REPLY_TOKENS
from maskllm.generation.job import LONGEST_TEXT
from maskllm.inference.transformers_engine import seconds_by_blocks
from maskllm.io.tables import table
from maskllm.learning import check_run, checkpoint_bytes
from maskllm.learning.auto import experts_alone, fitting_recipe
from maskllm.learning.costs import GIB
from maskllm.learning.plan import learned_pattern
from maskllm.model.layers import prunable_layers, select_layers
from maskllm.model.loading import empty_model, load_config, window_length
from maskllm.model.placement import gpus_needed
from maskllm.packed.choice import require_packable_experts
from maskllm.pipeline import payback
from maskllm.pipeline.text import tokens_to_generate
from maskllm.report import speeds
from ray_jobs.commands import Result

SOLD_GB = 0.99 * GIB  # a GPU sold with 80 GB has 79.2 GiB
GPU = "H100 80GB"
_BATCHES = (1, 16, 64, 256)


def main(given: Config) -> Result:
    config = replace(given, workers=given.gpus, batch_size=_batch_size(given))
    model_config = load_config(config)
    seq_len, gpu_bytes = window_length(model_config, config.seq_len), config.gpu_memory * SOLD_GB
    model = empty_model(model_config, config.trust_remote_code)
    notes: list[str] = []
    config = experts_alone(model, config, notes.append)
    if config.recipe == "auto":
        config = fitting_recipe(model_config, config, seq_len, lambda: gpu_bytes, notes.append)
    plan = check_run(model_config, config, seq_len, gpu_bytes)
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
    host = f"about {data['host_memory'] / GIB:,.0f} GiB, if all GPUs are in one node"
    if by_blocks := plan.recipe.by_blocks:
        data["host_memory"], data["scratch"] = payback.host_bytes_by_blocks(model, config, seq_len)
        host = (
            f"about {data['host_memory'] / GIB:,.0f} GiB. Up to {data['scratch'] / 1e9:,.0f} GB more wait in "
            "memory or, where it is short, in the cache folder"
        )
    too_large = gpus_needed(sizes[0], gpu_bytes) > plan.tensor_parallel
    written, writer = tokens_to_generate(config, seq_len), "a block at a time" if too_large else "with vLLM"
    data["generation_hours"] = (
        written * seconds_by_blocks(model, gpu_bytes, LONGEST_TEXT) / 3600
        if too_large
        else payback.generation_hours(written, model)
    )
    each = " for each block" * by_blocks
    load = speeds.Load(config.prompt_tokens, config.reply_tokens or REPLY_TOKENS)
    data |= _serving(config, model, load, plan.h100_hours)
    by_batch = ", ".join(f"{speedup:.2f} at {batch}" for batch, speedup in data["speedups"].items())
    rows = [
        ("Run", f"{data['recipe']} recipe, {config.steps:,} steps, {data['tokens']:,} tokens{each}"),
        ("Layout", plan),
        ("Memory on each GPU", f"{plan.memory / GIB:.1f} of {plan.usable(gpu_bytes) / GIB:.1f} usable GiB"),
        ("Host memory", host),
        ("Disk", f"{data['disk'] / 1e9:,.1f} GB, and up to 4 bytes for each token of text"),
        (
            f"Time on {GPU}",
            f"{plan.h100_hours / plan.workers:,.2f} hours, or {plan.h100_hours:,.2f} GPU hours",
        ),
        ("Without --data", f"{data['generation_hours']:,.2f} GPU hours more, to generate the text {writer}"),
        (f"Served as {data['format']}", speeds.in_words(data["speedup"])),
        ("By requests at once", by_batch),
    ]
    notes += [
        "The time is for learning alone, with no compiling and no waiting between GPUs.",
        f"The speed is an estimate for {speeds.basis(load)}, {speeds.BATCHES[-1]} requests at once. "
        "With a slow or busy CPU the gain can be far smaller. --prompt-tokens and --reply-tokens give your "
        "own lengths, and `maskllm bench --prompts` times an export.",
    ]
    if any(layer.is_stacked for layer in prunable_layers(model)):
        notes.append("It takes routing to be even. If a few experts get most tokens, the gain is smaller.")
    if data["speedup"] < speeds.LEAST_GAIN:
        notes.append(
            "For speed alone, serve dense FP8. Sparsity gains little on a small model, with few layers "
            "pruned, or where long contexts make attention most of the work. Many short requests at once can "
            "be slower than in dense FP8, since their steps wait for Python."
        )
    if gpus_needed(sizes[0], gpu_bytes) > 1:
        notes.append("The model is larger than one GPU, so it is scored and judged a block at a time.")
    if config.gpu_price:
        data["cost"] = plan.h100_hours * config.gpu_price
        more = f"and {data['generation_hours'] * config.gpu_price:,.2f} more without --data"
        rows.append(("Cost", f"{data['cost']:,.2f} at {config.gpu_price:,.2f} for a GPU hour, {more}"))
        tokens = data["payback_tokens"]
        when = f"after {tokens / 1e6:,.0f} million tokens of replies" if tokens else "never"
        rows.append(("Repaid against dense FP8", when))
        notes.append("Payback assumes a busy GPU, and leaves out generating text and the lost quality.")
    flags = (
        f"--workers {plan.workers} --tensor-parallel {plan.tensor_parallel} "
        f"--batch-size {config.batch_size} --micro-batch {plan.micro_batch} "
        f"{'--recipe blockwise' if by_blocks else f'--recompute {plan.recompute}'} --seq-len {seq_len}"
    )
    notes.append(f"To run with exactly this layout, add:\n  {flags}")
    return Result(data, "\n".join([table(("Plan", config.model), rows), "", *notes]))


def _batch_size(config: Config) -> int:
    """The default batch grows until every GPU gets an equal share. Any other is the user's own choice."""
    if config.batch_size != Config.batch_size:
        return config.batch_size
    shares = max(config.gpus // config.tensor_parallel, 1) * (config.micro_batch or 1)
    return math.ceil(config.batch_size / shares) * shares


def _serving(config: Config, model: Any, load: speeds.Load, gpu_hours: float) -> dict[str, Any]:
    """The speed in --format. A run that packs nothing can still be exported in the fastest format."""
    pattern, estimate = learned_pattern(config), speeds.Estimate(model, load, config)
    pruned = select_layers(model, pattern, config.keep_dense, config.prune_only).pruned
    require_packable_experts(model, pruned, config)
    formats = [config.format] if config.format in PACKED_FORMATS else PACKED_FORMATS
    products = {x: estimate.products(x, pruned) for x in (formats if pattern.accelerated else ["hf"])}
    seconds = {x: estimate.token_seconds(own, speeds.BATCHES[-1]) for x, own in products.items()}
    best = min(seconds, key=seconds.__getitem__)
    speedups = dict(zip(_BATCHES, estimate.speedups(products[best], _BATCHES), strict=True))
    # Both sides run on the same kind of GPU, so the price of an hour cancels out.
    saved = seconds[best] * ((speedup := speedups[speeds.BATCHES[-1]]) - 1)
    return load._asdict() | {
        "format": best,
        "speedup": speedup,
        "speedups": speedups,
        "speed_gpu": speeds.GPU,
        "payback_format": best,
        "payback_tokens": gpu_hours * 3600 / saved if saved > 0 else None,
    }
