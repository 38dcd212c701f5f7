"""Noise that is never stored: Philox-4x32 of (group, tensor, draw, stream), keyed by the seed.

A group is counted by its place in the whole tensor, so every layout of workers draws the same noise.
"""

from enum import IntEnum

import torch
from torch import Tensor

from maskllm.kernels.mask_step.state import TILE

ROUNDS = 7  # the fewest that pass BigCrush (Salmon et al., 2011); each costs the kernels bandwidth
_WORD = 0xFFFFFFFF


class Stream(IntEnum):
    GUMBEL = 0
    ROUNDING = 1 << 16
    START = 2 << 16


def philox(key: tuple[int, int], c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> list[Tensor]:
    """Four 32-bit words, held in int64, for each counter."""
    k0, k1 = key
    for _ in range(ROUNDS):
        # The products wrap, which keeps all 64 bits. Stray high bits are masked before the next product.
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0 = ((p1 >> 32) ^ c1).bitwise_xor_(k0).bitwise_and_(_WORD)
        c2 = ((p0 >> 32) ^ c3).bitwise_xor_(k1).bitwise_and_(_WORD)
        c1, c3 = p1, p0
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return [c0, c1 & _WORD, c2, c3 & _WORD]


def group_indices(tiles: Tensor) -> Tensor:
    """Each group's index in its whole tensor, [tiles, TILE].

    A row of `tiles` is: the tensor's key, the tile's first group within this worker's shard, the groups in
    a row of the shard, those in a row of the whole tensor, and the index of the shard's first group.
    """
    _, first, width, full_width, offset = tiles.long().T[..., None].unbind()
    local = first + torch.arange(TILE, device=tiles.device)
    if torch.equal(width, full_width):
        return offset + local
    return offset + local // width * full_width + local % width


def uniform(tiles: Tensor, seed: int, draw: int, stream: Stream, count: int) -> Tensor:
    """float32 [count, groups], of 16 bits each and never 0 or 1, so that logarithms stay finite."""
    groups, tensors = group_indices(tiles), tiles[:, :1].long()
    halves = []
    for call in range(-(-count // 8)):
        counter = torch.tensor([draw, stream + call], device=tiles.device)
        for word in philox((seed, 0), groups, tensors, counter[0], counter[1]):
            halves += [word & 0xFFFF, word >> 16]
    return torch.stack(halves[:count]).flatten(1).float().add_(0.5).mul_(1 / 65536)
