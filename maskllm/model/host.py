"""Holding more weights than the host's memory has room for.

Stored weights are mapped from their files, so they take only page cache. Whatever is made from them (stacked
experts, another dtype, pruned weights) goes to mapped scratch files once memory is short. These have no name,
so their disk space comes back however the process ends.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from maskllm.io.environment import environment
from maskllm.io.files import DiskFull, cache_folder

MOST_TAKEN = 0.5  # of the free memory
_PIECE = 8 << 20  # bytes
_SENDERS = ThreadPoolExecutor(4, thread_name_prefix="weights")
_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """With the page cache, and within a container's limit."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # there is no such limit
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


def has_room(size: int) -> bool:
    return size <= MOST_TAKEN * free_bytes()


def kept(tensor: Tensor, total_bytes: int) -> Tensor:
    """A copy on the host. `total_bytes` is the size of all the tensors that the caller keeps with it."""
    return tensor.detach().to("cpu", copy=True) if has_room(total_bytes) else _in_file(tensor)


def make_writable(model: nn.Module) -> None:
    """Call this before changing many weights in place: a changed page of a stored weight stays in memory."""
    waiting = [x for x in model.parameters() if x.is_cpu and not x.untyped_storage().filename]
    for weight in [] if has_room(sum(weight.nbytes for weight in waiting)) else waiting:
        weight.data = _in_file(weight)


@contextmanager
def loading_within_memory() -> Iterator[None]:
    """Around `from_pretrained`, which hands each weight to its module as soon as it has made it."""
    copied = 0

    def registered(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        nonlocal copied
        if type(weight) is nn.Parameter and weight.is_cpu and weight.untyped_storage().resizable():  # no map
            copied += weight.nbytes
            if not has_room(copied):
                weight.data = _in_file(weight)

    with (
        environment({"HF_DEACTIVATE_ASYNC_LOAD": "1"}),  # else its threads convert all the weights ahead
        nn.modules.module.register_module_parameter_registration_hook(registered),
    ):
        yield


def read_ahead(module: nn.Module) -> None:
    """Bring its weights from the disk into the page cache, in the background."""
    weights = [x.data.view(-1) for x in module.parameters() if x.is_cpu and x.is_contiguous()]
    pages = [weight[:: mmap.PAGESIZE // weight.itemsize] for weight in weights]
    threading.Thread(target=lambda: [each.clone() for each in pages]).start()


def copy_on(device: torch.device, tensor: Tensor) -> Tensor:
    """Several threads pin the pieces of a large tensor, which brings it to a GPU twice as fast."""
    if not (device.type == "cuda" and tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes > _PIECE):
        return tensor.to(device, copy=True)
    copy, stream = torch.empty_like(tensor, device=device), torch.cuda.current_stream(device)
    inference = torch.is_inference_mode_enabled()

    def send(source: Tensor, target: Tensor) -> None:
        with torch.cuda.stream(stream), torch.inference_mode(inference):
            target.copy_(source.pin_memory(), non_blocking=True)

    stream.synchronize()  # else pinned pieces would pile up behind the GPU's work
    list(_SENDERS.map(send, *(x.view(-1).split(_PIECE // tensor.itemsize) for x in (tensor, copy))))
    return copy


def _in_file(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.detach().cpu()
    content, folder = tensor.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy(), cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(dir=folder)
        with open(handle, "wb") as file:
            try:
                mapped = torch.from_file(name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
            finally:
                os.unlink(name)
            file.write(content.data)  # through the map, a full disk would end the process
    except OSError as error:
        raise DiskFull(
            f"Weights that do not fit in memory wait in {folder}, which cannot be written: {error.strerror}. "
            "Make room there, or point XDG_CACHE_HOME to another disk."
        ) from error
    return mapped.view(tensor.shape)
