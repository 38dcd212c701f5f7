"""One worker's text, as hidden states on their way through the dense blocks and the sparse ones."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from maskllm.config.learn import LearnOptions
from maskllm.data import IGNORED, Batch, Samples
from maskllm.data.samples.order import shuffled_index
from maskllm.io.progress import progress_bar
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.plan import Plan
from maskllm.model.activations import Activations, HostActivations
from maskllm.model.replay import Replay, Workspace, first_batches


def counted_tokens(batch: Batch) -> Tensor:
    """Prompts count as much as answers. What follows a window's last scored token is padding."""
    return (batch.labels != IGNORED).flip(1).cumsum(1).flip(1) > 0


class Storage:
    """Makes the places for hidden states. The GPU takes them only where it has much room to spare."""

    def __init__(self, model: Any, workspace: Workspace, plan: Plan, tokens: int) -> None:
        self.workspace = workspace
        self._bytes = tokens * model.get_input_embeddings().weight.shape[1] * plan.dtype.itemsize
        self._on_device = self._bytes <= plan.states_room

    def new(self) -> Activations:
        return Activations() if self._on_device else HostActivations(self.workspace.device, self._bytes)


class BlockText:
    """Batches, and what the dense blocks and the sparse blocks so far have made of them."""

    def __init__(self, model: Any, batches: list[Batch], storage: Storage) -> None:
        self.batches = batches
        self.counted = [counted_tokens(batch).to(storage.workspace.device) for batch in batches]
        shown = progress_bar(batches, desc="embedding", unit="batch")
        self.dense = Replay(model, shown, storage.workspace, storage.new())
        self.sparse = self.dense.fork(storage.new())


def pool_steps(options: LearnOptions, samples: Samples) -> int:
    """How many steps' batches are kept. Further steps read them again."""
    return min(options.steps, math.ceil(min(options.block_windows, len(samples)) / options.batch_size))


def training_batches(samples: Samples, options: LearnOptions, plan: Plan, workers: Group) -> list[Batch]:
    """This worker's micro-batches, step after step."""
    starts = range(0, pool_steps(options, samples) * options.batch_size, plan.micro_batch)
    return [samples.batch(start, plan.micro_batch) for start in starts[workers.rank :: workers.size]]


def validation_batches(samples: Samples, options: LearnOptions, plan: Plan, workers: Group) -> list[Batch]:
    return first_batches(samples, options.eval_windows, plan.micro_batch)[workers.rank :: workers.size]


def training_order(kept: int, each: int, steps: int, seed: int) -> Iterator[int]:
    """Which of `kept` micro-batches to read, `each` to a step. Every epoch has an order of its own."""
    for step in range(steps):
        first = shuffled_index(step, kept // each, seed) * each
        yield from range(first, first + each)
