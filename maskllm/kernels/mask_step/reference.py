"""The mask step in plain PyTorch, for any N:M pattern. Temporaries are [values, groups], which vectorises."""

import torch
from torch import Tensor

from maskllm.kernels.mask_step.noise import Stream, uniform
from maskllm.kernels.mask_step.state import (
    INT8_ONE,
    INT16_ONE,
    TILE,
    TINY,
    Adam,
    MaskDraw,
    MaskState,
    WeightState,
    chunks,
    every_tile,
)

NAME = "plain PyTorch"


def sample(state: MaskState, sampling: MaskDraw) -> None:
    """Write W * mask."""
    table = _table(state)
    for part in chunks(state):
        scores = _scores(part, table, sampling)
        mix = _first_largest(scores) if sampling.hard else _softmax(scores)
        part.masked.copy_(part.weights * (mix.T @ table))


def pull_back(state: MaskState, sampling: MaskDraw, regularizer: float, add: bool) -> None:
    """Turn the gradient by W * mask into that by the logits, and into that by W where W is trained.

    The logits' loss is less `regularizer` * |W * mask|^2.
    """
    table = _table(state)
    for part in chunks(state):
        scores = _scores(part, table, sampling)
        weights, gradient = part.weights.float(), part.gradient.float()
        soft = _softmax(scores)
        if regularizer or part.weight_gradient is not None:
            mask = (_first_largest(scores) if sampling.hard else soft).T @ table
            if part.weight_gradient is not None:  # a weight that is zero stays so
                _collect(gradient * mask * (weights != 0), part.weight_gradient, part.weight_squares, add)
            gradient = gradient - 2 * regularizer * weights * mask
        by_pattern = table @ (gradient * weights).T
        by_score = soft * (by_pattern - (soft * by_pattern).sum(0)) * (sampling.scale / sampling.temperature)
        _collect(
            by_score.T if part.per_pattern else by_score.T @ table, part.logit_gradient, part.squares, add
        )


def update(state: MaskState, adam: Adam) -> None:
    """One AdamW step on the logits. Integers are rounded at random, so that small updates count."""
    for part in chunks(state):
        direction = gradient = part.logit_gradient.float() * adam.clip
        square = gradient.square() if part.per_pattern else gradient.square().mean(1, keepdim=True)
        before = part.second_moment.float()
        second = before.lerp(square, 1 - adam.beta2)
        width, draws = part.logits.shape[1], None
        if not part.logits.is_floating_point():
            draws = uniform(part.tiles, adam.seed, adam.step, Stream.ROUNDING, 2 * width).T
        if part.momentum is not None and part.per_pattern:
            direction = part.momentum.lerp_(gradient, 1 - adam.beta1) / (1 - adam.beta1**adam.step)
        elif part.momentum is not None:
            # Its bias stays, as a warm-up.
            one = 1 if draws is None else INT8_ONE
            direction = (part.momentum * (before.sqrt() / one)).lerp_(gradient, 1 - adam.beta1)
            stored = direction * (one / (second.sqrt() + TINY))
            part.momentum.copy_(stored if draws is None else _rounded(stored, draws[:, width:], 127))
        part.second_moment.copy_(second)
        direction = direction / ((second / (1 - adam.beta2**adam.step)).sqrt() + adam.eps)
        decayed = part.logits * (1 - adam.learning_rate * adam.weight_decay)
        logits = decayed.sub_(direction, alpha=adam.learning_rate / part.unit)
        part.logits.copy_(logits if draws is None else _rounded(logits, draws[:, :width], INT16_ONE))


def update_weights(state: WeightState, adam: Adam) -> None:
    """One Adam step on trained weights, with no decay."""
    for part in chunks(state):
        gradient = part.gradient.float() * adam.clip
        momentum = part.momentum.float().lerp_(gradient, 1 - adam.beta1)
        second = part.second_moment.float().lerp_(gradient.square(), 1 - adam.beta2)
        part.momentum.copy_(momentum)
        part.second_moment.copy_(second)
        spread = (second / (1 - adam.beta2**adam.step)).sqrt_().add_(adam.eps)
        rate = adam.learning_rate / (1 - adam.beta1**adam.step)
        part.weights.addcdiv_(momentum * weight_rates(part), spread, value=-rate)


def weight_rates(state: WeightState) -> Tensor:
    """Each weight's factor on the learning rate, [groups, M].

    A row of `tiles` is: where a tensor's rates start, the tile's first group in that tensor, how many groups
    share one run of rates (a row, or a whole matrix), and the run's length (1, or the groups of a row).
    """
    start, first, period, length = state.tiles.long().T[..., None].unbind()
    group = first + torch.arange(TILE, device=first.device)
    entry = start + group // period * length + group % length
    return state.rates[entry.flatten().clamp_(max=len(state.rates) - 1)]  # padding has no rates of its own


def choices(state: MaskState, tile_stride: int = 1) -> Tensor:
    """Each group's pattern with the largest logit, as uint8 rows of the pattern table."""
    table, parts = _table(state), every_tile(state.logits, tile_stride).split(state.chunk_tiles * TILE)
    return torch.cat([best_pattern(_pattern_logits(part, table, state)) for part in parts])


def logit_sums(state: MaskState, sharpness: float, tile_stride: int, real: Tensor) -> Tensor:
    """Sums over the `real` groups of every so many tiles: top probability, mean logit and mean square."""
    table, size = _table(state), state.chunk_tiles * TILE
    sums = torch.zeros(3, device=real.device)
    sampled = every_tile(state.logits, tile_stride)
    for part, counted in zip(sampled.split(size), real.split(size), strict=True):
        logits = _pattern_logits(part, table, state) * state.unit
        top = ((logits - logits.amax(0)) * sharpness).clamp_(min=-40).exp_().sum(0).reciprocal()
        sums += torch.stack([top, logits.mean(0), logits.square().mean(0)]) @ counted.float()
    return sums


def best_pattern(scores: Tensor) -> Tensor:
    """`scores.argmax(0)` as uint8, the first on a tie; several times faster on a CPU."""
    countdown = torch.arange(len(scores), 0, -1, device=scores.device, dtype=scores.dtype)[:, None]
    return (len(scores) - ((scores == scores.amax(0)) * countdown).amax(0)).to(torch.uint8)


def _collect(gradient: Tensor, total: Tensor, squares: Tensor | None, add: bool) -> None:
    assert squares is not None
    gradient = gradient + total if add else gradient
    total.copy_(gradient)
    squares.copy_(gradient.reshape(len(squares), -1).square().sum(1))


def _rounded(values: Tensor, draws: Tensor, limit: int) -> Tensor:
    return values.add_(draws).floor_().clamp_(-limit, limit)


def _softmax(scores: Tensor) -> Tensor:
    """Smaller probabilities would change no sum, and as denormals they would slow a CPU many times over."""
    return (scores - scores.amax(0)).clamp_(min=-40).softmax(0)


def _first_largest(scores: Tensor) -> Tensor:
    patterns = torch.arange(len(scores), device=scores.device, dtype=torch.uint8)[:, None]
    return (patterns == best_pattern(scores)).float()


def _table(state: MaskState) -> Tensor:
    return state.pattern.table().to(state.logits.device, torch.float32)


def _pattern_logits(logits: Tensor, table: Tensor, state: MaskState) -> Tensor:
    return logits.T.contiguous() if state.per_pattern else table @ logits.float().T


def _scores(part: MaskState, table: Tensor, sampling: MaskDraw) -> Tensor:
    scores = _pattern_logits(part.logits, table, part) * (sampling.scale * part.unit / sampling.temperature)
    if sampling.noise:
        draws = uniform(part.tiles, sampling.seed, sampling.draw, Stream.GUMBEL, len(table))
        scores.sub_(draws.log_().neg_().log_(), alpha=sampling.noise / sampling.temperature)
    return scores
