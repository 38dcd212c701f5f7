"""From scored pairs of replies to a decision. Whatever makes the test blind withholds a pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from maskllm.evaluation.grading import FEW_ODD
from maskllm.evaluation.paired import paired_check
from maskllm.evaluation.pairs import Pair, request_of
from maskllm.evaluation.replies import gates_of
from maskllm.evaluation.slices import slices_of
from maskllm.inference.replies import Prompt
from maskllm.report.decision import FAIL, PASS, TITLES, UNDECIDED, Check, Decision

METRICS = ("score", "exact_match", "model_judged", "same_answer")  # the first that is used names the decision
LEAST_SCORE = 0.1  # below it, the labels more likely do not fit the replies' format
MOST_BY_PLACE = 2 / 3  # of a judge's choices
HOW_TO_JUDGE = (
    "To decide, give prompts that have labels or short answers. Longer replies need --answer, --scorer or "
    "--judge."
)


def decide(
    pairs: Sequence[Pair], margin: float, by_perplexity: tuple[str, str] | None, doubts: Sequence[str] = ()
) -> Decision:
    """`by_perplexity` is an outcome and its reason. `doubts` are the caller's reasons to withhold a pass."""
    answered, judged = [x for x in pairs if not x.failed], [x for x in pairs if x.metric]
    gates, failed = list(_gates(answered, margin)), len(pairs) - len(answered)
    if judged:
        task = _task_check(judged, margin)
        checks, reasons = [task, *gates], _about_task(task, judged, margin)
        doubts = [*doubts, *_doubts(checks, pairs, judged, margin)]
    else:
        outcome, reason = by_perplexity or (UNDECIDED, "")
        task = Check(metric="perplexity", outcome=outcome, needed=None)
        checks, reasons = gates, [reason, HOW_TO_JUDGE if outcome == UNDECIDED else ""]
    outcomes = {check.outcome for check in (task, *gates)}
    outcome = FAIL if FAIL in outcomes else UNDECIDED if doubts or UNDECIDED in outcomes else PASS
    reasons += [
        f"It fails a gate. {TITLES[x.metric]}: {x.sparse:.1f} %, against {x.dense:.1f} % for dense."
        for x in gates
        if x.outcome == FAIL
    ]
    needs = [check.needed for check in (task, *gates)]
    needed = 0 if outcome != UNDECIDED else None if doubts or None in needs else max(filter(None, needs))
    if outcome == UNDECIDED and judged and not doubts:
        needed, advice = _advice(task, checks, judged, margin, needed)
        reasons.append(advice)
    reasons += doubts if outcome == UNDECIDED else ()
    slices = slices_of(judged)
    if outcome != FAIL and (kinds := dict.fromkeys(each.kind for each in slices if each.harmed)):
        reasons.append(
            f"The average hides a loss that is beyond chance: see the scores by {', '.join(kinds)}."
        )
    if failed:
        reasons.append(f"{failed:,} of {len(pairs):,} prompts were not scored, since a request failed.")
    if judged and (left := len(answered) - len(judged)):
        reasons.append(f"{left:,} of the prompts have no answer to compare, so only the gates apply to them.")
    return Decision(
        **vars(replace(task, outcome=outcome, needed=needed)),
        margin=margin,
        checks=checks,
        reasons=list(filter(None, reasons)),
        slices=slices,
        failed_requests=failed + sum(pair.judge_failed for pair in judged),
    )


def to_label(pairs: Sequence[Pair]) -> list[Prompt]:
    """The distinct prompts whose answers differ, with nothing to say which is right."""
    return list(
        {
            request_of(pair.prompt): pair.prompt for pair in pairs if pair.unknown and not pair.judge_failed
        }.values()
    )


def _check(metric: str, pairs: Sequence[Pair], scores: Sequence[tuple[float, float]], margin: float) -> Check:
    """A repeated prompt weighs more, as it does in the traffic, but is no more evidence."""
    unknown = sum(pair.unknown for pair in pairs) if metric in METRICS else 0
    return paired_check(metric, scores, _independent(pairs), margin, unknown)


def _independent(pairs: Sequence[Pair]) -> int:
    """Kish's count of the conversations: a few long ones carry the mean, and may go right or wrong whole."""
    requests = {(pair.conversation, request_of(pair.prompt)) for pair in pairs}
    turns = Counter(conversation for conversation, _ in requests)
    return len(requests) ** 2 // sum(count**2 for count in turns.values())


def _task_check(judged: Sequence[Pair], margin: float) -> Check:
    used = [metric for metric in METRICS if any(pair.metric == metric for pair in judged)]
    check = _check(used[0], judged, [pair.scores for pair in judged], margin)
    return replace(check, dense=None, sparse=None) if used[1:] else check


def _gates(pairs: Sequence[Pair], margin: float) -> Iterator[Check]:
    """A gate is met by both replies to a prompt that it does not apply to: its margin is of all requests."""
    found = [[gates_of(x.prompt, reply, x.dense) for reply in (x.dense, x.sparse)] for x in pairs]
    for name in dict.fromkeys(name for dense, _ in found for name in dense):
        yield _check(
            name, pairs, [(dense.get(name, 1), sparse.get(name, 1)) for dense, sparse in found], margin
        )


def _about_task(task: Check, judged: Sequence[Pair], margin: float) -> list[str]:
    scores = "" if task.dense is None else f"{task.sparse:.1f} % against {task.dense:.1f} % for dense, "
    found = [
        f"{TITLES[task.metric]}: {scores}a difference of {task.difference:+.2f} points ({task.low:+.2f} to "
        f"{task.high:+.2f}) on {task.examples:,} examples. To pass, all of that must lie above -{margin:g}."
    ]
    if len(ways := Counter(pair.metric for pair in judged)) > 1:
        counts = "; ".join(f"{TITLES[name].lower()}, {count:,}" for name, count in ways.items())
        found.append(f"The prompts were scored in several ways ({counts}).")
    return found


def _advice(
    task: Check, checks: Sequence[Check], judged: Sequence[Pair], margin: float, needed: int | None
) -> tuple[int | None, str]:
    unknown = sum(pair.unknown for pair in judged)
    # Labels help if it would pass with the unknown pairs as ties, or if they alone exceed the margin.
    as_ties = [(1.0, 1.0) if pair.unknown else pair.scores for pair in judged]
    tied = paired_check(task.metric, as_ties, task.examples, margin)
    if task.outcome == UNDECIDED and (tied.outcome == PASS or 100 * unknown / len(judged) >= margin):
        count = len(to_label(judged))
        return count, (
            f"The two models answer {count:,} unlabelled prompts differently, and either may be right. "
            "Label those: the other prompts need no label."
        )
    titles = ", ".join(TITLES[check.metric].lower() for check in checks if check.outcome == UNDECIDED)
    if needed is None:
        return (
            None,
            f"The loss found lies at the margin, so settling it may take very many examples ({titles}).",
        )
    return needed, f"About {needed:,} more examples should settle it ({titles})."


def _doubts(
    checks: Sequence[Check], pairs: Sequence[Pair], judged: Sequence[Pair], margin: float
) -> Iterator[str]:
    sources, requests = {x.prompt.source for x in judged}, [x for x in pairs if x.prompt.has_end]
    left = sum(x.prompt.source in sources and not x.metric and not x.failed for x in requests)
    if 2 * len(judged) < len(requests) or left > FEW_ODD * (left + len(judged)):
        yield f"Too many of the prompts could not be scored for the rest to stand for them. {HOW_TO_JUDGE}"
    if checks[0].outcome != PASS and (unanswered := sum(pair.judge_failed for pair in judged)):
        yield f"The judge failed, or made no choice, on {unanswered:,} prompts. Ask it again."
    lost = 100 * sum(bool(pair.sparse.error and not pair.dense.error) for pair in pairs) / len(pairs)
    if any(x.outcome == PASS and min(x.low or 0, 0) - lost <= -margin for x in checks):
        yield "The requests that only the sparse model failed could hide a loss beyond the margin."
    if 2 * sum(not pair.dense.stopped and pair.scores[0] < 1 for pair in judged) > len(judged):
        yield "Most dense replies were cut off before their answer. Raise --reply-tokens."
    by_source = defaultdict(list)
    for pair in (pair for pair in judged if pair.metric in ("score", "exact_match")):
        by_source[pair.prompt.source].append(max(pair.scores))
    if sum(len(own) for own in by_source.values() if fmean(own) < LEAST_SCORE) > len(judged) / 10:
        yield (
            f"Both models score under {100 * LEAST_SCORE:g} % on a source's labels, so it could hardly "
            "show a loss. If the answers have another form, pick them out with --answer or --scorer."
        )
    chosen = [x for x in judged if x.by_place or (x.metric == "model_judged" and x.scores[0] != x.scores[1])]
    by_place = sum(pair.by_place for pair in chosen)
    if by_place > MOST_BY_PLACE * len(chosen) and 100 * by_place / len(judged) > margin:
        yield "The judge mostly chose a reply by its place, so it cannot tell them apart. Use a stronger one."
    if 100 * sum(pair.blind for pair in judged) / len(judged) > margin:
        yield "The judge mostly found ties, and does not prefer a reply to an empty one. Use a stronger one."
