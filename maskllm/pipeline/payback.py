"""What a run takes besides GPU memory: disk, host memory, and the hours to write its text."""

import os
from typing import Any

from maskllm import data, learning
from maskllm.config.export import FormatOptions
from maskllm.config.learn import LearnOptions
from maskllm.model import loading
from maskllm.pipeline.inputs import Run
from maskllm.pipeline.needs import Needs
from maskllm.report import speeds

PROCESS_BYTES = 4e9  # allowed for each process's Python, torch and CUDA libraries
MOST_GENERATED_A_SECOND = 100_000  # on one GPU, however small the model: SmolLM2-135M's rate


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


def generation_hours(tokens: int, model: Any) -> float:
    """The GPU hours in which the dense model writes `tokens`, in texts of 1,024 and 64 at a time."""
    estimate, batch = speeds.Estimate(model, speeds.Load(1, 1024), FormatOptions()), speeds.BATCHES[-1]
    seconds = estimate.step_seconds(estimate.products("dense"), batch) / batch
    return tokens * max(seconds, 1 / MOST_GENERATED_A_SECOND) / 3600
