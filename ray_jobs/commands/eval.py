"""`maskllm eval`"""

from typing import Any

from maskllm.config import Config
from maskllm.evaluation import evaluate
from maskllm.evaluation.tables import markdown
from maskllm.report.card import add_evaluation, card_to_update
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result

WORST_REPLIES = 2


def main(config: Config) -> Result:
    card = card_to_update(config.model, config.mask) if config.update_card else None
    done = dispatch(evaluate, config)
    if card:
        add_evaluation(card, markdown(done, public=True))
    first = done.results[0]
    parts = [
        markdown(done),
        *map(_reply, [x for x in first.get("replies", ()) if x["faults"]][:WORST_REPLIES]),
    ]
    if config.threshold:
        parts.append(
            "\n".join(f"FAILED {failure}." for failure in done.failures) or "Every threshold is met."
        )
    data = {key: value for key, value in first.items() if key != "replies"} | done.protocol
    data |= {"results": done.results, "reference": done.reference}
    data |= {"failures": done.failures, "warnings": done.warnings}
    return Result(data, "\n\n".join(parts), exit_code=1 if done.failures else 0)


def _reply(pair: dict[str, Any]) -> str:
    # repr, so that a reply's control characters cannot act on the terminal.
    texts = {"prompt": pair["prompt"], "dense": pair.get("dense_reply"), "reply": pair["reply"]}
    lines = [f"  {name:6} {text[:200]!r}" for name, text in texts.items() if text is not None]
    return "\n".join([f"A faulty reply ({', '.join(pair['faults'])}):", *lines])
