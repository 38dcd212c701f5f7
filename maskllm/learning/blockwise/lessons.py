"""Teaching one block: the optimizer of the other recipes, on the error of the block's output."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from maskllm.config.learn import LearnOptions
from maskllm.learning import speedups
from maskllm.learning.blockwise.experts import rehearsals
from maskllm.learning.blockwise.sparse_block import SparseBlock, Version
from maskllm.learning.blockwise.text import BlockText, training_order
from maskllm.learning.hidden_loss import relative_error
from maskllm.learning.optim.initial_logits import StartingPoint
from maskllm.learning.optim.mask_optimizer import MaskOptimizer
from maskllm.learning.plan import Plan
from maskllm.learning.rounding import ROUND_FROM
from maskllm.model.attention_masks import VisibleSpans
from maskllm.model.replay import outputs_of
from maskllm.oneshot.statistics import WINDOWS, input_norms, input_squares

GAIN = 100  # the loss at the start. Errors differ a thousandfold between blocks, and Adam's eps does not


class Lessons:
    """Make it while the block is dense. The dense states of `text` are past the block, the sparse before."""

    def __init__(self, block: SparseBlock, text: BlockText, options: LearnOptions, plan: Plan) -> None:
        self.block, self.text, self.options, self.plan = block, text, options, plan
        self.workers, recipe = block.flat.ranks.data, plan.recipe
        batches = math.ceil(WINDOWS / options.batch_size) * plan.micro_batches
        squares = input_squares(text.sparse, block.index, block.layers, batches)
        self._inputs = {name: input_norms(self.workers.sum(sums)) for name, sums in squares.items()}
        self.rehearsals = rehearsals(block, text.sparse, batches)
        rate = recipe.weight_learning_rate if block.trained else 0
        self.optimizer = MaskOptimizer(block.flat, recipe, rate, options.seed, plan.rounds)
        self._error = torch.compile(relative_error, dynamic=False) if plan.compiled else relative_error
        # On the device: reading one would wait for the GPU.
        self._loss_sum, self._share = torch.zeros(2, device=block.flat.frozen.device).unbind()

    def steps(self, count: int, start: Version, error: float, firm: bool, learned: bool) -> Iterator[None]:
        """Learn from `start`, whose validation gave this `error`, and yield after each step."""
        optimizer, flat, plan = self.optimizer, self.block.flat, self.plan
        if optimizer.updates:
            optimizer.values.copy_(start.values)
            optimizer.updates.scale_by_inputs(self._inputs)
        optimizer.start_from(StartingPoint(start.choices, self._inputs, firm, learned))
        self._gain = GAIN / max(error, 1e-12)
        tokens = self.workers.sum(torch.stack(self.text.counted).sum()).clamp(min=1)
        self._share.copy_(self._gain * len(self.text.batches) / plan.micro_batches / tokens)
        backward, lessons = self._recorded(), enumerate(self._lessons(count))
        self._loss_sum.zero_()
        for step in range(count):
            optimizer.begin(step, count)
            for round_ in range(plan.rounds):
                optimizer.draw(round_)
                if step >= ROUND_FROM * count:
                    self.block.rounding.round_weights(as_exported=False)
                flat.zero_grad()
                for turn, lesson in islice(lessons, plan.micro_batches // plan.rounds):
                    backward(lesson)
                    for rehearsal in self.rehearsals:
                        rehearsal.backward(turn, self._share)
                self.workers.sum(flat.gradient)
                optimizer.collect(round_)
            optimizer.step()
            yield

    def read_loss(self) -> float:
        """The sum of the steps' errors since the last call. This waits for the GPU."""
        loss, norm = self.workers.sum(torch.stack([self._loss_sum, self.optimizer.norm])).tolist()
        self._loss_sum.zero_()
        return float(loss / self._gain if math.isfinite(norm) else norm)

    def result(self, stored: torch.dtype) -> Version:
        """Its values are those that the model's own number format will hold."""
        values = self.optimizer.values
        if self.block.trained:
            values = values.to(stored).to(self.plan.dtype)
        return Version(self.optimizer.choices().cpu(), values)

    def _lessons(self, steps: int) -> Iterator[Any]:
        text, seed = self.text, self.options.seed + self.block.index
        order = list(training_order(len(text.batches), self.plan.micro_batches, steps, seed))
        reading = zip(order, text.sparse.hidden.read(order), text.dense.hidden.read(order), strict=True)
        for batch, states, wanted in reading:
            yield states, wanted, text.counted[batch], *text.sparse.arguments(self.block.index, batch)

    def _backward(self, lesson: Any) -> None:
        states, wanted, counted, args, kwargs = lesson
        found = outputs_of(self.block.forward(states, *args, **kwargs))[0]
        loss, gradient = self._error(found.detach(), wanted, counted * self._share)
        self._loss_sum += loss
        found.backward(gradient)

    def _recorded(self) -> Callable[[Any], None]:
        """As a CUDA graph, if the plan asks for one and batches differ in nothing but their tensors."""
        if not self.plan.cuda_graph:
            return self._backward
        calls = (calls[self.block.index] for calls in self.text.sparse.calls)
        settings = [_settings((call.args, *call.kwargs.values())) for call in calls]
        if any(each != settings[0] for each in settings):
            return self._backward
        inputs = pytree.tree_map_only(Tensor, torch.clone, next(self._lessons(1)))
        self.text.sparse.hidden.settle()
        self.text.dense.hidden.settle()
        if not (graph := speedups.record_graph(partial(self._backward, inputs), _graph_stream())):
            return self._backward

        def replay(lesson: Any) -> None:
            for kept, new in zip(pytree.tree_leaves(inputs), pytree.tree_leaves(lesson), strict=True):
                if isinstance(kept, Tensor):
                    kept.copy_(new)
            graph.replay()

        return replay


def _settings(value: Any) -> object:
    """What a graph would freeze of a block's arguments. Any other object may hold the state of its batch."""
    if type(value) in (tuple, list):
        return list(map(_settings, value))
    if isinstance(value, Tensor | VisibleSpans):
        return value.shape
    return value if isinstance(value, int | float | str | None) else id(value)


@cache
def _graph_stream() -> torch.cuda.Stream:
    """One for all blocks: cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()
