"""slow-loop: on every rank, the training loop stands still in code of its own, such as a logger's call that blocks."""

import math

import numpy as np

from ddpjobs.analysis.findings.fixes import how_to
from ddpjobs.analysis.model import overlap, processes
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import PHASE_WORDS, PHASES
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units

MIN_SHARE = 0.2
"""Of a step."""
MIN_LOST_SECONDS = 2.0
"""Over the whole run. Process samples come once a second, so less cannot be told from a pause."""


def slow_loop(run: RunData) -> Finding | None:
    """Computing outside the model, as for a teacher, a loss or an EMA, is training too. Only idle time counts."""
    steps = run.steps
    common = steps["other"].min(axis=0)
    if not steps.often_lose(common, MIN_SHARE):
        return None
    gpu_idle = overlap.gain_of_a_faster_host(run)
    if gpu_idle is not None:
        idle = min(gpu_idle - float(steps["data"].mean()), _host_seconds(run))
    else:  # A rank also sleeps while its GPU computes.
        idle = 0.0 if run.is_on_gpus or run.is_imported else _blocked_seconds(run)
    lost = min(float(common.mean()), idle)
    if lost < MIN_SHARE * steps.mean or steps.run_total(lost) < MIN_LOST_SECONDS:
        return None

    ranks = list(range(steps.ranks))
    evidence = f"The loop spends {units.part_of_step(float(common.mean()), steps.mean)} {PHASE_WORDS['other']}."
    evidence += " The GPU idles meanwhile." if gpu_idle is not None else " It is blocked there, and not computing."
    culprit = "Find the call in the loop that waits, with ddpjobs.span, and run it"
    if line := run.busiest_line(ranks, role="rank", phase="other"):
        evidence, culprit = f"{evidence} The slowest line there is {line}.", f"Run {line.name}"
    return Finding(
        ranks=ranks,
        lost_seconds=steps.run_total(lost),
        evidence=evidence,
        fix=f"{culprit} less often, or in a background thread. If it logs, {how_to(run, 'log_less')}",
        figures={"idle_seconds": lost} | ({"line": line.name} if line else {}),
        predicted_speedup=run.speedup(lost),
    )


def _host_seconds(run: RunData) -> float:
    """Per step, what the host spends in `other`. That phase's own time is the GPU's, which may be computing a loss."""
    lines = run.latest("lines").where(role="rank").passing("phase", lambda phase: np.isin(phase, PHASES))
    if not (samples := lines["samples"].sum()):
        return math.inf
    return float(run.steps.mean * lines.where(phase="other")["samples"].sum() / samples)


def _blocked_seconds(run: RunData) -> float:
    """Per step, on the rank with the least: asleep, and not for batches, other ranks, evaluations or saves."""
    steps, blocked = run.steps, []
    explained = (steps["data"] + steps["sync"]).mean(axis=1) + run.per_step(run.barriers)
    explained += sum(run.between_steps.values())
    for rank, rows in processes.samples_by_rank(run):
        asleep = processes.Processes(rows.where(role="rank")).asleep
        if 0 <= rank < steps.ranks and math.isfinite(asleep):
            blocked.append(asleep * run.cycle_seconds - float(explained[rank]))
    if not blocked:
        raise processes.too_few_samples(run)
    return min(blocked)
