"""Whether a run's sparse model is worth shipping, when the dense model could simply be quantised."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from maskllm.report import speeds

BASELINES = {"fp8": "Dense FP8", "int4": "Dense int4"}
MOST_LOSS = 1.15  # times the dense perplexity; beyond it, no speed makes a model the better buy
LEAST_EDGE = 1.1  # in speed or size, for which a model may cost more perplexity than a baseline
MOST_NEW_FAULTS = 0.2  # of the replies, beyond the dense model's share
# What is left of log(perplexity / dense) after four times the tokens: SmolLM2-135M, from 4M to 65M.
LEFT_AFTER_FOURFOLD = 0.76
_GOOD_REPLIES = {
    "stop_rate": "stop",
    "valid_json": "are valid JSON",
    "valid_tool_calls": "are valid tool calls",
}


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
        return self.measured_speedups or speeds.speedups("dense" if self.format == "hf" else self.format)


class Verdict(NamedTuple):
    headline: str
    reasons: list[str]
    pick: str  # the format that it recommends


def decide(choices: Sequence[ServingChoice], replies: Mapping[str, Mapping[str, float]]) -> Verdict | None:
    """`replies` has the reply figures of `dense` and `learned`. With no baseline there is no verdict."""
    baselines = [each for each in choices if each.format in BASELINES]
    sparse = [each for each in choices if each.is_sparse]
    if not baselines or not sparse:
        return None
    rival, best = (min(group, key=lambda each: each.perplexity) for group in (baselines, sparse))
    affordable = [each for each in sparse if each.ratio <= MOST_LOSS]
    unbeaten = [each for each in affordable if not any(_beats(other, each) for other in baselines)]
    faults = _reply_faults(replies.get("dense", {}), replies.get("learned", {}))
    if unbeaten and not faults:
        best = max(unbeaten, key=lambda each: (each.speedups[-1:] or [0])[0])
        advice = "Test it on your own task with maskllm eval, and time it with maskllm bench."
        return Verdict(
            f"The sparse model is worth testing, as {best.format}.",
            [*_facts(best, rival), advice],
            best.format,
        )
    if affordable and not unbeaten:
        rival = next(other for other in baselines if _beats(other, best))
        faults.append(f"{rival.label} is at least as accurate, and about as fast and as small or better.")
    facts = [*faults, *_facts(best, rival)]
    if rival.ratio > MOST_LOSS:
        return Verdict("Keep the dense model: every smaller form loses too much.", facts, "dense")
    start = "Do not ship the sparse model. " if not affordable or unbeaten else ""
    return Verdict(f"{start}{rival.label} is the better buy.", facts, rival.format)


def with_more_tokens(dense: float, learned: float, times: float) -> float:
    """A rough forecast of the perplexity after `times` as many tokens, none of them repeated."""
    return float(dense * (learned / dense) ** (LEFT_AFTER_FOURFOLD ** math.log(times, 4)))


def _beats(baseline: ServingChoice, sparse: ServingChoice) -> bool:
    edges = [ours / theirs for ours, theirs in zip(sparse.speedups, baseline.speedups, strict=False)]
    return (
        baseline.perplexity <= sparse.perplexity and max([baseline.bytes / sparse.bytes, *edges]) < LEAST_EDGE
    )


def _facts(sparse: ServingChoice, rival: ServingChoice) -> list[str]:
    def costs(each: ServingChoice) -> str:
        where = "" if each.measured_speedups else " in our benchmark"
        speed = f", and decodes {each.speedups[-1]:.2f} times as fast{where}" if each.speedups else ""
        return f"changes perplexity by {each.ratio - 1:+,.1%}{speed}"

    return [
        f"Against the dense model, the sparse one ({sparse.format}) {costs(sparse)}.",
        f"{rival.label} {costs(rival)}.",
    ]


def _reply_faults(dense: Mapping[str, float], sparse: Mapping[str, float]) -> list[str]:
    faults = []
    for name, verb in ({"loop_rate": "loop"} | _GOOD_REPLIES).items():
        worse = (sparse.get(name, 0) - dense.get(name, 0)) * (-1 if name in _GOOD_REPLIES else 1)
        if worse > MOST_NEW_FAULTS:
            faults.append(
                f"{sparse[name]:.0%} of the sparse replies {verb}, against {dense[name]:.0%} for dense."
            )
    return faults
