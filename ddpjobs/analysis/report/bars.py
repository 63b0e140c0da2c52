"""Draws stacked bars of seconds, one for each rank or run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.activity import ACCOUNT
from ddpjobs.analysis.report.charts import Chart, Lane, Plot

MIN_SHARE = 0.001
"""A part below this share of the longest bar is invisible, and is left out of the legend."""


def bars(lanes: list[Lane], accounts: Sequence[Mapping[str, Any]], description: str, caption: str) -> Plot | None:
    """A part that is missing, None or NaN is not drawn. Returns None if there is no time to show."""
    seconds = np.fmax(np.array([[account.get(key.kind) for key in ACCOUNT] for account in accounts], float), 0)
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
