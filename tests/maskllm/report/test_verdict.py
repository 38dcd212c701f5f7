from dataclasses import replace
from pathlib import Path

import pytest

from maskllm.report.decision import Decision
from maskllm.report.run import RunReport
from maskllm.report.verdict import ServingChoice, verdict_on

FIXTURES = Path(__file__).parents[2] / "fixtures"


def choice(format, ratio, size, speed):
    facts = {"perplexity": 10 * ratio, "ratio": ratio, "bytes": size, "estimated_speedups": [speed, speed]}
    return ServingChoice(format=format, method="", **facts)


@pytest.mark.parametrize(
    ("outcome", "sparse", "pick", "words"),
    [
        ("pass", (1.05, 30, 2.5), "packed-fp8", "packed-fp8 has 2.50 times the speed of dense FP8."),
        ("pass", (1.05, 30, 1.04), "packed-fp8", "1.04 times the speed of dense FP8, which is no real gain"),
        ("undecided", (1.05, 30, 0.9), "fp8", "which is slower"),
        ("pass", (1.60, 30, 2.5), "packed-fp8", "Pass"),  # the task decides, and not perplexity
        ("pass", (0.80, 62, 1.05), "packed-fp8", "Dense FP8 is about as fast and as small"),
        ("fail", (0.92, 30, 2.5), "fp8", "do not ship"),
        ("undecided", (0.92, 30, 2.5), "fp8", "cannot tell"),
    ],
)
def test_the_verdict_follows_the_decision(outcome, sparse, pick, words):
    rivals = [choice("dense", 1, 100, 0.7), choice("fp8", 1.01, 56, 1), choice("int4", 1.1, 35, 0.9)]
    decision = Decision(metric="exact_match", outcome=outcome, margin=1)
    verdict = verdict_on(decision, "packed-fp8", [*rivals, choice("packed-fp8", *sparse)], "a load")
    assert verdict.pick == pick
    assert words in " ".join([verdict.headline, *verdict.reasons])


def test_a_stored_report_with_a_good_perplexity_is_not_judged():
    report = RunReport.load(FIXTURES / "report-v2")
    choices = [replace(each, ratio=0.9, ratio_interval=[0.89, 0.91]) for each in report.choices]
    assert replace(report, choices=choices).verdict.headline == "Undecided: not judged on a task."


@pytest.mark.parametrize(
    ("against", "words"),
    [("fp8", "Measured for my GPU: with 64"), ("dense", "Estimated for a load: with 64")],
)
def test_only_a_timing_against_dense_fp8_replaces_the_estimate(against, words):
    timed = {"measured_speedups": [3.0, 2.0], "measured_against": against, "measured_on": "my GPU"}
    decision = Decision(metric="exact_match", outcome="pass", margin=1)
    reason = verdict_on(
        decision, "packed", [replace(choice("packed", 1, 1, 1.2), **timed)], "a load"
    ).reasons[0]
    assert reason.startswith(words) and ("2.00 times" if against == "fp8" else "1.20 times") in reason
