"""95 % confidence intervals: how far a figure would move on another sample of the same data."""

import math
from collections.abc import Sequence

Interval = tuple[float, float]

Z = 1.96
FEW_TOKENS, FEW_WINDOWS, FEW_PROMPTS = 20_000, 8, 30


def mean_interval(totals: Sequence[float], counts: Sequence[float]) -> Interval | None:
    """Of sum(totals) / sum(counts). Each pair is one window, since a window's tokens are not independent."""
    pairs = [(total, count) for total, count in zip(totals, counts, strict=True) if count]
    if (freedom := len(pairs) - 1) < 1:
        return None
    mean = sum(total for total, _ in pairs) / sum(counts)
    squares = sum((total - mean * count) ** 2 for total, count in pairs)
    from scipy.special import stdtrit

    t = float(stdtrit(freedom, 0.975))
    margin = t * math.sqrt(squares * len(pairs) / freedom) / sum(counts)
    return mean - margin, mean + margin


def share_interval(share: float, count: int) -> Interval:
    """Wilson's interval, which stays honest at 0 % and 100 %."""
    from scipy.stats import binomtest

    low, high = binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


def exp(loss: float) -> float:
    """A loss as a perplexity, capped where a float would overflow."""
    return math.exp(min(loss, 700))


def small_test_warning(counts: Sequence[float]) -> str | None:
    """`counts` are the scored tokens of each window."""
    tokens, windows = int(sum(counts)), len(counts)
    if tokens >= FEW_TOKENS and windows >= FEW_WINDOWS:
        return None
    return (
        f"The test set is tiny ({tokens:,} tokens in {windows:,} windows), so small differences are noise. "
        f"Use at least {FEW_TOKENS:,} tokens in {FEW_WINDOWS} windows before you decide."
    )
