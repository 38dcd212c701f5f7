from dataclasses import replace
from pathlib import Path

import pytest

from maskllm.report import RunReport
from maskllm.report.decision import Decision
from maskllm.report.verdict import ServingChoice, verdict_on

FIXTURES = Path(__file__).parents[2] / "fixtures"


def choice(format, ratio, size, speed):
    facts = {"perplexity": 10 * ratio, "ratio": ratio, "bytes": size, "measured_speedups": [speed, speed]}
    return ServingChoice(format=format, method="", **facts)


@pytest.mark.parametrize(
    ("outcome", "sparse", "pick", "words"),
    [
        ("pass", (1.05, 30, 2.5), "packed-fp8", "decodes 2.50 times as fast"),
        ("pass", (1.60, 30, 2.5), "packed-fp8", "Pass"),  # the task decides, and not perplexity
        ("pass", (0.80, 62, 1.5), "packed-fp8", "Dense FP8 is about as fast and as small"),
        ("fail", (0.92, 30, 2.5), "fp8", "do not ship"),
        ("undecided", (0.92, 30, 2.5), "fp8", "cannot tell"),
    ],
)
def test_the_verdict_follows_the_decision(outcome, sparse, pick, words):
    rivals = [choice("dense", 1, 100, 1), choice("fp8", 1.01, 56, 1.5), choice("int4", 1.1, 35, 1.9)]
    decision = Decision(metric="exact_match", outcome=outcome, margin=1)
    verdict = verdict_on(decision, "packed-fp8", [*rivals, choice("packed-fp8", *sparse)])
    assert verdict.pick == pick
    assert words in " ".join([verdict.headline, *verdict.reasons])


def test_a_stored_report_with_a_good_perplexity_is_not_judged():
    report = RunReport.load(FIXTURES / "report-v2")
    choices = [replace(each, ratio=0.9, ratio_interval=[0.89, 0.91]) for each in report.choices]
    assert replace(report, choices=choices).verdict.headline == "Undecided: not judged on a task."


def test_layers_that_stay_dense_take_their_share_of_the_time():
    whole = replace(choice("packed-fp8", 1, 1, 1), measured_speedups=[])
    # In the benchmark a token takes 1/212 s dense, and 1/368 s packed.
    assert replace(whole, packed_share=0.25).speedups[0] == pytest.approx(
        (1 / 212) / (0.75 / 212 + 0.25 / 368)
    )
