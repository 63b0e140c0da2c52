"""Why the same work takes longer in company than alone: cores, disk waits, throttling, a shared GPU or host syncs."""

import re
from collections.abc import Callable

from ddpjobs.analysis.compare.interference.cores import cores
from ddpjobs.analysis.compare.interference.disk import disk_wait
from ddpjobs.analysis.compare.interference.gpus import gpu_throttled, host_sync, shared_gpu
from ddpjobs.analysis.compare.interference.hints import hints
from ddpjobs.analysis.compare.interference.pair import Cost, Pair, Side
from ddpjobs.analysis.compare.settings_diff import differences_in_work
from ddpjobs.analysis.compare.types import Slowdown
from ddpjobs.analysis.model.run_data import NotCheckable, RunData
from ddpjobs.analysis.model.thresholds import least_share
from ddpjobs.analysis.model.types import Finding

MEASURED: dict[str, Callable[[Pair], Cost | None]] = {
    "cores": cores,
    "disk-wait": disk_wait,
    "gpu-throttled": gpu_throttled,
}
"""Their sensors give their cost."""
INFERRED: dict[str, Callable[[Pair, float], Cost | None]] = {"shared-gpu": shared_gpu, "host-sync": host_sync}
"""Nothing measures their cost. Each is offered what those before it have left, so the more direct is first."""
SAME_SAMPLES = 0.02
"""The mean samples of a step differ a little with where an epoch's short batch falls."""


def find_slowdown(alone: RunData, company: RunData, against: str) -> Slowdown | None:
    """None unless the two did the same work, and `company` took clearly longer. `against` is the label of `alone`."""
    if not (pair := _pair(alone, company)):
        return None
    costs: dict[str, Cost] = {}
    not_checked = {}
    for cause in (*MEASURED, *INFERRED):
        try:
            if not (alone.warm and alone.warm.has_phases and company.warm and company.warm.has_phases):
                raise NotCheckable("watching was off")
            left = pair.lost_at_the_gpu - sum(cost.at_the_gpu for cost in costs.values())
            if cost := MEASURED[cause](pair) if cause in MEASURED else INFERRED[cause](pair, left):
                costs[cause] = cost
        except NotCheckable as why:
            not_checked[cause] = str(why)
    named = sorted((cause for cause in costs if pair.matters(costs[cause].seconds)), key=lambda c: -costs[c].seconds)
    return Slowdown(
        against=against,
        factor=pair.company.period / pair.alone.period,
        differs_in=pair.differs_in,
        causes=[_finding(pair, cause, costs[cause]) for cause in named],
        notes=list(hints(pair, {cause: costs[cause] for cause in named})),
        not_checked=not_checked,
    )


def _pair(alone: RunData, company: RunData) -> Pair | None:
    old, new = alone.warm, company.warm
    if not (old and new) or alone.is_too_short or company.is_too_short or old.ranks != new.ranks:
        return None
    if alone.is_imported or company.is_imported or len(alone.hosts) != len(company.hosts):
        return None
    before, after = Side(alone, old, is_baseline=True), Side(company, new, is_baseline=False)
    if after.period < before.period * (1 + max(least_share(old), least_share(new))):
        return None
    differing = differences_in_work(alone.results, company.results)
    grids = alone.results.grid, company.results.grid
    is_placed = all(grids) and grids[0] != grids[1] and any(re.search("^-|=$|^arguments$", key) for key in differing)
    if is_placed or any(f"--{name}" in differing for name in grids[0] | grids[1]):
        return None
    if old.mean_samples and new.mean_samples:
        is_same_work = abs(new.mean_samples / old.mean_samples - 1) <= SAME_SAMPLES
    else:
        is_same_work = not differing
    return Pair(before, after, differing) if is_same_work else None


def _finding(pair: Pair, cause: str, cost: Cost) -> Finding:
    steps, seconds = pair.company.steps, min(cost.seconds, pair.lost)
    return Finding(
        cause=cause,
        ranks=cost.ranks,
        lost_seconds=steps.over_the_run(seconds),
        evidence=cost.evidence,
        fix=cost.fix,
        figures={"share": seconds / pair.lost} | cost.figures,
        predicted_speedup=steps.speedup(seconds),
    )
