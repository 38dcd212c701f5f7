"""Judging what a model writes. Perplexity cannot see a model that loops or never stops."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from maskllm.evaluation.figures import Figures
from maskllm.inference.checks import json_value, loops, matches, repetition, tool_calls
from maskllm.inference.prompts import Prompt
from maskllm.inference.replies import Reply


def add_reply_figures(
    figures: Figures, prompts: Sequence[Prompt], replies: Sequence[Reply], dense: Sequence[Reply]
) -> None:
    """A figure that applies to no prompt is left out."""
    checks = [_checks(*each) for each in zip_longest(prompts, replies, dense)]
    for name, _ in _FAULTS:
        if found := [each[name] for each in checks if name in each]:
            figures.add_share(name, fmean(found), len(found))
    figures.add_mean("reply_length", [len(reply.ids) for reply in replies], [1] * len(replies))
    if dense:
        figures.add_mean("length_ratio", *([len(reply.ids) or 1 for reply in x] for x in (replies, dense)))


def side_by_side(
    prompts: Sequence[Prompt], replies: Sequence[Reply], dense: Sequence[Reply]
) -> list[dict[str, Any]]:
    """Each prompt with both replies and their faults. First come the faults that the dense reply lacks."""
    ranked = []
    for prompt, reply, other in zip_longest(prompts, replies, dense):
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
