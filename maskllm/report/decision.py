"""The record of a decision: whether the sparse model answers as well as the dense one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from maskllm.io.tables import table

PASS, FAIL, UNDECIDED = "pass", "fail", "undecided"
MOST_LOSS = 1.15  # times the dense perplexity; beyond it, a model that no task has judged fails
FEWEST_TOKENS = 500  # on which perplexity may fail a model
TITLES = {
    "exact_match": "Exact match",
    "score": "Score by --scorer",
    "model_judged": "Preferred, model-judged",
    "same_answer": "Same answer as dense",
    "perplexity": "Perplexity",
    "no_loop": "Does not loop",
    "stop_rate": "Ends its reply",
    "not_empty": "Is not empty",
    "valid_json": "Valid JSON",
    "valid_tool_calls": "Valid tool calls",
}
TAUGHT = (
    "The sparse model learned from your text or its labels, and the dense model did not. Any gain over "
    "dense comes from that training and not from sparsity. It can hide a loss against a dense model that is "
    "tuned alike."
)
CHECK_COLUMNS = ("Check", "Dense", "Sparse", "Difference", "Interval", "Examples", "Outcome")


@dataclass(frozen=True, kw_only=True)
class Check:
    """One paired test. Scores are in percentage points, and higher is better."""

    metric: str
    outcome: str
    dense: float | None = None  # None where the examples were scored in several ways
    sparse: float | None = None
    difference: float | None = None  # sparse less dense
    low: float | None = None  # each end is a one-sided 95 % bound
    high: float | None = None
    examples: int = 0  # repeats of a prompt and the turns of one conversation count once
    needed: int | None = 0  # more examples or labels; None where more would not help

    def cells(self) -> list[str]:
        scores = ["" if score is None else f"{score:.1f}" for score in (self.dense, self.sparse)]
        change = [f"{self.difference:+.2f}", f"{self.low:+.2f} to {self.high:+.2f}"]
        return [TITLES[self.metric], *scores, *change, f"{self.examples:,}", self.outcome]


@dataclass(frozen=True, kw_only=True)
class Slice:
    kind: str  # label, JSON field, tool, source or prompt length
    name: str
    examples: int
    dense: float
    sparse: float
    harmed: bool  # by more than chance, allowing for how many slices were searched


@dataclass(frozen=True, kw_only=True)
class Decision(Check):
    """The task's check, with an `outcome` and a `needed` that take in every gate."""

    margin: float
    checks: list[Check] = field(default_factory=list)  # the task's own, if there is one, and the gates
    reasons: list[str] = field(default_factory=list)  # they quote and name nothing of the user's
    slices: list[Slice] = field(default_factory=list)
    noise_floor: float | None = None  # the same_answer of dense FP8, in points
    failed_requests: int = 0

    @property
    def headline(self) -> str:
        margin = f"{self.margin:g} point{'s' * (self.margin != 1)}"
        if self.outcome == PASS:
            judged = ", model-judged" * (self.metric == "model_judged")
            return f"Pass{judged}: the sparse model loses less than {margin} on this task."
        if self.outcome == FAIL:
            return "Fail: do not ship the sparse model."
        if self.metric == "perplexity":
            return "Undecided: not judged on a task."
        return f"Undecided: this test cannot tell whether the sparse model loses less than {margin}."

    def markdown(self) -> str:
        checks = table(CHECK_COLUMNS, [check.cells() for check in self.checks]) if self.checks else ""
        return "\n\n".join(filter(None, [checks, f"Decision: {self.headline}", " ".join(self.reasons)]))

    def for_other_weights(self, judged: str = "with other weights") -> "Decision":
        """What is left of it for an export that computes something else than the model that was judged."""
        reasons = [f"The run judged the model {judged}. `maskllm eval` judges this export."]
        reasons += [TAUGHT] * (TAUGHT in self.reasons)
        return Decision(metric="perplexity", outcome=UNDECIDED, margin=self.margin, reasons=reasons)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Decision":
        checks, slices = [Check(**x) for x in stored["checks"]], [Slice(**x) for x in stored["slices"]]
        return replace(cls(**stored), checks=checks, slices=slices)


def by_perplexity(ratio: float, interval: Sequence[float], tokens: int) -> tuple[str, str]:
    """An outcome and its reason. Perplexity can show that a model is broken, but never that it is good."""
    found = f"Perplexity changes by {ratio - 1:+,.1%} on {tokens:,} tokens"
    if interval and interval[0] > MOST_LOSS and tokens >= FEWEST_TOKENS:
        return FAIL, f"{found}, which is surely more than {MOST_LOSS - 1:.0%}."
    return UNDECIDED, f"{found}, which does not show that the answers are as good."
