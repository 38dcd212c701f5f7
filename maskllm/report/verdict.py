"""Whether a run's sparse model is worth shipping, when the dense model could simply be quantised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from maskllm.report import speeds
from maskllm.report.decision import MOST_LOSS, PASS, Decision

BASELINES = {"fp8": "Dense FP8", "int4": "Dense int4"}
# What is left of log(perplexity / dense) after four times the tokens: SmolLM2-135M, from 4M to 65M.
LEFT_AFTER_FOURFOLD = 0.76


@dataclass(frozen=True, kw_only=True)
class ServingChoice:
    """One way to serve the model: a row of the report's first table."""

    format: str  # dense, one of BASELINES, or an export format of the sparse model
    method: str
    perplexity: float
    ratio: float  # to the dense model's perplexity
    ratio_interval: list[float] = field(default_factory=list)  # 95 %; empty if there was only one window
    bytes: int  # of the weights, with 16 bits for all that is not rounded
    # Both are at speeds.BATCHES. The estimate is over dense FP8, and reports before version 4 have none.
    estimated_speedups: list[float] = field(default_factory=list)
    measured_speedups: list[float] = field(default_factory=list)
    measured_against: str = "dense"  # or fp8
    measured_on: str = "one decoding step in transformers"

    @property
    def is_sparse(self) -> bool:
        return self.format != "dense" and self.format not in BASELINES

    @property
    def label(self) -> str:
        return f"Sparse, {self.format}" if self.is_sparse else BASELINES.get(self.format, "Dense")

    @property
    def mark(self) -> str:
        """Beside an estimate. Only a timing against the same peer replaces one."""
        return "†" * (self.measured_against != "fp8" and self.format != "fp8")

    @property
    def speedups(self) -> Sequence[float]:
        return self.measured_speedups if self.measured_against == "fp8" else self.estimated_speedups


class Verdict(NamedTuple):
    headline: str
    reasons: list[str]
    pick: str  # the format that it recommends


def verdict_on(decision: Decision, format: str, choices: Sequence[ServingChoice], basis: str) -> Verdict:
    """The decision on the sparse model in `format`, and what else could be served.

    No rival is ranked against it by perplexity, which a sparse model can gain just by learning the text.
    """
    sparse = next(each for each in choices if each.format == format)
    rivals = sorted(
        (x for x in choices if x.format in BASELINES and x.ratio <= MOST_LOSS), key=lambda x: x.ratio
    )
    reasons = list(decision.reasons)
    if sparse.speedups:
        how = f"Estimated for {basis}" if sparse.mark else f"Measured for {sparse.measured_on}"
        speed = speeds.in_words(sparse.speedups[-1])
        reasons.append(f"{how}: with {speeds.BATCHES[-1]} requests at once, {format} has {speed}.")
    if decision.outcome != PASS:
        if rivals:
            reasons.append(
                f"{rivals[0].label} needs no learning: {_offer(rivals[0])} Judge it with maskllm eval."
            )
        return Verdict(decision.headline, reasons, rivals[0].format if rivals else "dense")
    reasons.append(f"It was judged as {format}: {_offer(sparse)}")
    if rival := next((each for each in rivals if _matches(each, sparse)), None):
        reasons.append(f"{rival.label} is about as fast and as small, or better: {_offer(rival)}")
    return Verdict(decision.headline, reasons, format)


def with_more_tokens(dense: float, learned: float, times: float) -> float:
    """A rough forecast of the perplexity after `times` as many tokens, none of them repeated."""
    return float(dense * (learned / dense) ** (LEFT_AFTER_FOURFOLD ** math.log(times, 4)))


def _matches(rival: ServingChoice, sparse: ServingChoice) -> bool:
    edges = [ours / theirs for ours, theirs in zip(sparse.speedups, rival.speedups, strict=False)]
    return bool(edges) and max(rival.bytes / sparse.bytes, *edges) < speeds.LEAST_GAIN


def _offer(choice: ServingChoice) -> str:
    return f"it changes perplexity by {choice.ratio - 1:+,.1%}."
