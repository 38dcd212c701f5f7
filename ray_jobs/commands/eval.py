"""`maskllm eval`"""

import logging
from dataclasses import asdict
from typing import Any

from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.evaluation.comparison import ModelRow
from maskllm.evaluation.for_eval import evaluate
from maskllm.evaluation.grading import as_lines
from maskllm.evaluation.tables import markdown
from maskllm.io.digest import digest
from maskllm.io.storage import Location
from maskllm.report.card import add_evaluation, card_to_update
from maskllm.report.decision import PASS
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result

log = logging.getLogger(__name__)

WORST_REPLIES = 2


def main(config: Config) -> Result:
    card = card_to_update(config.model, config.mask) if config.update_card else None
    done = dispatch(evaluate, config)
    if card:
        add_evaluation(card, markdown(done, public=True))
    results = list(map(_result, done.rows))
    faulty = [pair for pair in done.rows[0].examples if pair["faults"]]
    parts = [*map(_reply, faulty[:WORST_REPLIES]), markdown(done)]
    data = {key: value for key, value in results[0].items() if key != "replies"} | done.protocol
    data |= {"results": results, "reference": done.dense and _result(done.dense)}
    data |= {"decision": done.decision and asdict(done.decision)}
    data |= {"failures": done.failures, "warnings": done.warnings}
    if done.to_label:
        try:
            data["to_label"] = file = _write_to_label(as_lines(done.to_label), config.private_out)
            parts.append(
                f"The prompts on which the two differ are in {file}, which is private. Add the right answer "
                "to each, and give that file to --prompts beside the others."
            )
        except (OSError, UserError) as error:  # the figures are worth more than the file
            log.warning("The prompts to label were not written (%s). Give another --private-out.", error)
    if config.threshold:
        parts.append("\n".join(f"FAILED {x}." for x in done.failures) or "Every threshold is met.")
    not_passed = config.margin and done.decision and done.decision.outcome != PASS
    return Result(data, "\n\n".join(parts), exit_code=1 if done.failures or not_passed else 0)


def _write_to_label(lines: bytes, folder: str) -> str:
    """The name follows from the prompts, so a file that is there has these, and perhaps labels by now."""
    file = Location(folder) / f"to-label-{digest(lines)[:8]}.private.jsonl"
    if not file.exists():
        file.write_bytes(lines)
    return str(file)


def _result(row: ModelRow) -> dict[str, Any]:
    optional = {
        "baseline": row.candidate.baseline,
        "method": row.method,
        "dtype": row.dtype,
        "engine": row.engine,
        "sources": {name: own.to_dict() for name, own in row.sources.items()},
        "harness": row.harness.values,
        "replies": row.examples,
    }
    result: dict[str, Any] = {"model": row.candidate.model, "mask": row.candidate.mask_name or None}
    result |= {**row.figures.values, "intervals": row.figures.intervals | row.harness.intervals}
    return result | {name: value for name, value in optional.items() if value}


def _reply(pair: dict[str, Any]) -> str:
    # repr, so that a reply's control characters cannot act on the terminal.
    texts = {"prompt": pair["prompt"], "dense": pair.get("dense_reply"), "reply": pair["reply"]}
    lines = [f"  {name:6} {text[:200]!r}" for name, text in texts.items() if text is not None]
    return "\n".join([f"A faulty reply ({', '.join(pair['faults'])}):", *lines])
