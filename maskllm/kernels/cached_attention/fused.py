"""One token's attention as a Triton kernel.

PyTorch's masked kernel pads the token to a large tile, and reads the whole cache. This reads what was seen.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

LEAST_TILE = 16  # of a product, along each axis
TILE_BYTES = 16_384  # of keys, and as many of values, at a time


@triton.jit  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    query_ptr,
    key_ptr,
    value_ptr,
    seen_ptr,
    out_ptr,
    length,
    scale,
    SHARED: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    shared = tl.program_id(0).to(tl.int64)  # one head of keys in one row
    member, column = tl.arange(0, HEADS)[:, None], tl.arange(0, COLUMNS)[None, :]
    head, in_key, in_value = shared * GROUP + member, column < KEY_WIDTH, column < VALUE_WIDTH
    query = tl.load(query_ptr + head * KEY_WIDTH + column, (member < GROUP) & in_key, 0.0)
    top = tl.full((HEADS, 1), -1e30, tl.float32)  # finite, since a whole tile may be padding
    total = tl.zeros((HEADS, 1), tl.float32)
    mixed = tl.zeros((HEADS, COLUMNS), tl.float32)

    for start in range(0, length, TOKENS):
        slot = start + tl.arange(0, TOKENS)
        seen = tl.load(seen_ptr + shared // SHARED * length + slot, slot < length, 0) != 0
        token = (shared * length + slot)[:, None]
        keys = tl.load(key_ptr + token * KEY_WIDTH + column, seen[:, None] & in_key, 0.0)
        values = tl.load(value_ptr + token * VALUE_WIDTH + column, seen[:, None] & in_value, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1)[:, None])
        shares, fading = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * fading + tl.sum(shares, 1)[:, None]
        mixed = mixed * fading + tl.dot(shares.to(values.dtype), values, input_precision="ieee")
        top = higher

    tl.store(out_ptr + head * VALUE_WIDTH + column, mixed / total, (member < GROUP) & in_value)


def attend(query: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float) -> Tensor:
    """As the reference, for N = 1."""
    (rows, shared, length, key_width), heads, value_width = keys.shape, query.shape[1], values.shape[3]
    out = query.new_empty(rows, heads, 1, value_width)
    columns = triton.next_power_of_2(max(key_width, value_width, LEAST_TILE))
    with torch.cuda.device(query.device) if query.is_cuda else nullcontext():
        _attend[(rows * shared,)](
            *(x.contiguous() for x in (query, keys, values, seen.view(torch.uint8))),
            out,
            length,
            scale,
            SHARED=shared,
            GROUP=heads // shared,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            HEADS=triton.next_power_of_2(max(heads // shared, LEAST_TILE)),
            COLUMNS=columns,
            TOKENS=min(max(TILE_BYTES // (columns * query.itemsize), LEAST_TILE), 64),
            num_stages=2,
        )
    return out
