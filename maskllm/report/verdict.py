"""Whether a run's sparse model is worth shipping, when the dense model could simply be quantised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from maskllm.report import speeds
from maskllm.report.decision import MOST_LOSS, PASS, Decision

BASELINES = {"fp8": "Dense FP8", "int4": "Dense int4"}
LEAST_EDGE = 1.1  # in speed or size, for which a sparse model is worth more than a quantised one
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
    measured_speedups: list[float] = field(default_factory=list)  # on this model, at speeds.BATCHES
    packed_share: float = 1.0  # of the decoder's weights; the rest stay dense, in 16 bits

    @property
    def is_sparse(self) -> bool:
        return self.format != "dense" and self.format not in BASELINES

    @property
    def label(self) -> str:
        return f"Sparse, {self.format}" if self.is_sparse else BASELINES.get(self.format, "Dense")

    @property
    def mark(self) -> str:
        """Beside a speed that is the benchmark's, and not this model's."""
        return "†" * (self.format != "dense" and not self.measured_speedups)

    @property
    def speedups(self) -> Sequence[float]:
        # Zeros that are not packed run at the dense speed.
        wholly = speeds.speedups("dense" if self.format == "hf" else self.format)
        share = self.packed_share
        return self.measured_speedups or [1 / (share / speedup + 1 - share) for speedup in wholly]


class Verdict(NamedTuple):
    headline: str
    reasons: list[str]
    pick: str  # the format that it recommends


def verdict_on(decision: Decision, format: str, choices: Sequence[ServingChoice]) -> Verdict:
    """The decision on the sparse model in `format`, and what else could be served.

    No rival is ranked against it by perplexity, which a sparse model can gain just by learning the text.
    """
    sparse = next(each for each in choices if each.format == format)
    rivals = sorted(
        (x for x in choices if x.format in BASELINES and x.ratio <= MOST_LOSS), key=lambda x: x.ratio
    )
    reasons = list(decision.reasons)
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
    return max([rival.bytes / sparse.bytes, *edges]) < LEAST_EDGE


def _offer(choice: ServingChoice) -> str:
    where = "" if choice.measured_speedups else ", going by our benchmark"
    speed = f", and decodes {choice.speedups[-1]:.2f} times as fast{where}" if choice.speedups else ""
    return f"it changes perplexity by {choice.ratio - 1:+,.1%}{speed}."
