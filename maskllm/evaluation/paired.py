"""The paired test: whether a sparse model is worse than the dense one by less than a margin."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import NormalDist, fmean

from maskllm.config.decision import POWER
from maskllm.report.decision import FAIL, PASS, UNDECIDED, Check

Z = NormalDist().inv_cdf(0.95)  # of a one-sided bound
MOST_EXAMPLES = 10_000_000


def paired_check(
    metric: str, scores: Sequence[tuple[float, float]], examples: int, margin: float, unknown: int = 0
) -> Check:
    """`scores` are the dense and the sparse model's, from 0 to 1, for `examples` independent examples.

    Of the pairs that are (1, 0), so many are `unknown`: they may as well be (0, 1).
    """
    differences = [sparse - dense for dense, sparse in scores]
    mean, square = fmean(differences), fmean(each**2 for each in differences)
    low = 100 * lower_bound(mean, square, examples)
    high = -100 * lower_bound(-mean - 2 * unknown / len(scores), square, examples)
    outcome = PASS if low > -margin else FAIL if high < -margin else UNDECIDED
    dense, sparse = (100 * fmean(column) for column in zip(*scores, strict=True))
    return Check(
        metric=metric,
        outcome=outcome,
        dense=dense,
        sparse=sparse,
        difference=100 * mean,
        low=low,
        high=high,
        examples=examples,
        needed=_needed(mean, square, examples, margin / 100) if outcome == UNDECIDED else 0,
    )


def lower_bound(mean: float, square: float, examples: int) -> float:
    """Tango's score bound on the mean of paired differences, whose mean square is `square`.

    Neither SciPy nor statsmodels has it. It holds where few pairs differ, or none; there a bootstrap has no
    width. Graded differences count as the wins and losses that have their mean and no less spread. Without
    the half example that corrects for continuity, it would pass up to 7 % of models that lose the margin.
    """
    from scipy.optimize import brentq

    differing = max(square, abs(mean))
    losses = (differing - mean) / 2

    def excess(true: float) -> float:
        linear, constant = (2 - mean) * true - differing, losses * true * (1 - true)
        likeliest_losses = (math.sqrt(max(linear**2 + 8 * constant, 0)) - linear) / 4
        variance = max(2 * likeliest_losses + true * (1 - true), 0) / examples
        return mean - 0.5 / examples - true - Z * math.sqrt(variance)

    return float(brentq(excess, -1, mean)) if excess(-1) > 0 else -1.0


def projected_low(check: Check, examples: int) -> float:
    """The lower end of the interval, in points, if so many examples differed at the rates of `check`."""
    mean, low, steps = (check.difference or 0) / 100, (check.low or 0) / 100, 1 << 20

    def explains(step: int) -> bool:
        return lower_bound(mean, step / steps, check.examples) <= low + 1e-9

    return 100 * lower_bound(mean, bisect_left(range(steps), True, key=explains) / steps, examples)


def _needed(mean: float, square: float, examples: int, margin: float) -> int | None:
    """More examples that would settle it four times in five, if the rates seen so far are true."""

    def settled(count: int) -> bool:
        sure = lower_bound(mean, square, count) > -margin or lower_bound(-mean, square, count) > margin
        return sure and count * (mean + margin) ** 2 >= POWER * (square - mean**2)

    counts = range(examples + 1, MOST_EXAMPLES)
    return found + 1 if (found := bisect_left(counts, True, key=settled)) < len(counts) else None
