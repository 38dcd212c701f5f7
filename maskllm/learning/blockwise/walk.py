"""The walk over a model's blocks. A local call and every Ray worker take this same one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch.distributed as dist
from torch import nn

from maskllm.config.learn import LearnOptions
from maskllm.config.prune import METHODS
from maskllm.data import Splits
from maskllm.evaluation.rounding import export_rounding, rounded
from maskllm.learning.blockwise.chain import require_chain
from maskllm.learning.blockwise.experts import choices_made, rerouted
from maskllm.learning.blockwise.held_out import HeldOutText
from maskllm.learning.blockwise.journal import BlockEvent, Journal
from maskllm.learning.blockwise.lessons import Lessons
from maskllm.learning.blockwise.sparse_block import SparseBlock, Version
from maskllm.learning.blockwise.text import BlockText, Storage, training_batches, validation_batches
from maskllm.learning.parallel.ranks import Group, Ranks
from maskllm.learning.plan import Plan, learned_pattern
from maskllm.learning.prior import Prior
from maskllm.learning.record.result import Learned
from maskllm.masks import Mask
from maskllm.model import host
from maskllm.model.layers import Layer, decoder_blocks, experts_in
from maskllm.model.loading import pick_device
from maskllm.model.replay import Workspace
from maskllm.packed.choice import choose

log = logging.getLogger(__name__)


class BlockWalk:
    """The model stays on the host, and as it was found."""

    def __init__(
        self,
        model: Any,
        layers: Sequence[Layer],
        splits: Splits,
        prior: Prior,
        options: LearnOptions,
        plan: Plan,
        workers: Group,
        journal: Journal,
    ) -> None:
        self.model, self.layers, self.splits, self.prior = model, layers, splits, prior
        self.options, self.plan, self.journal = options, plan, journal
        everyone = Group.of(dist.group.WORLD) if workers.size > 1 else workers
        self.ranks = Ranks(world=everyone, data=everyone, host=workers)
        self.workspace = Workspace.of(layers[0].weight.dtype, pick_device(options), plan.dtype)
        self.pruned_blocks = sorted({layer.block for layer in layers})
        self.formats = choose(model, layers, options)
        require_chain(model.eval().requires_grad_(False), layers, splits.train.batch(0, 1))
        train = training_batches(splits.train, options, plan, workers)
        held_out = validation_batches(splits.validation, options, plan, workers)
        tokens = sum(batch.labels.numel() for batch in 2 * train + 3 * held_out)
        storage = Storage(model, self.workspace, plan, tokens)
        self.text = BlockText(model, train, storage)
        self.held_out = HeldOutText(model, held_out, storage, workers)
        self.learned = self._empty_result()

    def learn(self) -> bool:
        """Take the blocks in turn. False if it was asked to stop, and so lost only the block at hand."""
        for index in range(len(decoder_blocks(self.model))):
            if index not in self.pruned_blocks:
                self._pass(index)
            elif not self._take(index):
                return False
        return True

    def result(self) -> Learned | None:
        """The prior, unless the learned blocks together beat it. Only the first worker gets the result."""
        stretches, journal = self.splits.stretches.get("train", ()), self.journal
        is_task = bool(stretches) and all(stretch.corpus.examples for stretch in stretches)
        prior, learned = self.held_out.verdicts(is_task)
        notes, is_better = _notes(journal.history), learned.rank < prior.rank
        journal.close(prior.loss, learned.loss)
        if not is_better:
            notes = ["The learned blocks did not beat the prior on validation, so the result is the prior."]
            notes[0] += " Use more --steps or more text, or lower learning rates."
            self.learned = self._empty_result()
            for index in self.pruned_blocks:
                self._keep_prior(index)
        if self.ranks.host.rank > 0:
            return None
        for note in notes:
            log.info(note)
        steps = journal.history[-1].steps
        return Learned(
            step=steps,
            seconds=journal.seconds,
            best_step=steps * is_better,
            best_loss=learned.rank if is_better else prior.rank,
            history=list(journal.history),
            mask=self.learned.mask,
            weights=dict(self.learned.weights),
            recipe=self.plan.recipe.name,
            tokens=self.options.steps * self.options.batch_size * self.splits.train.seq_len,
            notes=notes,
        )

    def _pass(self, index: int) -> None:
        """A block that stays dense. A packed export rounds it all the same."""
        texts = [self.held_out, *[self.text] * (index < self.pruned_blocks[-1])]
        own = self.formats._replace(sparse=[], dense=[x for x in self.formats.dense if x.block == index])
        with self._on_device(index):
            for text in texts:
                text.dense.advance(index)
            with rounded(*export_rounding(own)) if own.dense else nullcontext():
                for replay in (self.held_out.prior, *(text.sparse for text in texts)):
                    replay.advance(index)

    def _take(self, index: int) -> bool:
        """Learn a block, unless its checkpoint is whole, and say whether to go on."""
        text, held_out, is_last = self.text, self.held_out, index == self.pruned_blocks[-1]
        with self._sparse_block(index) as block:
            with block.dense():
                text.dense.advance(index, block.forward)
                with choices_made(block.module) as dense_choices:
                    held_out.dense.advance(index)
            block.hold(version := block.version_of(self.prior))
            held_out.prior.advance(index)
            version, done, event = self.journal.restore(block, version)
            if is_new := done < self.options.steps:
                version, event = self._teach(block, version, done)
            if not event:
                return False
            block.hold(version)
            if not is_last:
                text.sparse.advance(index, block.forward)
            with choices_made(block.module) as choices:
                held_out.sparse.advance(index)
            if experts_in(block.module):
                share = held_out.share(*rerouted(dense_choices, choices, held_out.counted))
                event = replace(event, rerouted=share)
            self._keep(block, version)
            return not self.journal.end(block, version, event, is_new) or is_last

    def _teach(self, block: SparseBlock, start: Version, done: int) -> tuple[Version, BlockEvent | None]:
        """The better of `start` and what is learned from it. There is no event if it was asked to stop."""
        options, journal = self.options, self.journal
        with block.dense():
            lessons = Lessons(block, self.text, options, self.plan)
        block.hold(start)
        before = self.held_out.error(block.index)
        journal.begin(lessons, start, done, len(self.pruned_blocks))
        firm = bool(self.prior.weights or (done and block.trained))
        is_learned = bool(done) or self.prior.mask.method not in METHODS
        for _ in lessons.steps(options.steps - done, start, before, firm, is_learned):
            if journal.after_step():
                return start, None
        block.hold(learned := lessons.result(self.workspace.stored))
        after = self.held_out.error(block.index)
        rare = sum(len(each.rare) for each in lessons.rehearsals) if experts_in(block.module) else None
        event = journal.event(start_error=before, error=min(before, after), rare_experts=rare)
        return learned if after < before else start, event

    @contextmanager
    def _on_device(self, index: int) -> Iterator[nn.Module]:
        block, *later = decoder_blocks(self.model)[index:]
        for coming in later[:1]:
            host.read_ahead(coming)
        with self.workspace.scratch_copy(block):
            yield block

    @contextmanager
    def _sparse_block(self, index: int) -> Iterator[SparseBlock]:
        own = [layer for layer in self.layers if layer.block == index]
        with self._on_device(index) as block, ExitStack() as undo:
            yield SparseBlock(block, own, self.formats, self.options, self.plan, self.ranks, undo)

    def _keep_prior(self, index: int) -> None:
        with self._sparse_block(index) as block:
            block.hold(version := block.version_of(self.prior))
            self._keep(block, version)

    def _keep(self, block: SparseBlock, version: Version) -> None:
        stored = self.workspace.stored
        total_bytes = sum(layer.weight.numel() for layer in self.layers) * stored.itemsize
        block.add_to(self.learned, version, stored, total_bytes)

    def _empty_result(self) -> Prior:
        name = self.options.model or self.model.name_or_path
        return Prior(Mask(learned_pattern(self.options), "learned", name))


def _notes(history: Sequence[BlockEvent]) -> list[str]:
    notes = []
    if stuck := [str(event.block) for event in history if event.error == event.start_error]:
        notes.append(
            f"Learning did not lower the error of block {', '.join(stuck)} on validation, which so stays as "
            "it began. Use more --steps or more text, or lower learning rates."
        )
    if shares := [event.rerouted for event in history if event.rerouted is not None]:
        notes.append(
            f"On validation text, {fmean(shares):.1%} of the choices of experts differ from the dense "
            f"model's, and {max(shares):.1%} in the block where most do. The routers are unchanged."
        )
    if rare := sum(event.rare_experts or 0 for event in history):
        notes.append(f"{rare} rarely chosen experts also learned from tokens that nearly chose them.")
    return notes
