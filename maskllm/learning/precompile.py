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
from maskllm.data import token_samples
from maskllm.learning.plan import check_run, gpu_memory, learnable
from maskllm.learning.trainer import Trainer
from maskllm.model.loading import pick_device


def warm_up(config: Any, options: LearnOptions, seq_len: int) -> None:
    """Take a step with two random blocks, so that `learn` finds its code compiled. All blocks share it."""
    device = pick_device(options)
    plan = check_run(config, options, seq_len, gpu_memory(device) if device.type == "cuda" else None)
    if not plan.compiled or plan.tensor_parallel > 1:  # the shards' shapes are DeepSpeed's choice
        return
    config = copy.deepcopy(config)
    config.get_text_config().num_hidden_layers = 2
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=plan.dtype, trust_remote_code=options.trust_remote_code
        )
    layers = learnable(model, replace(options, keep_dense=(), prune_only=())).pruned
    samples = token_samples(np.zeros(plan.micro_batch * seq_len, np.int64), seq_len)
    batch = samples.batch(0, plan.micro_batch)
    if plan.recipe.name == "task":  # its examples are packed, and under a CUDA graph they bring their mask
        places = torch.arange(seq_len).expand_as(batch.labels)
        batch = replace(batch, position_ids=places, last_visible=places if plan.cuda_graph else None)
    with ExitStack() as undo:
        trainer = Trainer(model, layers, options, replace(plan, cuda_graph=False), device, batch, undo)
        trainer.step(0, batch)
        trainer.validate(samples, trainer.optimizer.choices())
    del model, layers, trainer
    gc.collect()
    torch.cuda.empty_cache()
