"""Where each group lives: in its weight, in a worker's shard of that, and in the worker's buffers."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import TILE
from maskllm.learning.parallel.ranks import Group


@dataclass(frozen=True)
class Shard:
    """A tensor-parallel worker's rectangle of a weight, seen as [rows, groups along the input axis]."""

    name: str
    rows: int
    width: int
    full_rows: int
    full_width: int
    first_row: int = 0
    first_column: int = 0

    @property
    def groups(self) -> int:
        return self.rows * self.width

    @property
    def whole(self) -> bool:
        return (self.rows, self.width) == (self.full_rows, self.full_width)

    def of(self, full: Tensor) -> Tensor:
        """This rectangle of a tensor that has a row for each group of the whole weight."""
        grid = torch.unflatten(full, 0, (self.full_rows, self.full_width))
        return grid.narrow(0, self.first_row, self.rows).narrow(1, self.first_column, self.width)


@dataclass(frozen=True)
class Piece:
    """The groups of a shard whose state one data-parallel worker keeps."""

    shard: Shard
    first: int  # in the shard
    count: int
    at: int  # in the worker's state

    @property
    def span(self) -> slice:
        return slice(self.at, self.at + self.count)

    def of(self, full: Tensor) -> Tensor:
        return self.shard.of(full).flatten(0, 1)[self.first : self.first + self.count]


def assemble(parts: Iterable[tuple[Piece, Tensor]]) -> Tensor:
    """One whole tensor's values, a row for each group, from all workers' pieces of it."""
    by_shard: dict[Shard, dict[int, Tensor]] = {}
    for piece, values in parts:
        by_shard.setdefault(piece.shard, {})[piece.first] = values
    full = None
    for shard, pieces in by_shard.items():
        values = torch.cat([pieces[first] for first in sorted(pieces)])
        if full is None:
            full = values.new_empty(shard.full_rows * shard.full_width, *values.shape[1:])
        shard.of(full).copy_(values.unflatten(0, (shard.rows, shard.width)))
    assert full is not None
    return full


class Layout:
    """Shards end to end, each padded to whole tiles. Data-parallel workers own equal runs of tiles."""

    def __init__(self, shards: Sequence[Shard], data: Group) -> None:
        self.shards = list(shards)
        self.starts: list[int] = []
        end = 0
        for shard in shards:
            self.starts.append(end)
            end += math.ceil(shard.groups / TILE) * TILE
        share = math.ceil(end / TILE / data.size) * TILE
        self.groups = share * data.size
        self.owned = slice(data.rank * share, (data.rank + 1) * share)
        self.pieces: list[Piece] = []
        for shard, start in zip(shards, self.starts, strict=True):
            first, last = max(start, self.owned.start), min(start + shard.groups, self.owned.stop)
            if first < last:
                self.pieces.append(Piece(shard, first - start, last - first, first - self.owned.start))

    def padding(self) -> list[slice]:
        """The owned groups that belong to no weight."""
        starts = [0, *(piece.span.stop for piece in self.pieces)]
        stops = [*(piece.at for piece in self.pieces), self.owned.stop - self.owned.start]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def tiles(self) -> Tensor:
        """The owned tiles, as `noise.group_indices` reads them."""
        rows = []
        for piece in self.pieces:
            shard = piece.shard
            offset = shard.first_row * shard.full_width + shard.first_column
            rows.append(
                [zlib.crc32(shard.name.encode()) >> 1, piece.first, shard.width, shard.full_width, offset]
            )
        return self.tile_table(rows, 5)

    def tile_table(self, rows: Sequence[Sequence[int]], width: int) -> Tensor:
        """Each owned piece's row, for each of its tiles. Column 1, its first group, advances by the tile."""
        table = torch.ones((self.owned.stop - self.owned.start) // TILE, width, dtype=torch.int32)
        for piece, row in zip(self.pieces, rows, strict=True):
            part = table[piece.at // TILE : math.ceil(piece.span.stop / TILE)]
            part[:] = torch.tensor(row)
            part[:, 1] += torch.arange(len(part), dtype=torch.int32) * TILE
        return table
