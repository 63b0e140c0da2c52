"""Which ranks the other ranks wait for, and for how long."""

from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import MIN_SECONDS, SteadySteps, deviation
from ddpjobs.analysis.model.table import Floats, Mask, Rows

UNEVEN_SHARE = 0.1
"""Sample counts that differ by less than this are even."""
EQUALLY_BUSY = 0.75
"""Workers are equally busy if they load for this share of the time that the busiest rank's workers do."""
REFERENCE_QUANTILES = 0.5, 0.75
"""Lateness is measured against the rank at this quantile of the waits. The second applies when most are late."""


class StragglerStats(NamedTuple):
    comparable: Mask
    """The steps in which the ranks can be compared: all, unless their shards are uneven."""
    late: Floats
    """For each rank, how long after the typical rank it arrives in a mean step, not counting saves."""
    late_ranks: list[int]
    """The latest first."""
    saved: Floats
    """Rank x step: the seconds that the late ranks, or else all ranks, must save to keep up."""


def has_uneven_shards(run: RunData) -> bool:
    """True only if the rank with fewer samples also waits more. With samples of unequal size, it may not."""
    steps = run.steps
    totals, waits = steps.samples.clip(0).sum(axis=1), steps.wait.mean(axis=1)
    if steps.mean_samples is None or totals.max() <= (1 + UNEVEN_SHARE) * totals.mean():
        return False
    return bool(waits[totals.argmin()] > waits[totals.argmax()])


def worker_busy_share(run: RunData) -> Floats:
    """For each rank, the share of stack samples in which its DataLoader workers were loading."""
    lines = run.latest("lines").where(role="worker")
    busy = lines.take(lines["name"] != "(idle)")
    at_work, seen = (np.bincount(rows["rank"], rows["samples"], run.ranks)[: run.ranks] for rows in (busy, lines))
    return np.asarray(at_work / np.maximum(seen, 1), np.float64)


def workers_equally_busy(run: RunData) -> bool:
    """Workers keep loading while their rank waits, so among similarly slow loaders only the slowest shows a wait."""
    busy = run.once(worker_busy_share)
    return bool(np.quantile(busy, 0.5, method="lower") >= EQUALLY_BUSY * busy.max() > EQUALLY_BUSY / 2)


def stragglers(run: RunData) -> StragglerStats:
    steps = run.steps
    comparable = np.ones(len(steps.period), bool)
    if has_uneven_shards(run):
        comparable = steps.samples.min(axis=0) >= (1 - UNEVEN_SHARE) * steps.samples.max(axis=0)
    saves = run.in_training(run.saves, "start")
    wait = steps.wait + steps["data"] if workers_equally_busy(run) else steps.wait
    waited = (wait * comparable).sum(axis=1) / max(1, comparable.sum())
    waited += run.per_step(run.saves) + run.per_step(run.barriers)
    least = max(steps.min_share * steps.mean, MIN_SECONDS)
    for quantile in REFERENCE_QUANTILES:
        late = np.quantile(waited, quantile, method="higher") - waited
        if late_ranks := [int(rank) for rank in np.argsort(-late) if late[rank] >= least and comparable.any()]:
            break

    saved = np.zeros_like(steps.wait)
    on_time = np.delete(wait, late_ranks, axis=0)
    chosen = late_ranks or list(range(steps.ranks))
    saved[chosen] = np.maximum(np.quantile(on_time, 0.5, axis=0, method="higher") - wait[chosen], 0) * comparable
    if late_ranks:
        # Identical ranks still differ by chance: the later of two arrives 0.56 deviations after their mean.
        work = np.delete(steps.seconds - steps["sync"], late_ranks, axis=0)
        saved = np.maximum(saved - 0.56 * deviation(work), 0)
    if np.ptp(saving := run.by_rank(saves)) > saving.max() / 2:  # A rank that saves is not late.
        saved[:, _around_saves(steps, saves)] = np.median(saved, axis=1, keepdims=True)
    return StragglerStats(comparable=comparable, late=late, late_ranks=late_ranks, saved=saved)


def _around_saves(steps: SteadySteps, saves: Rows) -> Mask:
    """The steps before and after each save. If a barrier follows the save, the other ranks wait in the first."""
    after = np.searchsorted(steps.start[saves["rank"][0]], saves["start"])
    return np.isin(np.arange(len(steps.period)), np.r_[after - 1, after])
