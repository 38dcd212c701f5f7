"""`maskllm run`, and what it shares with `maskllm learn`."""

import logging
import shlex
import sys
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

from maskllm.config import Config
from maskllm.config.export import PACKED_FORMATS
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.report.decision import CHECK_COLUMNS
from ray_jobs.commands import Result
from ray_jobs.executor import OnRay

if TYPE_CHECKING:  # it imports transformers, which must wait until the workers are starting
    from maskllm.report.run import RunReport

log = logging.getLogger(__name__)

_FILES = {"model": "model", "mask": "mask.safetensors", "report": "report.html"}
_WEIGHTS_CHANGED = "The kept weights were changed too, so the mask file alone does not stand for this model."


def main(config: Config, name: str = "run") -> Result:
    log.info("Loading the libraries, and checking the model and the text.")
    with closing(OnRay(config)) as executor:
        # The checks wait seconds for their imports, and so do the workers: both can wait together.
        slow_checks = "transformers" not in sys.modules
        if (
            slow_checks
            and executor.holds_model
            and not config.share
            and not (Location(config.out) / "report.json").exists()
        ):
            executor.start_workers()
        from maskllm.pipeline import sequence

        report = sequence.run(name, config, executor)
    return summary(report, config.out, packed=config.format in PACKED_FORMATS)


def summary(report: "RunReport", out: str, packed: bool = False) -> Result:
    out = out.rstrip("/")
    paths = {name: f"{out}/{file}" for name, file in _FILES.items()}
    paths |= {"packed": f"{out}/packed"} if packed else {}
    served = paths.get("packed", paths["model"])
    pack = f"--model {shlex.quote(paths['model'])} --format packed --out {shlex.quote(f'{out}-packed')}"
    checks = report.decision.checks if report.decision else []
    lines = [
        table(["Model", "Test perplexity"], report.quality()),
        "",
        f"Scored on {report.test_tokens:,} tokens of a test split that was never used to pick the mask, in "
        f"windows of {report.seq_len:,}. Lower is better.",
        *(f"Note: {note}" for note in report.notes),
        *[_WEIGHTS_CHANGED] * report.weights_changed,
        "",
        *([table(CHECK_COLUMNS, [check.cells() for check in checks]), ""] if checks else []),
        *([f"Verdict: {verdict.headline}", *verdict.reasons, ""] if (verdict := report.verdict) else []),
        f"The {report.pattern} model is in {served}, and the report is {paths['report']}. Next:",
        f"  maskllm serve --model {shlex.quote(served)}",
    ]
    if report.pattern == "2:4" and not packed:
        lines += [
            "Zeros alone make it no faster. For speed on a GPU, pack it first:",
            f"  maskllm export {pack}",
        ]
    data = {
        "perplexity": report.perplexity,
        "test_tokens": report.test_tokens,
        "steps": report.steps,
        "best_step": report.best_step,
        "weights_changed": report.weights_changed,
        "notes": report.notes,
        "decision": report.decision and asdict(report.decision),
        "verdict": verdict and verdict._asdict(),
    }
    return Result(data | paths, "\n".join(lines))
