"""One worker's model, optimizer and loss: a training step and a validation."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskllm.config.learn import LearnOptions
from maskllm.data import IGNORED, Batch, Samples
from maskllm.learning import speedups
from maskllm.learning.hidden_loss import HiddenLoss
from maskllm.learning.loss import Loss
from maskllm.learning.optim.baselines import FixedMaskOptimizer, SrSteOptimizer
from maskllm.learning.optim.embeddings import EmbeddingOptimizer, embedding_layers
from maskllm.learning.optim.mask_optimizer import FlatOptimizer, MaskOptimizer
from maskllm.learning.parallel.engine import BUCKET, start_deepspeed
from maskllm.learning.parallel.flat_weights import FlatWeights, ModelWeight
from maskllm.learning.parallel.ranks import Group, Ranks
from maskllm.learning.plan import Plan
from maskllm.learning.rounding import ROUND_FROM, ForwardRounding
from maskllm.learning.sampler import Question, ReplySampler
from maskllm.model.head import Head
from maskllm.model.layers import Layer, decoder_blocks, text_decoder
from maskllm.model.patterns import Pattern
from maskllm.packed.choice import choose

log = logging.getLogger(__name__)


class Validation(NamedTuple):
    loss: float  # on the next token
    rank: float  # the lowest wins: that loss, or for a task the answers' divergence from the teacher's


def _every_token(batch: Batch) -> Batch:
    """Prompts are scored too. An example's first token has nothing to be predicted from."""
    places = torch.arange(batch.labels.shape[1]) if batch.position_ids is None else batch.position_ids
    return replace(batch, labels=batch.input_ids.where(places > 0, IGNORED))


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
        self.options, self.plan, self.device, self.recipe = options, plan, device, plan.recipe
        self.decoder, self.pattern = text_decoder(model), Pattern.parse(options.pattern)
        model.eval().requires_grad_(False)
        weights = [ModelWeight.whole(layer, self.pattern) for layer in layers]
        dense = embedding_layers(model, self.pattern.group) if self.recipe.embedding_learning_rate else []
        embeddings = [ModelWeight.whole(layer, self.pattern) for layer in dense]
        for weight in (*weights, *embeddings):
            weight.parameter.requires_grad_()
        formats = choose(model, layers, options)  # before DeepSpeed replaces them
        self.engine: Any = None
        if host:
            self.engine = start_deepspeed(
                self.decoder, weights, self.pattern, self._own, host, plan.tensor_parallel, device, plan.dtype
            )
        else:
            self._own(weights, Ranks())
        self.embeddings = None
        if embeddings:
            everyone = Ranks(world=self.ranks.world, data=self.ranks.world, host=self.ranks.host)
            flat = FlatWeights(embeddings, self.pattern, everyone, device, plan.dtype)
            self.embeddings = EmbeddingOptimizer(flat, self.recipe)
        self.optimizers = [self.optimizer, *([self.embeddings] if self.embeddings else [])]
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, plan.dtype)
        model.to(device)

        self.rounding = ForwardRounding(formats, self.flat, plan.compiled and device.type == "cuda")
        self.loss = self._prepare_teacher(Head(model))
        self.sampler = ReplySampler(model, self.loss.head, self.ranks, device)
        # Both stay on the device: reading one would wait for the GPU, and a CUDA graph must see them change.
        self.loss_sum, self._token_weight = torch.zeros((), device=device), torch.zeros((), device=device)
        blocks, hidden_weight = decoder_blocks(model), self.recipe.hidden_weight
        self._hidden_loss = HiddenLoss(blocks, hidden_weight, plan.compiled) if hidden_weight else None
        # transformers waits for the GPU while it builds the mask of packed examples, and a CUDA graph cannot.
        self._own_mask = example.position_ids is not None and plan.cuda_graph
        self._own_mask = self._own_mask and speedups.attends_plainly(self.decoder, blocks, example.to(device))
        first = self._micro_batches(example)[0]
        self.loss.head.verify(model, first.input_ids[:1, :16])
        self.rounding.round_inputs_in(self.decoder, undo)
        self._accumulate = self._speed_up(blocks, first, undo)
        self.loss_sum.zero_()

    def step(self, step: int, batch: Batch) -> None:
        """One optimizer step on the global batch."""
        micro_batches = self._micro_batches(_every_token(batch) if self._hidden_loss else batch)
        rounds = [[micro] for micro in micro_batches] if self.plan.rounds > 1 else [micro_batches]
        for optimizer in self.optimizers:
            optimizer.begin(step, self.options.steps)
        if self.embeddings:
            self.embeddings.write()
        for index, round_ in enumerate(rounds):
            self.optimizer.draw(index)
            if step >= ROUND_FROM * self.options.steps:
                self.rounding.round_weights(as_exported=False)
            self.flat.zero_grad()
            for micro in round_:
                self._accumulate(micro)
            if self.ranks.data.size > 1:
                self.engine.allreduce_gradients(BUCKET)
            self.optimizer.collect(index)
        (self.engine or self.optimizer).step()
        if self.embeddings:
            self.embeddings.step()

    @torch.no_grad()
    def harden(self, choices: Tensor) -> None:
        """Until the next step, the model has this hard mask, and is rounded as its export will be."""
        self.flat.write(self.optimizer.values, choices)
        self.rounding.round_weights()
        if self.embeddings:
            self.embeddings.write()

    def replies(
        self, prompts: Sequence[Sequence[int]], limit: int, stops: Sequence[int], dense: bool = False
    ) -> list[list[int]]:
        """Greedy replies of the hardened model, or of the teacher in its place. Every worker calls this."""
        requests = [Question(prompt, limit) for prompt in prompts]
        if not dense:
            return self.sampler(requests, stops)
        for flat in (optimizer.flat for optimizer in self.optimizers):
            flat.masked.copy_(flat.frozen)
        with self.rounding.exact_inputs():
            return self.sampler(requests, stops)

    @torch.no_grad()
    def validate(
        self, samples: Samples, choices: Tensor, each: Callable[[Batch, Tensor], None] | None = None
    ) -> Validation:
        """Score a hard mask, and leave the model hardened. `each` sees every batch and its hidden states."""
        self.harden(choices)
        totals = torch.zeros(2, device=self.device)
        for micro in self._micro_batches(samples.batch(0, min(len(samples), self.options.eval_windows))):
            hidden = self._hidden_with(self._student, micro)
            if each:
                each(micro, hidden)
            totals[0] += self.loss(hidden, None, micro.labels, self._token_weight)[0]
            if self._hidden_loss:
                totals[1] += self.loss(hidden, self._taught(micro), micro.labels, self._token_weight)[0]
        loss, divergence = (self.ranks.data.sum(totals) / self.ranks.data.size).tolist()
        # On a task, perplexity rewards a model that is less sure than the dense one.
        return Validation(loss, divergence if self._hidden_loss else loss)

    def _forward_backward(self, batch: Batch) -> None:
        matching: Any = nullcontext()
        if self._hidden_loss:
            matching = self._hidden_loss.added_to(
                self.loss_sum, (batch.labels != IGNORED) * self._token_weight
            )
        with matching:
            teacher = self._taught(batch) if self.recipe.loss == "distill" else None
            hidden = (self.engine or self.decoder)(**batch.inputs()).last_hidden_state
        loss, gradient = self.loss(hidden, teacher, batch.labels, self._token_weight, batch.loop_tokens)
        self.loss_sum += loss
        # DeepSpeed starts from a scalar, and this one has the loss's gradient.
        (self.engine.backward if self.engine else torch.autograd.backward)((hidden * gradient).sum())

    def _taught(self, batch: Batch) -> Any:
        with self.rounding.exact_inputs():
            return self._hidden_with(self._teacher, batch)

    @torch.no_grad()
    def _hidden_with(self, weights: dict[str, Tensor], batch: Batch) -> Any:
        return torch.func.functional_call(self.decoder, weights, (), batch.inputs()).last_hidden_state

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """This worker's part of `batch`, on the device. A ragged end is filled with unscored rows."""
        data, size, windows = self.ranks.data, self.plan.micro_batch, len(batch.input_ids)
        if self._own_mask and batch.last_visible is None:
            batch = replace(batch, last_visible=torch.arange(batch.labels.shape[1]).expand_as(batch.labels))
        if self.recipe.own_replies and batch.loop_tokens is None:  # one form for all steps, to compile once
            batch = replace(batch, loop_tokens=torch.zeros_like(batch.labels, dtype=torch.bool))
        # Gradients are averaged over data-parallel workers, so the tokens' weights add up to their number.
        self._token_weight.fill_(data.size / max(int((batch.labels[:, 1:] != IGNORED).sum()), 1))
        rows = torch.arange(windows + -windows % (size * data.size)).view(-1, data.size, size)[:, data.rank]
        mine = {name: field[rows % windows] for name, field in vars(batch).items() if field is not None}
        mine["labels"][rows >= windows] = IGNORED
        if self.device.type == "cuda":
            mine = {name: f.pin_memory().to(self.device, non_blocking=True) for name, f in mine.items()}
        return [Batch(**{name: field[i] for name, field in mine.items()}) for i in range(len(rows))]

    def _own(self, weights: Sequence[ModelWeight], ranks: Ranks) -> FlatOptimizer:
        """Move the weights into flat buffers, and make the optimizer. DeepSpeed has sharded them by now."""
        self.ranks, options = ranks, self.options
        self.flat = flat = FlatWeights(weights, self.pattern, ranks, self.device, self.plan.dtype)
        baseline = {"sr-ste": SrSteOptimizer, "fixed": FixedMaskOptimizer}.get(self.recipe.name)
        rate = self.recipe.weight_learning_rate if options.update_weights else 0
        self.optimizer: FlatOptimizer = (
            baseline(flat, self.recipe)
            if baseline
            else MaskOptimizer(flat, self.recipe, rate, options.seed, self.plan.rounds)
        )
        return self.optimizer

    def _prepare_teacher(self, head: Head) -> Loss:
        """The teacher is the same modules on the `frozen` buffers, which training never touches."""
        names = {id(parameter): name for name, parameter in self.decoder.named_parameters()}
        self._teacher, self._student = {}, {}
        originals: dict[int, Any] = {id(parameter): parameter for parameter in head.parameters()}
        for flat in (optimizer.flat for optimizer in self.optimizers):
            views = zip(flat.weights, flat.views(flat.frozen), flat.views(flat.masked), strict=True)
            for weight, frozen, current in views:
                originals[id(weight.parameter)] = torch.nn.Parameter(frozen, requires_grad=False)
                if name := names.get(id(weight.parameter)):
                    self._teacher[name], self._student[name] = frozen, current
        teacher_head = copy.deepcopy(head, originals)  # copies the modules, and none of these tensors
        return Loss(
            head, teacher_head, self.ranks.tensor, self.plan.compiled, self.recipe.distill_temperature
        )

    def _speed_up(self, blocks: list[Any], example: Batch, undo: ExitStack) -> Callable[[Batch], None]:
        """`_forward_backward`, compiled and recorded as a CUDA graph as far as the plan asks for it."""
        plan, decoder = self.plan, self.decoder
        maskless = self.device.type == "cuda" and speedups.skip_mask_building(decoder, blocks, example, undo)
        speedups.wrap_blocks(decoder, blocks, plan.compiled, plan.recompute, undo)
        if plan.compiled:  # now, so that it does not count as training time
            if self.ranks.host.rank == 0:
                log.info("Compiling the model's blocks and the loss. --no-compile skips this.")
            self._forward_backward(example)
        if plan.cuda_graph and maskless:
            return speedups.as_cuda_graph(self._forward_backward, example)
        return self._forward_backward
