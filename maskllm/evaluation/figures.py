"""Figures with their intervals, and those that a score's windows give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from maskllm.evaluation.passages import Task
from maskllm.evaluation.score import Score, WindowSums
from maskllm.evaluation.uncertainty import Interval, exp, mean_interval, share_interval


@dataclass
class Figures:
    values: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)

    def add(self, name: str, value: float, interval: Interval | None = None) -> None:
        self.values[name] = value
        if interval:
            self.intervals[name] = interval

    def add_share(self, name: str, share: float, count: int) -> None:
        self.add(name, share, share_interval(share, count))

    def add_mean(self, name: str, totals: Sequence[float], counts: Sequence[float]) -> None:
        interval = mean_interval(totals, counts)
        ends = interval and (_shown(name, interval[0]), _shown(name, interval[1]))
        self.add(name, _shown(name, sum(totals) / sum(counts)), ends)

    def to_dict(self) -> dict[str, Any]:
        return {**self.values, "intervals": self.intervals}


def text_figures(task: Task, score: Score, tokenizer: Any | None, dense: Sequence[WindowSums]) -> Figures:
    """`dense` has the dense model's sums on the same windows. Bits per byte need the `tokenizer`."""
    figures = window_means(score.by_window, dense, score.kl is not None)
    if task.protocol.get("task") == "lambada":
        for name in ("accuracy", "last_token_accuracy"):
            figures.add_share(name, getattr(score, name), score.windows)
    elif tokenizer and sum(sizes := task.text_bytes(tokenizer)):
        figures.add_mean("bits_per_byte", [window.loss / math.log(2) for window in score.by_window], sizes)
    if task.tokens_per_word is not None:
        figures.add("adjusted_perplexity", exp(score.loss * task.tokens_per_word))
    return figures


def window_means(windows: Sequence[WindowSums], dense: Sequence[WindowSums], distance: bool) -> Figures:
    counts, losses = [window.tokens for window in windows], [window.loss for window in windows]
    columns = {"perplexity": losses, "loss": losses}
    if dense:  # window by window, since a hard window is hard for both: this interval is far narrower
        columns["perplexity_ratio"] = [ours - theirs.loss for ours, theirs in zip(losses, dense, strict=True)]
    if distance:
        columns |= {"kl": [w.kl for w in windows], "agreement": [w.agreement for w in windows]}
    figures = Figures({"tokens": int(sum(counts)), "windows": len(windows)})
    for name, totals in columns.items():
        figures.add_mean(name, totals, counts)
    return figures


def _shown(name: str, mean: float) -> float:
    if name.startswith("perplexity"):
        return exp(mean)
    return min(max(mean, 0.0), 1.0 if name == "agreement" else math.inf)
