"""`maskllm eval`"""

from typing import Any

from maskllm.config import Config
from maskllm.evaluation import evaluate
from maskllm.evaluation.comparison import Comparison, ModelRow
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
    results = [_result(done.comparison, row) for row in done.rows]
    faulty = [pair for pair in results[0].get("replies", ()) if pair["faults"]]
    parts = [markdown(done), *map(_reply, faulty[:WORST_REPLIES])]
    if config.threshold:
        parts.append(
            "\n".join(f"FAILED {failure}." for failure in done.failures) or "Every threshold is met."
        )
    data = {key: value for key, value in results[0].items() if key != "replies"} | done.protocol
    dense = done.comparison.dense
    data |= {"results": results, "reference": dense and _result(done.comparison, dense)}
    data |= {"failures": done.failures, "warnings": done.warnings}
    return Result(data, "\n\n".join(parts), exit_code=1 if done.failures else 0)


def _result(comparison: Comparison, row: ModelRow) -> dict[str, Any]:
    optional = {
        "baseline": row.candidate.baseline,
        "method": row.method,
        "dtype": row.dtype,
        "sources": {name: own.to_dict() for name, own in row.sources.items()},
        "harness": row.harness.values,
        "replies": row.replies and comparison.side_by_side(row),
    }
    result = {"model": row.candidate.model, "mask": row.candidate.mask_name or None, **row.figures.values}
    result |= {"intervals": row.figures.intervals | row.harness.intervals}
    return result | {name: value for name, value in optional.items() if value}


def _reply(pair: dict[str, Any]) -> str:
    # repr, so that a reply's control characters cannot act on the terminal.
    texts = {"prompt": pair["prompt"], "dense": pair.get("dense_reply"), "reply": pair["reply"]}
    lines = [f"  {name:6} {text[:200]!r}" for name, text in texts.items() if text is not None]
    return "\n".join([f"A faulty reply ({', '.join(pair['faults'])}):", *lines])
