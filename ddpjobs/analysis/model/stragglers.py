"""Which ranks the others wait for, and in which phase."""

from dataclasses import dataclass

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import SteadySteps, deviation
from ddpjobs.analysis.model.table import Floats, Mask, Rows
from ddpjobs.analysis.model.thresholds import MIN_SECONDS, min_share

UNEVEN_SHARE = 0.1
"""Shares of the samples that differ by less are even."""
EQUALLY_BUSY = 0.75
"""Of the time for which the busiest rank's workers load."""
REFERENCE_QUANTILES = 0.5, 0.75
"""The rank by which the others are late, as a quantile of their waits. The second is for when most are late."""


@dataclass(frozen=True, kw_only=True)
class StragglerStats:
    fair: Mask
    """The steps in which the ranks can be compared: all, unless their shares are uneven."""
    late: Floats
    """For each rank, by how much it comes after the usual rank, in a mean step. Saves are left out."""
    late_ranks: list[int]
    """The latest first."""
    saved: Floats
    """Rank x step: what it would take for the culprits to keep up. Without any, for all to."""


def has_uneven_shards(run: RunData) -> bool:
    """And that shows: with samples of unequal size, a rank that has fewer may well be the slower."""
    steps = run.steps
    totals, waits = steps.samples.clip(0).sum(axis=1), steps.wait.mean(axis=1)
    if steps.mean_samples is None or totals.max() <= (1 + UNEVEN_SHARE) * totals.mean():
        return False
    return bool(waits[totals.argmin()] > waits[totals.argmax()])


def worker_busy_share(run: RunData) -> Floats:
    """For each rank, the share of their time in which its workers were seen to load."""
    lines = run.latest("lines").where(role="worker")
    busy = lines.take(lines["name"] != "(idle)")
    at_work, seen = (np.bincount(rows["rank"], rows["samples"], run.ranks)[: run.ranks] for rows in (busy, lines))
    return np.asarray(at_work / np.maximum(seen, 1), np.float64)


def workers_equally_busy(run: RunData) -> bool:
    """Workers load on while their rank waits. So of loaders that are nearly as slow, only the slowest shows a wait."""
    busy = run.once(worker_busy_share)
    return bool(np.quantile(busy, 0.5, method="lower") >= EQUALLY_BUSY * busy.max() > EQUALLY_BUSY / 2)


def stragglers(run: RunData) -> StragglerStats:
    return run.once(_stragglers)


def _stragglers(run: RunData) -> StragglerStats:
    steps = run.steps
    fair = np.ones(len(steps.number), bool)
    if has_uneven_shards(run):
        fair = steps.samples.min(axis=0) >= (1 - UNEVEN_SHARE) * steps.samples.max(axis=0)
    saves, barriers = (run.in_training(rows, "start") for rows in (run.saves, run.barriers))
    wait = steps.wait + steps.data * workers_equally_busy(run)
    waited = (wait * fair).sum(axis=1) / max(1, fair.sum())
    waited += (run.by_rank(saves) + run.by_rank(barriers)) / steps.count
    least = max(min_share(steps) * steps.mean, MIN_SECONDS)
    for usual in REFERENCE_QUANTILES:
        late = np.quantile(waited, usual, method="higher") - waited
        if late_ranks := [int(rank) for rank in np.argsort(-late) if late[rank] >= least and fair.any()]:
            break

    saved = np.zeros_like(steps.wait)
    on_time = np.delete(wait, late_ranks, axis=0)
    chosen = late_ranks or list(range(steps.ranks))
    saved[chosen] = np.maximum(np.quantile(on_time, 0.5, axis=0, method="higher") - wait[chosen], 0) * fair
    if late_ranks:
        # Ranks that are alike still differ by chance. The later of two comes 0.56 deviations after their mean.
        work = np.delete(steps.seconds - steps.sync, late_ranks, axis=0)
        saved = np.maximum(saved - 0.56 * deviation(work), 0)
    if np.ptp(saving := run.by_rank(saves)) > saving.max() / 2:  # A wait for a rank that saves is no lateness.
        saved[:, _beside(steps, saves)] = np.median(saved, axis=1, keepdims=True)
    return StragglerStats(fair=fair, late=late, late_ranks=late_ranks, saved=saved)


def _beside(steps: SteadySteps, saves: Rows) -> Mask:
    """The steps before and after each. The others wait in the first if a barrier follows the save."""
    after = np.searchsorted(steps.start[saves["rank"][0]], saves["start"])
    return np.isin(np.arange(len(steps.number)), np.r_[after - 1, after])
