"""The hidden-state loss: how far each block's output lies from the teacher's, at every token."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def relative_error(found: Tensor, wanted: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its gradient. Each token is measured by its own size, or a few huge ones would be all."""
    target = wanted.reshape(*shares.shape, -1).float()
    error = found.reshape_as(target).float() - target
    pull = error * (shares / target.square().sum(-1).clamp(min=1e-12))[..., None]
    return (pull * error).sum(), (2 * pull).to(found.dtype).reshape_as(found)


class HiddenLoss:
    """`weight` times the mean over blocks. Its gradient joins the backward pass of the other loss."""

    def __init__(self, blocks: Sequence[nn.Module], weight: float, compiled: bool) -> None:
        self._blocks, self._weight = blocks, weight / len(blocks)
        self._error = torch.compile(relative_error, dynamic=False) if compiled else relative_error

    @contextmanager
    def added_to(self, total: Tensor, shares: Tensor) -> Iterator[None]:
        """In the block, run the teacher without gradients, then the student. `shares` weigh the tokens."""
        wanted: list[Tensor] = []

        def compare(_block: nn.Module, _inputs: Any, output: Any) -> None:
            state = output if isinstance(output, Tensor) else output[0]
            if not torch.is_grad_enabled():
                wanted.append(state)
                return
            loss, gradient = self._error(state.detach(), wanted.pop(0), shares * self._weight)
            total.add_(loss)
            if state.requires_grad:  # not before the first layer that is pruned
                state.register_hook(gradient.add)

        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(compare))
            yield
