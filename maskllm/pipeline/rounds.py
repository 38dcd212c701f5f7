"""`--max-hours`: extending a run, round by round, until its validation split says that it is good enough.

The mask hardens only at the end of a round, so only whole rounds are judged. The test split is left alone.
"""

import logging
from dataclasses import replace
from operator import gt

from maskllm.config.settled import Settled
from maskllm.evaluation.paired import lower_bound, projected_low
from maskllm.pipeline import scoring
from maskllm.pipeline.folder import State, Training
from maskllm.pipeline.inputs import RunInputs
from maskllm.pipeline.results import Results
from maskllm.pipeline.validating import on_validation
from maskllm.report.decision import PASS, Decision

log = logging.getLogger(__name__)

LEAST_GROWTH = 1.25  # a shorter extension is over before the mask is hard again


def is_good_enough(inputs: RunInputs, source: Results) -> bool:
    """Whether validation would pass, or lacks nothing that more learning could give."""
    comparison = scoring.compare(*on_validation(inputs), source)[0]
    decision = comparison.decide(taught=False)
    log.info("On the validation split: %s", decision.reasons[0])
    tests = len(inputs.splits.examples("test")[: inputs.run.config.max_prompts])
    if futile := lacks_only_examples(decision, tests):
        log.info(
            "On %s test examples, not even the dense model would pass, so no round follows.", f"{tests:,}"
        )
    return futile or would_pass(decision, tests)


def would_pass(decision: Decision, tests: int) -> bool:
    """Whether the same differences would pass on the test split, whose intervals are narrower."""
    if decision.outcome == PASS or decision.metric == "perplexity":
        return decision.outcome == PASS
    return all(projected_low(x, max(tests, x.examples)) > -decision.margin for x in decision.checks)


def lacks_only_examples(decision: Decision, tests: int) -> bool:
    """The loss is within the margin, but even the dense model's own answers would be too few to prove it."""
    if decision.metric == "perplexity" or 100 * lower_bound(0, 0, max(tests, 1)) > -decision.margin:
        return False
    return all((check.difference or 0) > -decision.margin for check in decision.checks)


def with_better_round(state: State) -> State:
    """The round before stays the result, unless this one beats it by some measure.

    Learning cannot see to that: by blocks, and while loops are unlearned, the end need only beat the prior.
    """
    now, before = state.training, state.round_before
    if not (now and before and before.standing) or any(map(gt, now.standing, before.standing)):
        return state
    result = {name: vars(before)[name] for name in ("best_step", "standing", "weights_changed")}
    result["notes"] = [*before.notes, "The last round did not beat the one before, so that one is kept."]
    return replace(state, training=replace(now, **result), gave_way=True)


def still_gains(steps: int, training: Training, gave_way: bool) -> bool:
    """Whether the later half of the steps gave the result."""
    return not gave_way and 2 * training.best_step > steps


def next_steps(config: Settled, training: Training, spent: float, overhead: float) -> int:
    """Twice the steps, or as many as the hours allow; 0 if that is too few.

    `overhead` is a round's seconds besides learning. The next round needs them, and so does the decision.
    """
    left = 3600 * (config.max_hours or 0) - spent - 2 * overhead
    steps = min(2 * config.steps, int(config.steps * (1 + left / max(training.seconds, 1e-9))))
    return steps if steps >= LEAST_GROWTH * config.steps else 0


def advice(gains: bool) -> str:
    """For a run that ends short of its margin."""
    if gains:
        remedy = "Late steps still gained, so more --max-hours would most likely help"
    else:
        remedy = "More steps no longer helped. Try more --data, or leave layers dense with --sparsity 0.4"
    return f"The validation split did not meet the margin. {remedy}."
