"""Where the hidden states of many batches wait between blocks."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from maskllm.model import host

AHEAD = 2  # batches that are on their way to the device


class Activations:
    """A tensor for each batch, on the device that made it."""

    def __init__(self) -> None:
        self._slots: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[Tensor]:
        return self.read(range(len(self)))

    def __getitem__(self, batch: int) -> Tensor:
        return next(self.read([batch]))

    def __setitem__(self, batch: int, states: Tensor) -> None:
        self._slots[batch] = states

    def append(self, states: Tensor) -> None:
        self._slots.append(states)

    def read(self, order: Iterable[int]) -> Iterator[Tensor]:
        return (self._slots[batch] for batch in order)

    def settle(self) -> None:
        """Wait for the copies that are under way."""


class HostActivations(Activations):
    """In host memory, or in scratch files if `total_bytes` do not fit there. A thread makes the copies."""

    def __init__(self, device: torch.device, total_bytes: int) -> None:
        super().__init__()
        self._device, self._total_bytes = device, total_bytes
        # torch rounds each pinned tensor up to a power of two.
        self._pinned = device.type == "cuda" and host.has_room(2 * total_bytes)
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="activations")  # one, so reads follow writes
        self._writes: deque[Future[Tensor]] = deque()

    def __setitem__(self, batch: int, states: Tensor) -> None:
        if (states.shape, states.dtype) != (self._slots[batch].shape, self._slots[batch].dtype):
            self._slots[batch] = self._kept(states)
            return
        self._writes.append(self._copy(states, self._slots[batch]))
        while len(self._writes) > AHEAD:
            self._writes.popleft().result()

    def append(self, states: Tensor) -> None:
        self._slots.append(self._kept(states))

    def read(self, order: Iterable[int]) -> Iterator[Tensor]:
        coming: deque[Future[Tensor]] = deque()
        for slot in super().read(order):
            coming.append(self._copy(slot, torch.empty_like(slot, device=self._device)))
            if len(coming) > AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def settle(self) -> None:
        self._copier.submit(int).result()
        while self._writes:
            self._writes.popleft().result()

    def _kept(self, states: Tensor) -> Tensor:
        if self._pinned:
            return torch.empty_like(states, device="cpu", pin_memory=True).copy_(states)
        return host.kept(states, self._total_bytes)

    def _copy(self, source: Tensor, target: Tensor) -> Future[Tensor]:
        if self._device.type != "cuda":
            return self._copier.submit(target.copy_, source)
        # The work so far may be writing `source`, or reading the memory that `target` has taken over.
        stream, ready = _copy_stream(self._device), torch.cuda.current_stream(self._device).record_event()

        def copy() -> Tensor:
            with torch.cuda.stream(stream):
                stream.wait_event(ready)
                return target.copy_(source)  # which returns once it is done

        return self._copier.submit(copy)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
