from functools import cache

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from maskllm.config.decision import examples_needed
from maskllm.evaluation.paired import lower_bound, paired_check


def check(losses, wins, examples, margin=1):
    scores = [(1, 0)] * losses + [(0, 1)] * wins + [(1, 1)] * (examples - losses - wins)
    return paired_check("exact_match", scores, examples, margin)


def share_that_passes(examples, losing, winning, margin):
    @cache
    def passes(losses, wins):
        return lower_bound((wins - losses) / examples, (wins + losses) / examples, examples) > -margin

    drawn = np.random.default_rng(0).multinomial(examples, [losing, winning, 1 - losing - winning], 40_000)
    return np.mean([passes(losses, wins) for losses, wins, _ in drawn.tolist()])


@pytest.mark.parametrize("examples", [100, 1000, 5000])
@pytest.mark.parametrize("margin", [0.01, 0.05])
def test_a_model_that_loses_just_the_margin_passes_at_most_5_times_in_100(examples, margin):
    for winning in (0, 0.005, 0.03):
        assert share_that_passes(examples, winning + margin, winning, margin) <= 0.05


def test_an_equal_model_passes_about_four_times_in_five_on_the_examples_that_a_run_holds_out():
    assert share_that_passes(examples_needed(1), 0.025, 0.025, 0.01) == pytest.approx(0.8, abs=0.03)


def test_graded_scores_with_rare_large_losses_pass_at_most_5_times_in_100():
    random = np.random.default_rng(0)
    changes = random.normal(0, 0.02, (2000, 200)) - 0.8 * (random.random((2000, 200)) < 0.0125)
    assert np.mean([lower_bound(x.mean(), (x**2).mean(), 200) > -0.01 for x in changes]) <= 0.05


@pytest.mark.parametrize(("losses", "wins", "examples"), [(30, 12, 700), (3, 9, 50), (1, 1, 2000)])
def test_the_bound_is_where_the_score_test_rejects(losses, wins, examples):
    true = check(losses, wins, examples).low / 100

    def surprise(losing):
        shares = [losing, losing + true, 1 - 2 * losing - true]
        return -np.dot([losses, wins, examples - losses - wins], np.log(shares))

    losing = minimize_scalar(surprise, bounds=(max(0, -true), (1 - true) / 2), options={"xatol": 1e-12}).x
    spread = np.sqrt(examples * (2 * losing + true - true**2))
    assert (wins - losses - 0.5 - examples * true) / spread == pytest.approx(1.6449, abs=1e-3)


def test_undecided_says_how_many_more_examples_would_settle_it():
    assert (check(0, 0, 2).outcome, check(2, 0, 2).outcome) == ("undecided", "undecided")
    enough = 2 + check(0, 0, 2).needed
    assert (check(0, 0, enough - 1).outcome, check(0, 0, enough).outcome) == ("undecided", "pass")
    assert 200 + check(10, 10, 200).needed == pytest.approx(6200, rel=0.01)  # 6.18 * 10 % / (1 %)²
    assert check(1, 0, 100).needed is None
    assert (check(25, 0, 100).outcome, check(25, 0, 100).needed) == ("fail", 0)
