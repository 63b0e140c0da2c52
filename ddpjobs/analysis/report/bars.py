"""Stacked bars of seconds: one for each rank, or for each run."""

from collections.abc import Mapping, Sequence

import numpy as np

from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.activity import ACCOUNT
from ddpjobs.analysis.report.charts import Chart, Lane, Plot

MIN_SHARE = 0.001
"""A part that is less of every bar cannot be seen, and is not in the legend."""


def bars(lanes: list[Lane], accounts: Sequence[Mapping[str, float]], description: str, caption: str) -> Plot | None:
    """None if there is no time to show."""
    seconds = np.fmax([[account.get(key.kind, 0.0) for key in ACCOUNT] for account in accounts], 0)
    if not (longest := float(seconds.sum(axis=-1).max(initial=0))):
        return None
    ends = seconds.cumsum(axis=1)
    starts = ends - seconds
    bounds, limits = charts.lane_bounds(lanes)
    seen = np.flatnonzero(seconds.max(axis=0) >= MIN_SHARE * longest)
    marks = [(ACCOUNT[k].kind, [charts.box(starts[n, k], ends[n, k], *b) for n, b in enumerate(bounds)]) for k in seen]
    svg = charts.draw(marks, (0, longest), limits)
    chart = Chart(svg=svg, description=description, x_ticks=charts.time_ticks(longest), lanes=lanes)
    return Plot([chart], [ACCOUNT[kind] for kind in seen], caption)
