"""Attention to a cache in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def attend(query: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float) -> Tensor:
    """`query` is [rows, heads, N, width], and its tokens have `seen` [rows, N, L] of the L in the cache."""
    (rows, heads, count, _), shared = query.shape, keys.shape[1]
    # The heads that share their keys are further queries of one head.
    queries, mask = query.reshape(rows, shared, -1, query.shape[3]), seen.repeat(1, heads // shared, 1)
    mixed = F.scaled_dot_product_attention(queries, keys, values, mask[:, None], scale=scale)
    return mixed.reshape(rows, heads, count, -1)
