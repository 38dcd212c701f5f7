"""Judging what a model writes. Perplexity cannot see a model that loops or never stops."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from maskllm.evaluation.uncertainty import Interval, mean_interval, share_interval
from maskllm.inference.checks import json_value, loops, matches, repetition, tool_calls
from maskllm.inference.prompts import Prompt
from maskllm.inference.replies import Reply


class ReplyFigures(NamedTuple):
    values: dict[str, float]
    intervals: dict[str, Interval]


def judge(prompts: Sequence[Prompt], replies: Sequence[Reply], dense: Sequence[Reply] | None) -> ReplyFigures:
    """A figure that applies to no prompt is left out."""
    checks = [_checks(*each) for each in zip_longest(prompts, replies, dense or ())]
    values, intervals = {}, {}
    for name in ("loop_rate", "stop_rate", "valid_json", "valid_tool_calls", "exact_match"):
        if found := [each[name] for each in checks if name in each]:
            values[name] = fmean(found)
            intervals[name] = share_interval(values[name], len(found))
    lengths = [len(reply.ids) for reply in replies]
    values["reply_length"] = fmean(lengths)
    if interval := mean_interval(lengths, [1] * len(lengths)):
        intervals["reply_length"] = interval
    if dense:
        dense_lengths = [len(reply.ids) or 1 for reply in dense]
        lengths = [length or 1 for length in lengths]
        values["length_ratio"] = sum(lengths) / sum(dense_lengths)
        if interval := mean_interval(lengths, dense_lengths):
            intervals["length_ratio"] = interval
    return ReplyFigures(values, intervals)


def side_by_side(
    prompts: Sequence[Prompt], replies: Sequence[Reply], dense: Sequence[Reply] | None
) -> list[dict[str, Any]]:
    """Each prompt with both replies and their faults. First come the faults that the dense reply lacks."""
    ranked = []
    for prompt, reply, other in zip_longest(prompts, replies, dense or ()):
        faults = _faults(prompt, reply, other)
        dense_faults = _faults(prompt, other, other) if other else []
        new = [fault for fault in faults if fault not in dense_faults]
        excess = repetition(reply.ids) - (repetition(other.ids) if other else 0)
        pair = {"prompt": prompt.text, "reply": reply.text, "faults": faults}
        pair |= {"dense_reply": other.text, "dense_faults": dense_faults} if other else {}
        ranked.append(((len(new), excess), pair))
    return [pair for _, pair in sorted(ranked, key=lambda item: item[0], reverse=True)]


def _checks(prompt: Prompt, reply: Reply, dense: Reply | None) -> dict[str, bool]:
    found = {"loop_rate": loops(reply)}
    if prompt.has_end:
        found["stop_rate"] = reply.stopped
    if dense and tool_calls(dense.text, prompt.tools):
        found["valid_tool_calls"] = bool(tool_calls(reply.text, prompt.tools))
    elif dense and json_value(dense.text) is not None:
        found["valid_json"] = json_value(reply.text) is not None
    if prompt.answer is not None:
        found["exact_match"] = matches(reply.text, prompt.answer, prompt.tools)
    return found


# For each check: the outcome that is a fault, and its name.
_FAULTS = {
    ("loop_rate", True): "loops",
    ("stop_rate", False): "does not stop",
    ("valid_json", False): "no valid JSON",
    ("valid_tool_calls", False): "no valid tool call",
    ("exact_match", False): "not the expected answer",
}


def _faults(prompt: Prompt, reply: Reply, dense: Reply | None) -> list[str]:
    faults = [_FAULTS[check] for check in _checks(prompt, reply, dense).items() if check in _FAULTS]
    return faults if reply.text.strip() else ["empty", *faults]
