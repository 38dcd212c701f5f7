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
    # Student's t by its series in 1 / freedom, which is within 1 % from three windows on.
    t = Z + sum(term / freedom**power for power, term in enumerate((2.372, 2.823, 2.556, 1.59), 1))
    margin = t * math.sqrt(squares * len(pairs) / freedom) / sum(counts)
    return mean - margin, mean + margin


def share_interval(share: float, count: int) -> Interval:
    """Wilson's interval, which stays honest at 0 % and 100 %."""
    spread = Z * math.sqrt(share * (1 - share) / count + (Z / count / 2) ** 2)
    low, high = ((share + Z**2 / count / 2 + side * spread) / (1 + Z**2 / count) for side in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def exp(loss: float) -> float:
    """A loss as a perplexity, capped where a float would overflow."""
    return math.exp(min(loss, 700))


def small_test_warning(tokens: int, windows: int) -> str | None:
    if tokens >= FEW_TOKENS and windows >= FEW_WINDOWS:
        return None
    return (
        f"The test set is tiny ({tokens:,} tokens in {windows:,} windows), so small differences are noise. "
        f"Use at least {FEW_TOKENS:,} tokens in {FEW_WINDOWS} windows before you decide."
    )
