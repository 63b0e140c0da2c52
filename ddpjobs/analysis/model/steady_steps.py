"""The steps by which a run is judged: after warm-up, whole on every rank, and of attempts that trained alike."""

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from ddpjobs.analysis.model.table import Floats, Integers, Mask
from ddpjobs.store.journal import ColumnsView

OWN_PHASES = "data", "forward", "backward", "optimizer", "other"
"""All but `sync`."""
MIN_STEPS = 5
WARM_UP_STEPS = 3
"""Of each attempt: DDP rebuilds its buckets, and caches fill. Slow steps that follow, as of a compiler, count too."""
MAX_CELLS, BLOCKS = 1_000_000, 20
"""A run with more ranks x steps is judged by so many stretches, from its start to its end."""


class SteadySteps:
    """Arrays are rank x step, or by step, in seconds."""

    def __init__(self, dense: ColumnsView, places: Integers) -> None:
        """`places` are those of the steps in `dense`."""
        self.ranks = ranks = int(dense["world_size"][places[0]])
        self.all_periods: Floats = dense["seconds"][:ranks].mean(axis=0)
        periods = self.all_periods
        self.count, self.mean = len(places), float(periods[places].mean())
        self.in_judged_attempts: Mask = np.isin(dense["attempt"], dense["attempt"][places])
        """For each step of the file."""
        self.run_count = int((self.in_judged_attempts & np.isfinite(periods)).sum())
        """With the warm-up."""
        self.between = {"eval": 0.0, "checkpoint": 0.0}
        """What a rank spends on these between the steps, for each step. Their record's reader fills it in."""
        self.starts: Floats = dense["start"][0, places]
        self.windows: dict[int, tuple[float, float]] = {}
        """For each attempt, from the first of these steps to the end of the last."""
        for attempt in np.unique(dense["attempt"][places]).tolist():
            first, last = places[dense["attempt"][places] == attempt][[0, -1]]
            ends = dense["start"][:ranks, last] + dense["seconds"][:ranks, last]
            self.windows[attempt] = float(dense["start"][:ranks, first].min()), float(ends.max())
        counted = dense["samples"][:ranks].min(axis=0)[places] >= 0
        samples = dense["samples"][:ranks].sum(axis=0)[places]
        self.mean_samples = float(samples[counted].mean()) if counted.mean() > 0.9 else None
        """Of a step, over all ranks."""

        kept = _thinned(places, MAX_CELLS // ranks)
        self.number: Integers = dense["step"][kept]
        self.attempt: Integers = dense["attempt"][kept]
        self.opens_epoch: Mask = np.r_[False, np.diff(dense["epoch"]) != 0][kept]
        self.samples: Integers = dense["samples"][:ranks, kept]
        self.period: Floats = periods[kept]
        self.start, self.seconds, self.data, self.forward, self.backward, self.sync, self.optimizer, self.other = (
            np.asarray(dense[name][:ranks, kept], np.float64)
            for name in ("start", "seconds", "data", "forward", "backward", "sync", "optimizer", "other")
        )
        self.has_phases = bool(np.isfinite(self.sync).all() and np.isfinite(self.data).all())

    @property
    def total(self) -> float:
        return self.mean * self.count

    @cached_property
    def compute(self) -> Floats:
        return self.forward + self.backward + self.optimizer

    @cached_property
    def network(self) -> Floats:
        """The rank that comes last waits for no other, so the least `sync` is the exchange itself."""
        least: Floats = self.sync.min(axis=0)
        return least

    @cached_property
    def wait(self) -> Floats:
        return self.sync - self.network

    def gain(self, saved: Floats) -> Floats:
        """What each step would gain if each rank saved so much of its own work: the ranks still wait for the last."""
        gain: Floats = (self.wait + saved).min(axis=0)
        return gain

    def run_total(self, seconds_per_step: float) -> float:
        return float(seconds_per_step * self.run_count)

    def speedup(self, gain_per_step: float) -> float:
        whole = self.mean + sum(self.between.values())
        return float(whole / max(whole - gain_per_step, whole / 100))


def deviation(seconds: Floats) -> float:
    """The standard deviation of a rank's steps by chance, whatever their drift and stalls. One step has none."""
    # The median size of the difference of two normal draws is 0.954 deviations.
    return float(np.median(np.abs(np.diff(seconds, axis=1)))) / 0.954 if seconds.shape[1] > 1 else 0.0


def choose_steps(dense: ColumnsView, kind_of: Callable[[int], Hashable], *, is_warm: bool) -> SteadySteps | None:
    """They are of the latest kind of attempt that took enough steps. A profiler's steps are warm."""
    by_kind: dict[Hashable, Integers] = {}
    for attempt in np.unique(dense["attempt"]).tolist():
        first, last = np.flatnonzero(dense["attempt"] == attempt)[[0, -1]]
        ranks = int(dense["world_size"][first])
        periods = dense["seconds"][:ranks, first : last + 1].mean(axis=0)
        if len(whole := np.flatnonzero(periods > 0)):
            steady = first + whole[0 if is_warm else _warm_up(periods[whole]) :]
            kind = ranks, kind_of(attempt)
            by_kind[kind] = np.r_[by_kind.pop(kind, steady[:0]), steady]
    choices = [places for places in by_kind.values() if len(places) >= MIN_STEPS] or list(by_kind.values())
    return SteadySteps(dense, choices[-1]) if choices else None


def _warm_up(periods: Floats) -> int:
    count = min(WARM_UP_STEPS, max(1, len(periods) // 4), len(periods) - 1)
    usual = 3 * periods[count:].mean()
    while count < len(periods) // 10 and periods[count] > usual:
        count += 1
    return count


def _thinned(places: Integers, most: int) -> Integers:
    if len(places) <= (most := max(most, 10 * BLOCKS)):
        return places
    firsts = np.linspace(0, len(places) - most // BLOCKS, BLOCKS).astype(int)
    return np.concatenate([places[first : first + most // BLOCKS] for first in firsts])
