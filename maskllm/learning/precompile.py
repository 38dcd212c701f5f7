"""Compiling ahead of a run, from the model's config alone."""

import copy
import gc
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from maskllm.config.learn import LearnOptions
from maskllm.data import Samples, token_samples
from maskllm.data.samples.packing import packed_examples
from maskllm.learning.plan import check_run, gpu_memory, learnable
from maskllm.learning.trainer import Trainer
from maskllm.model.loading import pick_device


def warm_up(config: Any, options: LearnOptions, seq_len: int, packed: bool = False) -> None:
    """Take a step with two random blocks, so that `learn` finds its code compiled. All blocks share it."""
    device = pick_device(options)
    plan = check_run(config, options, seq_len, gpu_memory(device) if device.type == "cuda" else None, packed)
    if not plan.compiled or plan.tensor_parallel > 1:  # the shards' shapes are DeepSpeed's choice
        return
    config = copy.deepcopy(config)
    config.get_text_config().num_hidden_layers = 2
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=plan.dtype, trust_remote_code=options.trust_remote_code
        )
    layers = learnable(model, replace(options, keep_dense=(), prune_only=())).pruned
    samples = _blank_windows(plan.micro_batch, seq_len, packed)
    batch = samples.batch(0, plan.micro_batch)
    if packed and plan.cuda_graph:  # its examples then bring their mask
        batch = replace(batch, last_visible=torch.arange(seq_len).expand_as(batch.labels))
    with ExitStack() as undo:
        trainer = Trainer(model, layers, options, replace(plan, cuda_graph=False), device, batch, undo)
        trainer.step(0, batch)
        trainer.validate(samples, trainer.optimizer.choices())
    del model, layers, trainer
    gc.collect()
    torch.cuda.empty_cache()


def _blank_windows(count: int, seq_len: int, packed: bool) -> Samples:
    """`packed` ones hold several examples each, since transformers builds no mask for a single one."""
    tokens = np.zeros(count * seq_len, np.int64)
    if not packed:
        return token_samples(tokens, seq_len)
    ends = np.arange(half := max(seq_len // 2, 2), len(tokens) + 1, half)
    return packed_examples("blank examples", tokens, ends, seq_len)
