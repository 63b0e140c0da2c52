"""Draws the timelines: the whole run, and a close-up of a few typical steps."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.activity import KEYS, Activity, Shares
from ddpjobs.analysis.report.bins import halved
from ddpjobs.analysis.report.charts import Chart, Floats, Lane, LegendEntry, Plot
from ddpjobs.analysis.report.children import Children
from ddpjobs.analysis.report.groups import rank_lanes

CLOSE_UP_STEPS = 6
CLOSE_UP_BINS = 4096
MIN_BINS = 16
LEVELS = 28
"""The heights that a share is rounded to: one for each pixel of a rank's lane."""


def whole_run(activity: Activity, shares: Shares, children: Children, groups: list[range], corners: int) -> Plot:
    means = {kind: np.array([share[g.start : g.stop].mean(axis=0) for g in groups]) for kind, share in shares.items()}
    chart, legend = _timeline(activity, means, children, groups, activity.edges, corners, "The whole run, by rank")
    caption = "The height of a colour is that activity's share of the time. Gaps are time outside any step."
    if any(len(ranks) > 1 for ranks in groups):
        caption += " A lane with several ranks shows their mean."
    if activity.clock.cuts:
        caption += " A dashed line marks a new attempt. Time in the queue is left out."
    if activity.measured:
        caption += " Each step's phases are spread evenly over the step."
    if activity.unmeasured:
        caption += f" Not measured in some or all steps: {', '.join(activity.unmeasured)}."
    if not children.exist:
        caption += " No child processes were recorded."
    return Plot([replace(chart, cuts=activity.clock.cuts)], legend, caption)


def close_up(activity: Activity, children: Children, groups: list[range], corners: int) -> Plot | None:
    steps = activity.steps
    start = activity.clock(np.fmin.reduce(steps["start"], axis=0, initial=np.nan), steps["attempt"])
    end = activity.clock(np.fmax.reduce(steps["start"] + steps["seconds"], axis=0, initial=np.nan), steps["attempt"])
    if not (window := typical_steps(start, end)):
        return None
    first, last = window[0], window[-1]
    ranks = [group[0] for group in groups if group[0] < steps["world_size"][first : last + 1].max()]
    edges = np.linspace(start[first], end[last], CLOSE_UP_BINS + 1)
    shares = activity.close_up(ranks, slice(max(first - 1, 0), last + 2), edges)
    numbers = steps["step"][[first, last]]
    which = f"Steps {numbers[0]:,} to {numbers[1]:,}" if last > first else f"Step {numbers[0]:,}"
    alone = [range(rank, rank + 1) for rank in ranks]
    chart, legend = _timeline(activity, shares, children, alone, edges, corners, f"{which}, by rank")
    caption = f"{which} on {len(ranks)} of the ranks." if any(len(group) > 1 for group in groups) else f"{which}."
    if last > first:
        caption += " A dashed line marks the start of a step."
    if activity.measured:
        caption += " Only each phase's total per step is recorded, so the phases are drawn in a nominal order."
    later = (start[first + 1 : last + 1] - edges[0]) / (edges[-1] - edges[0])
    return Plot([replace(chart, cuts=np.round(100 * later[np.isfinite(later)], 2).tolist())], legend, caption)


def typical_steps(start: Floats, end: Floats) -> range:
    """The consecutive steps whose total duration is closest to the median. Ties go to the middle of the run."""
    if not (count := min(CLOSE_UP_STEPS, len(start))):
        return range(0)
    lengths = sliding_window_view(end, count)[:, -1] - sliding_window_view(start, count)[:, 0]
    if not len(valid := np.flatnonzero(lengths > 0)):
        return range(0)
    distance = np.abs(lengths[valid] / np.median(lengths[valid]) - 1).round(2)
    first = int(valid[np.lexsort((np.abs(valid - len(lengths) / 2), distance))[0]])
    return range(first, first + count)


def _timeline(
    activity: Activity,
    shares: Shares,
    children: Children,
    groups: list[range],
    edges: Floats,
    corners: int,
    description: str,
) -> tuple[Chart, list[LegendEntry]]:
    """`shares` has a row for each group. A process that did nothing in that time gets no lane."""
    own = [key for key in KEYS if key.kind in shares]
    keys = [*own, *children.keys]
    lanes = []
    rows = []
    below = children.lanes(groups, edges)
    for number, lane in enumerate(rank_lanes(activity.results, groups)):
        means = np.array([shares[key.kind][number] for key in own])
        shown = [(minor, share) for minor, share in below[number] if share.max() > 1e-6]
        lanes += [lane, *(minor for minor, _ in shown)]
        rows.append(np.pad(means, ((0, len(children.keys)), (0, 0))))
        rows += [np.pad(share, ((len(own), 0), (0, 0))) for _, share in shown]
    return _stacked(lanes, np.array(rows, np.float32), keys, float(edges[-1] - edges[0]), corners, description)


def _stacked(
    lanes: list[Lane], shares: Floats, keys: list[LegendEntry], seconds: float, corners: int, description: str
) -> tuple[Chart, list[LegendEntry]]:
    """Draws lane x kind x bin, in bins as fine as `corners` allows. Returns the keys that can be seen in it."""
    while True:
        tops = np.round(shares.cumsum(axis=1).clip(0, 1) * LEVELS) / LEVELS
        tops[np.diff(tops, axis=1, prepend=0) == 0] = 0  # The kinds below would cover it.
        if 2 * np.count_nonzero(np.diff(tops)) <= corners or shares.shape[-1] <= MIN_BINS:
            break
        shares = halved(shares)
    edges = np.linspace(0, seconds, shares.shape[-1] + 1)
    bounds, limits = charts.lane_bounds(lanes)
    marks = [("track", [charts.box(0, seconds, *bound) for bound in bounds])]
    seen = np.flatnonzero(tops.any(axis=(0, 2)))
    for kind in seen[::-1]:
        areas = [charts.stairs(edges, top * (b - a), a) for top, (a, b) in zip(tops[:, kind], bounds, strict=True)]
        marks.append((keys[kind].kind, areas))
    svg = charts.draw(marks, (0, seconds), limits)
    chart = Chart(svg=svg, description=description, x_ticks=charts.time_ticks(seconds), lanes=lanes)
    return chart, [keys[kind] for kind in seen]
