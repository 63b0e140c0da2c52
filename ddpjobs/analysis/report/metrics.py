"""Builds the charts and the table of the logged metrics."""

from dataclasses import dataclass

import numpy as np

from ddpjobs.analysis.model.metrics import Series, means_over_ranks
from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.charts import Chart
from ddpjobs.store.journal import ColumnsView

POINTS = 240
LARGEST = 1e300
"""Larger values would overflow an axis."""


@dataclass(frozen=True)
class MetricCharts:
    charts: list[Chart]
    table: list[list[str]]
    count: int
    has_bands: bool


def metrics(logged: ColumnsView, most_charts: int, most_rows: int) -> MetricCharts | None:
    """None if nothing was logged."""
    if not (found := means_over_ranks(logged)):
        return None
    curves = [series for series in found if np.count_nonzero(np.abs(series.values) < LARGEST) > 1][:most_charts]
    table = [["metric", "last", "first", "min", "max", "steps"], *map(_row, found[:most_rows])]
    return MetricCharts(list(map(_chart, curves)), table, len(found), any(len(s.steps) > POINTS for s in curves))


def _row(series: Series) -> list[str]:
    values = series.values
    figures = values[-1], values[0], np.fmin.reduce(values), np.fmax.reduce(values)
    return [series.name, *(f"{figure:.5g}" for figure in figures), f"{len(values):,}"]


def _chart(series: Series) -> Chart:
    finite = np.abs(series.values) < LARGEST
    values = np.where(finite, series.values, np.nan)
    firsts = np.unique(np.linspace(0, len(values), POINTS, endpoint=False).astype(int))
    sizes = np.diff(firsts, append=len(values))
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), firsts) / np.add.reduceat(finite.astype(int), firsts)
    lows, highs = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
    steps = np.add.reduceat(series.steps, firsts) / sizes

    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    varies = high - low > max(1e-9 * abs(high), 1e-100)
    margin = 0.06 * (high - low) if varies else abs(high) / 2 if abs(high) > 1e-100 else 1.0
    x, y = (float(series.steps[0]), float(series.steps[-1])), (low - margin, high + margin)
    marks = [("band", charts.band(steps, lows, highs))] if sizes.max() > 1 else []
    digits = int(np.clip(np.log10(max(map(abs, y)) / (y[1] - y[0])) + 4, 4, 12))
    warning = "" if finite.all() else f" (first NaN or inf at step {series.steps[~finite][0]:,})"
    return Chart(
        svg=charts.draw([*marks, ("curve", charts.line(steps, means))], x, y),
        description=series.name + warning,
        x_ticks=charts.ticks(x, lambda step: f"{step:,.0f}", whole=True),
        y_ticks=charts.ticks(y, lambda value: f"{value:.{digits}g}"),
    )
