"""The one layout that weights have on a GPU, which every kernel reads.

The matrix is padded to tiles of 64 x 64, each stored as the very bytes that the tensor cores want in
shared memory, so loading is a straight copy and a band of 64 rows is one run of memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 64
PADDING_PLACES = 0b0100_0100  # any valid pattern will do for zeros


def to_tiles(values: Tensor, meta: Tensor) -> tuple[Tensor, Tensor]:
    """Turn a stored pair into values [bands, tiles, 64, 32] and places [bands, tiles, 512]."""
    rows, columns = values.shape[0], 2 * values.shape[1]
    more_rows, more_columns = -rows % TILE, -columns % TILE
    bands, tiles = (rows + more_rows) // TILE, (columns + more_columns) // TILE
    values = F.pad(values, (0, more_columns // 2, 0, more_rows))
    meta = F.pad(meta, (0, more_columns // 8, 0, more_rows), value=PADDING_PLACES)
    if values.dtype == torch.uint8:  # fp8: each thread's 16 values lie together, as `expand` takes them
        values = values.reshape(bands, 4, 2, 8, tiles, 4, 4, 2).permute(0, 4, 1, 3, 6, 5, 7, 2)
        values = values.reshape(bands, tiles, TILE, TILE // 2).contiguous()
    else:
        values = _swizzle(values.reshape(bands, TILE, tiles, TILE // 2).transpose(1, 2))
    # Thread (warp, row, quarter) reads one word: the places of 16 columns, for its row and the one 8 below.
    meta = meta.reshape(bands, 4, 2, 8, tiles, 4, 2).permute(0, 4, 1, 3, 5, 2, 6)
    return values, meta.reshape(bands, tiles, 512).contiguous()


def from_tiles(values: Tensor, meta: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    bands, tiles = values.shape[:2]
    if values.dtype == torch.uint8:
        values = values.view(bands, tiles, 4, 8, 4, 4, 2, 2).permute(0, 2, 7, 3, 1, 5, 4, 6)
    else:
        values = _swizzle(values).transpose(1, 2)
    values = values.reshape(bands * TILE, tiles * TILE // 2)
    meta = meta.view(bands, tiles, 4, 8, 4, 2, 2).permute(0, 2, 5, 3, 1, 4, 6).reshape(bands * TILE, -1)
    return values[:rows, : columns // 2].contiguous(), meta[:rows, : columns // 8].contiguous()


def _swizzle(values: Tensor) -> Tensor:
    """Apply, or undo, the 64-byte swizzle, which spreads a column of 16-byte pieces over all banks."""
    row = torch.arange(TILE, device=values.device)[:, None]
    piece = torch.arange(4, device=values.device) ^ (row >> 1 & 3)
    return torch.unflatten(values, 3, (4, 8))[:, :, row, piece].flatten(3).contiguous()
