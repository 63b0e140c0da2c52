"""Plots each GPU's power over time, and the part drawn while its rank waited."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.table import Floats, Rows
from ddpjobs.analysis.report import charts
from ddpjobs.analysis.report.activity import Activity, Shares
from ddpjobs.analysis.report.charts import Chart, LegendEntry, Plot, grouped, named
from ddpjobs.analysis.report.clock import BINS, filled

MAX_SINGLE = 8
GROUPS = 4

_WAITING_PHASES = {"data", "sync"}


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
    pinned = (ranks >= 0) & (ranks < activity.ranks)
    legend = [LegendEntry("power", "power")]
    caption = "Power drawn while waiting is unknown, because waiting was not measured on any GPU."
    if set(activity.measured) >= _WAITING_PHASES and pinned.any():
        for kind in shares.keys() & {"data", "network", "wait"}:
            waiting[pinned] += watts[pinned] * shares[kind][ranks[pinned]]
        legend.append(LegendEntry("waiting", "power while waiting"))
        caption = "Orange is an estimate of the power drawn while a rank waited for other ranks, the network or data."
        if _WAITING_PHASES & set(activity.unmeasured):
            caption += " The estimate is too low, because waiting was not measured in every step."

    groups = grouped(len(gpus), np.flatnonzero(np.isin(ranks, singled_out)).tolist(), MAX_SINGLE, GROUPS)
    bins = 2 ** int(np.log2(np.clip(corners / (4 * len(groups)), 16, BINS / 2)))
    curves = []
    for group in groups:
        total, waited, weight = (v[group].sum(axis=0).reshape(bins, -1).sum(axis=1) for v in (watts, waiting, known))
        weight[weight < 1e-6] = np.nan
        curves.append((_title(gpus[group.start : group.stop]), total / weight, waited / weight))
    top = 1.08 * max(1.0, *(float(np.fmax.reduce(total, initial=0)) for _, total, _ in curves))
    return Plot([_chart(*curve, activity.clock.seconds, top) for curve in curves], legend, caption, activity.clock.cuts)


def _watts(activity: Activity) -> tuple[list[_Gpu], Floats, Floats]:
    """Returns the GPUs, their watts per bin times the bin's measured share, and that share.

    A rank's GPUs in all attempts count as one.
    """
    bins: dict[tuple[bool, int, str, str], Floats] = defaultdict(lambda: np.zeros((2, BINS)))
    last_seen: dict[tuple[bool, int, str, str], tuple[float, _Gpu]] = {}
    for (attempt, uuid), samples in Rows(activity.results.arrays("gpus")).groups("attempt", "uuid"):
        times, power, ranks = samples["time"], samples["power"], samples["rank"][1:]
        with np.errstate(all="ignore"):
            counted = np.diff(samples["energy"]) / np.diff(times)
            watts = np.where(counted >= 0, counted, (power[1:] + power[:-1]) / 2)
        is_known, moments = np.isfinite(watts) & (times[1:] > times[:-1]), activity.clock(times, attempt)
        for rank in np.unique(ranks[is_known]).tolist():
            own = np.flatnonzero(is_known & (ranks == rank))
            gpu = _Gpu(rank, samples.first("name"), samples.first("host"), uuid)
            key = (False, rank, "", "") if rank >= 0 else (True, rank, gpu.host, uuid)
            for total, weight in zip(bins[key], (watts[own], np.ones(len(own))), strict=True):
                total += filled(np.zeros_like(own), moments[own], moments[own + 1], weight, 1, activity.edges)[0]
            seen = float(times[own[-1] + 1]), gpu
            last_seen[key] = max(last_seen.get(key, seen), seen)
    keys = sorted(bins)
    binned, known = np.reshape([bins[key] for key in keys], (-1, 2, BINS)).swapaxes(0, 1)
    return [last_seen[key][1] for key in keys], binned, known


def _title(gpus: list[_Gpu]) -> str:
    ranks = [gpu.rank for gpu in gpus if gpu.rank >= 0]
    whose = named(range(ranks[0], ranks[-1] + 1)) if ranks else "no rank"
    if len(gpus) > 1:
        return f"{whose}: the mean of {len(gpus):,} GPUs"
    _, name, host, uuid = gpus[0]
    return " · ".join(filter(None, [whose, name] if ranks else [uuid, name, host]))


def _chart(title: str, watts: Floats, waiting: Floats, seconds: float, top: float) -> Chart:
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
    )
