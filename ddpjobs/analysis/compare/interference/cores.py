"""cores: the run or its loaders wait longer for a core, or it was given fewer."""

import math

from ddpjobs.analysis.compare.interference.pair import PACK, PairedRun, RunPair, StepCost
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import units
from ddpjobs.util.text import counted


def cores(pair: RunPair) -> StepCost | None:
    return pair.worst(_on_rank)


def _on_rank(pair: RunPair, rank: int) -> StepCost | None:
    costs = (cost(pair, rank) for cost in (_queueing, _queueing_of_loaders, _fewer))
    return max(filter(None, costs), key=lambda cost: cost.seconds, default=None)


def _threads(side: PairedRun, rank: int) -> int:
    return int(side.run.usual("threads", rank) or side.run.per_rank("threads")[rank])


def _wanted(side: PairedRun, rank: int) -> int:
    return _threads(side, rank) + int(side.run.usual("workers", rank) or 0)


def _queueing(pair: RunPair, rank: int) -> StepCost:
    old, new = (side.main(rank).rate("queued_seconds") for side in (pair.baseline, pair.slower))
    if math.isnan(old + new):
        raise NotCheckable("the kernel does not tell how long a process waits for a core")
    return _queue_cost(pair, rank, f"{pair.who(rank)} is ready to compute and has", old, new, is_in_loading=False)


def _queueing_of_loaders(pair: RunPair, rank: int) -> StepCost | None:
    before, after = pair.baseline.loaders(rank), pair.slower.loaders(rank)
    if not after or math.isnan(new := after.rate("queued_seconds")):
        return None
    old = before.rate("queued_seconds") if before else 0.0
    return _queue_cost(pair, rank, f"the loaders of {pair.who(rank)} are ready and have", old, new, is_in_loading=True)


def _queue_cost(pair: RunPair, rank: int, subject: str, old: float, new: float, *, is_in_loading: bool) -> StepCost:
    seconds = pair.added(old, new)
    evidence = f"{units.sentence(subject)} no core for {units.share(new)} of the time, against {units.share(old)}."
    had, wants = _wanted(pair.baseline, rank), _wanted(pair.slower, rank)
    if wants > had:
        evidence += f" It has {wants} threads and workers of its own, against {had}."
        fix = f"--cpus-per-task {wants}, or fewer threads and workers"
    else:
        evidence += " Its own threads and workers are no more, so other processes or a quota take its cores."
        fix = f"{PACK} gives each run cores of its own, and threads to match"
    return StepCost(
        # Loaders cost only what the rank waits for them.
        seconds=min(seconds, pair.growth("data", rank=rank)) if is_in_loading else seconds,
        ranks=[rank],
        evidence=evidence,
        fix=fix,
        figures={"queued_share": new, "baseline_queued_share": old, "in_loaders": is_in_loading},
        is_in_loading=is_in_loading,
    )


def _fewer(pair: RunPair, rank: int) -> StepCost | None:
    """On fewer cores, the CPU time that a step took before needs longer, although nothing queues."""
    had, has = (min(_threads(side, rank), side.run.per_rank("cores")[rank]) for side in (pair.baseline, pair.slower))
    used = min(pair.baseline.main(rank).rate("cpu_seconds"), had)
    if not 0 < has < used:
        return None
    return StepCost(
        seconds=pair.baseline.period * (used / has - 1),
        ranks=[rank],
        evidence=f"{units.sentence(pair.who(rank))} computes on {counted(has, 'core')}, against {had}, of which it"
        f" kept {used:.1f} busy.",
        fix=f"--cpus-per-task {had}, with fewer runs on the node",
        figures={"cores": has, "baseline_cores": had, "baseline_busy_cores": used},
    )
