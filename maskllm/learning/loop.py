"""Learning a mask. A local call and every Ray worker run this same loop."""

import logging
import math
import socket
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskllm.config.learn import LearnOptions
from maskllm.data import Batch, Samples, Splits, require_segments
from maskllm.errors import UserError
from maskllm.layers import Layer
from maskllm.learning.costs import GIB
from maskllm.learning.events import Event
from maskllm.learning.plan import Plan, gpu_memory, learned_pattern, make_plan
from maskllm.learning.prior import Prior, select, with_usable_loss
from maskllm.learning.ranks import Group
from maskllm.learning.recipes import recipe_of
from maskllm.learning.result import Learned, result_of
from maskllm.learning.run import Run
from maskllm.learning.trainer import Trainer
from maskllm.masks import Mask
from maskllm.models import pick_device
from maskllm.oneshot import input_sizes
from maskllm.storage import Location

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """The run was asked to stop, and has written its checkpoint."""


def train(trainer: Trainer, run: Run) -> None:
    options = trainer.options
    for step, batch in _batches(run.splits.train, run.progress.step, options.steps, options.batch_size):
        trainer.step(step, batch)
        run.progress.step += 1
        due = run.due()
        if due.report:
            run.report(due.validate)
        if due.save:
            run.save()
        if due.stop:
            run.finish_writing()
            trainer.ranks.host.any(False)  # nobody leaves until every file is written
            raise Interrupted(f"Stopped at step {run.progress.step} of {options.steps}.")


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
) -> Learned | None:
    """Learn a mask for `model`, starting from `prior`, and return the best one on validation.

    Locally the model is left as it was found. With `distributed`, every worker of the default process group
    calls this, the model is used up, and only the first worker observes and gets the result.
    """
    device, layers = pick_device(options), select(model, options, prior.mask).pruned
    options = with_usable_loss(model, prior.mask, options)
    require_segments(model, splits.train)
    host = Group.of(dist.new_group(backend="gloo")) if distributed else Group()
    if options.workers != host.size:
        raise UserError(
            f"--workers is {options.workers}, but {host.size} are running. Use `maskllm learn` for more."
        )
    settings = _settings(layers, splits, prior.mask, options)
    with ExitStack() as undo:
        if not distributed:
            _restore_later(model, undo)
        plan = _agree_on_plan(model, layers, options, splits.train.seq_len, device, host)
        try:
            graded = recipe_of(options).saliency
            inputs = input_sizes(model, layers, splits.train, device, plan.dtype) if graded else {}
            example = splits.train.batch(0, options.batch_size)
            trainer = Trainer(
                model, layers, options, plan, device, example, undo, host if distributed else None
            )
            if host.rank == 0:
                memory = f", about {plan.memory / GIB:.1f} GiB a GPU" if device.type == "cuda" else ""
                recipe, kernels = trainer.recipe, trainer.optimizer.description
                how = f"the {recipe.name} recipe, the {recipe.loss} loss and {kernels}"
                log.info("Learning with %s: %s%s.", how, plan, memory)
            run = Run(trainer, splits, prior, observe, should_stop)
            undo.callback(run.finish_writing)
            run.start(checkpoints, settings, inputs)
            train(trainer, run)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU ran out of memory with {plan}. {_memory_advice(plan, layers)}"
            ) from error
        return result_of(run, prior.mask.method, options.model or model.name_or_path)


def _batches(samples: Samples, first: int, steps: int, size: int) -> Iterator[tuple[int, Batch]]:
    """Each step's global batch, read while the step before it runs."""
    with ThreadPoolExecutor(1, thread_name_prefix="batches") as reader:
        coming = reader.submit(samples.batch, first * size, size)
        for step in range(first, steps):
            batch, coming = coming.result(), reader.submit(samples.batch, (step + 1) * size, size)
            yield step, batch


def _settings(layers: Sequence[Layer], splits: Splits, prior: Mask, options: LearnOptions) -> dict[str, Any]:
    """All that decides the result. The layout of the workers does not."""
    names, sample = zlib.crc32(" ".join(layer.name for layer in layers).encode()), 0
    for layer in layers:
        values = layer.weight.detach().flatten()[:: max(layer.weight.numel() // 64, 1)]
        sample = zlib.crc32(values.float().cpu().contiguous().numpy().data, sample)
    recipe = asdict(recipe_of(options))
    flags = ("steps", "batch_size", "seed", "update_weights", "eval_windows")
    return {
        "model": f"{sample:08x}",
        "pruned layers": f"{len(layers)} ({names:08x})",
        "pattern": str(learned_pattern(options)),
        "seq_len": splits.train.seq_len,
        "data": splits.train.fingerprint,
        "validation data": splits.validation.fingerprint,
        "prior": prior.fingerprint(),
        "recipe": recipe.pop("name"),
        **recipe,
        **{name: getattr(options, name) for name in flags},
    }


def _agree_on_plan(
    model: Any,
    layers: Sequence[Layer],
    options: LearnOptions,
    seq_len: int,
    device: torch.device,
    host: Group,
) -> Plan:
    memory = min(host.exchange(gpu_memory(device))) if device.type == "cuda" else None
    node_workers = math.gcd(*Counter(host.exchange(socket.gethostname())).values())
    return make_plan(model, layers, options, seq_len, memory, node_workers)


def _memory_advice(plan: Plan, layers: Sequence[Layer]) -> str:
    if plan.micro_batch > 1:
        return "Set --micro-batch 1."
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
