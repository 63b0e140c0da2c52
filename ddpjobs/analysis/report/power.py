"""The GPUs' power over time, with the share of it that went into waiting."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.activity import WAITING, Activity, Shares
from ddpjobs.analysis.report.bins import BINS, filled
from ddpjobs.analysis.report.charts import Chart, Floats, LegendEntry, Plot
from ddpjobs.analysis.report.groups import grouped, named

MAX_SINGLE = 8
GROUPS = 4


class _Gpu(NamedTuple):
    rank: int
    name: str
    host: str
    uuid: str


def power(activity: Activity, shares: Shares, singled_out: list[int], corners: int) -> Plot | None:
    """None if no power was measured."""
    gpus, watts, known = _watts(activity)
    if not gpus:
        return None
    waiting = np.zeros_like(watts)
    ranks = np.array([gpu.rank for gpu in gpus])
    if split := activity.has_phases and bool((pinned := (ranks >= 0) & (ranks < activity.ranks)).any()):
        for kind in shares.keys() & WAITING:
            waiting[pinned] += watts[pinned] * shares[kind][ranks[pinned]]

    alone = [number for number, gpu in enumerate(gpus) if gpu.rank in singled_out]
    groups = grouped(len(gpus), alone, most_single=MAX_SINGLE, groups=GROUPS)
    bins = 2 ** int(np.log2(np.clip(corners / (4 * len(groups)), 16, BINS / 2)))
    curves = []
    for group in groups:
        total, waited, weight = (v[group].sum(axis=0).reshape(bins, -1).sum(axis=1) for v in (watts, waiting, known))
        weight[weight < 1e-6] = np.nan
        curves.append((total / weight, waited / weight))
    most = max(1.0, *(float(np.fmax.reduce(total, initial=0)) for total, _ in curves))
    drawn = [
        _chart(_title(gpus[group.start : group.stop]), *curve, activity, 1.08 * most)
        for group, curve in zip(groups, curves, strict=True)
    ]
    legend = [LegendEntry("power", "power"), *([LegendEntry("waiting", "drawn while waiting")] if split else [])]
    caption = (
        "The shaded part is the share of each moment in which the rank waited for other ranks, the network or"
        " batches, so its area estimates the energy of waiting."
        if split
        else "No GPU here has a rank whose phases were measured, so its waiting is not known."
    )
    return Plot(drawn, legend, caption)


def _watts(activity: Activity) -> tuple[list[_Gpu], Floats, Floats]:
    """The GPUs, each one's watts in each bin, and the share of the bin that was measured, which the watts include.

    A rank's GPUs in all attempts count as one.
    """
    columns = activity.results.arrays("gpus")
    samples = pd.DataFrame({name: columns[name] for name in ("attempt", "time", "power", "energy", *_Gpu._fields)})
    before = samples.groupby(["attempt", "uuid"])[["time", "power", "energy"]].shift()
    counted = (samples["energy"] - before["energy"]) / (samples["time"] - before["time"])
    watts = counted.where(counted >= 0).fillna((samples["power"] + before["power"]) / 2)
    samples = samples.assign(watts=watts, since=before["time"])[np.isfinite(watts) & (samples["time"] > before["time"])]
    spare = samples["rank"] < 0
    by = [spare, samples["rank"], samples["host"].where(spare, ""), samples["uuid"].where(spare, "")]
    grouping = samples.groupby(by)
    last: pd.DataFrame = grouping[list(_Gpu._fields)].last()
    gpus = [_Gpu(*fields) for fields in last.itertuples(index=False)]
    row = grouping.ngroup().to_numpy()
    start, end = (activity.clock(samples[name], samples["attempt"]) for name in ("since", "time"))
    binned, known = (filled(row, start, end, w, len(gpus), activity.edges) for w in (samples["watts"].to_numpy(), 1.0))
    return gpus, binned, known


def _title(gpus: list[_Gpu]) -> str:
    ranks = [gpu.rank for gpu in gpus if gpu.rank >= 0]
    whose = named(range(ranks[0], ranks[-1] + 1)) if ranks else "no rank"
    if len(gpus) > 1:
        return f"{whose}: the mean of {len(gpus):,} GPUs"
    (gpu,) = gpus
    return " · ".join(filter(None, [whose if ranks else gpu.uuid, gpu.name, gpu.host if not ranks else ""]))


def _chart(title: str, watts: Floats, waiting: Floats, activity: Activity, top: float) -> Chart:
    seconds = activity.clock.seconds
    edges = np.linspace(0, seconds, len(watts) + 1)
    marks = [
        ("power", [charts.stairs(edges, np.nan_to_num(watts).round(1))]),
        ("waiting", [charts.stairs(edges, np.nan_to_num(waiting).round(1))]),
        ("curve", charts.line((edges[1:] + edges[:-1]) / 2, watts)),
    ]
    return Chart(
        svg=charts.draw(marks, (0, seconds), (0, top)),
        description=title,
        x_ticks=charts.time_ticks(seconds),
        y_ticks=charts.ticks((0, top), lambda value: f"{value:g} W", most=4),
        cuts=activity.clock.cuts,
    )
