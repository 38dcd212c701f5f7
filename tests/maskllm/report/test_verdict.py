import pytest

from maskllm.report.verdict import ServingChoice, decide

CALM = {"loop_rate": 0.1, "stop_rate": 0.9}


def choice(format, ratio, size, speed):
    facts = {"perplexity": 10 * ratio, "ratio": ratio, "bytes": size, "measured_speedups": [speed, speed]}
    return ServingChoice(format=format, method="", **facts)


@pytest.mark.parametrize(
    ("sparse", "replies", "pick", "words"),
    [
        ((1.05, 40, 2.0), CALM, "packed-fp8", "worth testing"),
        ((1.60, 40, 2.0), CALM, "fp8", "Do not ship"),  # faster, but far worse
        ((1.05, 62, 1.5), CALM, "fp8", "at least as accurate"),  # good, but no better than FP8
        ((1.12, 40, 2.0), CALM, "int4", "Dense int4 is the better buy"),
        ((0.98, 62, 1.5), CALM, "packed-fp8", "worth testing"),  # trained on this text, it beats them all
        ((1.05, 40, 2.0), CALM | {"loop_rate": 0.6}, "fp8", "60% of the sparse replies loop, against 10%"),
        ((1.05, 40, 2.0), CALM | {"stop_rate": 0.2}, "fp8", "20% of the sparse replies stop"),
    ],
)
def test_the_verdict(sparse, replies, pick, words):
    rivals = [choice("dense", 1, 100, 1), choice("fp8", 1.01, 56, 1.5), choice("int4", 1.1, 35, 1.9)]
    verdict = decide([*rivals, choice("packed-fp8", *sparse)], {"dense": CALM, "learned": replies})
    assert verdict.pick == pick
    assert words in " ".join([verdict.headline, *verdict.reasons])
