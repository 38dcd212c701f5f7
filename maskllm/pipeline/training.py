"""The learning stage, and what gets a process ready for it."""

import logging
from contextlib import suppress
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from maskllm import learning
from maskllm.config.common import ModelOptions
from maskllm.config.settled import Settled
from maskllm.errors import UserError
from maskllm.inference.engines import require_room
from maskllm.learning.record.checkpoints import save_tensors
from maskllm.model import loading
from maskllm.model.placement import gpu_capacity
from maskllm.pipeline.folder import Training
from maskllm.pipeline.inputs import RunInputs
from maskllm.pipeline.validating import written_task


def gpu_bytes(config: ModelOptions) -> int:
    return gpu_capacity(loading.pick_device(config))


def gpu_share(config: Settled) -> float:
    """The share of a GPU like this one that learning will fill. A run that would not fit is refused.

    A model that goes by blocks may be large, so its stages take turns, and only one process holds it.
    """
    gpu = torch.cuda.get_device_properties(device := loading.pick_device(config))
    if gpu.major < 8 and config.dtype != "float32":
        raise UserError(f"A {gpu.name} has no bfloat16, which learning uses. Add --dtype float32.")
    memory = gpu_capacity(device)
    plan = learning.check_run(
        loading.load_config(config), config, config.seq_len, memory, config.packed_windows
    )
    if config.share or config.answers_prompts:
        require_room(config, memory)
    return 1.0 if plan.recipe.by_blocks else plan.memory / memory


def warm_up(config: Settled) -> None:
    """Compile what learning will need. It takes neither tokens nor a prior, so it need not wait for them."""
    if config.objective != "causal" or config.by_blocks:  # either makes it other code
        return
    logging.disable(logging.INFO)  # its lines would reach the user late, beside those of the real start
    with suppress(Exception):  # a real fault comes again in the learning stage, which reports it
        learning.warm_up(loading.load_config(config), config, config.seq_len, config.packed_windows)
    logging.disable(logging.NOTSET)


def learn(inputs: RunInputs, **how: Any) -> Training | None:
    """Learn from the newest checkpoint on; `how` goes to `learning.learn`. Only rank 0 gets a result."""
    config, folder = inputs.run.config, inputs.run.folder
    learned = learning.learn(
        inputs.run.loaded.model,
        inputs.splits,
        folder.load_prior(),
        config,
        checkpoints=folder.checkpoints,
        task=written_task(inputs),
        **how,
    )
    if learned is None:
        return None
    learned.mask.save(folder.staged.mask)
    if learned.weights:
        save_tensors({k: x.cpu().contiguous() for k, x in learned.weights.items()}, folder.staged.weights)
    on_gpu = config.device == "cuda"
    return Training(
        history=[asdict(event) for event in learned.history],
        best_step=learned.best_step,
        tokens=learned.tokens,
        seconds=learned.seconds,
        workers=config.workers,
        gpus=config.workers if on_gpu else 0,
        device=torch.cuda.get_device_name() if on_gpu else "CPU",
        weights_changed=bool(learned.weights),
        notes=learned.notes,
        standing=[-learned.best_loss, fmean(learned.best_scores or [0])],
    )
