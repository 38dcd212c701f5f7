"""Running a model on a device for a while. One that is too large goes there a block at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.data import Batch
from maskllm.model.attributes import holding
from maskllm.model.host import copy_on, read_ahead
from maskllm.model.layers import decoder_blocks
from maskllm.model.precision import converted
from maskllm.model.replay import Replay, Workspace

MOST_FILLED = 0.8  # of a GPU, by the weights; activations, logits, keys and values need the rest
CPU_SPARE = 4 << 30  # bytes that a CPU counts as having for activations
COPIED_A_SECOND = 16e9  # bytes, from the page cache to an H200
_CHANGES = "maskllm_changes"  # on a weight that waits in host memory: what to do to each copy of it


def gpu_capacity(device: torch.device) -> int:
    """The bytes that this process may take."""
    share = torch.cuda.get_per_process_memory_fraction(device.index)
    return int(share * torch.cuda.get_device_properties(device).total_memory)


def spare_bytes(device: torch.device) -> int:
    """What our tensors leave of the device."""
    return gpu_capacity(device) - torch.cuda.memory_allocated(device) if device.type == "cuda" else CPU_SPARE


def gpus_needed(weight_bytes: int, gpu_bytes: float) -> float:
    return weight_bytes / (MOST_FILLED * gpu_bytes)


def size_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def held_by_blocks(model: nn.Module) -> int:
    """The most that the device holds of a model that goes by blocks, with a block's rounding."""
    blocks = list(map(size_of, decoder_blocks(model)))
    return size_of(model) - sum(blocks) + 3 * max(blocks)


def fits(model: nn.Module, device: torch.device) -> bool:
    """Whether a copy of it does, beside what we hold there already."""
    if device.type != "cuda":
        return True
    return gpus_needed(size_of(model) + torch.cuda.memory_allocated(device), gpu_capacity(device)) <= 1


@contextmanager
def placed(model: nn.Module, device: torch.device, by_blocks: bool = False) -> Iterator[None]:
    """In the block, the model computes on copies of its tensors, which `change_weight` may change."""
    with ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)  # the training workers may be about to use this GPU
        blocks = decoder_blocks(model) if by_blocks or not fits(model, device) else []
        for index, block in enumerate(blocks):
            visiting = _Visiting(block, blocks[(index + 1) % len(blocks)], device)
            stack.enter_context(holding(block, "forward", visiting))
            stack.enter_context(converted(block, lambda data: data))  # undoes `set_weight`
            for weight in block.parameters():
                stack.enter_context(holding(weight, _CHANGES, []))
        stack.enter_context(_copied(model, device, blocks))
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


def set_weight(weight: Tensor, values: Tensor) -> None:
    """For a weight that waits in host memory, only the new values then travel to the device."""
    if later_changes(weight) == [] and values.is_cpu and values.dtype == weight.dtype:
        weight.data = values.view_as(weight)
    else:
        change_weight(weight, lambda copy: copy.copy_(values))


def goes_by_blocks(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get("forward"), _Visiting) for module in model.modules())


def blocks_run_ahead(
    models: Sequence[Any], batches: Iterable[Batch], read: Callable[[Batch], Batch]
) -> Generator[Batch, None, None]:
    """`batches`, of which each model must be given the `read` part once, in order. Close it afterwards.

    A block that waits on the host is copied once for as many batches as the device has room for.
    """
    waiting, rest = list(filter(goes_by_blocks, models)), iter(batches)
    if not waiting:
        yield from rest
        return
    room = spare_bytes(waiting[0].device) // 4
    width = sum(x.get_input_embeddings().weight[0].nbytes for x in waiting)
    for first in rest:
        group, size = [first], 0
        # Besides its hidden states, a token may have a row of each model's attention mask.
        while (size := size + group[-1].input_ids.numel() * (width + 2 * first.input_ids.shape[1])) < room:
            if (batch := next(rest, None)) is None:
                break
            group.append(batch)
        with ExitStack() as stack:
            for model in waiting:
                stack.enter_context(_run_ahead(model, list(map(read, group))))
            yield from group


@contextmanager
def _run_ahead(model: Any, batches: Sequence[Batch]) -> Iterator[None]:
    replay = Replay(model, batches, Workspace(model.device, model.dtype, model.dtype))
    for index, block in enumerate(replay.blocks):
        with vars(block)["forward"].on_device():
            replay.advance(index)
    with replay.in_place_of_blocks(model):
        yield


@contextmanager
def _copied(module: nn.Module, device: torch.device, but: Sequence[nn.Module] = ()) -> Iterator[None]:
    with ExitStack() as stack:
        # A packed layer replaces its buffers when it first runs on a device.
        for part in filter(lambda x: x._buffers, module.modules()):
            stack.callback(vars(part).update, dict(vars(part)))
            part._buffers = dict(part._buffers)
        stack.enter_context(converted(module, partial(copy_on, device), but))
        yield


class _Visiting:
    """A block's forward pass, for which its tensors visit the device."""

    def __init__(self, block: nn.Module, after: nn.Module, device: torch.device) -> None:
        self._block, self._after, self._forward = block, after, block.forward
        self._device, self._is_there = device, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._is_there else self.on_device():
            return self._forward(*args, **kwargs)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        read_ahead(self._after)
        with _copied(self._block, self._device):
            for weight in self._block.parameters():
                for change in later_changes(weight) or ():
                    change(weight.data)
            with holding(self, "_is_there", True):
                yield
