"""The layout that weights have on a GPU, which every kernel reads.

The matrix is padded to tiles of 64 rows, each stored as the very bytes that the tensor cores or the threads
want in shared memory, so loading is a straight copy and a band of 64 rows is one run of memory.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.kernels.sparse_linear.packing import PackedWeight, join_nibbles, split_nibbles

TILE = 64
PADDING_PLACES = 0b0100_0100  # any valid pattern will do for zeros


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Encoding(NamedTuple):
    """What a kernel is compiled for. common.cuh explains the names."""

    bits: int = 16
    fp8_x: bool = False
    grouped: bool = False
    gated: bool = False

    @property
    def tile_inputs(self) -> int:
        """As many as fill 128 bytes of x."""
        return 128 if self.fp8_x else 64

    @property
    def tile_bytes(self) -> int:
        return (4 * self.bits + 8) * self.tile_inputs + 128 * (self.bits == 4)

    @property
    def widened(self) -> bool:
        """Whether the weights pass through registers, to become as wide as x."""
        return self.bits < 16 and not self.fp8_x


class _Order(NamedTuple):
    """How a tile's rows and columns are cut into axes, and the order in which those lie in memory."""

    rows: dict[str, int]
    columns: dict[str, int]
    order: str

    def tiled(self, matrix: Tensor, padding: int = 0) -> Tensor:
        axes, width = self.rows | self.columns, torch.Size(self.columns.values()).numel()
        matrix = F.pad(matrix, (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % TILE), value=padding)
        tiles: Tensor = matrix.unflatten(1, (-1, width)).unflatten(0, (-1, TILE)).transpose(1, 2)
        places = [2 + list(axes).index(axis) for axis in self.order.split()]
        return tiles.reshape(*tiles.shape[:2], *axes.values()).permute(0, 1, *places).flatten(2).contiguous()

    def matrix(self, tiles: Tensor, rows: int, columns: int) -> Tensor:
        axes, order, (bands, count) = self.rows | self.columns, self.order.split(), tiles.shape[:2]
        tiles = tiles.unflatten(2, [axes[axis] for axis in order])
        tiles = tiles.permute(0, 1, *(2 + order.index(axis) for axis in axes)).reshape(bands, count, TILE, -1)
        return tiles.transpose(1, 2).reshape(bands * TILE, -1)[:rows, :columns].contiguous()


# Thread (warp, row, lane) multiplies row `row` of its warp's 16, and the row 8 below it. A tile is two
# products, and each of those takes a thread's weights in two pairs.
_ROWS = {"warp": 4, "below": 2, "row": 8}
_KEPT = {"product": 2, "pair": 2, "lane": 4, "second": 2}
_FP8_VALUES = _Order(_ROWS, _KEPT, "warp row lane product pair second below")
_INT4_VALUES = _Order(_ROWS, _KEPT, "warp row lane product second pair below")
_INT4_SCALES = _Order(_ROWS, {}, "warp row below")
# In 16 bits a thread reads the places of 16 inputs for both its rows; in FP8, of 32 inputs for one of them.
_PLACES = _Order(_ROWS, {"lane": 4, "byte": 2}, "warp row lane below byte")
_FP8_PLACES = _Order(_ROWS, {"product": 2, "half": 2, "byte": 4}, "warp row half below product byte")


def to_tiles(weight: PackedWeight, fp8_x: bool = False) -> PackedWeight:
    """Turn a stored weight into [bands, tiles, ...] tensors, for a kernel that reads x in FP8 or 16 bits."""
    values, meta, scale = weight[:3]
    assert meta is not None
    if weight.format.bits == 4:
        assert scale is not None
        values = join_nibbles(_INT4_VALUES.tiled(split_nibbles(values), padding=8))
        scale = _INT4_SCALES.tiled(scale)
    elif weight.format.bits == 8 and not fp8_x:
        values = _FP8_VALUES.tiled(values)
    else:
        values = _swizzle(_straight(fp8_x).tiled(values))
    meta = (_FP8_PLACES if fp8_x else _PLACES).tiled(meta, PADDING_PLACES)
    return weight._replace(values=values, meta=meta, scale=scale, layout="fp8 tiles" if fp8_x else "tiles")


def from_tiles(weight: PackedWeight) -> PackedWeight:
    values, meta, scale, rows, columns = weight.values, weight.meta, weight.scale, weight.rows, weight.columns
    fp8_x, kept = weight.layout == "fp8 tiles", columns // 2
    assert meta is not None
    if weight.format.bits == 4:
        assert scale is not None
        values = join_nibbles(_INT4_VALUES.matrix(split_nibbles(values), rows, kept))
        scale = _INT4_SCALES.matrix(scale, rows, scale.shape[1])
    elif weight.format.bits == 8 and not fp8_x:
        values = _FP8_VALUES.matrix(values, rows, kept)
    else:
        values = _straight(fp8_x).matrix(_swizzle(values), rows, kept)
    meta = (_FP8_PLACES if fp8_x else _PLACES).matrix(meta, rows, columns // 8)
    return weight._replace(values=values, meta=meta, scale=scale, layout="stored")


def _straight(fp8_x: bool) -> _Order:
    """Rows of 64 bytes, which the tensor cores read from shared memory themselves."""
    return _Order({"row": TILE}, {"value": 64 if fp8_x else 32}, "row value")


def _swizzle(tiles: Tensor) -> Tensor:
    """Apply, or undo, the 64-byte swizzle, which spreads a column of 16-byte pieces over all banks."""
    row = torch.arange(TILE, device=tiles.device)[:, None]
    piece = torch.arange(4, device=tiles.device) ^ (row >> 1 & 3)
    return torch.unflatten(tiles, 2, (TILE, 4, -1))[:, :, row, piece].flatten(2).contiguous()
