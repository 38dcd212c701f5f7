"""The bandwidth of the fused mask kernels on the lean state, beside a device copy.

python benchmarks/mask_kernels.py
"""

import argparse

import torch
from shapes import DEVICE, HARDWARE
from triton.testing import do_bench

from maskllm.io.tables import table
from maskllm.kernels.mask_step import fused
from maskllm.kernels.mask_step.state import Adam, MaskDraw, MaskState, WeightState
from maskllm.learning.parallel.layout import Layout, Shard
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.recipes import RECIPES
from maskllm.model.patterns import Pattern

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--momentum", type=float, default=RECIPES["graded"].momentum)
args = parser.parse_args()

layout = Layout([Shard(f"weight {index}", 4096, 1024, 4096, 1024) for index in range(64)], Group())
weights, masked, gradient = torch.randn(3, layout.groups, 4, device=DEVICE, dtype=torch.bfloat16)
tiles = layout.tiles().to(DEVICE)
state = MaskState(
    pattern=Pattern(2, 4),
    tiles=tiles,
    weights=weights,
    masked=masked,
    gradient=gradient,
    logits=torch.randint_like(weights, -500, 500, dtype=torch.int16),
    logit_gradient=torch.randn_like(gradient),  # apart, or repeated calls would drive it to zero
    squares=torch.zeros(len(tiles), device=DEVICE),
    second_moment=torch.rand_like(weights[:, :1]),
    momentum=torch.randint_like(weights, -20, 20, dtype=torch.int8) if args.momentum else None,
    per_pattern=False,
)
sampling = MaskDraw(0, 1, 100, 4, 0.3, False)
adam = Adam(0, 2, 5e-4, 1e-6, torch.ones((), device=DEVICE), args.momentum)
size = weights.nbytes  # the logits and both gradients are as large
moments = state.second_moment.nbytes + (state.momentum.nbytes if args.momentum else 0)
passes = {
    "device copy": (lambda: masked.copy_(weights), 2 * size),
    "sample": (lambda: fused.sample(state, sampling), 3 * size),
    "pull_back": (lambda: fused.pull_back(state, sampling, 1e-6, False), 4 * size),
    "update": (lambda: fused.update(state, adam), 3 * size + 2 * moments),
}
timed = {name: (do_bench(work, return_mode="median"), moved) for name, (work, moved) in passes.items()}
timed["all three"] = tuple(map(sum, zip(*list(timed.values())[1:], strict=True)))
# What --update-weights adds, with a rate for each input.
places = layout.tile_table([[index * 1024, 0, 4096 * 1024, 1024] for index in range(64)], 4).to(DEVICE)
first, second = torch.zeros(2, *weights.shape, device=DEVICE, dtype=weights.dtype)
rates = torch.ones(64 * 1024, 4, device=DEVICE)
trained = WeightState(weights.float(), gradient, state.squares, first, second, rates, places)
milliseconds = do_bench(lambda: fused.update_weights(trained, adam), return_mode="median")
timed["update_weights"] = milliseconds, 9 * size
copy = timed["device copy"][1] / timed["device copy"][0]
rows = [(name, ms, moved / ms / 1e9, f"{moved / ms / copy:.0%}") for name, (ms, moved) in timed.items()]
print(f"{weights.numel():,} weights, {HARDWARE}")
print(table(["Pass", "ms", "TB/s", "Of a copy"], rows))
