"""report.html and the private page of examples: each one file, with no script and no outside asset."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from maskllm.errors import UserError
from maskllm.io import lease
from maskllm.io.storage import Location
from maskllm.report import charts, speeds
from maskllm.report.decision import CHECK_COLUMNS
from maskllm.report.run import EXAMPLES, FILE_NAME, VERSION, RunReport
from maskllm.report.sharing import without_folders
from maskllm.report.verdict import with_more_tokens

EXAMPLES_PAGE = "examples.private.html"


def save_report(report: RunReport, folder: Path | Location) -> None:
    """report.json is written last, so a folder that has it has the rest."""
    texts = {"report.html": _page(report)}
    if report.replies:
        texts[EXAMPLES_PAGE] = _render("examples.html", run=report)
        texts[EXAMPLES] = json.dumps({"version": VERSION, "replies": report.replies}, indent=1)
    texts[FILE_NAME] = json.dumps(report.to_dict(), indent=2) + "\n"
    for name, text in texts.items():
        (Location(folder) / name).write_bytes(text.encode(errors="replace"))


def report_to_update(run: str, format: str) -> RunReport:
    """The report that `bench --update-report` will write to. It is checked before anything is timed."""
    if not (file := Location(run) / FILE_NAME).exists():
        raise UserError(f"--update-report {run} has no {FILE_NAME}. Give the folder of a finished run.")
    report = RunReport.load(file.fetch().parent)
    if format not in (formats := [choice.format for choice in report.choices if choice.is_sparse]):
        raise UserError(
            f"The report of {run} has no row for {format}. It has: {', '.join(formats) or 'none'}."
        )
    return report


def add_speedups(run: str, format: str, speedups: Mapping[int, float], against: str, on: str) -> None:
    """Put speed-ups into a run's report that were measured, by batch size, `on` what its words say."""
    with lease.writing(Location(run)):
        report, measured = report_to_update(run, format), [speedups[batch] for batch in speeds.BATCHES]
        timed = partial(replace, measured_speedups=measured, measured_against=against, measured_on=on)
        choices = [timed(x) if x.format == format else x for x in report.choices]
        save_report(replace(report, choices=choices), Location(run))


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=partial(without_folders, known=values["run"].folders) if template == "page.html" else None,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, short=_short, clock=tqdm.format_interval)
    environment.tests.update(finite=math.isfinite)
    return environment.get_template(template).render(examples_page=EXAMPLES_PAGE, **values)


def _page(report: RunReport) -> str:
    return _render(
        "page.html",
        run=report,
        verdict=report.verdict,
        plots=_plots(report),
        speeds=speeds,
        check_columns=CHECK_COLUMNS,
        with_more_tokens=with_more_tokens,
        curves=_curves(report),
        layers=charts.layer_map(report.moved),
    )


def _curves(report: RunReport) -> dict[str, str | None]:
    training = [event for event in report.history if event["step"] > 0]  # step 0 only validates the prior
    chart = partial(charts.line_chart, training, over="block" if report.by_blocks else "step")
    changed = {"Patterns changed from the prior": chart("changed", "% of groups", 100)}
    if report.by_blocks:
        return {
            "Error of each block's output, on validation": chart("error", "Relative squared error"),
            "Choices of experts that differ from dense": chart("rerouted", "% of choices", 100),
        } | changed
    return {
        "Training loss": chart("loss", "Nats a token"),
        "Validation loss": charts.line_chart(report.history, "validation_loss", "Nats a token"),
    } | changed


def _plots(report: RunReport) -> dict[str, str | None]:
    """Perplexity against size, and against speed."""
    shown = [choice for choice in report.choices if choice.perplexity < 1e9]
    size = [(x.label, 100 * x.bytes / report.choices[0].bytes, x.perplexity, x.is_sparse) for x in shown]
    speed = [(x.label + x.mark, x.speedups[-1], x.perplexity, x.is_sparse) for x in shown if x.speedups]
    across = f"Speed at batch {speeds.BATCHES[-1]}, times dense FP8"
    return {
        "Size: best at the bottom left": charts.scatter(size, "Weights, % of dense", "Perplexity"),
        "Speed: best at the bottom right": charts.scatter(speed, across, "Perplexity"),
    }


def _short(number: float, unit: str = "") -> str:
    prefixes = ("", "k", "M", "G" if unit else "B", "T")
    index = min(int(math.log10(max(number, 1))) // 3, len(prefixes) - 1)
    return f"{round(number / 1000**index, 1):g} {prefixes[index]}{unit}".strip()
