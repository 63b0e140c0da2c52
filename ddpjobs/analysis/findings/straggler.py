"""straggler: the other ranks wait for the same slow ranks, or for a different rank in each step."""

import numpy as np

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.findings.slow_input import advise_on_workers, where_loading_goes
from ddpjobs.analysis.model import overlap
from ddpjobs.analysis.model.processes import slowed_by_others
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import MIN_STEPS, OWN_PHASES, PHASE_WORDS
from ddpjobs.analysis.model.stragglers import StragglerStats, stragglers
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.analysis.what_if.simulate import speedup_if
from ddpjobs.util import units

MIN_SHARE_IF_VARYING = 0.2
"""Of a step, for the mean wait when no rank is consistently late."""
MAX_DISCOUNTED = 0.25
"""Waiting for other processes' cores lengthens a step, so up to this share of the step does not count."""
SIMILAR_SLOWDOWN = 0.5
"""A rank whose forward and backward slow-downs are within this ratio is slower at everything."""


def straggler(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps, found = run.steps, run.once(stragglers)
    if found.comparable.sum() < min(MIN_STEPS, len(found.comparable)):
        raise NotCheckable("the ranks' batch sizes differ in nearly every step")
    if not (ranks := found.late_ranks):
        return _varying_straggler(run, found)
    extra = _extra_by_phase(run, found)
    phase, late = max(extra, key=extra.__getitem__), float(found.late[ranks[0]])
    losses = steps.gain(found.saved)
    is_in_steps = phase in OWN_PHASES
    if is_in_steps and not steps.often_lose(found.saved[ranks[0], found.comparable], steps.min_share / 2):
        return None
    lost = min(float(losses.mean()), late) if is_in_steps else late

    hosts = list(dict.fromkeys(filter(None, (_host(run, rank) for rank in ranks))))
    who = units.ranks(run.rank_numbers(ranks))
    where = f" (on {units.listed(hosts)})" if hosts else ""
    evidence = f"Waiting for {who}{where} takes the other ranks {units.part_of_step(late, steps.mean)}."
    if extra[phase] >= late / 4:
        first = run.rank_numbers(ranks)[0]
        evidence += f" Rank {first} spends {units.seconds(extra[phase])} longer {PHASE_WORDS[phase]}."
    figures: Figures = {"phase": phase, "hosts": hosts, "late_seconds": late, "extra_seconds": extra}
    speedup: float | None = run.speedup(lost)
    if phase == "data":
        where, more = where_loading_goes(run, ranks)
        evidence, figures = f"{evidence} {where}".rstrip(), figures | more
        fix = f"Find out why loading is slow only on {who}. {advise_on_workers(run, ranks[0]).fix}"
    elif phase == "eval":
        fix, speedup = fix_for(run, "evaluate"), None
    else:
        if line := run.busiest_line(ranks, role="rank", phase=phase):
            evidence, figures = f"{evidence} The slowest line there is {line}.", figures | {"line": line.name}
        fix = _fix(run, found, extra, hosts, f"at {line.name}" if line else PHASE_WORDS[phase])
    return Finding(
        ranks=sorted(ranks),
        lost_seconds=steps.run_total(lost),
        evidence=evidence,
        fix=fix,
        figures=figures,
        predicted_speedup=speedup,
    )


def _host(run: RunData, rank: int) -> str:
    """The rank's host in the attempt in which the rank was latest."""
    steps = run.steps
    lead = steps.wait.mean(axis=0) - steps.wait[rank]
    attempt = max(np.unique(steps.attempt).tolist(), key=lambda attempt: lead[steps.attempt == attempt].sum())
    return str(run.per_rank("host", attempt)[rank])


def _extra_by_phase(run: RunData, found: StragglerStats) -> dict[str, float]:
    """How much longer each phase takes on the latest rank than on the typical rank, in a mean step."""
    steps = run.steps
    means = {phase: steps[phase][:, found.comparable].mean(axis=1) for phase in OWN_PHASES}
    means["eval"] = run.per_step(run.evaluations)
    if not run.is_imported:
        known = steps.seconds.mean(axis=1) + means["eval"] + run.per_step(run.saves) + run.per_step(run.barriers)
        means["between steps"] = -known
    return {
        phase: max(0.0, float(values[found.late_ranks[0]] - np.median(np.delete(values, found.late_ranks))))
        for phase, values in means.items()
    }


def _fix(run: RunData, found: StragglerStats, extra: dict[str, float], hosts: list[str], where: str) -> str:
    steps, rank = run.steps, found.late_ranks[0]
    slower = [extra[name] / max(steps[name][rank].mean(), 1e-12) for name in ("forward", "backward")]
    who = units.ranks(run.rank_numbers(found.late_ranks))
    if sum(extra.values()) < found.late[rank] / 2:
        return f"Look for work between steps on {who}: the measured phases explain little of the delay"
    if min(slower) < SIMILAR_SLOWDOWN * max(slower) or max(extra, key=extra.__getitem__) not in ("forward", "backward"):
        return f"Take the extra work on {who} ({where}) out of the training loop, or do it less often"
    if hosts and len(hosts) < len(run.hosts):
        return f'Avoid slow nodes: add exclude = "{",".join(hosts)}" under [sbatch] in the template'
    return f"All computation is slower on {who}: check the device, and whether the samples there are larger"


def _varying_straggler(run: RunData, found: StragglerStats) -> Finding | None:
    steps = run.steps
    saves = run.per_step(run.saves)
    wait = steps.wait[:, found.comparable]
    queued = max((usage.queued for usage in run.once(slowed_by_others).values()), default=0.0)
    share = MIN_SHARE_IF_VARYING * (1 - min(queued, MAX_DISCOUNTED))
    if not steps.often_lose(wait.mean(axis=0) - (saves.max() - saves.mean()), share):
        return None
    last, columns = steps.wait.argmin(axis=0), np.arange(len(steps.period))
    excess = {
        phase: float(((values := steps[phase])[last, columns] - values.mean(axis=0))[found.comparable].mean())
        for phase in OWN_PHASES
    }
    phase, passes = max(excess, key=excess.__getitem__), 4 * int(run.usual("passes") or 1)
    held_up = np.bincount(last[found.comparable], wait.mean(axis=0), steps.ranks)
    fix, speedup = fix_for(run, "similar"), None
    if overlap.strategy(run) not in overlap.FSDP:  # FSDP's ranks meet in every pass, with or without accumulation.
        fix = f"{fix_for(run, 'accumulate', passes)}. Or {units.clause(fix)}"
        speedup = speedup_if(run, accumulate=passes)
    return Finding(
        ranks=np.flatnonzero(held_up >= held_up.mean() / 2).tolist(),
        lost_seconds=steps.run_total(float(wait.mean(axis=0).sum()) / len(found.comparable)),
        evidence=f"A different rank is slowest from step to step, mostly due to time spent {PHASE_WORDS[phase]}."
        f" Waiting for the slowest rank takes {units.part_of_step(wait.mean(), steps.mean)}.",
        fix=fix,
        figures={"phase": phase, "in_turns": True, "wait_seconds": float(wait.mean())},
        predicted_speedup=speedup,
    )
