"""Why the same work takes longer in company than alone: cores, disk waits, throttling, a shared GPU or host syncs."""

import re
from collections.abc import Callable

from ddpjobs.analysis.compare.interference.cores import cores
from ddpjobs.analysis.compare.interference.disk import disk_wait
from ddpjobs.analysis.compare.interference.gpus import gpu_throttled, host_sync, shared_gpu
from ddpjobs.analysis.compare.interference.hints import hints
from ddpjobs.analysis.compare.interference.pair import PairedRun, RunPair, StepCost
from ddpjobs.analysis.compare.settings_diff import differences_in_work
from ddpjobs.analysis.compare.types import Slowdown
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.thresholds import min_share
from ddpjobs.analysis.model.types import Finding, NotCheckable

MEASURED: dict[str, Callable[[RunPair], StepCost | None]] = {
    "cores": cores,
    "disk-wait": disk_wait,
    "gpu-throttled": gpu_throttled,
}
"""Their sensors give their cost."""
INFERRED: dict[str, Callable[[RunPair, float], StepCost | None]] = {"shared-gpu": shared_gpu, "host-sync": host_sync}
"""Nothing measures their cost. Each is offered what those before it have left, so the more direct is first."""
SAME_SAMPLES = 0.02
"""The mean samples of a step differ a little with where an epoch's short batch falls."""


def find_slowdown(baseline: RunData, slower: RunData, against: str) -> Slowdown | None:
    """None unless the two did the same work, and `company` took clearly longer. `against` is the label of `alone`."""
    if not (pair := _pair(baseline, slower)):
        return None
    costs: dict[str, StepCost] = {}
    not_checked = {}
    for cause in (*MEASURED, *INFERRED):
        try:
            if not (baseline.steady and baseline.steady.has_phases and slower.steady and slower.steady.has_phases):
                raise NotCheckable("watching was off")
            left = pair.lost_on_gpu - sum(cost.on_gpu for cost in costs.values())
            if cost := MEASURED[cause](pair) if cause in MEASURED else INFERRED[cause](pair, left):
                costs[cause] = cost
        except NotCheckable as why:
            not_checked[cause] = str(why)
    named = sorted((cause for cause in costs if pair.matters(costs[cause].seconds)), key=lambda c: -costs[c].seconds)
    return Slowdown(
        against=against,
        factor=pair.slower.period / pair.baseline.period,
        differs_in=pair.differs_in,
        causes=[_finding(pair, cause, costs[cause]) for cause in named],
        notes=list(hints(pair, {cause: costs[cause] for cause in named})),
        not_checked=not_checked,
    )


def _pair(baseline: RunData, slower: RunData) -> RunPair | None:
    old, new = baseline.steady, slower.steady
    if not (old and new) or baseline.is_too_short or slower.is_too_short or old.ranks != new.ranks:
        return None
    if baseline.is_imported or slower.is_imported or len(baseline.hosts) != len(slower.hosts):
        return None
    before, after = PairedRun(baseline, old, is_baseline=True), PairedRun(slower, new, is_baseline=False)
    if after.period < before.period * (1 + max(min_share(old), min_share(new))):
        return None
    differing = differences_in_work(baseline.results, slower.results)
    grids = baseline.results.grid, slower.results.grid
    is_placed = all(grids) and grids[0] != grids[1] and any(re.search("^-|=$|^arguments$", key) for key in differing)
    if is_placed or any(f"--{name}" in differing for name in grids[0] | grids[1]):
        return None
    if old.mean_samples and new.mean_samples:
        is_same_work = abs(new.mean_samples / old.mean_samples - 1) <= SAME_SAMPLES
    else:
        is_same_work = not differing
    return RunPair(before, after, differing) if is_same_work else None


def _finding(pair: RunPair, cause: str, cost: StepCost) -> Finding:
    steps, seconds = pair.slower.steps, min(cost.seconds, pair.lost)
    return Finding(
        cause=cause,
        ranks=cost.ranks,
        lost_seconds=steps.run_total(seconds),
        evidence=cost.evidence,
        fix=cost.fix,
        figures={"share": seconds / pair.lost} | cost.figures,
        predicted_speedup=steps.speedup(seconds),
    )
