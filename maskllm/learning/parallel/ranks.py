"""A worker's place among the others. With one worker, every exchange does nothing."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: Any = None

    @classmethod
    def of(cls, handle: Any) -> "Group":
        return cls(dist.get_rank(handle), dist.get_world_size(handle), handle)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any worker raised it. No worker goes on until all have asked."""
        return [count > 0 for count in self.sum(torch.tensor(flags, dtype=torch.int32)).tolist()]

    def share(self, whole: Tensor) -> None:
        """Fill `whole`, of which each worker has written its own equal part."""
        if self.size > 1:
            dist.all_gather_into_tensor(whole, whole.chunk(self.size)[self.rank], group=self.handle)

    def exchange(self, value: T) -> list[T]:
        """Every worker's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def gather(self, value: T) -> list[T]:
        """Every worker's value on the first, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.handle, group_dst=0)
        return values


@dataclass(frozen=True)
class Ranks:
    world: Group = Group()
    data: Group = Group()  # those with the same shard of the model, and other text
    tensor: Group = Group()  # those with the same text, and other shards
    host: Group = Group()  # all, over CPU memory, so that agreeing never waits for a GPU
