"""Choosing the layout, micro-batch and recomputation that fit, and refusing a run that cannot."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from maskllm.config.export import PACKED_FORMATS
from maskllm.config.learn import LearnOptions
from maskllm.errors import UserError
from maskllm.learning.costs import (
    GIB,
    H100_FLOPS,
    Shape,
    saved_bytes_per_weight,
    scratch_bytes_per_weight,
    trained_bytes_per_weight,
)
from maskllm.learning.parallel.engine import BUCKET
from maskllm.learning.parallel.splitting import can_split
from maskllm.learning.recipes import Recipe, recipe_of
from maskllm.model.attention_sizes import common_key_value_heads
from maskllm.model.layers import Layer, Selection, prunable_layers, select_layers
from maskllm.model.loading import empty_model, require_dense
from maskllm.model.patterns import Pattern, parse_pattern
from maskllm.model.placement import gpu_capacity

GPU_TOKENS, CPU_TOKENS = 16_384, 2_048  # in a micro-batch; more is no faster
GRAPH_WEIGHTS = 1_000_000_000  # a larger model keeps the GPU busy without a CUDA graph
COMPILE_STEPS = 100  # a shorter run does not earn back the time that compiling takes
# NCCL's own buffers. We measured 0.2 GiB over sockets, and others report 0.5 to 1.6 GB.
COMMUNICATOR_BYTES = GIB // 2
COMMUNICATOR_MARGIN = GIB // 2  # kept free besides, since NCCL cannot take memory back from torch
MOST_PATTERNS = 255  # a group's choice is stored in one byte


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    workers: int
    tensor_parallel: int
    micro_batch: int
    micro_batches: int  # of one worker in a step
    rounds: int  # masks drawn in a step
    recompute: int
    dtype: torch.dtype
    compiled: bool
    cuda_graph: bool
    memory: int  # the most bytes on one GPU, of tensors and NCCL's buffers
    h100_hours: float  # summed over the GPUs

    def usable(self, gpu_bytes: float) -> float:
        """The most that `memory` may be, in this layout."""
        margin = COMMUNICATOR_MARGIN * _communicators(self.workers, self.tensor_parallel)
        return usable_memory(gpu_bytes) - margin

    def __str__(self) -> str:
        return (
            f"data parallel {self.workers // self.tensor_parallel} x tensor parallel {self.tensor_parallel}, "
            f"{self.micro_batches} x {self.micro_batch} windows a worker and step, "
            f"{self.recompute} blocks recomputed, {str(self.dtype).removeprefix('torch.')}"
        )


def gpu_memory(device: torch.device) -> int:
    """The GPU's bytes, less what other processes and our own tensors hold."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    # Our context is not free either, but `usable_memory` allows for it.
    return min(free + GIB // 2, gpu_capacity(device))


def usable_memory(total: float) -> float:
    """What tensors can have of a GPU's bytes, after CUDA's context and the allocator's gaps."""
    return 0.975 * total - GIB


def learned_pattern(options: LearnOptions) -> Pattern:
    pattern = parse_pattern(options.pattern)
    if pattern is None:
        raise UserError(
            "A learned mask needs an N:M --pattern. For unstructured sparsity, use `maskllm prune`."
        )
    if options.format in PACKED_FORMATS and pattern != Pattern(2, 4):
        raise UserError(
            f"--format {options.format} holds only 2:4, not {pattern}. Drop --format or --pattern."
        )
    if (count := math.comb(pattern.group, pattern.kept)) > MOST_PATTERNS:
        raise UserError(
            f"{pattern} has {count:,} patterns a group, and learning takes up to {MOST_PATTERNS}. "
            "Use a smaller group, or `maskllm prune`."
        )
    return pattern


def learnable(model: Any, options: LearnOptions) -> Selection:
    """The most that a run prunes: its prior and its budget may leave more layers dense."""
    require_dense(model.config)
    return select_layers(model, learned_pattern(options), options.keep_dense, options.prune_only)


def check_run(config: Any, options: LearnOptions, seq_len: int, gpu_bytes: float | None = None) -> Plan:
    """Refuse a run that cannot work, from the model's config alone."""
    require_dense(config)
    model = empty_model(config, options.trust_remote_code)
    size = model.num_parameters() * (4 if options.dtype == "float32" else 2)
    if gpu_bytes is not None and size > usable_memory(gpu_bytes) and options.sparsity is not None:
        raise UserError(
            f"--sparsity tries the model on one GPU. Its {size / GIB:.1f} GiB of weights are over the "
            f"{usable_memory(gpu_bytes) / GIB:.1f} GiB there. Use --keep-dense instead."
        )
    return make_plan(model, learnable(model, options).pruned, options, seq_len, gpu_bytes)


def checkpoint_bytes(model: Any, options: LearnOptions) -> int:
    recipe, pattern, layers = recipe_of(options), learned_pattern(options), learnable(model, options).pruned
    shape, on_cpu = Shape.of(model, layers, layers), options.device == "cpu" or options.dtype == "float32"
    trained = trained_bytes_per_weight(4 if on_cpu else 2) + 4  # with the best weights so far
    state = saved_bytes_per_weight(recipe, pattern) + 1 / pattern.group + trained * options.update_weights
    return int(shape.pruned * state + shape.outside_blocks * trained * bool(recipe.embedding_learning_rate))


def make_plan(
    model: Any,
    layers: Sequence[Layer],
    options: LearnOptions,
    seq_len: int,
    gpu_bytes: float | None,
    node_workers: int | None = None,
) -> Plan:
    """The fastest setting that fits `gpu_bytes`, or with None the setting for CPUs.

    Tensor parallelism grows beyond the one asked for only where nothing else fits, and up to `node_workers`.
    """
    if fault := _layout_fault(model, options):
        raise UserError(fault)
    shape = Shape.of(model, prunable_layers(model), layers)
    total = math.inf if gpu_bytes is None else gpu_bytes

    def plans(trial: LearnOptions) -> Iterator[Plan]:
        for split in range(trial.tensor_parallel, trial.workers + 1):
            asked = split == options.tensor_parallel
            on_one_node = (node_workers or trial.workers) % split == 0
            if (asked or on_one_node) and not _layout_fault(model, replace(trial, tensor_parallel=split)):
                yield from _plans(shape, trial, seq_len, split, gpu_bytes is not None)

    def fitting(trial: LearnOptions) -> Plan | None:
        return next((plan for plan in plans(trial) if plan.memory <= plan.usable(total)), None)

    if plan := fitting(options):
        return plan
    free = replace(options, micro_batch=None, recompute=None)
    fixes = {"leave --micro-batch and --recompute unset": free} if free != options else {}
    if recipe_of(options).has_logits:
        fixes["use --state lean --no-fresh-noise"] = lean = replace(free, state="lean", fresh_noise=False)
        fixes["use --state lean --no-fresh-noise --momentum 0"] = replace(lean, momentum=0)
    for workers in (n for n in (2, 4, 8, 16, 32, 64) if n > options.workers):
        batch = math.lcm(options.batch_size, workers)
        more = replace(free, workers=workers, batch_size=batch)
        fixes[f"use {workers} GPUs with --batch-size {batch}"] = more
    working = (text for text, trial in fixes.items() if fitting(trial))
    fix = next(working, "use larger GPUs or a shorter --seq-len")
    nearest = min(plans(options), key=lambda plan: plan.memory - plan.usable(total))
    raise UserError(
        f"This run needs at least {nearest.memory / GIB:.1f} GiB on each GPU, and "
        f"{max(nearest.usable(total), 0) / GIB:.1f} GiB can be used. To make it fit, {fix}."
    )


def _communicators(workers: int, split: int) -> int:
    """One for all workers, and one for each kind of parallelism."""
    return (workers > 1) + (workers > split) + (split > 1)


def _plans(shape: Shape, options: LearnOptions, seq_len: int, split: int, gpu: bool) -> Iterator[Plan]:
    """The settings of one layout, fastest first."""
    recipe, pattern, replicas = recipe_of(options), learned_pattern(options), options.workers // split
    # float16 has too little range for gradients, and most CPUs have no fast bfloat16.
    half = options.dtype in ("bfloat16", "float16") or (gpu and options.dtype == "auto")
    dtype = torch.bfloat16 if half else torch.float32
    compiled = (gpu and options.steps >= COMPILE_STEPS) if options.compile is None else options.compile
    windows, most = options.batch_size // replicas, max((GPU_TOKENS if gpu else CPU_TOKENS) // seq_len, 1)
    sizes = [n for n in range(min(windows, most), 0, -1) if windows % n == 0]
    sizes = [options.micro_batch] if options.micro_batch else sizes
    counts = range(shape.blocks + 1) if options.recompute is None else [min(options.recompute, shape.blocks)]
    tokens = options.steps * options.batch_size * seq_len
    communicators = gpu * _communicators(options.workers, split)
    for recompute in counts:
        for size in sizes:
            rounds = windows // size if recipe.fresh_noise else 1
            state = saved_bytes_per_weight(recipe, pattern)
            state += options.update_weights * trained_bytes_per_weight(dtype.itemsize)
            state += scratch_bytes_per_weight(recipe, pattern, options.update_weights, rounds)
            weights = (3 * shape.pruned + shape.dense_in_blocks) / split + shape.outside_blocks
            exchange = 2 * min(BUCKET, shape.pruned) * (replicas > 1)
            memory = (weights + exchange) * dtype.itemsize + shape.pruned * state / options.workers
            memory += shape.activation_bytes(size * seq_len, recompute, split, compiled, dtype.itemsize)
            if recipe.hidden_weight:  # each block's output of the teacher, and then that loss's gradient
                memory += size * seq_len * shape.blocks * shape.hidden * dtype.itemsize
            if recipe.embedding_learning_rate:
                memory += shape.embedding_bytes(options.workers, dtype.itemsize)
            memory += COMMUNICATOR_BYTES * communicators
            flops = tokens * shape.flops_per_token(seq_len, recompute, recipe)
            yield Plan(
                recipe=recipe,
                workers=options.workers,
                tensor_parallel=split,
                micro_batch=size,
                micro_batches=windows // size,
                rounds=rounds,
                recompute=recompute,
                dtype=dtype,
                compiled=compiled,
                cuda_graph=gpu and compiled and split == 1 and shape.pruned < GRAPH_WEIGHTS,
                memory=int(memory),
                h100_hours=flops / H100_FLOPS / 3600,
            )


def _layout_fault(model: Any, options: LearnOptions) -> str | None:
    workers, split, heads = options.workers, options.tensor_parallel, common_key_value_heads(model.config)
    if workers % split:
        return (
            f"--workers counts all workers, and {workers} is no multiple of --tensor-parallel {split}. "
            f"Use --workers {math.ceil(workers / split) * split}."
        )
    if split > 1 and not can_split(model):
        return f"{type(model).__name__} cannot be split by tensor parallelism. Use --tensor-parallel 1."
    if split > heads:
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
