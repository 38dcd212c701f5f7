import numpy as np
import pytest

from maskllm.evaluation.uncertainty import mean_interval, share_interval


@pytest.mark.parametrize("windows", [4, 30])
def test_the_interval_holds_the_true_mean_95_times_in_100(windows):
    random, held = np.random.default_rng(0), 0
    for _ in range(2000):
        counts = random.integers(50, 100, windows)
        low, high = mean_interval((counts * random.normal(3, 0.5, windows)).tolist(), counts.tolist())
        held += low < 3 < high
    assert held / 2000 == pytest.approx(0.95, abs=0.02)


def test_one_window_gives_no_interval():
    assert mean_interval([3.0, 0.0], [10, 0]) is None


def test_the_ends_of_a_shares_interval_are_two_standard_errors_away():
    for end in share_interval(0.2, 50):
        assert abs(end - 0.2) == pytest.approx(1.959964 * (end * (1 - end) / 50) ** 0.5)
    assert share_interval(0.0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
