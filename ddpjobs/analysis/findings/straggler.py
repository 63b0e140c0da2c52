"""straggler: the others wait for one rank, or for each other in turn."""

import numpy as np

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.findings.slow_input import advise_on_workers, where_loading_goes
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import MIN_STEPS, OWN_PHASES
from ddpjobs.analysis.model.stragglers import StragglerStats, stragglers
from ddpjobs.analysis.model.thresholds import min_share, recurs
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.analysis.what_if.parse import Changes
from ddpjobs.analysis.what_if.simulate import speedup_if
from ddpjobs.util import units

MIN_SHARE_IN_TURNS = 0.2
"""Of a step, for the mean wait where no rank is late as a rule."""
ALL_ALIKE = 0.5
"""A rank that is slower in both passes, by ratios this near, is slower at everything."""


def straggler(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps, found = run.steps, stragglers(run)
    if found.fair.sum() < min(MIN_STEPS, len(found.fair)):
        raise NotCheckable("the ranks' shares differ in nearly every step")
    if not (ranks := found.late_ranks):
        return _in_turns(run, found)
    extra = _extra_by_phase(run, found)
    phase, late = max(extra, key=extra.__getitem__), float(found.late[ranks[0]])
    losses = steps.gain(found.saved)
    if (is_in_steps := phase in OWN_PHASES) and not recurs(
        found.saved[ranks[0], found.fair], steps, min_share(steps) / 2
    ):
        return None
    lost = min(float(losses.mean()), late) if is_in_steps else late

    hosts = list(dict.fromkeys(filter(None, (_host(run, rank) for rank in ranks))))
    who = units.ranks(run.rank_numbers(ranks))
    where = f" on {units.listed(hosts)}" if hosts else ""
    evidence = f"The others wait for {who}{where}, which come{'s' * (len(ranks) == 1)} last,"
    evidence += f" by {units.seconds(late)} in a step of {units.seconds(steps.mean)}."
    if extra[phase] >= late / 4:
        evidence += (
            f" Rank {run.rank_numbers(ranks)[0]} spends {units.seconds(extra[phase])} more in the phase {phase!r}."
        )
    figures: Figures = {"phase": phase, "hosts": hosts, "late_seconds": late, "extra_seconds": extra}
    speedup: float | None = steps.speedup(lost)
    if phase == "data":
        where, more = where_loading_goes(run, ranks)
        evidence, figures = f"{evidence} {where}".rstrip(), figures | more
        fix = f"{advise_on_workers(run, ranks[0])[0]}; and see why loading is slow on {who} alone"
    elif phase == "eval":
        fix, speedup = f"evaluate on every rank, each on its share: {fix_for(run, 'evaluate')}", None
    else:
        if line := run.busiest_line(ranks, role="rank", phase=phase):
            evidence, figures = f"{evidence} There it was seen at {line}.", figures | {"line": line.name}
        fix = _fix(run, found, extra, hosts, line.name if line else f"its extra work in {phase!r}")
    return Finding(
        cause="straggler",
        ranks=sorted(ranks),
        lost_seconds=steps.run_total(lost),
        evidence=evidence,
        fix=fix,
        figures=figures,
        predicted_speedup=speedup,
    )


def _host(run: RunData, rank: int) -> str:
    """Where it was in the attempt in which it waited least."""
    steps = run.steps
    lead = steps.wait.mean(axis=0) - steps.wait[rank]
    attempt = max(np.unique(steps.attempt).tolist(), key=lambda attempt: lead[steps.attempt == attempt].sum())
    return str(run.per_rank("host", attempt)[rank])


def _extra_by_phase(run: RunData, found: StragglerStats) -> dict[str, float]:
    """What the latest rank takes beyond the usual innocent one, in a mean step."""
    steps = run.steps
    means = {phase: getattr(steps, phase)[:, found.fair].mean(axis=1) for phase in OWN_PHASES}
    means["eval"] = run.by_rank(run.in_training(run.evaluations, "start")) / steps.count
    saving = run.by_rank(run.in_training(run.saves, "start")) / steps.count
    barriers = run.by_rank(run.in_training(run.barriers, "start")) / steps.count
    means["between steps"] = -(steps.seconds.mean(axis=1) + means["eval"] + saving + barriers)
    if run.is_imported:
        del means["between steps"]
    return {
        phase: max(0.0, float(values[found.late_ranks[0]] - np.median(np.delete(values, found.late_ranks))))
        for phase, values in means.items()
    }


def _fix(run: RunData, found: StragglerStats, extra: dict[str, float], hosts: list[str], what: str) -> str:
    steps, rank = run.steps, found.late_ranks[0]
    slower = [extra[name] / max(getattr(steps, name)[rank].mean(), 1e-12) for name in ("forward", "backward")]
    if sum(extra.values()) < found.late[rank] / 2:
        return (
            f"its phases explain little of that, so look at what rank {run.rank_numbers([rank])[0]} does between steps"
        )
    if min(slower) < ALL_ALIKE * max(slower) or max(extra, key=extra.__getitem__) not in ("forward", "backward"):
        return f"take {what} out of the loop on {units.ranks(run.rank_numbers(found.late_ranks))}, or do it more rarely"
    if hosts and len(hosts) < len(run.hosts):
        return f'exclude = "{",".join(hosts)}" under [sbatch], since all work is slower there'
    return "all its work is slower, so check its device, and that its samples are no larger than the others'"


def _in_turns(run: RunData, found: StragglerStats) -> Finding | None:
    steps = run.steps
    saves = run.by_rank(run.in_training(run.saves, "start")) / steps.count
    wait = steps.wait[:, found.fair]
    if not recurs(wait.mean(axis=0) - (saves.max() - saves.mean()), steps, MIN_SHARE_IN_TURNS):
        return None
    last, columns = steps.wait.argmin(axis=0), np.arange(len(steps.number))
    excess = {
        phase: float(((values := getattr(steps, phase))[last, columns] - values.mean(axis=0))[found.fair].mean())
        for phase in OWN_PHASES
    }
    phase, passes = max(excess, key=excess.__getitem__), 4 * int(run.usual("passes") or 1)
    held_up = np.bincount(last[found.fair], wait.mean(axis=0), steps.ranks)
    return Finding(
        cause="straggler",
        ranks=np.flatnonzero(held_up >= held_up.mean() / 2).tolist(),
        lost_seconds=steps.run_total(float(wait.mean(axis=0).sum()) / len(found.fair)),
        evidence=f"The ranks take turns at being late, mostly in the phase {phase!r}. Each waits"
        f" {units.seconds(wait.mean())} in a step of {units.seconds(steps.mean)}.",
        fix=f"{fix_for(run, 'accumulate', passes)}; or give the ranks of a step samples of like size",
        figures={"phase": phase, "in_turns": True, "wait_seconds": float(wait.mean())},
        predicted_speedup=speedup_if(run, Changes(accumulate=passes)),
    )
