"""One worker's model, optimizer and loss: a training step and a validation."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from maskllm.config.learn import LearnOptions
from maskllm.data import Batch, Samples
from maskllm.layers import Layer, decoder_blocks
from maskllm.learning import speedups
from maskllm.learning.engine import BUCKET, Engine, LocalEngine, start_deepspeed
from maskllm.learning.fixed_mask import FixedMaskOptimizer
from maskllm.learning.objective import Head, MicroBatch, Objective
from maskllm.learning.optimizer import MaskOptimizer, SparseOptimizer
from maskllm.learning.plan import Plan
from maskllm.learning.ranks import Group, Ranks
from maskllm.learning.recipes import recipe_of
from maskllm.learning.sr_ste import SrSteOptimizer
from maskllm.learning.weights import FlatWeights, PrunedWeight
from maskllm.patterns import Pattern


class Trainer:
    """Takes over `model`. With `host`, the group of all workers, DeepSpeed runs the step."""

    def __init__(
        self,
        model: Any,
        layers: Sequence[Layer],
        options: LearnOptions,
        plan: Plan,
        device: torch.device,
        example: Batch,
        undo: ExitStack,
        host: Group | None = None,
    ) -> None:
        self.options, self.plan, self.device, self.recipe = options, plan, device, recipe_of(options)
        self.decoder, self.pattern = model.base_model, Pattern.parse(options.pattern)
        self.engine = self._start_engine(model, layers, host)
        self.optimizer = self.engine.optimizer
        self.flat, self.ranks = self.optimizer.flat, self.optimizer.flat.ranks
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, plan.dtype)
        model.to(device)

        names = {id(parameter): name for name, parameter in self.decoder.named_parameters()}
        pruned = [names[id(weight.parameter)] for weight in self.flat.weights]
        self._dense = dict(zip(pruned, self.flat.views(self.flat.frozen), strict=True))
        self._sparse = dict(zip(pruned, self.flat.views(self.flat.masked), strict=True))
        self.objective = Objective(Head(model), self.ranks.tensor, plan.compiled)
        self.loss_sum = torch.zeros((), device=device)  # read only now and then, since that waits for the GPU

        first, blocks = self._split(example)[0], decoder_blocks(model)
        self.objective.head.verify(model, first.input_ids[:1, :16])
        maskless = device.type == "cuda" and speedups.skip_mask_building(self.decoder, blocks, first, undo)
        speedups.wrap_blocks(self.decoder, blocks, plan.compiled, plan.recompute, undo)
        self._accumulate = self._forward_backward
        if plan.cuda_graph and maskless:
            self._accumulate = speedups.as_cuda_graph(self._forward_backward, first)  # type: ignore[assignment]
        elif plan.compiled:
            self._forward_backward(first)  # compile now, so that it does not count as training time
        self.loss_sum.zero_()

    def step(self, step: int, batch: Batch) -> None:
        """One optimizer step on the global batch."""
        micro_batches = self._split(batch)
        rounds = [[micro] for micro in micro_batches] if self.plan.rounds > 1 else [micro_batches]
        self.optimizer.begin(step, self.options.steps)
        for index, round_ in enumerate(rounds):
            self.optimizer.draw(index)
            self.flat.zero_grad()
            for micro in round_:
                self._accumulate(micro)
            if self.ranks.data.size > 1:
                self.engine.allreduce_gradients(BUCKET)
            self.optimizer.collect(index)
        self.engine.step()

    @torch.no_grad()
    def validate(self, samples: Samples, choices: Tensor) -> float:
        """The next-token loss of a hard mask."""
        self.flat.write(self.optimizer.values, choices)
        total = torch.zeros((), device=self.device)
        for micro in self._split(samples.batch(0, min(len(samples), self.options.eval_windows))):
            total += self.objective(self._hidden_with(self._sparse, micro), None, micro)
        return float(self.ranks.data.sum(total)) / self.ranks.data.size

    def _forward_backward(self, batch: MicroBatch) -> None:
        teacher = self._hidden_with(self._dense, batch) if self.recipe.loss == "distill" else None
        loss = self.objective(self.engine(**batch.model_inputs()).last_hidden_state, teacher, batch)
        self.engine.backward(loss)
        self.loss_sum += loss.detach()

    @torch.no_grad()
    def _hidden_with(self, weights: dict[str, Tensor], batch: MicroBatch) -> Tensor:
        output = torch.func.functional_call(self.decoder, weights, (), batch.model_inputs())
        hidden: Tensor = output.last_hidden_state
        return hidden

    def _split(self, batch: Batch) -> list[MicroBatch]:
        """This worker's micro-batches, on the device. A ragged end is filled with rows that do not count."""
        data, size = self.ranks.data, self.plan.micro_batch
        windows = len(batch.input_ids)
        rows = torch.arange(windows + -windows % (size * data.size)).view(-1, data.size, size)[:, data.rank]
        # Gradients are averaged over data-parallel workers, so together their shares add up to their number.
        mine = MicroBatch.of(batch, total=data.size).map(lambda tensor: tensor[rows % windows])
        mine.shares[rows >= windows] = 0
        if self.device.type == "cuda":
            mine = mine.map(lambda tensor: tensor.pin_memory().to(self.device, non_blocking=True))
        return [mine.map(lambda tensor, i=i: tensor[i]) for i in range(len(rows))]  # type: ignore[misc]

    def _start_engine(self, model: Any, layers: Sequence[Layer], host: Group | None) -> Engine:
        model.eval().requires_grad_(False)
        weights = [PrunedWeight.whole(layer, self.pattern) for layer in layers]
        for weight in weights:
            weight.parameter.requires_grad_()
        if host is None:
            return LocalEngine(self.decoder, self._make_optimizer(weights, Ranks()))
        return start_deepspeed(
            self.decoder,
            weights,
            self.pattern,
            self._make_optimizer,
            host=host,
            tensor_parallel=self.plan.tensor_parallel,
            device=self.device,
            dtype=self.plan.dtype,
        )

    def _make_optimizer(self, weights: Sequence[PrunedWeight], ranks: Ranks) -> SparseOptimizer:
        flat, options = FlatWeights(weights, self.pattern, ranks, self.device, self.plan.dtype), self.options
        if self.recipe.name == "sr-ste":
            return SrSteOptimizer(flat, self.recipe, update_weights=True)
        if self.recipe.name == "fixed":
            return FixedMaskOptimizer(flat, self.recipe)
        return MaskOptimizer(flat, self.recipe, options.update_weights, options.seed, self.plan.rounds)
