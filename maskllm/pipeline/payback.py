"""What a run takes besides GPU memory: disk, host memory, and the hours to write its text."""

import os
from typing import Any

from maskllm import data, learning
from maskllm.config.export import PACKED_FORMATS, FormatOptions
from maskllm.config.learn import LearnOptions
from maskllm.learning.block_costs import BlockCosts
from maskllm.learning.plan import learnable
from maskllm.learning.recipes import recipe_of
from maskllm.model import loading
from maskllm.model.layers import prunable_layers
from maskllm.model.placement import size_of
from maskllm.pipeline.inputs import Run
from maskllm.pipeline.needs import Needs
from maskllm.report import speeds

PROCESS_BYTES = 4e9  # allowed for each process's Python, torch and CUDA libraries
# Shares of the size in memory, as measured: of state in 16 and in 32 bits, and of a model's 2:4 weights.
COMPRESSED_16, COMPRESSED_32, COMPRESSED_SPARSE = 0.68, 0.87, 0.42
PACKED_SIZE = 0.7  # of the model's, at most
SHARD_BYTES = 5e9  # one file of an export is in memory at a time
MOST_GENERATED_A_SECOND = 100_000  # on one GPU, however small the model: SmolLM2-135M's rate


def disk_bytes(model_bytes: int, checkpoint_bytes: int, options: LearnOptions) -> int:
    """The most that the run's folder holds, without its tokens."""
    narrow = options.device != "cpu" and options.dtype != "float32" and recipe_of(options).state == "lean"
    checkpoint = checkpoint_bytes * (COMPRESSED_16 if narrow else COMPRESSED_32)
    changed = options.update_weights or options.rounds_sparse
    # The prior and the best mask take a bit a weight, and their kept weights are compressed too.
    kept = model_bytes * (2 / 16 + COMPRESSED_SPARSE * (options.update_weights + changed))
    results = model_bytes * (1 + 1 / 16 + changed + PACKED_SIZE * bool(options.format in PACKED_FORMATS))
    if options.by_blocks:  # each block is stored once
        return int(kept + checkpoint_bytes + results)
    # An old checkpoint goes only when the new one is whole.
    return int(kept + options.kept_checkpoints * checkpoint + max(checkpoint, results))


def host_bytes(model_bytes: int, checkpoint_bytes: int, workers: int) -> int:
    """On one node: the mapped model, a copy of it or of a checkpoint being written, and the processes."""
    return int(model_bytes + max(model_bytes, checkpoint_bytes) + (workers + 1) * PROCESS_BYTES)


def host_bytes_by_blocks(model: Any, options: LearnOptions, seq_len: int) -> tuple[int, int]:
    """What must be in memory, and the most that goes to scratch files if memory is short."""
    size, layers = size_of(model), learnable(model, options).pruned
    stacked = sum(x.weight.nbytes for x in prunable_layers(model) if x.is_stacked)
    states = BlockCosts.of(model, layers).states_bytes(options, seq_len, 2)
    learning = options.workers * stacked + states + size * options.update_weights
    masks = (options.workers + 2) * sum(x.weight.numel() for x in layers) / 8
    held = masks + min(size, SHARD_BYTES) + (options.workers + 1) * PROCESS_BYTES
    return int(held), max(learning, stacked + size)  # SparseGPT's weights, and later the export's


def needs_of(run: Run, writer: str, learned: bool) -> Needs:
    config, folder = run.config, run.folder
    shapes = loading.empty_model(loading.load_config(config), config.trust_remote_code)
    model = sum(weight.nbytes for weight in shapes.parameters())
    checkpoint = learning.checkpoint_bytes(shapes, config)
    stores = [os.path.abspath(word) for word in config.data if os.path.exists(word) and data.is_store(word)]
    results = disk_bytes(model, 0, config)
    in_all = disk_bytes(model, checkpoint, config) - folder.checkpoints.size()
    if config.max_hours and (config.update_weights or config.rounds_sparse):
        in_all += model - folder.round_before.root.size()  # it keeps that round's weights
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
