"""Running a model on a device for a while. One that is too large goes there a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.data import Batch
from maskllm.model.attributes import holding
from maskllm.model.layers import decoder_blocks
from maskllm.model.precision import converted
from maskllm.model.replay import Replay, Workspace

MOST_FILLED = 0.8  # of a GPU, by the weights; activations, logits, keys and values need the rest
_CHANGES = "maskllm_changes"  # on a weight that waits in host memory: what to do to each copy of it


def gpu_capacity(device: torch.device) -> int:
    """The bytes that this process may take."""
    share = torch.cuda.get_per_process_memory_fraction(device.index)
    return int(share * torch.cuda.get_device_properties(device).total_memory)


def gpus_needed(weight_bytes: int, gpu_bytes: float) -> float:
    return weight_bytes / (MOST_FILLED * gpu_bytes)


def fits(model: nn.Module, device: torch.device) -> bool:
    size = sum(weight.nbytes for weight in model.parameters())
    return device.type != "cuda" or gpus_needed(size, gpu_capacity(device)) <= 1


@contextmanager
def placed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """In the block, the model computes on copies of its tensors, which `change_weight` may change."""
    with ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)  # the training workers may be about to use this GPU
        blocks = [] if fits(model, device) else decoder_blocks(model)
        for block in blocks:
            stack.enter_context(holding(block, "forward", _Visiting(block, device)))
        for weight in (weight for block in blocks for weight in block.parameters()):
            stack.enter_context(holding(weight, _CHANGES, []))
        stack.enter_context(converted(model, lambda data: data.to(device, copy=True), blocks))
        yield


def later_changes(weight: Tensor) -> list[Callable[[Tensor], object]] | None:
    """None unless the weight is copied to the device anew for each use."""
    return vars(weight).get(_CHANGES)


def change_weight(weight: Tensor, change: Callable[[Tensor], object]) -> None:
    """`change` works in place: on the weight, or on each copy of one that waits in host memory."""
    if (changes := later_changes(weight)) is None:
        change(weight)
    else:
        changes.append(change)


def goes_by_blocks(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get("forward"), _Visiting) for module in model.modules())


@contextmanager
def blocks_run_ahead(model: Any, batches: Sequence[Batch]) -> Iterator[None]:
    """Copy each block to the device once for all `batches`. The model must then be given them in order."""
    replay = Replay(model, batches, Workspace(model.device, model.dtype, model.dtype))
    for index, block in enumerate(replay.blocks):
        with vars(block)["forward"].on_device():
            replay.advance(index)
    with replay.in_place_of_blocks(model):
        yield


class _Visiting:
    """A block's forward pass, for which its tensors visit the device."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._block, self._forward, self._device, self._is_there = block, block.forward, device, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._is_there else self.on_device():
            return self._forward(*args, **kwargs)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with converted(self._block, lambda data: data.to(self._device, copy=True)):
            for weight in self._block.parameters():
                for change in later_changes(weight) or ():
                    change(weight.data)
            with holding(self, "_is_there", True):
                yield
