"""Checking what a model writes. Perplexity cannot see a model that loops or never stops."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from maskllm.evaluation.figures import Figures
from maskllm.evaluation.grading import Grader
from maskllm.evaluation.pairs import Pair
from maskllm.inference.checks import json_value, loops, repetition, valid_calls
from maskllm.inference.replies import Prompt, Reply

SHOWN_CHARACTERS = 600  # of a prompt's end
_FAULTS = {  # of a reply that misses a gate
    "no_loop": "loops",
    "stop_rate": "does not stop",
    "not_empty": "empty",
    "valid_json": "no valid JSON",
    "valid_tool_calls": "no valid tool call",
}


def gates_of(prompt: Prompt, reply: Reply, dense: Reply | None) -> dict[str, bool]:
    """Whether the reply meets each gate that applies to it."""
    found = {"no_loop": not loops(reply)}
    if prompt.has_end:
        found |= {"stop_rate": reply.stopped, "not_empty": bool(reply.text.strip() or reply.calls)}
    if dense and valid_calls(dense, prompt.tools):
        found["valid_tool_calls"] = bool(valid_calls(reply, prompt.tools))
    elif dense and json_value(dense.text) is not None:
        found["valid_json"] = json_value(reply.text) is not None
    return found


def add_reply_figures(
    figures: Figures,
    grader: Grader,
    prompts: Sequence[Prompt],
    replies: Sequence[Reply],
    dense: Sequence[Reply],
) -> None:
    """A figure that applies to no prompt is left out, and so is a request that failed."""
    columns: dict[str, list[float]] = defaultdict(list)
    lengths, both = [], []
    for prompt, reply, other in zip_longest(prompts, replies, dense):
        if reply.error:
            continue
        other = None if other is None or other.error else other
        gates = gates_of(prompt, reply, other)
        gates.pop("not_empty", None)
        found = {"loop_rate": not gates.pop("no_loop"), **gates, grader.metric: grader.score(prompt, reply)}
        found["same_answer"] = other and (reply is other or grader.same(reply, other))
        found["unreadable"] = reply.unreadable
        for name, value in found.items():
            columns[name] += [] if value is None else [value]
        lengths.append(reply.length)
        both += [(reply.length or 1, other.length or 1)] if other else []
    if not any(columns["unreadable"]):
        del columns["unreadable"]
    for name, values in columns.items():
        if values and name == "score":
            figures.add_mean(name, values, [1] * len(values))
        elif values:
            figures.add_share(name, fmean(values), len(values))
    if lengths:
        figures.add_mean("reply_length", lengths, [1] * len(lengths))
    if both:
        figures.add_mean("length_ratio", *zip(*both, strict=True))
    if failed := len(replies) - len(lengths):
        figures.add("failed_requests", failed)


def side_by_side(pairs: Sequence[Pair], with_dense: bool = True) -> list[dict[str, Any]]:
    """Each prompt with both replies and their faults. First come the faults that the dense reply lacks."""
    ranked = []
    for each in pairs:
        prompt, reply, other = each.prompt, each.sparse, each.dense if with_dense else None
        theirs, ours = each.wrong_answers()
        faults = _faults(prompt, reply, other, ours)
        dense_faults = _faults(prompt, other, other, theirs) if other else []
        new = [fault for fault in faults if fault not in dense_faults]
        excess = repetition(reply.pieces) - (repetition(other.pieces) if other else 0)
        text = prompt.text if len(prompt.text) <= SHOWN_CHARACTERS else f"…{prompt.text[-SHOWN_CHARACTERS:]}"
        pair = {"prompt": text, "reply": reply.shown, "faults": faults}
        pair |= {"dense_reply": other.shown, "dense_faults": dense_faults} if other else {}
        pair |= {"expected": prompt.answer} if prompt.answer else {}
        ranked.append(((len(new), len(faults), excess), pair))
    return [pair for _, pair in sorted(ranked, key=lambda item: item[0], reverse=True)]


def _faults(prompt: Prompt, reply: Reply, dense: Reply | None, wrong: str) -> list[str]:
    if reply.error:
        return [f"the request failed: {reply.error}"]
    missed = [_FAULTS[name] for name, met in gates_of(prompt, reply, dense).items() if not met]
    return [*missed, wrong] if wrong else missed
