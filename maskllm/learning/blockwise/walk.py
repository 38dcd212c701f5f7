"""The walk over a model's blocks. A local call and every Ray worker take this same one."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch.distributed as dist

from maskllm.config.learn import LearnOptions
from maskllm.config.prune import METHODS
from maskllm.data import Splits
from maskllm.learning.blockwise import text as texts
from maskllm.learning.blockwise.chain import require_chain
from maskllm.learning.blockwise.error import METRIC_TOKENS, error_metrics
from maskllm.learning.blockwise.experts import choices_made, experts_in, rerouted
from maskllm.learning.blockwise.held_out import HeldOutText
from maskllm.learning.blockwise.journal import BlockEvent, Journal
from maskllm.learning.blockwise.lessons import Lessons
from maskllm.learning.blockwise.sparse_block import SparseBlock, Version
from maskllm.learning.parallel.ranks import Group, Ranks
from maskllm.learning.plan import Plan, learned_pattern
from maskllm.learning.prior import Prior
from maskllm.learning.record.result import Learned
from maskllm.masks import Mask
from maskllm.model import host
from maskllm.model.layers import Layer, decoder_blocks
from maskllm.model.loading import pick_device
from maskllm.model.replay import Workspace
from maskllm.packed.choice import packable_layers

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
        self.packed = {layer.name for layer in packable_layers(model, layers)}
        require_chain(model.eval().requires_grad_(False), layers, splits.train.batch(0, 1))
        train = texts.training_batches(splits.train, options, plan, workers)
        held_out = texts.validation_batches(splits.validation, options, plan, workers)
        windows = math.ceil(METRIC_TOKENS / splits.train.seq_len)
        windows = min(windows, texts.pool_steps(options, splits.train) * options.batch_size)
        size, blocks = plan.micro_batch, len(decoder_blocks(model))
        sample = [splits.train.batch(i, min(size, windows - i)) for i in range(0, windows, size)]
        self.metrics = error_metrics(model, sample, self._storage(blocks * sample), layers[0].block)
        storage = self._storage(2 * train + 3 * held_out)
        self.text = texts.BlockText(model, train, storage)
        self.held_out = HeldOutText(model, held_out, storage, workers)
        self.learned = self._empty_result()

    def learn(self) -> bool:
        """Take the blocks in turn. False if it was asked to stop, and so lost only the block at hand."""
        text, held_out = self.text, self.held_out
        for index, block in self._visits():
            for_text = index < self.pruned_blocks[-1]
            if block is None:
                for replay in (held_out.dense, held_out.prior, held_out.sparse):
                    replay.advance(index)
                for replay in (text.dense, text.sparse) if for_text else ():
                    replay.advance(index)
                continue
            with block.dense():
                text.dense.advance(index, block.forward)
                with choices_made(block.module) as dense_choices:
                    held_out.dense.advance(index)
            block.hold(version := block.version_of(self.prior))
            held_out.prior.advance(index)
            version, done, event = self.journal.restore(block, version)
            if is_new := done < self.options.steps:
                if not (taught := self._teach(block, version, done)):
                    return False
                version, event = taught
            assert event
            block.hold(version)
            if for_text:
                text.sparse.advance(index, block.forward)
            with choices_made(block.module) as choices:
                held_out.sparse.advance(index)
            if event.rare_experts is not None:
                event = replace(
                    event, rerouted=held_out.share(*rerouted(dense_choices, choices, held_out.counted))
                )
            self._keep(block, version)
            if self.journal.end(block, version, event, is_new) and for_text:
                return False
            del block, version  # or two blocks would be on the device
            taught = None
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
            for _, block in self._visits():
                if block:
                    block.hold(version := block.version_of(self.prior))
                    self._keep(block, version)
                    del block, version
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

    def _teach(self, block: SparseBlock, start: Version, done: int) -> tuple[Version, BlockEvent] | None:
        """The better of `start` and what is learned from it."""
        options, journal = self.options, self.journal
        metric = self.metrics[block.index].to(self.workspace.device)
        with block.dense():
            lessons = Lessons(block, self.text, metric, options, self.plan)
        block.hold(start)
        before = self.held_out.error(block.index, metric)
        journal.begin(lessons, start, done, len(self.pruned_blocks))
        firm = bool(self.prior.weights or (done and block.trained))
        is_learned = bool(done) or self.prior.mask.method not in METHODS
        for _ in lessons.steps(options.steps - done, start, before, firm, is_learned):
            if journal.after_step():
                return None
        block.hold(learned := lessons.result(self.workspace.stored))
        after = self.held_out.error(block.index, metric)
        rare = sum(len(each.rare) for each in lessons.rehearsals) if experts_in(block.module) else None
        event = journal.event(start_error=before, error=min(before, after), rare_experts=rare)
        return learned if after < before else start, event

    def _visits(self) -> Iterator[tuple[int, SparseBlock | None]]:
        """Each block, while it is on the device. None stands for one that stays dense."""
        blocks = decoder_blocks(self.model)
        for index, block in enumerate(blocks):
            for coming in blocks[index + 1 : index + 2]:
                host.read_ahead(coming)
            own = [layer for layer in self.layers if layer.block == index]
            with self.workspace.scratch_copy(block), ExitStack() as undo:
                how = self.packed, self.options, self.plan, self.ranks, undo
                yield index, SparseBlock(block, own, *how) if own else None

    def _keep(self, block: SparseBlock, version: Version) -> None:
        stored = self.workspace.stored
        total_bytes = sum(layer.weight.numel() for layer in self.layers) * stored.itemsize
        block.add_to(self.learned, version, stored, total_bytes)

    def _empty_result(self) -> Prior:
        name = self.options.model or self.model.name_or_path
        return Prior(Mask(learned_pattern(self.options), "learned", name))

    def _storage(self, batches: Sequence[Any]) -> texts.Storage:
        tokens = sum(batch.labels.numel() for batch in batches)
        return texts.Storage(self.model, self.workspace, self.plan, tokens)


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
