"""The loss, computed from hidden states in chunks, so that the logits of a whole batch never exist."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.data import IGNORED
from maskllm.learning.parallel.ranks import Group
from maskllm.model.head import Head

GPU_LOGITS, CPU_LOGITS = 1 << 26, 1 << 23  # in a chunk
STRIKE = 20  # off the teacher's logit of a token that loops, which leaves it next to no probability
LOOP_WEIGHT = 32  # of such a token, since they are few


def _loss(
    head: Head,
    hidden: Tensor,
    teacher_head: Head,
    teacher: Tensor | None,
    targets: Tensor,
    weight: Tensor,
    loop_tokens: Tensor | None,
    temperature: float = 1,
) -> Tensor:
    shares = (targets != IGNORED) * weight
    if teacher is None:
        return (F.cross_entropy(head(hidden), targets, reduction="none") * shares).sum()
    logits, softening = teacher_head(teacher), torch.full_like(shares, temperature)
    if loop_tokens is not None:  # inside a loop the teacher would go on with it too
        shares = shares * (1 + (LOOP_WEIGHT - 1) * loop_tokens)
        softening = softening.masked_fill(loop_tokens, 1)  # or the token would seem unlikely already
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        logits = logits - STRIKE * (is_target & loop_tokens[:, None])
    wanted, found = ((each / softening[:, None]).log_softmax(-1) for each in (logits, head(hidden)))
    return torch.sum((wanted.exp() * (wanted - found)).sum(-1) * shares * softening)


class Loss:
    """Next-token loss, or with a teacher's hidden states the KL divergence from its predictions."""

    def __init__(
        self, head: Head, teacher_head: Head, tensor_group: Group, compiled: bool, temperature: float = 1
    ) -> None:
        self.head, self.teacher_head, self.peers = head, teacher_head, tensor_group
        self._trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
        loss = torch.compile(_loss, dynamic=False) if compiled else _loss
        self._training_loss = partial(loss, temperature=temperature)

    def __call__(
        self,
        hidden: Tensor,
        teacher: Tensor | None,
        labels: Tensor,
        token_weight: Tensor,
        loop_tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient by `hidden`. A head that is trained gets its own gradient here."""
        states, targets = hidden.detach().flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        loop_tokens = None if loop_tokens is None else F.pad(loop_tokens[:, 1:], (0, 1)).flatten()
        loss, gradient = torch.zeros_like(token_weight), torch.zeros_like(states)
        size = chunk_tokens(self.head.projection.weight.shape[0], hidden.is_cuda)
        # Validation is too rare to earn back the time that compiling takes.
        chunk_loss = self._training_loss if hidden.requires_grad else _loss
        # Tensor-parallel peers hold the same states and the same head, so they take turns.
        for start in range(self.peers.rank * size, len(states), self.peers.size * size):
            rows = slice(start, start + size)
            chunk = states[rows].detach().requires_grad_(hidden.requires_grad)
            wanted = None if teacher is None else teacher.flatten(0, 1)[rows]
            marks = None if loop_tokens is None else loop_tokens[rows]
            value = chunk_loss(
                self.head, chunk, self.teacher_head, wanted, targets[rows], token_weight, marks
            )
            loss += value.detach()
            if hidden.requires_grad:
                gradient[rows], *by_head = torch.autograd.grad(value, [chunk, *self._trained])
                for parameter, part in zip(self._trained, by_head, strict=True):
                    assert parameter.grad is not None
                    parameter.grad.add_(part, alpha=self.peers.size)  # it will be averaged over the peers
        return self.peers.sum(loss), self.peers.sum(gradient).view_as(hidden)


def chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    return 1 << (max((GPU_LOGITS if on_gpu else CPU_LOGITS) // vocabulary, 1).bit_length() - 1)
