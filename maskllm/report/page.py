"""report.html and the private page of examples: each one file, with no script and no outside asset."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from maskllm.io import files
from maskllm.report import charts, speeds
from maskllm.report.run import EXAMPLES, FILE_NAME, VERSION, RunReport
from maskllm.report.verdict import with_more_tokens

EXAMPLES_PAGE = "examples.private.html"
REPLY_FIGURES = {
    "loop_rate": ("Replies that loop", "{:.0%}"),
    "stop_rate": ("Replies that stop", "{:.0%}"),
    "reply_length": ("Tokens in a reply", "{:,.0f}"),
    "valid_json": ("Valid JSON", "{:.0%}"),
    "valid_tool_calls": ("Valid tool calls", "{:.0%}"),
    "exact_match": ("Exact match", "{:.0%}"),
}


def save_report(report: RunReport, folder: Path) -> None:
    """report.json is written last, so a folder that has it has the rest."""
    pages = {"report.html": render_page(report)}
    if report.replies:
        pages[EXAMPLES_PAGE] = _render("examples.html", run=report)
        files.write_json(folder / EXAMPLES, {"version": VERSION, "replies": report.replies})
    for name, page in pages.items():
        with files.atomic_file(folder / name) as temporary:
            temporary.write_text(page, encoding="utf-8", errors="replace")
    files.write_json(folder / FILE_NAME, report.to_dict())


def add_speedups(folder: Path, format: str, speedups: Mapping[int, float]) -> None:
    """Put speed-ups that were measured on a run's own model, by batch size, in place of the benchmark's."""
    report = RunReport.load(folder)
    measured = [speedups[batch] for batch in speeds.BATCHES]
    choices = [replace(x, measured_speedups=measured) if x.format == format else x for x in report.choices]
    save_report(replace(report, choices=choices), folder)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, short=_short, clock=tqdm.format_interval)
    return environment.get_template(template).render(examples_page=EXAMPLES_PAGE, **values)


def render_page(report: RunReport) -> str:
    training = [event for event in report.history if event["step"] > 0]  # step 0 only validates the prior
    return _render(
        "page.html",
        run=report,
        verdict=report.verdict,
        learning=_learning(report),
        plots=_plots(report),
        speeds=speeds,
        reply_figures=REPLY_FIGURES,
        forecasts=_forecasts(report),
        bars=_bars(report),
        curves={
            "Training loss": charts.line_chart(training, "loss", "Nats a token"),
            "Validation loss": charts.line_chart(report.history, "validation_loss", "Nats a token"),
            "Patterns changed from the prior": charts.line_chart(training, "changed", "% of groups", 100),
        },
        layers=charts.layer_map(report.moved),
    )


def _plots(report: RunReport) -> dict[str, str]:
    """Perplexity against size, and against speed."""
    if not (shown := [choice for choice in report.choices if choice.perplexity < 1e9]):
        return {}
    size = [(x.label, 100 * x.bytes / report.choices[0].bytes, x.perplexity, x.is_sparse) for x in shown]
    speed = [(x.label + x.mark, x.speedups[-1], x.perplexity, x.is_sparse) for x in shown if x.speedups]
    return {
        "Size: best at the bottom left": charts.scatter(size, "Weights, % of dense", "Perplexity"),
        "Speed: best at the bottom right": charts.scatter(
            speed, f"Speed at batch {speeds.BATCHES[-1]}, times dense", "Perplexity"
        ),
    }


def _forecasts(report: RunReport) -> dict[int, float]:
    dense, learned = report.perplexity["dense"], report.perplexity["learned"]
    if not (report.best_step and dense < learned < math.inf):
        return {}
    return {times: with_more_tokens(dense, learned, times) for times in (1, 4, 16)}


def _learning(report: RunReport) -> str:
    dense, prior, learned = (report.perplexity[key] for key in ("dense", "prior", "learned"))
    subject = "The model with trained weights" if report.weights_changed else "The learned mask"
    if report.best_step == 0:
        return "Learning did not improve on the prior (the starting mask), so the prior was kept."
    if not learned < prior:
        return f"{subject} beat its prior on the validation split, but not on the test split."
    if learned <= dense:
        return f"{subject} beats its prior, and on this data it is no worse than the dense model."
    verdict = (
        f"{subject} lowers perplexity from the prior's {prior:,.2f} to {learned:,.2f}. "
        f"That is {learned / dense - 1:.0%} above the dense model's."
    )
    if report.perplexity.get("sparsegpt_update", math.inf) < learned:
        verdict += " SparseGPT, which also changes the kept weights, does better than this run."
    return verdict


def _bars(report: RunReport) -> list[tuple[str, float, float]]:
    """(label, perplexity, length of its bar in percent)."""
    rows = report.quality()
    longest = max((value for _, value in rows if math.isfinite(value)), default=1.0)
    return [(label, value, 100 * value / longest if math.isfinite(value) else 100) for label, value in rows]


def _short(number: float, unit: str = "") -> str:
    prefixes = ("", "k", "M", "G" if unit else "B", "T")
    index = min(int(math.log10(max(number, 1))) // 3, len(prefixes) - 1)
    return f"{round(number / 1000**index, 1):g} {prefixes[index]}{unit}".strip()
