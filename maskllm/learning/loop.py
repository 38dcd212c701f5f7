"""Learning a mask. A local call and every Ray worker run this same loop."""

import logging
import math
import socket
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskllm.config.learn import LearnOptions
from maskllm.data import Batch, Samples, Splits
from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.kernels.mask_step import kernels_for
from maskllm.learning.blockwise.journal import Journal
from maskllm.learning.blockwise.walk import BlockWalk
from maskllm.learning.costs import GIB
from maskllm.learning.identity import identity_of
from maskllm.learning.own_replies import OwnReplies
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.plan import Plan, gpu_memory, learned_pattern, make_plan
from maskllm.learning.prior import Prior, layers_to_prune
from maskllm.learning.record.answers import WrittenTask
from maskllm.learning.record.events import Event
from maskllm.learning.record.recorder import Recorder
from maskllm.learning.record.result import Learned, result_of
from maskllm.learning.trainer import Trainer
from maskllm.learning.varied_prompts import VariedPrompts
from maskllm.masks import Mask
from maskllm.model.checks import fit_splits, require_gradients
from maskllm.model.layers import Layer
from maskllm.model.loading import pick_device
from maskllm.oneshot import input_sizes

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """The run was asked to stop, and has written its checkpoint."""


def train(trainer: Trainer, recorder: Recorder, splits: Splits) -> None:
    options, own_replies = trainer.options, OwnReplies(trainer, splits, recorder.progress.replies)
    for step, batch in _batches(splits.train, recorder.progress.step, options.steps, options.batch_size):
        trainer.step(step, own_replies.mixed_into(batch, step))
        # This reports, validates and writes checkpoints as they fall due.
        if recorder.after_step(own_replies.writing_seconds(step)):
            raise Interrupted(f"Stopped at step {step + 1} of {options.steps}.")


def learn(
    model: Any,
    splits: Splits,
    prior: Prior,
    options: LearnOptions,
    *,
    distributed: bool = False,
    checkpoints: Location | None = None,
    observe: Callable[[Event], None] = lambda event: None,
    should_stop: Callable[[], bool] = lambda: False,
    task: WrittenTask | None = None,
) -> Learned | None:
    """Learn a mask for `model`, starting from `prior`, and return the best one on validation.

    Locally the model is left as it was found. With `distributed`, every worker of the default process group
    calls this, the model is used up, and only the first worker observes and gets the result.
    """
    device, layers = pick_device(options), layers_to_prune(model, options, prior.mask).pruned
    splits = fit_splits(model, splits)
    require_gradients(model)
    host = Group.of(dist.new_group(backend="gloo")) if distributed else Group()
    if options.workers != host.size:
        raise UserError(
            f"--workers is {options.workers}, but {host.size} are running. Use `maskllm learn` for more."
        )
    identity = identity_of(options, splits.train.seq_len, _fingerprints(layers, splits, prior.mask))
    with ExitStack() as undo:
        if not distributed:
            _restore_later(model, undo)
        gpu_bytes = min(host.exchange(gpu_memory(device))) if device.type == "cuda" else None
        node_workers = math.gcd(*Counter(host.exchange(socket.gethostname())).values())
        packed = splits.train.traits.packed or splits.train.traits.prompted
        plan = make_plan(model, layers, options, splits.train.seq_len, gpu_bytes, node_workers, packed)
        recipe, pattern = plan.recipe, learned_pattern(options)
        if host.rank == 0:
            how = f"the {recipe.name} recipe, the {recipe.loss} loss and {kernels_for(device, pattern).NAME}"
            memory = f", about {plan.memory / GIB:.1f} GiB a GPU" if device.type == "cuda" else ""
            log.info("Learning with %s: %s%s.", how, plan, memory)
        try:
            if recipe.by_blocks:
                journal = Journal(checkpoints, identity, host, observe, should_stop)
                undo.callback(journal.finish_writing)
                walk = BlockWalk(model, layers, splits, prior, options, plan, host, journal)
                if not walk.learn():
                    raise Interrupted(f"Stopped after {len(journal.history)} blocks.")
                return walk.result()
            inputs = input_sizes(model, layers, splits.train, device, plan.dtype) if recipe.saliency else {}
            splits = _with_varied_prompts(splits, model, options, plan, device)
            example, workers = splits.train.batch(0, options.batch_size), host if distributed else None
            trainer = Trainer(model, layers, options, plan, device, example, undo, workers)
            recorder = Recorder(
                trainer, splits, prior, observe, should_stop, options.model or model.name_or_path, task
            )
            undo.callback(recorder.finish_writing)
            recorder.start(checkpoints, identity, inputs)
            train(trainer, recorder, splits)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU ran out of memory with {plan}. {_memory_advice(plan, layers)}"
            ) from error
        return result_of(recorder)


def _with_varied_prompts(
    splits: Splits, model: Any, options: LearnOptions, plan: Plan, device: torch.device
) -> Splits:
    if not plan.recipe.vary_prompts or options.steps * options.batch_size <= len(splits.train):
        return splits
    embeddings = model.get_input_embeddings().weight.to(device)
    return replace(
        splits, train=VariedPrompts(splits.train, embeddings, plan.recipe.vary_prompts, options.seed)
    )


def _batches(samples: Samples, first: int, steps: int, size: int) -> Iterator[tuple[int, Batch]]:
    """Each step's global batch, read while the step before it runs."""
    with ThreadPoolExecutor(1, thread_name_prefix="batches") as reader:
        coming = reader.submit(samples.batch, first * size, size)
        for step in range(first, steps):
            batch, coming = coming.result(), reader.submit(samples.batch, (step + 1) * size, size)
            yield step, batch


def _fingerprints(layers: Sequence[Layer], splits: Splits, prior: Mask) -> dict[str, str]:
    names, sample = zlib.crc32(" ".join(layer.name for layer in layers).encode()), 0
    for layer in layers:
        values = layer.weight.detach().flatten()[:: max(layer.weight.numel() // 64, 1)]
        sample = zlib.crc32(values.float().cpu().contiguous().numpy().data, sample)
    return {
        "model": f"{sample:08x}",
        "pruned layers": f"{len(layers)} ({names:08x})",
        "data": splits.train.fingerprint,
        "validation data": splits.validation.fingerprint,
        "prior": prior.fingerprint(),
    }


def _memory_advice(plan: Plan, layers: Sequence[Layer]) -> str:
    if plan.micro_batch > 1:
        return "Set --micro-batch 1."
    if plan.recipe.by_blocks:
        return "Use a shorter --seq-len, or more GPUs with --workers."
    if plan.recompute < (blocks := max(layer.block for layer in layers) + 1):
        return f"Raise --recompute, up to {blocks}."
    return "Use more GPUs with --workers and --tensor-parallel, or a shorter --seq-len."


def _restore_later(model: Any, undo: ExitStack) -> None:
    def restore(parameter: torch.nn.Parameter, data: Tensor, trainable: bool) -> None:
        parameter.grad = None
        parameter.data = data
        parameter.requires_grad_(trainable)

    undo.callback(model.to, model.device)
    undo.callback(model.train, model.training)
    for parameter in model.cpu().parameters():  # the originals wait in host memory
        undo.callback(restore, parameter, parameter.data, parameter.requires_grad)
