"""report.html: one file, with no script and no outside asset."""

import math
from importlib import resources

import jinja2
from tqdm import tqdm

from maskllm.report import charts
from maskllm.report.run import LABELS, RunReport


def render_page(report: RunReport) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(count="{:,}".format, short=_short, clock=tqdm.format_interval)
    template = resources.files("maskllm.report").joinpath("page.html").read_text(encoding="utf-8")
    training = [event for event in report.history if event["step"] > 0]  # step 0 only validates the prior
    return environment.from_string(template).render(
        run=report,
        verdict=_verdict(report),
        bars=_bars(report),
        curves={
            "Training loss": charts.line_chart(training, "loss"),
            "Validation loss of the hard mask": charts.line_chart(report.history, "validation_loss"),
            "Patterns changed from the prior": charts.line_chart(training, "changed", percent=True),
        },
        width=charts.WIDTH,
        height=charts.HEIGHT,
        layers=charts.layer_map(report.moved),
        columns={
            label: report.generations[key] for key, label in LABELS.items() if key in report.generations
        },
        prompts=list(dict.fromkeys(prompt for texts in report.generations.values() for prompt in texts)),
    )


def _verdict(report: RunReport) -> str:
    dense, prior, learned = (report.perplexity[key] for key in ("dense", "prior", "learned"))
    subject = "The model with trained weights" if report.weights_changed else "The learned mask"
    if report.best_step == 0:
        return "Learning did not improve on the prior, so the prior's mask was kept."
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
