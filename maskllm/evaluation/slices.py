"""Where the sparse model broke: the scores by label, JSON field, tool, source and prompt length."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from maskllm.evaluation.grading import label_of
from maskllm.evaluation.pairs import Pair
from maskllm.inference.checks import json_value
from maskllm.report.decision import Slice

KINDS = ("label", "JSON field", "tool", "source", "prompt length")
SHOWN = 8  # of each kind, the worst first
# The report is shared. So it names only what reads as a class or a key, and what several conversations have.
_NAME = re.compile(r"(?!.*\d{4})(?=.{1,40}\Z)[\w/-]+(?:[ .][\w/-]+){0,2}")
_FEWEST_CONVERSATIONS = 5
OTHERS = "(others)"


def slices_of(pairs: Sequence[Pair]) -> list[Slice]:
    from scipy.stats import binom

    members = defaultdict(list)
    for pair in pairs:
        for kind, name, scores in _memberships(pair):
            members[kind, name].append((pair.conversation, scores))
    groups: dict[tuple[str, str], list[tuple[object, tuple[float, float]]]] = defaultdict(list)
    for (kind, name), own in members.items():
        common = len({conversation for conversation, _ in own}) >= _FEWEST_CONVERSATIONS
        named = kind in ("source", "prompt length") or (common and _NAME.fullmatch(name))
        groups[kind, name if named else OTHERS] += own
    chances = {}
    for key, own in groups.items():  # the sign test, which for right and wrong is McNemar's
        changes = [sparse - dense for dense, sparse in dict(own).values() if sparse != dense]
        chances[key] = binom.cdf(sum(change > 0 for change in changes), len(changes), 0.5)
    found, harmed = defaultdict(list), True
    for rank, (kind, name) in enumerate(sorted(chances, key=chances.__getitem__)):
        harmed = harmed and bool(chances[kind, name] * (len(chances) - rank) <= 0.05)  # Holm's correction
        own = groups[kind, name]
        dense, sparse = (100 * fmean(scores[side] for _, scores in own) for side in (0, 1))
        found[kind].append(
            Slice(kind=kind, name=name, examples=len(dict(own)), dense=dense, sparse=sparse, harmed=harmed)
        )
    return [each for kind in KINDS if len(found[kind]) > 1 for each in found[kind][:SHOWN]]


def _memberships(pair: Pair) -> Iterator[tuple[str, str, tuple[float, float]]]:
    size, unit = (
        (len(pair.prompt.ids), "tokens") if pair.prompt.ids else (len(pair.prompt.text.split()), "words")
    )
    shortest = 2 ** max(size, 1).bit_length() // 2
    yield "prompt length", f"{shortest:,} to {2 * shortest - 1:,} {unit}", pair.scores
    yield "source", pair.prompt.source, pair.scores
    expected = pair.dense if pair.metric == "same_answer" else label_of(pair.prompt)
    if expected is None or pair.metric == "model_judged":
        return
    if expected.calls:
        yield from (("tool", name, pair.scores) for name in {call.name for call in expected.calls})
    elif isinstance(fields := json_value(expected.text), dict):
        values = [json_value(reply.text) for reply in (pair.dense, pair.sparse)]
        for name, value in fields.items():
            dense, sparse = (isinstance(x, dict) and name in x and x[name] == value for x in values)
            yield "JSON field", name, (dense, sparse)
    else:
        yield "label", expected.text.strip(), pair.scores
