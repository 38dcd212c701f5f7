"""The mask step for 2:4 as Triton kernels: launchers. `reference` says what each computes."""

import math

from maskllm.kernels.mask_step import triton_kernels
from maskllm.kernels.mask_step.state import Adam, MaskDraw, MaskState, WeightState

NAME = "fused Triton kernels"
# The fastest of 4, 8 and 16 on an H100.
DRAW_WARPS, UPDATE_WARPS = 8, 16


def sample(state: MaskState, sampling: MaskDraw) -> None:
    triton_kernels.sample[(len(state.tiles),)](state.weights, state.masked, **_draw(state, sampling))


def pull_back(state: MaskState, sampling: MaskDraw, regularizer: float, add: bool) -> None:
    triton_kernels.pull_back[(len(state.tiles),)](
        state.weights,
        state.gradient,
        state.logit_gradient,
        state.squares,
        state.weight_gradient,
        state.weight_squares,
        2.0 * regularizer,
        sampling.scale / sampling.temperature,
        ADD=add,
        **_draw(state, sampling),
    )


def update(state: MaskState, adam: Adam) -> None:
    shared = {
        "logits": state.logits,
        "logit_gradient": state.logit_gradient,
        "second_moment": state.second_moment,
        "momentum": state.momentum,
        "clip": adam.clip,
        "decay": 1 - adam.learning_rate * adam.weight_decay,
        "beta1": float(adam.beta1),
        "beta2": adam.beta2,
        "unbias2": 1 / (1 - adam.beta2**adam.step),
        "eps": adam.eps,
        "num_warps": UPDATE_WARPS,
    }
    rate = adam.learning_rate / state.unit
    if not state.per_pattern:
        triton_kernels.update_lean[(len(state.tiles),)](
            tiles=state.tiles, seed=adam.seed, step=adam.step, rate=rate, **shared
        )
    else:
        rate /= 1 - adam.beta1**adam.step
        triton_kernels.update_full[(len(state.tiles) * 6,)](rate=rate, **shared)


def update_weights(state: WeightState, adam: Adam) -> None:
    triton_kernels.update_weights[(len(state.tiles),)](
        state.weights,
        state.gradient,
        state.momentum,
        state.second_moment,
        state.rates,
        state.tiles,
        adam.clip,
        len(state.rates) - 1,
        adam.learning_rate / (1 - adam.beta1**adam.step),
        adam.beta1,
        adam.beta2,
        1 / (1 - adam.beta2**adam.step),
        adam.eps,
        num_warps=UPDATE_WARPS,
    )


def _draw(state: MaskState, sampling: MaskDraw) -> dict[str, object]:
    # The kernels take their softmax in base 2, which the hardware has.
    return {
        "logits": state.logits,
        "tiles": state.tiles,
        "seed": sampling.seed,
        "draw": sampling.draw,
        "scale": sampling.scale * state.unit / sampling.temperature * math.log2(math.e),
        "noise": sampling.noise / sampling.temperature,
        "LOGITS": state.logits.shape[1],
        "HARD": sampling.hard,
        "num_warps": DRAW_WARPS,
    }
