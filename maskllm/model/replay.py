"""Running a model one block at a time, so that only one block need be on the GPU.

What a block takes besides its hidden states differs by family and even by block (rotary tables, ALiBi,
sliding-window masks). So the model's own forward pass is run once with the blocks stubbed out, and what it
hands to each is recorded.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from maskllm.data import Batch, Samples
from maskllm.errors import UserError
from maskllm.io.progress import progress_bar
from maskllm.model.activations import Activations
from maskllm.model.attention_masks import VisibleSpans, as_spans
from maskllm.model.attributes import holding
from maskllm.model.layers import StopForward, decoder_blocks
from maskllm.model.precision import converted, is_slow

BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


@dataclass
class BlockCall:
    """What the model hands to one block, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Stand-ins for the block's other outputs. A later block that got one is given the real output instead.
    extras: list[Any]


class NotAChain(UserError):
    """The model's blocks cannot be run one at a time."""


@dataclass(frozen=True)
class Workspace:
    """Where, and in which number format, blocks are computed."""

    device: torch.device
    stored: torch.dtype
    computed: torch.dtype

    @classmethod
    def of(cls, stored: torch.dtype, device: torch.device, dtype: torch.dtype | None = None) -> Self:
        return cls(device, stored, dtype or (torch.float32 if is_slow(stored, device) else stored))

    def move(self, value: Any, copy: bool = False) -> Any:
        if isinstance(value, VisibleSpans):
            return self.move(value.mask(self.device))
        if isinstance(value, Tensor):
            dtype = self.computed if value.dtype == self.stored else value.dtype
            return value.to(self.device, dtype, non_blocking=self.device.type == "cuda", copy=copy)
        # Not dicts: blocks use them to hand state to later blocks, so they must stay the same object.
        return type(value)(map(self.move, value)) if type(value) in (tuple, list) else value

    def require_finite(self, what: str, *tensors: Tensor) -> None:
        # The extremes show any NaN or infinity, with no copy of the tensor's size.
        if not torch.stack([extreme for tensor in tensors for extreme in tensor.aminmax()]).isfinite().all():
            fix = "Check the model's weights"
            if self.computed == torch.float16:
                fix = "float16 overflows above 65,504: use --dtype bfloat16"
            raise UserError(f"{what} holds NaN or infinity. {fix}.")

    def scratch_copy(self, block: nn.Module) -> AbstractContextManager[None]:
        """Let `block` work on copies of its tensors here. Its own come back untouched."""
        return converted(block, partial(self.move, copy=True))


class Replay:
    """The hidden states of some batches, on their way through the blocks."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch],
        workspace: Workspace,
        hidden: Activations | None = None,
    ) -> None:
        self.blocks, self.workspace = decoder_blocks(model), workspace
        self.hidden = Activations() if hidden is None else hidden
        self.calls: list[dict[int, BlockCall]] = []  # for each batch, by block. Text may skip a block.
        home = next(model.parameters()).device
        self._template = template = _first_output(model, self.blocks[0], home)
        for batch in batches:
            first, calls = _record(model, self.blocks, batch.to(home), template)
            self.hidden.append(workspace.move(first))
            calls = _changed(calls, as_spans)
            self.calls.append(_changed(calls, _pinned) if workspace.device.type == "cuda" else calls)

    def fork(self, hidden: Activations) -> Self:
        """A copy that goes its own way from here, with its states in `hidden`."""
        twin = copy.copy(self)
        twin.hidden, twin.calls = hidden, [_changed(calls, _own_copy) for calls in self.calls]
        for states in self.hidden:
            hidden.append(states)
        return twin

    def arguments(self, block: int, batch: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What the block takes after its hidden states, on the device."""
        call, move = self.calls[batch][block], self.workspace.move
        return move(call.args), {name: move(value) for name, value in call.kwargs.items()}

    def run(
        self, block: int, batch: int, hidden: Tensor | None = None, forward: Callable[..., Any] | None = None
    ) -> tuple[Any, ...]:
        """The block's hidden states, and whatever else it returns. `forward` stands in for the block."""
        hidden = self.hidden[batch] if hidden is None else hidden
        if block not in self.calls[batch]:
            return (hidden,)
        args, kwargs = self.arguments(block, batch)
        return outputs_of((forward or self.blocks[block])(hidden, *args, **kwargs))

    @torch.no_grad()
    def advance(self, block: int, forward: Callable[..., Any] | None = None) -> None:
        """Replace the hidden states by the block's outputs."""
        extremes = [torch.zeros((), device=self.workspace.device)]
        for batch, (calls, hidden) in enumerate(zip(self.calls, self.hidden, strict=True)):
            output, *extras = self.run(block, batch, hidden, forward)
            self.hidden[batch] = output
            extremes += output.aminmax()
            if (done := calls.pop(block, None)) and done.extras:
                real = {id(x): extra for x, extra in zip(done.extras, extras, strict=False) if x is not None}
                for call in calls.values():
                    call.args = tuple(real.get(id(x), x) for x in call.args)
                    call.kwargs = {name: real.get(id(x), x) for name, x in call.kwargs.items()}
        self.workspace.require_finite(f"The output of block {block}", torch.stack(extremes))

    @contextmanager
    def skipping_blocks(self, output: Callable[[Tensor], Tensor] = lambda given: given) -> Iterator[None]:
        """No block computes. Each hands on `output` of its input."""

        def stub(hidden_states: Tensor, *_: Any, **__: Any) -> Any:
            states = output(hidden_states)
            return states if isinstance(self._template, Tensor) else (states, *self._template[1:])

        with ExitStack() as stubs:
            for block in self.blocks:
                stubs.enter_context(holding(block, "forward", stub))
            yield

    @contextmanager
    def in_place_of_blocks(self, model: nn.Module) -> Iterator[None]:
        """Each forward pass of `model` skips its blocks, and goes on from the next batch's hidden states."""
        waiting, now = iter(self.hidden), deque[Tensor](maxlen=1)
        hook = model.register_forward_pre_hook(lambda *_: now.append(next(waiting)))
        with hook, self.skipping_blocks(lambda _: now[0]):
            yield


def first_batches(samples: Samples, windows: int, size: int) -> list[Batch]:
    count = min(windows, len(samples))
    return [samples.batch(start, min(size, count - start)) for start in range(0, count, size)]


def calibration_replay(model: nn.Module, samples: Samples, windows: int, workspace: Workspace) -> Replay:
    size = max(1, BATCH_TOKENS[workspace.device.type] // samples.seq_len)
    batches = progress_bar(first_batches(samples, windows, size), desc="embedding", unit="batch")
    return Replay(model.eval(), batches, workspace)


def outputs_of(returned: Any) -> tuple[Any, ...]:
    """A block returns its hidden states, or a tuple that starts with them."""
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _changed(calls: dict[int, BlockCall], change: Callable[[Any], Any]) -> dict[int, BlockCall]:
    """What blocks share, they still share afterwards."""
    made: dict[int, Any] = {}

    def once(value: Any) -> Any:
        if id(value) not in made:
            made[id(value)] = type(value)(map(once, value)) if type(value) in (tuple, list) else change(value)
        return made[id(value)]

    return {
        block: BlockCall(once(call.args), {k: once(v) for k, v in call.kwargs.items()}, once(call.extras))
        for block, call in calls.items()
    }


def _pinned(value: Any) -> Any:
    """So that its copy to the GPU does not wait for the work before it."""
    if isinstance(value, VisibleSpans):
        return VisibleSpans(_pinned(value.bounds), value.dtype)
    return value.contiguous().pin_memory() if isinstance(value, Tensor) and value.is_cpu else value


def _own_copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, MutableMapping) else value


def _first_output(model: nn.Module, block: nn.Module, device: torch.device) -> Any:
    """What a real block returns (a tensor, or a tuple that starts with one), for the stubs to imitate."""
    outputs = []

    def stop(module: nn.Module, args: Any, output: Any) -> None:
        outputs.append(output)
        raise StopForward

    with block.register_forward_hook(stop), suppress(StopForward):
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    if not outputs or not (isinstance(outputs[0], Tensor) or type(outputs[0]) in (tuple, list)):
        raise _not_a_chain(model)
    return outputs[0]


def _record(
    model: nn.Module, blocks: list[nn.Module], batch: Batch, template: Any
) -> tuple[Tensor, dict[int, BlockCall]]:
    """The first block's hidden states, and every block's other arguments."""
    inputs: list[Tensor] = []
    calls: dict[int, BlockCall] = {}

    def stub(index: int, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs.append(hidden_states)
        unchanged = hidden_states is inputs[0] or torch.equal(hidden_states, inputs[0])
        if index <= max(calls, default=-1) or not unchanged:
            raise _not_a_chain(model)
        extras = [] if isinstance(template, Tensor) else [copy.copy(extra) for extra in template[1:]]
        calls[index] = BlockCall(args, kwargs, extras)
        if index == len(blocks) - 1:
            raise StopForward
        return hidden_states if isinstance(template, Tensor) else (hidden_states, *extras)

    with ExitStack() as stubs, suppress(StopForward):
        for index, block in enumerate(blocks):
            stubs.enter_context(holding(block, "forward", partial(stub, index)))
        model(**batch.inputs())
    return inputs[0], calls


def _not_a_chain(model: nn.Module) -> NotAChain:
    return NotAChain(
        f"{type(model).__name__} does not simply pass each block's output to the next, so it cannot be "
        "calibrated block by block. Use magnitude pruning, which needs no calibration."
    )
