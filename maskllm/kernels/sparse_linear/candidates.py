"""The few kernel variants worth timing for a product, likeliest first."""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from maskllm.kernels.sparse_linear.tiles import Encoding, ceil_div
from maskllm.kernels.sparse_linear.variants import Ampere, Hopper, Variant

_TIMED = 12
_TOKENS = 8, 16, 32, 48, 64, 96, 128, 176, 192, 256
# By (groups, bands), the most tokens whose sums fit in the registers.
_MOST_TOKENS = {(1, 1): 128, (2, 1): 256, (3, 1): 192, (2, 2): 192, (4, 1): 128, (2, 3): 128}
# For experts, by a job's tokens: groups, bands, blocks that share x, and whether two share a multiprocessor.
_EXPERT_BLOCKS = {
    8: [(1, 1, 1, True), (2, 1, 1, True), (2, 1, 1, False), (4, 1, 1, False)],
    16: [(1, 1, 1, True), (2, 1, 1, True), (2, 1, 1, False), (4, 1, 1, False)],
    32: [(2, 1, 1, True), (2, 1, 1, False), (4, 1, 1, False)],
    64: [(2, 1, 1, True), (2, 2, 1, False), (4, 1, 1, False)],
    128: [(2, 1, 1, False), (2, 2, 1, False), (4, 1, 1, False), (2, 2, 2, False), (4, 1, 2, False)],
    192: [(2, 1, 1, False), (2, 2, 1, False), (3, 1, 1, False), (2, 2, 2, False), (3, 1, 2, False)],
}


class Gpu(NamedTuple):
    hopper: bool
    multiprocessors: int
    shared_bytes: int  # the most that a block may have


def candidates(gpu: Gpu, rows: int, features: int, inputs: int, encoding: Encoding) -> list[Variant]:
    if not gpu.hopper:
        return [*_fitting(gpu, _ampere(rows), encoding)]
    tiles = ceil_div(inputs, encoding.tile_inputs)
    ranked = sorted(_hopper(gpu, rows, tiles, encoding), key=lambda v: _cycles(v, gpu, rows, features, tiles))
    return list(ranked[:_TIMED])


def expert_candidates(gpu: Gpu, pairs: int, experts: int, inputs: int, encoding: Encoding) -> list[Variant]:
    """For `pairs` of a token and an expert. Jobs are higher than the mean run, since runs are uneven."""
    mean = pairs / experts
    if not gpu.hopper:
        return [v for v in _fitting(gpu, _ampere(int(1.5 * mean + 4)), encoding) if v.slices <= 4]
    tiles, whole, half = ceil_div(inputs, encoding.tile_inputs), gpu.shared_bytes, gpu.shared_bytes // 2 - 512
    first = min(sum(tokens < 1.2 * mean + 4 for tokens in _EXPERT_BLOCKS), len(_EXPERT_BLOCKS) - 2)
    most = 160 if encoding.widened else 192  # the weights need registers too
    fitted = [
        _fitted(
            Hopper(groups, bands, min(tokens, most), 1, 3, share_x=share_x, encoding=encoding), tiles, budget
        )
        for tokens in list(_EXPERT_BLOCKS)[first : first + 2]
        for groups, bands, share_x, two in _EXPERT_BLOCKS[tokens]
        for budget in [half if two else whole]
    ]
    return [variant for variant in fitted if variant]


def _fitting(gpu: Gpu, variants: list[Ampere], encoding: Encoding) -> list[Ampere]:
    found = (replace(variant, encoding=encoding) for variant in variants)
    return [variant for variant in found if variant.shared_bytes <= gpu.shared_bytes]


def _ampere(rows: int) -> list[Ampere]:
    octets = ceil_div(rows, 8)
    if rows <= 32:
        shapes = (2, 1, 8, 3), (1, 1, 4, 4), (2, 1, 4, 4), (2, 2, 4, 3), (2, 1, 4, 3)
        return [Ampere(slices, octets, across, 1, depth, stages) for slices, across, depth, stages in shapes]
    narrow = [Ampere(2, 4, 2, 2, 2, 3), Ampere(2, 4, 4, 2, 1, 4), Ampere(4, 4, 4, 2, 1, 4)]
    if rows <= 64:
        return [*narrow, Ampere(2, 8, 1, 1, 4, 4), Ampere(1, 4, 2, 2, 2, 4)]
    # Warps of more than 32 tokens have too few registers left to read ahead.
    wide = [Ampere(slices, 4, 2, 4, 1, stages) for stages in (4, 3) for slices in (4, 6, 7)]
    return [*wide, Ampere(4, 4, 2, 2, 1, 4), *narrow[:2]]


@cache
def _hopper(gpu: Gpu, rows: int, tiles: int, encoding: Encoding) -> list[Hopper]:
    found = []
    widths = [tokens for tokens in _TOKENS if (rows if rows <= 32 else min(rows, 96) // 2) <= tokens <= rows]
    widths += [80, 160] * (rows % 160 == 0)
    clusters = [(1, 1, 1), (2, 1, 1), (3, 1, 1), (4, 1, 1)] + [(1, 2, 1), (1, 1, 2)] * (rows >= 256)
    # A block that takes half of the shared memory leaves room for the next kernel to start in.
    budgets = [gpu.shared_bytes] + [gpu.shared_bytes // 2 - 512] * (rows <= 64)
    for (groups, bands), tokens, (split, share_x, share_w), budget in product(
        _MOST_TOKENS, widths, clusters, budgets
    ):
        if tokens > _MOST_TOKENS[groups, bands] or groups * bands % share_w:
            continue
        if (tokens < 128 and groups * bands > 4) or (split > 1 and bands * tokens > 256):
            continue
        found.append(
            _fitted(Hopper(groups, bands, tokens, 1, 3, split, share_x, share_w, encoding), tiles, budget)
        )
    return [variant for variant in dict.fromkeys(found) if variant]


def _fitted(v: Hopper, tiles: int, budget: int) -> Hopper | None:
    """The variant with as many tiles a stage, and then as many stages, as suit it and fit."""
    bands = v.groups * v.bands
    if v.encoding.widened and v.groups > 2 and v.tokens == _MOST_TOKENS[v.groups, v.bands]:
        return None  # the weights need registers too
    # Each stage costs a wait, so small blocks take several tiles at once, and int4's small tiles more.
    small = v.encoding.bits == 4 and v.tokens <= (64 if v.encoding.grouped else 32)
    shallower = (bands > 1) + (bands * v.tokens > 256) + (not small)
    for depth in (8, 4, 2, 1)[shallower:]:
        v = replace(v, depth=depth)
        if tiles % depth == 0 and tiles // depth >= v.split and v.shared_bytes <= budget:
            deeper = (replace(v, stages=stages) for stages in range(12, 2, -1))
            return next(each for each in deeper if each.shared_bytes <= budget)
    return None


def _cycles(v: Hopper, gpu: Gpu, rows: int, features: int, tiles: int) -> float:
    """A rough cost, fitted to 4,000 timings on an H200. It only has to rank the best among the first few."""
    bands = v.groups * v.bands
    blocks = ceil_div(rows, v.tokens * v.share_w) * ceil_div(features, v.features * v.share_x) * v.cluster
    # Clusters of more than 2 do not fill every group of multiprocessors.
    waves = ceil_div(blocks, gpu.multiprocessors * (10 if v.cluster > 2 else 11) // 11)
    steps, sums = tiles / v.split, bands * v.tokens
    products = waves * (steps * (sums + 16 * bands + 24 / v.depth / v.groups) + 9 * sums)
    teamwork = (200 + 13 * sums) * (v.split > 1) + 4700 * (v.share_x * v.share_w > 1)
    read = blocks * steps * (128 * v.tokens / v.share_x + bands * v.encoding.tile_bytes / v.share_w)
    return products + teamwork + read / gpu.multiprocessors / 370
