"""What a mixture of experts needs beyond a dense block, through transformers' common interface for experts.

The error of a block's output already weighs each expert by its gate. But an expert that is rarely chosen
would fit its few tokens, so it also learns from those that came nearest to choosing it.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskllm.learning.blockwise.sparse_block import SparseBlock
from maskllm.model.layers import experts_in
from maskllm.model.replay import Replay

RARE = 1 / 4  # of an even share of the tokens. An expert with less gets so many more
REHEARSED = 64  # micro-batches that those tokens come from


class Routed(NamedTuple):
    """The arguments of stacked experts."""

    states: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, top k]
    gates: Tensor  # [tokens, top k]


@contextmanager
def choices_made(block: nn.Module) -> Iterator[list[Tensor]]:
    """The experts that tokens choose meanwhile: a tensor for each call."""
    choices: list[Tensor] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        choices.append([*args, *kwargs.values()][1])

    with ExitStack() as hooks:
        for experts in experts_in(block):
            hooks.enter_context(experts.register_forward_pre_hook(note, with_kwargs=True))
        yield choices


def rerouted(dense: list[Tensor], sparse: list[Tensor], counted: list[Tensor]) -> tuple[int, int]:
    """How many choices of the sparse model the dense one does not make, and how many there are."""
    changed = total = 0
    for call, (theirs, ours) in enumerate(zip(dense, sparse, strict=True)):
        new = (ours[:, :, None] != theirs[:, None]).all(-1)[
            counted[call * len(counted) // len(dense)].flatten()
        ]
        changed, total = changed + int(new.sum()), total + new.numel()
    return changed, total


class Rehearsal:
    """Further tokens for the rarely chosen ones among `experts`. Make it while the block is dense."""

    @torch.no_grad()
    def __init__(self, block: SparseBlock, experts: Any, replay: Replay, counts: Tensor) -> None:
        self._block, self._experts, self._replay = block, experts, replay
        self.rare = (counts < RARE * counts.sum() / len(counts)).nonzero().flatten()
        self._lessons: list[tuple[Routed, Tensor]] = []
        if len(self.rare):
            for batch, states in enumerate(islice(replay.hidden, REHEARSED)):
                routed = self._near_misses(self._run(batch, states)[0], len(counts))
                self._lessons.append((routed, experts(*routed)))
            self._weight = self._worth()

    def backward(self, turn: int, share: Tensor) -> None:
        """Add the gradient of one micro-batch's further tokens. Each has this `share` of the loss."""
        if self._lessons:
            routed, wanted = self._lessons[turn % len(self._lessons)]
            found = self._experts(*routed)
            found.backward(((found.detach() - wanted) * (2 * self._weight * share)).to(found.dtype))

    def _near_misses(self, routed: Routed, count: int) -> Routed:
        """For each rare expert, the tokens that the router scores highest for it, at a last choice's gate."""
        states, shape = routed.states, (count, routed.states.shape[1])
        routers = [weight for weight in self._block.module.parameters() if weight.shape == shape]
        # With no router to be found, any tokens will do.
        scores = (
            (states @ routers[0].T.to(states)).log_softmax(1)
            if routers
            else states.new_zeros(len(states), count)
        )
        each = min(math.ceil(RARE * routed.chosen.numel() / count), len(states))
        tokens = scores[:, self.rare].topk(each, dim=0).indices.flatten()
        chosen = self.rare.repeat(each).to(routed.chosen.dtype)
        return Routed(states[tokens], chosen[:, None], routed.gates[tokens].amin(1, keepdim=True))

    def _worth(self) -> Tensor:
        """What a squared error in the experts' output costs: families scale it on its way to the block's."""
        states = self._replay.hidden[0]
        _, made, output = self._run(0, states)
        with self._experts.register_forward_hook(lambda _, __, given: torch.zeros_like(given)):
            change = output - self._run(0, states)[2]
        sizes = output.reshape(len(made), -1).float().square().sum(1)
        return change.float().square().sum() / (made.float().square().sum() * sizes.median()).clamp(min=1e-30)

    def _run(self, batch: int, states: Tensor) -> tuple[Routed, Tensor, Tensor]:
        """The experts' arguments and output, and the block's output."""
        seen: list[Any] = []

        def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], made: Tensor) -> None:
            seen[:] = Routed(*[*args, *kwargs.values()][:3]), made.clone()

        with self._experts.register_forward_hook(note, with_kwargs=True):
            output = self._replay.run(self._block.index, batch, states)[0]
        return seen[0], seen[1], output


@torch.no_grad()
def rehearsals(block: SparseBlock, replay: Replay, batches: int) -> list[Rehearsal]:
    """For the block's pruned experts. The first `batches` of all workers show which are rare."""
    every, found = experts_in(block.module), []
    with choices_made(block.module) as choices:
        for batch, states in enumerate(islice(replay.hidden, batches if every else 0)):
            replay.run(block.index, batch, states)
    for place, experts in enumerate(every):
        if weights := [layer.weight for layer in block.layers if layer.module is experts]:
            count = len(weights[0])  # a higher number is the mark for "no expert"
            counts = torch.cat(choices[place :: len(every)]).flatten().bincount(minlength=count)[:count]
            found.append(Rehearsal(block, experts, replay, block.flat.ranks.data.sum(counts)))
    return found
