"""What belongs to a verdict beside its findings: large losses that no cause accounts for, and remarks."""

from collections.abc import Iterator

import numpy as np

from ddpjobs.analysis.findings.host_sync import are_many, syncs_a_step
from ddpjobs.analysis.findings.slow_input import note_on_loading
from ddpjobs.analysis.model.energy import gpu_meters
from ddpjobs.analysis.model.run_data import RunData, SampledLine
from ddpjobs.analysis.model.steady_steps import MIN_STEPS, OWN_PHASES, SteadySteps
from ddpjobs.analysis.model.thresholds import MIN_SECONDS
from ddpjobs.analysis.model.time_breakdown import TimeBreakdown
from ddpjobs.analysis.model.types import EnergyAccount, Finding
from ddpjobs.util import units
from ddpjobs.util.text import counted

LARGE_SHARE, NOTABLE_SHARE = 0.3, 0.1
LARGE_SECONDS = 1.0
LONG_START_SECONDS = 60.0
STALL = 10
"""A step that takes so many usual ones."""

_ACCOUNTED_FOR = {
    "network": {"slow-network", "cpu-oversubscribed"},
    "wait": {"straggler", "uneven-data", "slow-checkpoint", "slow-input", "cpu-oversubscribed", "gpu-throttled"},
}


def concerns(run: RunData, accounts: TimeBreakdown, findings: list[Finding]) -> Iterator[str]:
    time, wall, steps = accounts.mean, accounts.wall_seconds, run.steady
    if time.startup > max(LARGE_SHARE * wall, LONG_START_SECONDS):
        line = run.busiest_line(list(range(run.ranks)), role="rank", phase="startup")
        yield f"Starting and ending take {units.share(time.startup / wall)} of the run{_at(line)}."
    if time.redone > NOTABLE_SHARE * wall:
        yield (
            f"{units.seconds(time.redone)} of work was lost and done again. With Job, a shorter --checkpoint-every"
            " loses less when an attempt is killed."
        )
    if not steps or run.is_too_short or not steps.has_phases:
        return
    large = max(LARGE_SHARE * (wall - time.startup), LARGE_SECONDS)
    causes, stall = {finding.cause for finding in findings}, _stall(run, steps, large)
    if stall and not causes & {"slow-checkpoint", "straggler", "slow-input"}:
        yield stall
    if time.eval > large:
        yield f"Evaluating takes {units.share(time.eval / wall)} of the run. Do it more rarely, or on fewer samples."
    if time.other > large and not stall and "straggler" not in causes:
        line = run.busiest_line(list(range(steps.ranks)), role="rank", phase="other")
        where = "outside the model, the optimizer and any DataLoader"
        yield f"{units.share(time.other / wall)} of the run is {where}{_at(line)}."
    is_slow = steps.ranks > 1 and steps.network.mean() > max(MIN_SECONDS, LARGE_SHARE * steps.mean)
    if is_slow and time.network > large and not (stall or causes & _ACCOUNTED_FOR["network"]):
        yield (
            f"Exchanges take {units.share(time.network / wall)} of the run, which the gradients' size does not"
            " explain. Look for the script's own collectives."
        )
    if time.wait > large and not (stall or causes & _ACCOUNTED_FOR["wait"]):
        yield f"The ranks wait for each other in {units.share(time.wait / wall)} of the run, but not as a habit."


def _at(line: SampledLine | None) -> str:
    return f". It was seen at {line}" if line else ""


def _stall(run: RunData, steps: SteadySteps, large: float) -> str | None:
    """The longest step, which may be one of the warm-up."""
    dense = run.dense
    periods = np.nan_to_num(steps.all_periods) * steps.in_judged_attempts
    place = int(periods.argmax())
    if periods[place] < max(large, STALL * np.median(steps.period)):
        return None
    is_warm_up = not any(start <= dense["start"][0, place] <= end for start, end in steps.windows.values())
    if is_warm_up and periods[place] < LONG_START_SECONDS:
        return None
    seconds = np.array([dense[phase][: steps.ranks, place] for phase in OWN_PHASES])
    phase, rank = np.unravel_index(seconds.argmax(), seconds.shape)
    text = f"Step {dense['step'][place]} alone took {units.seconds(periods[place])}"
    if seconds.max() < periods[place] / 2:
        return f"{text}, in waiting."
    return f"{text}, which {units.ranks(run.rank_numbers([int(rank)]))} spent in the phase {OWN_PHASES[phase]!r}."


def remarks(run: RunData, findings: list[Finding], energy: EnergyAccount | None) -> Iterator[str]:
    if steps := run.steady:
        if findings and steps.count < MIN_STEPS:
            yield f"With {counted(steps.count, 'step')} after warm-up, it is too short to tell a habit from chance."
        if not steps.has_phases:
            yield "Watching was off, so the steps have no phases, and their time counts as other."
        if steps.run_count < 0.9 * len(steps.in_judged_attempts):
            judged = units.listed(map(str, steps.windows))
            yield f"The attempts differ in ranks, nodes or settings. The step and the findings are of attempt {judged}."
    if run.traced:
        yield f"Only {units.ranks(run.traced)} had a trace, so the network's time may hide waits for others."
    if not any("span" in finding.figures for finding in findings) and (loading := note_on_loading(run)):
        yield loading
    gpus = energy.by_gpu.values() if energy else ()
    if any((gpu.estimated_waiting_joules or 0) > NOTABLE_SHARE * gpu.joules for gpu in gpus):
        yield (
            "A waiting GPU still draws power: it keeps its clocks up and its memory alive. Under NCCL it even waits by"
            " spinning in a kernel, and shows 100% utilization while it does no work."
        )
    if run.is_imported:
        yield from _on_imports(run)


def _on_imports(run: RunData) -> Iterator[str]:
    most = max((sum(lines.values()) for lines in syncs_a_step(run).values()), default=0)
    if most and not are_many(most, run):
        where = "a step" if run.steady else "in the trace"
        yield f"The host syncs with the GPU {units.figure(most)} times {where}, which is too few to matter."
    metered = max((meter.seconds for meter in run.once(gpu_meters)), default=0)
    if run.steady and metered > (1 + NOTABLE_SHARE) * run.steady.total:
        yield f"The energy is that of all {units.seconds(metered)} that nvidia-smi logged, not of these steps alone."
