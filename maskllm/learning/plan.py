"""Choosing the layout, micro-batch and recomputation that fit, and refusing a run that cannot."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from maskllm.config.export import PACKED_FORMATS
from maskllm.config.learn import LearnOptions
from maskllm.errors import UserError
from maskllm.learning.block_costs import BlockCosts
from maskllm.learning.costs import (
    GIB,
    Shape,
    saved_bytes_per_weight,
    scratch_bytes_per_weight,
    trained_bytes_per_weight,
)
from maskllm.learning.parallel.splitting import can_split
from maskllm.learning.recipes import Recipe, recipe_of
from maskllm.learning.remedies import by_blocks, layout_fault, remedies
from maskllm.model.layers import Layer, Selection, select_layers
from maskllm.model.loading import empty_model, require_dense
from maskllm.model.patterns import Pattern, parse_pattern
from maskllm.model.placement import gpu_capacity
from maskllm.packed.choice import choose

USABLE = 0.975  # of a GPU
GPU_TOKENS, CPU_TOKENS = 16_384, 2_048  # in a micro-batch; more is no faster
GRAPH_WEIGHTS = 1_000_000_000  # a larger model keeps the GPU busy without a CUDA graph
GRAPH_BLOCK_WEIGHTS = 100_000_000  # likewise, for one block by itself
COMPILE_STEPS = 100  # a shorter run does not earn back the time that compiling takes
# NCCL's own buffers. We measured 0.2 GiB over sockets, and others report 0.5 to 1.6 GB.
COMMUNICATOR_BYTES = GIB // 2
COMMUNICATOR_MARGIN = GIB // 2  # kept free besides, since NCCL cannot take memory back from torch
MOST_PATTERNS = 255  # a group's choice is stored in one byte


class DoesNotFit(UserError):
    """The GPUs are too small for this run."""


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
    states_room: float = 0  # by blocks: hidden states of up to so many bytes stay on the GPU

    def usable(self, gpu_bytes: float) -> float:
        """The most that `memory` may be, in this layout."""
        margin = COMMUNICATOR_MARGIN * _communicators(self.workers, self.tensor_parallel)
        return usable_memory(gpu_bytes) - margin

    def __str__(self) -> str:
        blocks = "one block at a time" if self.recipe.by_blocks else f"{self.recompute} blocks recomputed"
        return (
            f"data parallel {self.workers // self.tensor_parallel} x tensor parallel {self.tensor_parallel}, "
            f"{self.micro_batches} x {self.micro_batch} windows a worker and step, "
            f"{blocks}, {str(self.dtype).removeprefix('torch.')}"
        )


def gpu_memory(device: torch.device) -> int:
    """The GPU's bytes, less what other processes and our own tensors hold."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    # Our context is not free either, but `usable_memory` allows for it.
    return min(free + GIB // 2, gpu_capacity(device))


def usable_memory(total: float) -> float:
    """What tensors can have of a GPU's bytes, after CUDA's context and the allocator's gaps."""
    return USABLE * total - GIB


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


def check_run(
    config: Any,
    options: LearnOptions,
    seq_len: int,
    gpu_bytes: float | None = None,
    packed: bool | None = None,
) -> Plan:
    """Refuse a run that cannot work, from the model's config alone."""
    require_dense(config)
    model = empty_model(config, options.trust_remote_code)
    size = model.num_parameters() * (4 if options.dtype == "float32" else 2)
    if gpu_bytes is not None and size > usable_memory(gpu_bytes) and options.sparsity is not None:
        raise DoesNotFit(
            f"--sparsity tries the model on one GPU. Its {size / GIB:.1f} GiB of weights are over the "
            f"{usable_memory(gpu_bytes) / GIB:.1f} GiB there. Use --keep-dense instead."
        )
    return make_plan(model, learnable(model, options).pruned, options, seq_len, gpu_bytes, packed=packed)


def checkpoint_bytes(model: Any, options: LearnOptions) -> int:
    recipe, pattern, layers = recipe_of(options), learned_pattern(options), learnable(model, options).pruned
    shape, on_cpu = Shape.of(model, layers, layers), options.device == "cpu" or options.dtype == "float32"
    itemsize = 4 if on_cpu else 2
    if recipe.by_blocks:  # of all blocks together: each is stored once, when it is finished
        return int(shape.pruned * (1 / pattern.group + options.update_weights * itemsize))
    trained = trained_bytes_per_weight(itemsize) + itemsize  # with the best weights so far
    state = saved_bytes_per_weight(recipe, pattern) + 1 / pattern.group + trained * options.update_weights
    return int(shape.pruned * state + shape.outside_blocks * trained * bool(recipe.embedding_learning_rate))


def make_plan(
    model: Any,
    layers: Sequence[Layer],
    options: LearnOptions,
    seq_len: int,
    gpu_bytes: float | None,
    node_workers: int | None = None,
    packed: bool | None = None,
) -> Plan:
    """The fastest setting that fits `gpu_bytes`, or with None the setting for CPUs.

    Tensor parallelism grows beyond the one asked for only where nothing else fits, and up to `node_workers`.
    Until the text says whether its windows are `packed`, those of the task recipe are taken to be.
    """
    packed = options.recipe == "task" if packed is None else packed
    if fault := layout_fault(model, options):
        raise UserError(fault)
    costs, total = (
        BlockCosts.of(model, layers, choose(model, layers, options).dense),
        math.inf if gpu_bytes is None else gpu_bytes,
    )

    def plans(trial: LearnOptions, window: int) -> Iterator[Plan]:
        for split in range(trial.tensor_parallel, 2 if trial.by_blocks else trial.workers + 1):
            on_one_node = (node_workers or trial.workers) % split == 0
            tried = split == trial.tensor_parallel or (on_one_node and can_split(model))
            if tried and not layout_fault(model, replace(trial, tensor_parallel=split)):
                yield from _plans(costs, trial, window, packed, split, gpu_bytes)

    def fitting(trial: LearnOptions, window: int) -> Plan | None:
        return next((plan for plan in plans(trial, window) if plan.memory <= plan.usable(total)), None)

    if plan := fitting(options, seq_len):
        return plan
    nearest = min(plans(options, seq_len), key=lambda plan: plan.memory - plan.usable(total))
    larger = math.ceil((nearest.memory - nearest.usable(0)) / USABLE / GIB)
    working = (text for text, trial, window in remedies(options, seq_len) if fitting(trial, window))
    fixes = [next(working, f"use GPUs of {larger} GiB or more")]
    if (blockwise := by_blocks(options)) and fitting(blockwise, seq_len):
        fixes.append("use --recipe blockwise")
    raise DoesNotFit(
        f"This run needs at least {nearest.memory / GIB:.1f} GiB on each GPU, and "
        f"{max(nearest.usable(total), 0) / GIB:.1f} GiB can be used. To make it fit, {', or '.join(fixes)}."
    )


def _communicators(workers: int, split: int) -> int:
    """One for all workers, and one for each kind of parallelism."""
    return (workers > 1) + (workers > split) + (split > 1)


def _plans(
    costs: BlockCosts, options: LearnOptions, seq_len: int, packed: bool, split: int, gpu_bytes: float | None
) -> Iterator[Plan]:
    """The settings of one layout, fastest first."""
    recipe, pattern, replicas = recipe_of(options), learned_pattern(options), options.workers // split
    shape, gpu = costs.whole, gpu_bytes is not None
    # float16 has too little range for gradients, and most CPUs have no fast bfloat16.
    half = options.dtype in ("bfloat16", "float16") or (gpu and options.dtype == "auto")
    dtype = torch.bfloat16 if half else torch.float32
    steps = options.steps * (shape.blocks if recipe.by_blocks else 1)
    compiled = (gpu and steps >= COMPILE_STEPS) if options.compile is None else options.compile
    by_experts = split > 1 and shape.in_experts > 0
    compiled = compiled and not by_experts  # how many tokens reach a worker differs in each pass
    windows, most = options.batch_size // replicas, max((GPU_TOKENS if gpu else CPU_TOKENS) // seq_len, 1)
    sizes = [n for n in range(min(windows, most), 0, -1) if windows % n == 0]
    sizes = [options.micro_batch] if options.micro_batch else sizes
    counts = range(shape.blocks + 1) if options.recompute is None else [min(options.recompute, shape.blocks)]
    buffers = COMMUNICATOR_BYTES * gpu * _communicators(options.workers, split)
    small = costs.block.pruned < GRAPH_BLOCK_WEIGHTS if recipe.by_blocks else shape.pruned < GRAPH_WEIGHTS
    for recompute, size in product([0] if recipe.by_blocks else counts, sizes):
        rounds, tokens, room = windows // size if recipe.fresh_noise else 1, size * seq_len, 0.0
        state = saved_bytes_per_weight(recipe, pattern)
        state += options.update_weights * trained_bytes_per_weight(dtype.itemsize)
        state += scratch_bytes_per_weight(recipe, pattern, options.update_weights, rounds)
        if recipe.by_blocks:
            state += options.update_weights * dtype.itemsize  # the weights that it starts from
            memory = costs.learning_bytes(tokens, state / options.workers, compiled, dtype.itemsize, packed)
            memory += buffers
            room = min((gpu_bytes or 0) / 4, (gpu_bytes or 0) / 2 - memory)
            states = costs.states_bytes(options, seq_len, dtype.itemsize) / options.workers
            memory += states * (states <= room)
            memory = max(memory, costs.sparsegpt_bytes(options, seq_len, dtype.itemsize))
            memory += costs.block.attention_bytes(tokens, seq_len, packed, 0, 1, dtype.itemsize)
            seconds = costs.seconds(options, seq_len, on_host=states > room)
        else:
            memory = shape.memory(recipe, tokens, recompute, options.workers, split, compiled, dtype.itemsize)
            memory += shape.attention_bytes(tokens, seq_len, packed, recompute, split, dtype.itemsize)
            unsplit = shape.pruned_beside_experts * by_experts
            memory += (shape.pruned + unsplit * (split - 1)) * state / options.workers + buffers
            seconds = steps * shape.step_seconds(options.batch_size * seq_len, seq_len, recompute, recipe)
            seconds += shape.sampling_seconds(recipe, steps, options.batch_size * seq_len, seq_len, replicas)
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
            cuda_graph=gpu and compiled and split == 1 and small,
            memory=int(memory),
            h100_hours=seconds / 3600,
            states_room=room,
        )
