"""The loss, computed from hidden states in chunks, so that the logits of a whole batch never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskllm.data import IGNORED, Batch
from maskllm.errors import UserError
from maskllm.learning.ranks import Group

GPU_LOGITS, CPU_LOGITS = 1 << 26, 1 << 23  # in a chunk


@dataclass(frozen=True)
class MicroBatch:
    """All [windows, tokens]. Shapes are the same at every step, as compilers and CUDA graphs need."""

    input_ids: Tensor
    targets: Tensor
    shares: Tensor  # each position's weight in the loss; 0 where it is not scored
    position_ids: Tensor | None

    @classmethod
    def of(cls, batch: Batch, total: float) -> "MicroBatch":
        """The shares add up to `total`, so that any split of the batch gives the same sum of losses."""
        targets = F.pad(batch.labels[:, 1:], (0, 1), value=IGNORED)
        scored = targets != IGNORED
        shares = scored * (total / max(int(scored.sum()), 1))
        return cls(batch.input_ids, targets.clamp(min=0), shares, batch.position_ids)

    def map(self, change: Callable[[Tensor], Tensor]) -> "MicroBatch":
        positions = None if self.position_ids is None else change(self.position_ids)
        return MicroBatch(change(self.input_ids), change(self.targets), change(self.shares), positions)

    def model_inputs(self) -> dict[str, Any]:
        positions = {} if self.position_ids is None else {"position_ids": self.position_ids}
        return {"input_ids": self.input_ids, "use_cache": False, **positions}


class Head(nn.Module):
    """Hidden states to float32 logits, as the model's own forward pass does it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config.get_text_config()
        self.projection = model.get_output_embeddings()
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self.cap: float | None = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.projection(hidden).float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits

    @torch.no_grad()
    def verify(self, model: Any, input_ids: Tensor) -> None:
        expected = model(input_ids=input_ids, use_cache=False).logits.float()
        found = self(model.base_model(input_ids=input_ids, use_cache=False).last_hidden_state)
        if found.shape != expected.shape or (found - expected).norm() > 0.02 * expected.norm():
            raise UserError(
                f"{type(model).__name__} makes its logits in a way that mask learning does not know. "
                "`maskllm prune` still works on it."
            )


def _loss(head: Head, hidden: Tensor, teacher: Tensor | None, targets: Tensor, shares: Tensor) -> Tensor:
    if teacher is None:
        return (F.cross_entropy(head(hidden), targets, reduction="none") * shares).sum()
    wanted, found = head(teacher).log_softmax(-1), head(hidden).log_softmax(-1)
    return torch.sum((wanted.exp() * (wanted - found)).sum(-1) * shares)


class Objective:
    """Next-token loss, or with a teacher's hidden states the KL divergence from its predictions."""

    def __init__(self, head: Head, tensor_group: Group, compiled: bool) -> None:
        self.head, self.peers = head, tensor_group
        self._loss = torch.compile(_loss, dynamic=False) if compiled else _loss

    def __call__(self, hidden: Tensor, teacher: Tensor | None, batch: MicroBatch) -> Tensor:
        """The head is frozen, so each chunk's gradient is taken at once and its logits are dropped."""
        states, targets, shares = (
            hidden.detach().flatten(0, 1),
            batch.targets.flatten(),
            batch.shares.flatten(),
        )
        loss, gradient = shares.new_zeros(()), torch.zeros_like(states)
        size = chunk_tokens(self.head.projection.weight.shape[0], hidden.is_cuda)
        # Tensor-parallel peers hold the same states and the same head, so they take turns.
        for start in range(self.peers.rank * size, len(states), self.peers.size * size):
            rows = slice(start, start + size)
            chunk = states[rows].detach().requires_grad_(hidden.requires_grad)
            wanted = None if teacher is None else teacher.flatten(0, 1)[rows]
            value = self._loss(self.head, chunk, wanted, targets[rows], shares[rows])
            loss += value.detach()
            if hidden.requires_grad:
                gradient[rows] = torch.autograd.grad(value, chunk)[0]
        self.peers.sum(loss)
        if not hidden.requires_grad:
            return loss
        gradient = self.peers.sum(gradient).view_as(hidden)
        result: Tensor = _KnownGradient.apply(hidden, loss, gradient)  # type: ignore[no-untyped-call]
        return result


def chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    return 1 << (max((GPU_LOGITS if on_gpu else CPU_LOGITS) // vocabulary, 1).bit_length() - 1)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * outer[0], None, None
