"""`maskllm run`, and what it shares with `maskllm learn`."""

import shlex

from maskllm.config import Config
from maskllm.report import RunReport
from maskllm.tables import table
from ray_jobs import pipeline
from ray_jobs.commands import COMMANDS, Result

_FILES = {"model": "model", "mask": "mask.safetensors", "report": "report.html"}
_WEIGHTS_CHANGED = "The kept weights were changed too, so the mask file alone does not stand for this model."


def main(config: Config) -> Result:
    return summary(pipeline.run(config, command_line("run", config), with_sparsegpt=True), config.out)


def command_line(name: str, config: Config) -> str:
    """The command with each option that is not at its default, so that it needs no config file."""
    words = ["maskllm", name]
    for key, spec in COMMANDS[name].options.items():
        value = getattr(config, key)
        if value == spec.default or key == "address":
            continue
        if isinstance(value, bool):
            words.append(spec.flag if value else spec.flag.replace("--", "--no-", 1))
        else:
            words += [spec.flag, *map(str, value if spec.many else [value])]
    return shlex.join(words)


def summary(report: RunReport, out: str) -> Result:
    out = out.rstrip("/")
    paths = {name: f"{out}/{file}" for name, file in _FILES.items()}
    pack = [
        "--model",
        paths["model"],
        "--mask",
        paths["mask"],
        "--format",
        "packed",
        "--out",
        f"{out}-packed",
    ]
    lines = [
        table(["Model", "Test perplexity"], report.quality()),
        "",
        f"Scored on {report.test_tokens:,} held-out tokens that chose nothing, in windows of "
        f"{report.seq_len:,}. Lower is better.",
        *(f"Note: {note}" for note in report.notes),
        *[_WEIGHTS_CHANGED] * report.weights_changed,
        "",
        f"The {report.pattern} model is in {paths['model']}, and the report is {paths['report']}. Next:",
        f"  maskllm serve --model {shlex.quote(paths['model'])}",
    ]
    if report.pattern == "2:4":
        lines += [
            "Zeros alone make it no faster. For speed on a GPU, pack it first:",
            f"  maskllm export {shlex.join(pack)}",
        ]
    data = {
        "perplexity": report.perplexity,
        "test_tokens": report.test_tokens,
        "steps": report.steps,
        "best_step": report.best_step,
        "weights_changed": report.weights_changed,
        "notes": report.notes,
    }
    return Result(data | paths, "\n".join(lines))
