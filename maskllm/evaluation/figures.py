"""From a score's windows to the figures of a table: with intervals, and for each source of a blend."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from maskllm.evaluation.passages import Task
from maskllm.evaluation.score import Score, WindowSums
from maskllm.evaluation.uncertainty import exp, mean_interval, share_interval


def text_figures(
    task: Task, score: Score, tokenizer: Any | None, dense: Sequence[WindowSums] = ()
) -> dict[str, Any]:
    """`dense` has the dense model's sums on the same windows. Bits per byte need the `tokenizer`."""
    windows, distance = score.by_window, score.kl is not None
    dense = dense if len(dense) == len(windows) else ()
    figures = _means(windows, dense, distance)
    intervals = figures["intervals"]
    if task.protocol.get("task") == "lambada":
        for name in ("accuracy", "last_token_accuracy"):
            figures[name] = getattr(score, name)
            intervals[name] = share_interval(figures[name], score.windows)
    elif tokenizer and sum(sizes := task.text_bytes(tokenizer)):
        bits = [window.loss / math.log(2) for window in windows]
        figures["bits_per_byte"] = sum(bits) / sum(sizes)
        if interval := mean_interval(bits, sizes):
            intervals["bits_per_byte"] = interval
    if task.tokens_per_word is not None:
        figures["adjusted_perplexity"] = exp(score.loss * task.tokens_per_word)
    places = defaultdict(list)
    for place, window in enumerate(windows):
        if task.samples is not None and window.tokens:
            places[task.samples.source(place)].append(place)
    if len(places) > 1:
        figures["sources"] = {
            source: _means([windows[n] for n in own], [dense[n] for n in own] if dense else (), distance)
            for source, own in places.items()
        }
    return figures


def _means(windows: Sequence[WindowSums], dense: Sequence[WindowSums], distance: bool) -> dict[str, Any]:
    counts, losses = [window.tokens for window in windows], [window.loss for window in windows]
    columns = {"perplexity": losses, "loss": losses}
    if dense:  # window by window, since a hard window is hard for both: this interval is far narrower
        columns["perplexity_ratio"] = [ours - theirs.loss for ours, theirs in zip(losses, dense, strict=True)]
    if distance:
        columns |= {"kl": [w.kl for w in windows], "agreement": [w.agreement for w in windows]}
    figures, intervals = {}, {}
    for name, totals in columns.items():
        figures[name] = _shown(name, sum(totals) / sum(counts))
        if interval := mean_interval(totals, counts):
            intervals[name] = tuple(_shown(name, end) for end in interval)
    return figures | {"tokens": int(sum(counts)), "windows": len(windows), "intervals": intervals}


def _shown(name: str, mean: float) -> float:
    if name.startswith("perplexity"):
        return exp(mean)
    return min(max(mean, 0.0), 1.0 if name == "agreement" else math.inf)
