"""The geometry of the report's charts and layer map; page.html draws them."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

WIDTH, HEIGHT = 260, 150  # of the plotting area, in SVG units
SCATTER_WIDTH, SCATTER_HEIGHT = 380, 170
LINE, LETTER = 12, 6.4  # the room that a dot's name takes
MAX_POINTS = 300
BLOCK_AND_KIND = re.compile(r"(?:.*?\.)?(\d+)\.(.+?)(?:\.weight)?")


class Chart(NamedTuple):
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class Dot(NamedTuple):
    x: float
    y: float
    name_y: float
    name_on_left: bool


class Scatter(NamedTuple):
    dots: dict[str, Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class LayerMap(NamedTuple):
    blocks: list[int]
    rows: dict[str, dict[int, float]]  # kind of layer -> block -> share of groups moved
    largest: float


def line_chart(history: Sequence[Mapping[str, Any]], key: str, *, percent: bool = False) -> Chart | None:
    """The curve of `key` over the steps; None where no event has a finite value for it."""
    series = [(e["step"], e[key]) for e in history if e.get(key) is not None and math.isfinite(e[key])]
    if not series:
        return None
    # Means of neighbouring steps, so that the page of a long run stays small.
    size = math.ceil(len(series) / MAX_POINTS)
    chunks = [series[start : start + size] for start in range(0, len(series), size)]
    steps = [fmean(step for step, _ in chunk) for chunk in chunks]
    values = [fmean(value for _, value in chunk) * (100 if percent else 1) for chunk in chunks]

    last_step = max(1, *(event["step"] for event in history))
    levels = _round_ticks(0 if percent else min(values), max(values))

    def x(step: float) -> float:
        return round(WIDTH * step / last_step, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    marks = [step for step in _round_ticks(0, last_step) if step <= last_step and step == int(step)]
    return Chart(
        points=[(x(step), y(value)) for step, value in zip(steps, values, strict=True)],
        x_ticks=[(x(step), f"{int(step):,}") for step in marks],
        y_ticks=[(y(level), f"{level:g}%" if percent else f"{level:g}") for level in levels],
    )


def scatter(points: Mapping[str, tuple[float, float]], x_unit: str) -> Scatter:
    """Named points, with each name moved up or down until it covers no other name or dot."""
    xs, ys = zip(*points.values(), strict=True)
    columns, levels = _round_ticks(min(xs), max(xs)), _round_ticks(min(ys), max(ys))

    def x(value: float) -> float:
        return round(SCATTER_WIDTH * (value - columns[0]) / (columns[-1] - columns[0]), 1)

    def y(value: float) -> float:
        return round(SCATTER_HEIGHT * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    taken = [(x(a) - 4, x(a) + 4, y(b)) for a, b in points.values()]  # left, right, middle
    dots = {}
    for name, (a, b) in points.items():
        width = LETTER * len(name)
        places = [
            (left, left + width, y(b) + lines * LINE)
            for lines in (0, -1, 1, -2, 2, -3, 3, -4, 4)
            for left in (x(a) + 8, x(a) - 8 - width)
            if 0 <= left <= SCATTER_WIDTH + 20 - width and -8 <= y(b) + lines * LINE <= SCATTER_HEIGHT
        ]
        place = min(
            places, key=lambda p: sum(p[0] < r and s < p[1] and abs(p[2] - m) < LINE for s, r, m in taken)
        )
        taken.append(place)
        dots[name] = Dot(x(a), y(b), place[2], place[0] < x(a))
    return Scatter(dots, [(x(n), f"{n:g}{x_unit}") for n in columns], [(y(n), f"{n:g}") for n in levels])


def _round_ticks(low: float, high: float) -> list[float]:
    """A few evenly spaced round numbers, at least two, that enclose `low` and `high`."""
    rough = max(high - low, abs(high) / 100, 0.01) / 4  # a flat curve still gets ticks that differ
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def layer_map(moved: Mapping[str, float]) -> LayerMap:
    """Arrange parameter names such as `model.layers.3.mlp.up_proj.weight` by kind and block."""
    rows: dict[str, dict[int, float]] = {}
    for name, share in moved.items():
        found = BLOCK_AND_KIND.fullmatch(name)
        block, kind = (int(found[1]), found[2]) if found else (0, name)
        rows.setdefault(kind, {})[block] = share
    blocks = sorted({block for row in rows.values() for block in row})
    return LayerMap(blocks, rows, max(moved.values(), default=0.0))
