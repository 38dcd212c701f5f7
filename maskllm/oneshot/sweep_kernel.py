"""SparseGPT's column loop as one Triton kernel, where PyTorch needs several launches for each column.

Rows do not depend on each other, so a warp holds a row's 128 columns in registers and walks along them.
The reference, which says what is computed, is `sparsegpt.sweep_columns`.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from maskllm.model.patterns import Pattern

ROWS = 4  # of a program: one for each of its warps


@triton.jit  # type: ignore[untyped-decorator]
def _sweep(  # type: ignore[no-untyped-def]
    weight_ptr,
    keep_ptr,
    spread_ptr,
    importance_ptr,
    row_count,
    weight_stride,
    keep_stride,
    spread_stride,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,  # 0 where `keep` is given
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < row_count) & (column < WIDTH)
    weight_at = weight_ptr + row * weight_stride + column
    keep_at = keep_ptr + row * keep_stride + column
    weight = tl.load(weight_at, inside, 0.0)
    keep = tl.load(keep_at, inside, 0) != 0
    importance = tl.load(importance_ptr + column + 0 * row, inside, 0.0)

    for start in range(0, WIDTH, GROUP):
        if KEPT > 0:
            score = tl.abs(weight) * importance
            ahead = tl.zeros((ROWS, COLUMNS), tl.int32)
            for i in tl.static_range(GROUP):
                # Registers cannot be indexed, so a column is picked out by a masked sum.
                rival = tl.sum(tl.where(column == start + i, score, 0.0), 1)[:, None]
                ahead += ((rival > score) | ((rival == score) & (start + i < column))).to(tl.int32)
            keep = tl.where((column >= start) & (column < start + GROUP), ahead < KEPT, keep)
        for i in tl.static_range(GROUP):
            lost = tl.sum(tl.where((column == start + i) & ~keep, weight, 0.0), 1)[:, None]
            # Loaded in the tile's own shape, so that no step goes through shared memory to change layout.
            weight -= lost * tl.load(spread_ptr + (start + i) * spread_stride + column + 0 * row, inside, 0.0)

    tl.store(weight_at, weight, inside)
    tl.store(keep_at, keep.to(tl.uint8), inside)


def sweep_columns(
    weight: Tensor, keep: Tensor, spread: Tensor, importance: Tensor, pattern: Pattern | None
) -> None:
    if any(t.stride(-1) != 1 and t.shape[-1] > 1 for t in (weight, keep, spread, importance)):
        raise ValueError("The sweep kernel needs tensors whose last axis is contiguous.")
    rows, width = weight.shape
    with torch.cuda.device(weight.device) if weight.is_cuda else nullcontext():
        _sweep[(triton.cdiv(rows, ROWS),)](
            weight,
            keep.view(torch.uint8),
            spread,
            importance,
            rows,
            weight.stride(0),
            keep.stride(0),
            spread.stride(0),
            WIDTH=width,
            KEPT=pattern.kept if pattern else 0,
            GROUP=pattern.group if pattern else 1,
            ROWS=ROWS,
            COLUMNS=triton.next_power_of_2(width),
            num_warps=ROWS,
        )
