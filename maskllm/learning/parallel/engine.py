"""Starting DeepSpeed, which shards the model over the workers and averages their gradients."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from maskllm.errors import UserError
from maskllm.io.environment import environment
from maskllm.learning.parallel.expert_splitting import split_experts, splittable_experts
from maskllm.learning.parallel.flat_weights import ModelWeight
from maskllm.learning.parallel.ranks import Group, Ranks
from maskllm.learning.parallel.splitting import described_for_deepspeed
from maskllm.model.patterns import Pattern

BUCKET = 100_000_000  # gradient elements in one all-reduce


def start_deepspeed(
    decoder: nn.Module,
    weights: Sequence[ModelWeight],
    pattern: Pattern,
    make_optimizer: Callable[[Sequence[ModelWeight], Ranks], torch.optim.Optimizer],
    host: Group,
    tensor_parallel: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    """DeepSpeed's engine. ZeRO stays off: its flat partitions would cut groups in two."""
    deepspeed = import_deepspeed(device)
    # Only here, in a worker: elsewhere this variable makes transformers' Trainer look for a process group.
    rank = device.index if device.type == "cuda" else os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = str(rank or 0)
    config: dict[str, Any] = {
        # The trainer accumulates and exchanges, since a round of fresh noise ends before a step does.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0,  # the optimizer clips the logits' gradient instead
        "zero_optimization": {"stage": 0},
        "communication_data_type": "bf16" if dtype == torch.bfloat16 else "fp32",
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice a step
    }
    groups, by_experts = deepspeed.utils.groups, tensor_parallel > 1 and splittable_experts(decoder)
    by_layers = tensor_parallel > 1 and not by_experts
    if by_experts:  # DeepSpeed would replace them and their routers, so it only makes the groups
        deepspeed.init_distributed(dist_init_required=False)
        groups._init_tp_mesh_device(tensor_parallel)
        split_experts(decoder, Group.of(groups.get_tensor_model_parallel_group()), device)
    if by_layers:
        config["tensor_parallel"] = {
            "autotp_size": tensor_parallel,
            "vocab_parallel_lm_head": False,
            "tp": {"tp_grain_size": pattern.group},
        }

    def optimizer(_parameters: object) -> torch.optim.Optimizer:
        world = Group.of(torch.distributed.group.WORLD)
        if tensor_parallel == 1:
            return make_optimizer(weights, Ranks(world=world, data=world, host=host))
        tensor = Group.of(groups.get_tensor_model_parallel_group())
        ranks = Ranks(world, Group.of(groups.get_data_parallel_group()), tensor, host)
        return make_optimizer(_locate_shards(weights, pattern, ranks), ranks)

    with described_for_deepspeed(decoder) if by_layers else nullcontext():
        mpu = groups if by_experts else None
        engine, *_ = deepspeed.initialize(model=decoder, optimizer=optimizer, config=config, mpu=mpu)
    engine.enable_backward_allreduce = False
    if by_layers:  # peers read the same batch, and this comparison fails on nested attention masks
        engine.first_dataloader_check.remove()
    return engine


def import_deepspeed(device: torch.device) -> Any:
    with environment({"DS_ACCELERATOR": device.type}):  # it is read once
        import deepspeed
        from deepspeed.comm import custom_collective

    # On CPUs the optional operator for shared memory compiles for a minute, and then crashes in
    # tensor-parallel all-reduces. Reading this table would fill it by running compilers.
    deepspeed.ops.__compatible_ops__ = {}
    # On a pair of GPUs this one is built with nvcc, in silence, and then breaks the compiled blocks.
    custom_collective._state["failed"] = True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def _locate_shards(weights: Sequence[ModelWeight], pattern: Pattern, ranks: Ranks) -> list[ModelWeight]:
    """Find each shard's place from the shapes of its peers, and prove it against the whole weight."""
    shapes = ranks.tensor.exchange([tuple(weight.parameter.shape) for weight in weights])
    located, wrong = [], []
    for index, weight in enumerate(weights):
        mine = weight.parameter.data
        if mine.shape == weight.shape:
            located.append(weight)
            continue
        axis = int(mine.shape[0] == weight.shape[0])
        start = sum(peer[index][axis] for peer in shapes[: ranks.tensor.rank])
        in_groups = axis == 0 or start % pattern.group == mine.shape[1] % pattern.group == 0
        expected = weight.original.narrow(axis, start, mine.shape[axis]).to(mine.device)
        turned = weight.layer.transposed and mine.ndim == 2
        if turned or not (mine.numel() and in_groups and torch.equal(mine, expected)):
            wrong.append(weight.layer.name)
        if axis:
            shard = replace(
                weight.shard, width=mine.shape[1] // pattern.group, first_column=start // pattern.group
            )
        else:
            each = weight.shard.rows // weight.shape[0]  # the rows of an expert, or 1
            shard = replace(weight.shard, rows=len(mine) * each, first_row=start * each)
        located.append(replace(weight, shard=shard))
    if wrong := [name for worker in ranks.host.exchange(wrong) for name in worker]:
        raise UserError(
            f"Tensor parallelism of {ranks.tensor.size} cannot split {wrong[0]} into whole groups of "
            f"{pattern.group}. Use a smaller --tensor-parallel."
        )
    return located
