"""Validation: of one block by its output's error, and at the end of the whole model against its prior."""

from typing import Any

import torch

from maskllm.data import IGNORED, Batch
from maskllm.learning.blockwise.ending import ending_of
from maskllm.learning.blockwise.text import BlockText, Storage
from maskllm.learning.hidden_loss import relative_error
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.trainer import Validation


class HeldOutText(BlockText):
    """Each worker has a part of the batches. All get the same figures."""

    def __init__(self, model: Any, batches: list[Batch], storage: Storage, workers: Group) -> None:
        super().__init__(model, batches, storage)
        self.prior, self._model, self._workers = self.dense.fork(storage.new()), model, workers
        with ending_of(model, self.dense):  # a head that it cannot follow is refused before the long work
            pass

    @torch.no_grad()
    def error(self, block: int) -> float:
        """With what the block holds now. The dense states are past it, and the sparse ones before it."""
        total = torch.zeros((), device=self.dense.workspace.device)
        for batch, (states, wanted) in enumerate(zip(self.sparse.hidden, self.dense.hidden, strict=True)):
            total += relative_error(self.sparse.run(block, batch, states)[0], wanted, self.counted[batch])[0]
        return self.share(float(total), sum(int(counted.sum()) for counted in self.counted))

    @torch.no_grad()
    def verdicts(self, is_task: bool) -> tuple[Validation, Validation]:
        """Of the prior and of the learned blocks, once the states are past the last block."""
        tokens, found = sum(int((batch.labels[:, 1:] != IGNORED).sum()) for batch in self.batches), []
        with ending_of(self._model, self.dense) as ending:
            for replay in (self.prior, self.sparse):
                loss = rank = 0.0
                for batch, states, dense in zip(self.batches, replay.hidden, self.dense.hidden, strict=True):
                    loss += float(ending.loss(batch, states))
                    rank += float(ending.loss(batch, states, dense)) if is_task else 0
                found.append(
                    Validation(self.share(loss, tokens), self.share(rank if is_task else loss, tokens))
                )
        return found[0], found[1]

    def share(self, part: float, whole: int) -> float:
        """Of the sums over all workers."""
        parts, wholes = zip(*self._workers.exchange((part, whole)), strict=True)
        return float(sum(parts) / max(sum(wholes), 1))
