"""What follows the blocks, which turns their last hidden states into a loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from maskllm.data import Batch
from maskllm.learning.loss import Loss
from maskllm.learning.parallel.ranks import Group
from maskllm.model.head import Head
from maskllm.model.layers import text_decoder
from maskllm.model.precision import converted
from maskllm.model.replay import Replay


class Ending:
    def __init__(self, model: Any, replay: Replay) -> None:
        self._decoder, self._replay, self._device = text_decoder(model), replay, replay.workspace.device
        with replay.skipping_blocks():
            head = Head(model)
        self._loss, self._weight = Loss(head, head, Group(), False), torch.ones((), device=self._device)

    def loss(self, batch: Batch, states: Tensor, dense: Tensor | None = None) -> Tensor:
        """Summed over tokens: the next-token loss, or the divergence from what `dense` predicts."""
        teacher = None if dense is None else self._normed(batch, dense)
        labels = batch.labels.to(self._device)
        return self._loss(self._normed(batch, states), teacher, labels, self._weight)[0]

    def _normed(self, batch: Batch, states: Tensor) -> Any:
        with self._replay.skipping_blocks(lambda _: states):
            return self._decoder(**batch.to(self._device).inputs()).last_hidden_state


@contextmanager
def ending_of(model: Any, replay: Replay) -> Iterator[Ending]:
    """All of the model but its blocks is on the device meanwhile."""
    with converted(model, replay.workspace.move, but=replay.blocks):
        yield Ending(model, replay)
