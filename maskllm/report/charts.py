"""The report's charts, as SVG that takes the page's colours, and its map of the layers."""

import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

INCHES = (3.7, 2.5)  # so small that the letters can still be read at a phone's width
MAX_POINTS = 300
BLOCK_AND_KIND = re.compile(r"(?:.*?\.)?(\d+)\.(.+?)(?:\.weight)?")
SOFT, LINE, ACCENT = "#000001", "#000002", "#000003"  # they stand in for the page's CSS variables
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], SOFT),
    **dict.fromkeys(["axes.edgecolor", "grid.color"], LINE),
    "axes.grid": True,
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "maskllm",
}


def line_chart(
    history: Sequence[Mapping[str, Any]], key: str, unit: str, scale: float = 1, over: str = "step"
) -> str | None:
    """The curve of `key` over the steps; None where no event has a finite value for it."""
    series = [(e[over], e[key]) for e in history if e.get(key) is not None and math.isfinite(e[key])]
    if not series:
        return None
    # Means of neighbouring steps, so that the page of a long run stays small.
    size = math.ceil(len(series) / MAX_POINTS)
    chunks = [series[start : start + size] for start in range(0, len(series), size)]
    steps = [fmean(step for step, _ in chunk) for chunk in chunks]
    values = [scale * fmean(value for _, value in chunk) for chunk in chunks]

    def draw(axes: Any) -> None:
        axes.plot(steps, values, color=ACCENT, marker="." if len(steps) <= 25 else "", gid="curve")
        axes.locator_params("x", integer=True, nbins=5)

    return _svg(draw, over.title(), unit)


def scatter(points: Sequence[tuple[str, float, float, bool]], across: str, up: str) -> str | None:
    """Each point is a name, x, y, and whether it is a sparse model's. None with no points."""

    def draw(axes: Any) -> None:
        for (name, x, y, sparse), marker in zip(points, "os^DvPX*", strict=False):
            axes.plot(x, y, marker, color=ACCENT if sparse else SOFT, label=name, gid=f"dot-{marker}")
        axes.figure.legend(
            loc="outside lower center",
            ncols=2,
            frameon=False,
            columnspacing=0.3,
            handletextpad=0.1,
            handlelength=1.2,
        )

    return _svg(draw, across, up, height=3.3) if points else None


def _svg(draw: Callable[[Any], None], across: str, up: str, height: float = INCHES[1]) -> str:
    from matplotlib import figure, style

    with style.context(["default", _STYLE]):
        chart = figure.Figure((INCHES[0], height), layout="constrained")
        draw(chart.add_subplot(xlabel=across, ylabel=up))
        chart.savefig(file := io.StringIO(), format="svg", transparent=True, metadata={"Date": None})
    svg = file.getvalue()
    for stand_in, name in ((SOFT, "soft"), (LINE, "line"), (ACCENT, "accent")):
        svg = svg.replace(stand_in, f"var(--{name})")
    return svg[svg.index("<svg") :]


def layer_map(moved: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """Arrange parameter names such as `model.layers.3.mlp.up_proj.weight` by kind and block."""
    rows: dict[str, dict[int, float]] = {}
    for name, share in moved.items():
        found = BLOCK_AND_KIND.fullmatch(name)
        block, kind = (int(found[1]), found[2]) if found else (0, name)
        rows.setdefault(kind, {})[block] = share
    return rows
