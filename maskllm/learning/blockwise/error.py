"""How far a block's output lies from the dense one's, measured by what the model's loss would suffer.

Some directions of a hidden state decide the next token, and others hardly matter. So an error e costs
e^T M e, where M is the second moment of the loss's gradient by that block's output: its Fisher information.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskllm.data import Batch
from maskllm.io.progress import progress_bar
from maskllm.learning.blockwise.ending import ending_of
from maskllm.learning.blockwise.text import Storage
from maskllm.model import host
from maskllm.model.replay import Replay

DAMPING = 0.1  # of the mean diagonal: so few tokens do not show every direction that matters


def block_error(found: Tensor, wanted: Tensor, shares: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its gradient. Each token is measured by its own size, as the norms after it do."""
    target = wanted.reshape(*shares.shape, -1)
    error = found.reshape_as(target) - target
    pull = (error @ metric).float() * (shares / target.float().square().sum(-1).clamp(min=1e-12))[..., None]
    return (pull * error).sum(), (2 * pull).to(found.dtype).reshape_as(found)


def error_metrics(model: Any, batches: Sequence[Batch], storage: Storage, first: int) -> dict[int, Tensor]:
    """M for each block from `first` on, on the host: one pass through the dense blocks, and one back."""
    workspace, metrics = storage.workspace, {}
    replay = Replay(model, batches, workspace)
    blocks, before = list(enumerate(replay.blocks)), {}
    for index, block in progress_bar(blocks, desc="dense pass", unit="block"):
        if index > first:
            before[index] = replay.fork(storage.new())
        with workspace.scratch_copy(block):
            replay.advance(index)
    with ending_of(model, replay) as ending:
        gradients = [ending.gradient(*pair) for pair in zip(batches, replay.hidden, strict=True)]
    for index, block in progress_bar(blocks[first:][::-1], desc="backward pass", unit="block"):
        metric = _second_moment(batches, list(replay.hidden), gradients)
        workspace.require_finite(f"The gradient by the output of block {index}", metric)
        metrics[index] = host.kept(metric.to(workspace.computed), metric.nbytes * len(blocks))
        if index > first:
            replay = before.pop(index)
            with workspace.scratch_copy(block), torch.enable_grad():
                for batch, states in enumerate(replay.hidden):
                    output = replay.run(index, batch, states := states.detach().requires_grad_())[0]
                    gradients[batch] = torch.autograd.grad(output, states, gradients[batch])[0]
    return metrics


def _second_moment(batches: Sequence[Batch], outputs: list[Tensor], gradients: list[Tensor]) -> Tensor:
    total: Any = 0
    for batch, output, gradient in zip(batches, outputs, gradients, strict=True):
        output, gradient = (x.reshape(batch.labels.numel(), -1).float() for x in (output, gradient))
        scaled = gradient * output.norm(dim=1, keepdim=True)
        total = total + scaled.T @ scaled
    moment: Tensor = total / total.diagonal().mean().clamp(min=1e-30)
    moment.diagonal().add_(DAMPING)
    return moment.div_(1 + DAMPING)
