"""Draws charts.

matplotlib draws the marks alone, as an SVG that stretches. Every label is HTML beside it, and every colour is in the
style sheet. So one drawing serves both colour schemes and any width, and no user's name meets mathtext or a font.
"""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import numpy.typing as npt
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, BboxTransformFrom

Floats = npt.NDArray[np.floating[Any]]
Integers = npt.NDArray[np.integer[Any]]
Limits = tuple[float, float]

_SIDE = 4096
"""Of the square that is drawn on, in points. Coordinates are whole points."""
_SVG = "{http://www.w3.org/2000/svg}"
_TIME_UNITS = (("d", 86400.0), ("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))


class Tick(NamedTuple):
    percent: float
    text: str


class LegendEntry(NamedTuple):
    """An entry of a legend."""

    kind: str
    """The CSS class that colours the marks."""
    label: str

    @property
    def is_span(self) -> bool:
        return self.kind.startswith("span-")


class Lane(NamedTuple):
    label: str
    detail: str = ""
    minor: bool = False

    @property
    def pixels(self) -> int:
        return 20 if self.minor else 34


@dataclass(frozen=True, kw_only=True)
class Chart:
    svg: Markup
    description: str
    """For a reader who cannot see it."""
    x_ticks: list[Tick]
    y_ticks: list[Tick] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    """From the top down, in place of `y_ticks`."""
    cuts: list[float] = field(default_factory=list)
    """Where an attempt ends and the next begins, in percent of the width."""


@dataclass(frozen=True)
class Plot:
    """Charts that share a legend and a caption."""

    charts: list[Chart]
    legend: list[LegendEntry]
    caption: str


def draw(marks: Iterable[tuple[str, Path]], x: Limits, y: Limits) -> Markup:
    """Each path under its CSS class, the later over the earlier."""
    figure = Figure(figsize=(_SIDE / 72, _SIDE / 72), dpi=72, frameon=False)
    to_figure = BboxTransformFrom(Bbox.from_extents(x[0], y[0], x[1], y[1])) + figure.transFigure
    for kind, path in marks:
        patch = PathPatch(path, transform=to_figure, gid=f"mark {kind}", clip_on=False, path_effects=[])
        patch.set_sketch_params(0)  # A user's matplotlibrc must not make it wiggle.
        figure.add_artist(patch)
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", bbox_inches=figure.bbox_inches)
    paths = (
        Markup('<path class="{}" d="{}"/>').format(group.attrib["id"].removeprefix("mark "), _compact(element.get("d")))
        for group in ElementTree.fromstring(drawing.getvalue()).iter(f"{_SVG}g")
        if group.get("id", "").startswith("mark ")
        for element in group.iter(f"{_SVG}path")
    )
    return Markup('<svg viewBox="0 0 {0} {0}" preserveAspectRatio="none">{1}</svg>').format(_SIDE, Markup().join(paths))


def _compact(outline: str | None) -> str:
    """Whole numbers, and no `L`, which SVG implies after `M`."""
    return " ".join(re.sub(r"\.\d+|L", "", outline or "").split())


def stairs(edges: Floats, heights: Floats, base: float = 0.0) -> Path:
    """The area between `base` and `base + heights`, with a corner only where the height changes."""
    padded = np.concatenate([[0.0], heights, [0.0]])
    changes = np.flatnonzero(np.diff(padded))
    levels = np.column_stack([padded[changes], padded[changes + 1]]).ravel()
    return Path(np.column_stack([np.repeat(edges[changes], 2), base + levels]))


def box(left: float, right: float, bottom: float, top: float) -> Path:
    return Path([(left, bottom), (right, bottom), (right, top), (left, top)])


def line(x: Floats, y: Floats) -> Path:
    """Broken where `y` is NaN. A point with no neighbour is a line of no length, which a round cap makes a dot."""
    return together(
        Path(np.column_stack([x[part], y[part]]).repeat(1 + (len(part) == 1), axis=0)) for part in _stretches(y)
    )


def band(x: Floats, low: Floats, high: Floats) -> Path:
    return together(
        Path(np.column_stack([np.r_[x[part], x[part][::-1]], np.r_[low[part], high[part][::-1]]]))
        for part in _stretches(low + high)
    )


def together(paths: Iterable[Path]) -> Path:
    return Path.make_compound_path(*(path for path in paths if len(path)))


def _stretches(values: Floats) -> list[Integers]:
    known = np.flatnonzero(np.isfinite(values))
    return [part for part in np.split(known, np.flatnonzero(np.diff(known) > 1) + 1) if len(part)]


def lane_bounds(lanes: Sequence[Lane]) -> tuple[list[Limits], Limits]:
    """The bottom and top of each lane's marks, and the limits of the whole."""
    tops = -np.cumsum([0, *(lane.pixels for lane in lanes)])
    return [(float(low + 3), float(high - 3)) for high, low in pairwise(tops)], (float(tops[-1]), 0)


def ticks(limits: Limits, text: Callable[[float], str], *, most: int = 5, whole: bool = False) -> list[Tick]:
    low, high = limits
    values = MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
    placed = ((100 * (float(value) - low) / (high - low), float(value) + 0.0) for value in values)
    return [Tick(round(percent, 2), text(value)) for percent, value in placed if -1e-6 <= percent <= 100 + 1e-6]


def time_ticks(seconds: float) -> list[Tick]:
    unit, size = next((entry for entry in _TIME_UNITS if seconds >= 3 * entry[1]), _TIME_UNITS[-1])
    return ticks((0, seconds / size), lambda value: f"{value:g} {unit}" if value else "0", most=7)
