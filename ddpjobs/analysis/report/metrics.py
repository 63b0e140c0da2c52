"""Builds the charts and the table of the logged metrics."""

import numpy as np
import pandas as pd

from ddpjobs.analysis.model.metrics import Series
from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.charts import Chart, Plot

POINTS = 240
LARGEST = 1e300
"""Larger values would overflow an axis."""


def metrics_plot(metrics: list[Series], most_charts: int) -> Plot | None:
    """None if no metric has two values to draw."""
    curves = [series for series in metrics if np.count_nonzero(np.abs(series.values) < LARGEST) > 1][:most_charts]
    caption = "Each metric by step: the mean over ranks, weighted by their sample counts."
    if any(len(series.steps) > POINTS for series in curves):
        caption += " Where a point covers several steps, the band shows their range."
    return Plot([_chart(series) for series in curves], [], caption) if curves else None


def metrics_table(metrics: list[Series]) -> list[list[str]]:
    table = [["metric", "last", "first", "min", "max", "steps"]]
    for name, _, values in metrics:
        figures = values[-1], values[0], np.fmin.reduce(values), np.fmax.reduce(values)
        table.append([name, *(f"{figure:.5g}" for figure in figures), f"{len(values):,}"])
    return table


def _chart(series: Series) -> Chart:
    finite = np.abs(series.values) < LARGEST
    firsts = np.linspace(0, len(finite), POINTS, endpoint=False).astype(int)
    point = np.searchsorted(firsts, np.arange(len(finite)), side="right")
    steps = pd.Series(series.steps).groupby(point).mean().to_numpy()
    means, lows, highs = pd.Series(series.values).where(finite).groupby(point).agg(["mean", "min", "max"]).to_numpy().T

    low, high = float(np.nanmin(lows)), float(np.nanmax(highs))
    varies = high - low > max(1e-9 * abs(high), 1e-100)
    margin = 0.06 * (high - low) if varies else abs(high) / 2 if abs(high) > 1e-100 else 1.0
    x, y = (float(series.steps[0]), float(series.steps[-1])), (low - margin, high + margin)
    outlines = zip(charts.line(steps, lows), charts.line(steps, highs), strict=True)
    band = [np.vstack([lower, upper[::-1]]) for lower, upper in outlines]
    marks = [("band", band)] if len(finite) > POINTS else []
    digits = int(np.clip(np.log10(max(map(abs, y)) / (y[1] - y[0])) + 4, 4, 12))
    warning = "" if finite.all() else f" (first NaN or inf at step {series.steps[~finite][0]:,})"
    return Chart(
        svg=charts.draw([*marks, ("curve", charts.line(steps, means))], x, y),
        description=series.name + warning,
        x_ticks=charts.ticks(x, lambda step: f"{step:,.0f}", whole=True),
        y_ticks=charts.ticks(y, lambda value: f"{value:.{digits}g}"),
    )
