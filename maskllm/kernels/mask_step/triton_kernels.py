# mypy: ignore-errors
"""Device code of the 2:4 mask step. A program takes one tile, and a thread whole groups.

A group's 4 weights or 6 patterns are a tuple of vectors over the tile, so no value moves between threads.
"""

import triton
import triton.language as tl

from maskllm.kernels.mask_step import noise, state

TILE = tl.constexpr(state.TILE)
INT16_ONE = tl.constexpr(state.INT16_ONE)
INT8_ONE = tl.constexpr(state.INT8_ONE)
TINY = tl.constexpr(state.TINY)
GUMBEL = tl.constexpr(int(noise.Stream.GUMBEL))
ROUNDING = tl.constexpr(int(noise.Stream.ROUNDING))
ROUNDS = tl.constexpr(noise.ROUNDS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _tile(pointer, WIDTH: tl.constexpr):
    return pointer + tl.program_id(0).to(tl.int64) * (TILE * WIDTH)


@triton.jit
def _load(pointer, WIDTH: tl.constexpr):
    if WIDTH == 4:
        values = tl.load(_tile(pointer, 4) + tl.arange(0, TILE * 4)).to(tl.float32)
        even, odd = tl.split(tl.reshape(values, (TILE, 2, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        columns = (a, b, c, d)
    else:
        columns = ()
        for i in tl.static_range(WIDTH):
            columns += (tl.load(_tile(pointer, WIDTH) + tl.arange(0, TILE) * WIDTH + i).to(tl.float32),)
    return columns


@triton.jit
def _store(pointer, columns, WIDTH: tl.constexpr):
    if WIDTH == 4:
        values = tl.join(tl.join(columns[0], columns[2]), tl.join(columns[1], columns[3]))
        tl.store(_tile(pointer, 4) + tl.arange(0, TILE * 4), tl.reshape(values, (TILE * 4,)))
    else:
        for i in tl.static_range(WIDTH):
            tl.store(_tile(pointer, WIDTH) + tl.arange(0, TILE) * WIDTH + i, columns[i])


@triton.jit
def _to_patterns(w):
    return w[0] + w[1], w[0] + w[2], w[0] + w[3], w[1] + w[2], w[1] + w[3], w[2] + w[3]


@triton.jit
def _to_weights(p):
    return p[0] + p[1] + p[2], p[0] + p[3] + p[4], p[1] + p[3] + p[5], p[2] + p[4] + p[5]


@triton.jit
def _log2(x):
    # One instruction, where the exact logarithm would make the kernels wait for arithmetic.
    if INTERPRETED:
        result = tl.log2(x)
    else:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return result


@triton.jit
def _uniform(tiles, seed, draw, STREAM: tl.constexpr):
    """`noise.uniform`: eight values for each group."""
    row = tiles + tl.program_id(0) * 5
    local, width, full_width = tl.load(row + 1) + tl.arange(0, TILE), tl.load(row + 2), tl.load(row + 3)
    if width != full_width:
        local += local // width * (full_width - width)
    group = (local + tl.load(row + 4)).to(tl.uint32)
    zero = tl.zeros_like(group)
    tensor = zero + tl.load(row).to(tl.uint32)
    words = tl.philox(seed, group, tensor, zero + tl.cast(draw, tl.uint32), zero + STREAM, ROUNDS)
    values = ()
    for i in tl.static_range(8):
        # The 16 bits become the top of a mantissa in [1, 2), which spares a conversion.
        word = words[i // 2] << 7 if i % 2 == 0 else words[i // 2] >> 9
        values += (((word & 0x7FFF80) | 0x3F800040).to(tl.float32, bitcast=True) - 1,)
    return values


@triton.jit
def _probabilities(logits, tiles, seed, draw, scale, noise, LOGITS: tl.constexpr, HARD: tl.constexpr):
    """The patterns' softmax, and the mask that the model runs."""
    stored = _load(logits, LOGITS)
    by_pattern = _to_patterns(stored) if LOGITS == 4 else stored
    draws = _uniform(tiles, seed, draw, GUMBEL)
    scores = ()
    for i in tl.static_range(6):
        scores += (by_pattern[i] * scale - noise * _log2(-_log2(draws[i])),)
    largest = scores[0]
    for i in tl.static_range(1, 6):
        largest = tl.maximum(largest, scores[i])
    powers = ()
    for i in tl.static_range(6):
        powers += (tl.exp2(scores[i] - largest),)
    share = 1 / (powers[0] + powers[1] + powers[2] + powers[3] + powers[4] + powers[5])
    soft, hard, unclaimed = (), (), tl.full((TILE,), 1, tl.float32)
    for i in tl.static_range(6):
        soft += (powers[i] * share,)
        hard += (tl.where(scores[i] == largest, unclaimed, 0.0),)
        unclaimed -= hard[i]
    return soft, _to_weights(hard if HARD else soft)


@triton.jit(do_not_specialize=["seed", "draw"])
def sample(
    weights, masked, logits, tiles, seed, draw, scale, noise, LOGITS: tl.constexpr, HARD: tl.constexpr
):
    w = _load(weights, 4)
    _, mask = _probabilities(logits, tiles, seed, draw, scale, noise, LOGITS, HARD)
    _store(masked, (w[0] * mask[0], w[1] * mask[1], w[2] * mask[2], w[3] * mask[3]), 4)


@triton.jit
def _collect(new, total, squares, WIDTH: tl.constexpr, ADD: tl.constexpr):
    before = _load(total, WIDTH) if ADD else new
    result, square = (), tl.zeros((TILE,), tl.float32)
    for i in tl.static_range(WIDTH):
        result += (new[i] + before[i] if ADD else new[i],)
        square += result[i] * result[i]
    # The sum is a barrier too: every thread has read the gradient before any writes over it.
    tl.store(squares + tl.program_id(0), tl.sum(square))
    _store(total, result, WIDTH)


@triton.jit(do_not_specialize=["seed", "draw"])
def pull_back(
    weights, gradient, logit_gradient, squares, weight_gradient, weight_squares, reward, slope,
    logits, tiles, seed, draw, scale, noise, LOGITS: tl.constexpr, HARD: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    w, g = _load(weights, 4), _load(gradient, 4)
    soft, mask = _probabilities(logits, tiles, seed, draw, scale, noise, LOGITS, HARD)
    by_mask = ()
    for i in tl.static_range(4):
        by_mask += ((g[i] - reward * w[i] * mask[i]) * w[i] * slope,)
    by_pattern = _to_patterns(by_mask)
    mean = soft[0] * by_pattern[0]
    for i in tl.static_range(1, 6):
        mean += soft[i] * by_pattern[i]
    by_score = ()
    for i in tl.static_range(6):
        by_score += (soft[i] * (by_pattern[i] - mean),)
    new = _to_weights(by_score) if LOGITS == 4 else by_score
    _collect(new, logit_gradient, squares, LOGITS, ADD)
    if weight_gradient is not None:
        by_weight = ()
        for i in tl.static_range(4):
            by_weight += (tl.where(w[i] != 0, g[i] * mask[i], 0.0),)
        _collect(by_weight, weight_gradient, weight_squares, 4, ADD)


@triton.jit
def _rounded(value, draw, LIMIT: tl.constexpr):
    return tl.minimum(tl.maximum(tl.floor(value + draw), -LIMIT), LIMIT)


@triton.jit(do_not_specialize=["seed", "step"])
def update_lean(
    logits, logit_gradient, momentum, second_moment, clip, tiles, seed, step, rate, decay, beta1, beta2,
    unbias2, eps,
):  # fmt: skip
    WHOLE: tl.constexpr = logits.dtype.element_ty == tl.int16
    z, g, factor = _load(logits, 4), _load(logit_gradient, 4), tl.load(clip)
    moments = _tile(second_moment, 1) + tl.arange(0, TILE)
    # Everything is read before anything is written, or the later reads would wait for the first write.
    before, draws = tl.load(moments).to(tl.float32), _uniform(tiles, seed, step, ROUNDING)
    square = (g[0] * g[0] + g[1] * g[1] + g[2] * g[2] + g[3] * g[3]) * (0.25 * factor * factor)
    second = beta2 * before + (1 - beta2) * square
    direction = (g[0] * factor, g[1] * factor, g[2] * factor, g[3] * factor)
    if momentum is not None:
        ONE: tl.constexpr = INT8_ONE if WHOLE else 1
        past, old, new = _load(momentum, 4), tl.sqrt(before) * (beta1 / ONE), ONE / (tl.sqrt(second) + TINY)
        mixed, stored = (), ()
        for i in tl.static_range(4):
            mixed += (past[i] * old + (1 - beta1) * direction[i],)
            stored += (_rounded(mixed[i] * new, draws[4 + i], 127) if WHOLE else mixed[i] * new,)
        direction = mixed
        _store(momentum, stored, 4)
    size = rate / (tl.sqrt(second * unbias2) + eps)
    result = ()
    for i in tl.static_range(4):
        value = z[i] * decay - size * direction[i]
        result += (_rounded(value, draws[i], INT16_ONE) if WHOLE else value,)
    _store(logits, result, 4)
    tl.store(moments, second)


@triton.jit
def update_full(
    logits, logit_gradient, momentum, second_moment, clip, rate, decay, beta1, beta2, unbias2, eps
):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    g = tl.load(logit_gradient + at) * tl.load(clip)
    first = beta1 * tl.load(momentum + at) + (1 - beta1) * g
    second = beta2 * tl.load(second_moment + at) + (1 - beta2) * g * g
    tl.store(momentum + at, first)
    tl.store(second_moment + at, second)
    tl.store(logits + at, tl.load(logits + at) * decay - rate * first / (tl.sqrt(second * unbias2) + eps))


@triton.jit(do_not_specialize=["last"])
def update_weights(
    weights, gradient, momentum, second_moment, rates, tiles, clip, last, rate, beta1, beta2, unbias2, eps
):
    row, groups, places = tiles + tl.program_id(0) * 4, tl.arange(0, TILE)[:, None], tl.arange(0, 4)[None, :]
    group, length = tl.load(row + 1) + groups, tl.load(row + 3)
    entry = tl.minimum(tl.load(row) + group // tl.load(row + 2) * length + group % length, last)
    at = tl.program_id(0).to(tl.int64) * (TILE * 4) + groups * 4 + places
    w, size = tl.load(weights + at), rate * tl.load(rates + entry * 4 + places)
    g = tl.load(gradient + at).to(tl.float32) * tl.load(clip)
    first = beta1 * tl.load(momentum + at).to(tl.float32) + (1 - beta1) * g
    second = beta2 * tl.load(second_moment + at).to(tl.float32) + (1 - beta2) * g * g
    tl.store(momentum + at, first)
    tl.store(second_moment + at, second)
    tl.store(weights + at, w - size * first / (tl.sqrt(second * unbias2) + eps))
