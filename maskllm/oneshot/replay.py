"""Running a model one block at a time, so that only one block need be on the GPU.

What a block takes besides its hidden states differs by family and even by block (rotary tables, ALiBi,
sliding-window masks). So the model's own forward pass is run once with the blocks stubbed out, and what it
hands to each is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from maskllm.errors import UserError
from maskllm.evaluation.score import is_slow
from maskllm.layers import decoder_blocks

if TYPE_CHECKING:
    from maskllm.data import Batch

Call = tuple[tuple[Any, ...], dict[str, Any]]


class NotAChain(UserError):
    """The model's blocks cannot be run one at a time."""


class StopForward(Exception):
    """Raised from a hook to end a forward pass that has shown all that was wanted of it."""


@dataclass(frozen=True)
class Workspace:
    """Where, and in which number format, blocks are computed."""

    device: torch.device
    stored: torch.dtype
    computed: torch.dtype

    @classmethod
    def of(cls, stored: torch.dtype, device: torch.device, dtype: torch.dtype | None = None) -> Workspace:
        return cls(device, stored, dtype or (torch.float32 if is_slow(stored, device) else stored))

    def move(self, value: Any, copy: bool = False) -> Any:
        if isinstance(value, Tensor):
            return value.to(
                self.device, self.computed if value.dtype == self.stored else value.dtype, copy=copy
            )
        # Not dicts: blocks use them to hand state to later blocks, so they must stay the same object.
        return type(value)(map(self.move, value)) if type(value) in (tuple, list) else value

    def require_finite(self, what: str, *tensors: Tensor) -> None:
        # The extremes show any NaN or infinity, with no copy of the tensor's size.
        if not torch.stack([extreme for tensor in tensors for extreme in tensor.aminmax()]).isfinite().all():
            half = self.computed == torch.float16
            fix = (
                "float16 overflows above 65,504: use --dtype bfloat16"
                if half
                else "Check the model's weights"
            )
            raise UserError(f"{what} holds NaN or infinity. {fix}.")

    @contextmanager
    def scratch_copy(self, block: nn.Module) -> Iterator[None]:
        """Let `block` work on copies of its tensors here. Its own come back untouched."""
        originals = [(tensor, tensor.data) for tensor in (*block.parameters(), *block.buffers())]
        try:
            for tensor, data in originals:
                tensor.data = self.move(data, copy=True)
            yield
        finally:
            for tensor, data in originals:
                tensor.data = data


class Replay:
    """The hidden states of the calibration batches, on their way through the blocks."""

    def __init__(self, model: nn.Module, batches: Iterable[Batch], workspace: Workspace) -> None:
        self.blocks, self.workspace = decoder_blocks(model), workspace
        self.hidden: list[Tensor] = []
        self.calls: list[list[Call]] = []  # [batch][block]
        home = next(model.parameters()).device
        template = _first_output(model, self.blocks[0], home)
        for batch in batches:
            hidden, calls = _record(model, self.blocks, batch.to(home), template)
            self.hidden.append(workspace.move(hidden))
            self.calls.append(calls)

    def run(self, block: int, batch: int) -> Tensor:
        args, kwargs = self.calls[batch][block]
        move = self.workspace.move
        output = self.blocks[block](
            self.hidden[batch], *move(args), **{k: move(v) for k, v in kwargs.items()}
        )
        hidden: Tensor = output if isinstance(output, Tensor) else output[0]
        return hidden

    def advance(self, block: int) -> None:
        """Replace the hidden states by the block's outputs."""
        for batch in range(len(self.hidden)):
            self.hidden[batch] = self.run(block, batch)
        self.workspace.require_finite(f"The output of block {block}", *self.hidden)


def _first_output(model: nn.Module, block: nn.Module, device: torch.device) -> Any:
    """What a real block returns (a tensor, or a tuple that starts with one), for the stubs to imitate."""
    outputs = []

    def stop(module: nn.Module, args: Any, output: Any) -> None:
        outputs.append(output)
        raise StopForward

    with block.register_forward_hook(stop), suppress(StopForward):
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    if not outputs:
        raise _not_a_chain(model)
    return outputs[0]


def _record(
    model: nn.Module, blocks: list[nn.Module], batch: Batch, template: Any
) -> tuple[Tensor, list[Call]]:
    """The first block's hidden states, and every block's other arguments."""
    inputs: list[Tensor] = []
    calls: list[Call] = []
    extras = () if isinstance(template, Tensor) else template[1:]

    def stub(index: int, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs.append(hidden_states)
        carried = any(a is b for a in extras if a is not None for b in (*args, *kwargs.values()))
        unchanged = hidden_states is inputs[0] or torch.equal(hidden_states, inputs[0])
        if index != len(calls) or carried or not unchanged:
            raise _not_a_chain(model)
        calls.append((args, kwargs))
        if len(calls) == len(blocks):
            raise StopForward
        return hidden_states if isinstance(template, Tensor) else (hidden_states, *extras)

    with _stubbed(blocks, stub), suppress(StopForward):
        model(**batch.inputs())
    if len(calls) != len(blocks):
        raise _not_a_chain(model)
    return inputs[0], calls


@contextmanager
def _stubbed(blocks: list[nn.Module], stub: Callable[..., Any]) -> Iterator[None]:
    patched = [vars(block).get("forward") for block in blocks]  # accelerate, for one, sets its own
    for index, block in enumerate(blocks):
        vars(block)["forward"] = partial(stub, index)
    try:
        yield
    finally:
        for block, forward in zip(blocks, patched, strict=True):
            vars(block).pop("forward", None)
            if forward is not None:
                vars(block)["forward"] = forward


def _not_a_chain(model: nn.Module) -> NotAChain:
    return NotAChain(
        f"{type(model).__name__} does not simply pass each block's output to the next, so it cannot be "
        "calibrated block by block. Use magnitude pruning, which needs no calibration."
    )
