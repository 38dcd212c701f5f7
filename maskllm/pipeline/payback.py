"""What a run takes besides GPU memory: disk, host memory and money, and when serving repays the money."""

import os
from typing import NamedTuple

from maskllm import data, learning
from maskllm.config.learn import LearnOptions
from maskllm.model import loading
from maskllm.pipeline.inputs import Run
from maskllm.pipeline.needs import Needs
from maskllm.report import speeds

PROCESS_BYTES = 4e9  # allowed for each process's Python, torch and CUDA libraries


class Payback(NamedTuple):
    format: str  # the fastest of the packed formats
    speedup: float  # over dense FP8
    tokens: float | None  # served until the run is repaid; None if it never is


def disk_bytes(model_bytes: int, checkpoint_bytes: int, options: LearnOptions) -> int:
    """The most that the run's folder holds, without its tokens."""
    # An old checkpoint goes only when the new one is whole. Mask and prior take a bit a weight.
    results = model_bytes * (3.125 if options.update_weights else 1.125)
    return int((options.keep_checkpoints + 1) * checkpoint_bytes + results)


def host_bytes(model_bytes: int, checkpoint_bytes: int, workers: int) -> int:
    """On one node: the mapped model, a copy of it or of a checkpoint being written, and the processes."""
    return int(model_bytes + max(model_bytes, checkpoint_bytes) + (workers + 1) * PROCESS_BYTES)


def needs_of(run: Run, writer: str, learned: bool) -> Needs:
    config, folder = run.config, run.folder
    shapes = loading.empty_model(loading.load_config(config), config.trust_remote_code)
    model = sum(weight.nbytes for weight in shapes.parameters())
    checkpoint = learning.checkpoint_bytes(shapes, config)
    stores = [os.path.abspath(word) for word in config.data if os.path.exists(word) and data.is_store(word)]
    results = disk_bytes(model, 0, config)
    in_all = disk_bytes(model, checkpoint, config) - folder.checkpoints.size()
    return Needs(
        out=folder.root,
        writer=writer,
        inputs=[path for path in (config.model, config.prior, *stores) if os.path.isabs(path)],
        out_bytes=results if learned else max(results, in_all),
        staging_bytes=max(model, checkpoint),
    )


def generation_hours(tokens: int, weights: int, cache_bytes: int) -> float:
    """The GPU hours in which the dense model writes `tokens`. Each meets `weights`, and reads its cache."""
    seconds = _token_seconds("dense", weights) + cache_bytes / speeds.BYTES_A_SECOND
    return tokens * max(seconds, 1 / speeds.MOST_GENERATED_A_SECOND) / 3600


def payback(gpu_hours: float, weights: int) -> Payback:
    """Against serving in dense FP8 on the same kind of GPU, so the price of an hour cancels out."""
    seconds = {format: _token_seconds(format, weights) for format in speeds.TOKENS_PER_SECOND}
    best = min((format for format in seconds if format.startswith("packed")), key=seconds.__getitem__)
    saved = seconds["fp8"] - seconds[best]
    return Payback(best, seconds["fp8"] / seconds[best], gpu_hours * 3600 / saved if saved > 0 else None)


def _token_seconds(format: str, weights: int) -> float:
    """The benchmark's time at its largest batch, in proportion to the `weights` that a token meets."""
    return weights / speeds.BENCHMARK_WEIGHTS / speeds.TOKENS_PER_SECOND[format][-1]
