"""The fused mask kernels against their reference. Run as a script, it does so in Triton's interpreter."""

import copy
import itertools
from dataclasses import replace

import torch

from maskllm.kernels.mask_step import reference
from maskllm.kernels.mask_step.state import INT8_ONE, INT16_ONE, Adam, MaskDraw, MaskState, WeightState
from maskllm.learning.parallel.layout import Layout, Shard
from maskllm.learning.parallel.ranks import Group
from maskllm.model.patterns import Pattern

# A whole tensor, a shard of rows and a shard of columns; none fills its last tile.
SHARDS = [Shard("a", 50, 30, 50, 30), Shard("b", 20, 33, 60, 33, 25, 0), Shard("c", 70, 19, 70, 50, 0, 26)]
KINDS = ["lean", "lean-fp32", "full", "lean with momentum", "lean-fp32 with momentum"]
CASES = list(itertools.product(KINDS, [torch.float32, torch.bfloat16], [False, True]))
WEIGHT_CASES = list(itertools.product([torch.float32, torch.bfloat16], [False, True]))


def random_state(kind, dtype, device="cpu"):
    layout, generator = Layout(SHARDS, Group()), torch.Generator().manual_seed(0)

    def normal(width, size, dtype=torch.float32):
        return (torch.randn(layout.groups, width, generator=generator) * size).to(device, dtype)

    lean, full = kind.split()[0] == "lean", kind == "full"
    width, gradient = 6 if full else 4, normal(4, 1e-3, dtype)
    second = normal(6 if full else 1, 1e-3).square()
    momentum = normal(6, 1e-3) if full else None
    if "momentum" in kind:
        momentum = normal(4, INT8_ONE / 2, torch.int8) if lean else normal(4, 0.5)
    return MaskState(
        pattern=Pattern(2, 4),
        tiles=layout.tiles().to(device),
        weights=normal(4, 0.2, dtype),
        masked=normal(4, 1, dtype),
        gradient=gradient,
        logits=normal(width, 0.01 * INT16_ONE, torch.int16) if lean else normal(width, 0.01),
        logit_gradient=gradient if lean else normal(width, 1e-3),
        squares=torch.zeros(len(layout.tiles()), device=device),
        second_moment=second.bfloat16() if lean else second,
        momentum=momentum,
        per_pattern=full,
    )


def assert_agree(found, expected):
    """All but the few values whose rounding, or choice between near-equal patterns, went the other way."""
    for name, value in vars(expected).items():
        if isinstance(value, torch.Tensor):
            a, b = getattr(found, name).float(), value.float()
            # One step of bfloat16, which the interpreter truncates to; else the fast logarithm's error.
            relative = 2**-7 if value.dtype == torch.bfloat16 else 1e-4
            close = (a - b).abs() <= relative * b.abs() + 1e-4 * b.abs().mean()
            assert close.float().mean() >= 0.998, name
            assert (a - b).norm() <= (0.02 if name == "masked" else 10 * relative) * b.norm(), name


def check_parity(kind, dtype, hard, device):
    from maskllm.kernels.mask_step import fused

    sampling = MaskDraw(seed=7, draw=1, scale=300, temperature=1.5, noise=0.7, hard=hard)
    adam = Adam(
        seed=7, step=3, learning_rate=1e-3, eps=1e-6, clip=torch.tensor(0.5, device=device), beta1=0.8
    )
    passes = [("sample", sampling), ("pull_back", sampling, 1e-3, False), ("update", adam)]
    if kind.split()[0] != "lean":
        passes.append(("pull_back", sampling, 1e-3, True))
    expected = random_state(kind, dtype, device)
    for name, *arguments in passes:
        found = copy.deepcopy(expected)
        getattr(fused, name)(found, *arguments)
        getattr(reference, name)(expected, *arguments)
        assert_agree(found, expected)


def check_weight_parity(dtype, add, device):
    from maskllm.kernels.mask_step import fused

    masks = random_state("lean-fp32", dtype, device)
    weights = masks.weights.float()
    weights[::7] = 0
    gradient = torch.full_like(weights, 1e-3) if add else masks.masked
    masks = replace(masks, weights=weights, weight_gradient=gradient, weight_squares=masks.squares.clone())
    # One rate for a tensor, one for each row, and one for each input.
    tiles = Layout(SHARDS, Group()).tile_table([[0, 0, 1500, 1], [1, 0, 33, 1], [21, 0, 1330, 19]], 4)
    rates = torch.linspace(0.1, 2, 40 * 4, device=device).view(40, 4)
    moments = masks.gradient.flip(0), masks.gradient.flip(1).square()
    expected = masks, WeightState(weights, gradient, masks.weight_squares, *moments, rates, tiles.to(device))
    adam = Adam(0, step=3, learning_rate=0.1, eps=1e-8, clip=torch.tensor(0.5, device=device), beta1=0.9)
    passes = [("pull_back", MaskDraw(7, 1, 300, 1.5, 0.7, hard=False), 1e-3, add), ("update_weights", adam)]
    for state, (name, *arguments) in zip(expected, passes, strict=True):
        found = copy.deepcopy(state)
        getattr(fused, name)(found, *arguments)
        getattr(reference, name)(state, *arguments)
        assert_agree(found, state)


if __name__ == "__main__":
    for case in CASES:
        check_parity(*case, "cpu")
    for case in WEIGHT_CASES:
        check_weight_parity(*case, "cpu")
    print(f"{len(CASES + WEIGHT_CASES)} cases agree")
