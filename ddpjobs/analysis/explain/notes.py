"""The notes of an explanation: large losses that no finding covers, missing measurements, and remarks."""

from collections.abc import Iterator

import numpy as np

from ddpjobs.analysis.findings.died import earlier_deaths
from ddpjobs.analysis.findings.fixes import fix_for, how_to
from ddpjobs.analysis.findings.imported import imported_notes
from ddpjobs.analysis.findings.slow_input import note_on_loading
from ddpjobs.analysis.findings.slowdowns.missing_no_sync import note_on_no_sync
from ddpjobs.analysis.model.energy import gpu_meters
from ddpjobs.analysis.model.host_syncs import host_syncs
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import MIN_SECONDS, OWN_PHASES, PHASE_WORDS, SteadySteps, why_unmeasured
from ddpjobs.analysis.model.types import EnergyAccount, Finding, TimeAccount
from ddpjobs.analysis.what_if.parse import WhatIfChanges
from ddpjobs.util import units
from ddpjobs.util.text import counted

LARGE_SHARE = 0.3
NOTABLE_SHARE = 0.1
LARGE_SECONDS = 1.0
LONG_START_SECONDS = 60.0
STALL = 10
"""A step that takes this many typical steps is a stall."""

_EXPLAIN_NETWORK = {"slow-network", "missing-no-sync", "cpu-oversubscribed"}
_EXPLAIN_WAIT = {"straggler", "uneven-data", "slow-checkpoint", "slow-input", "cpu-oversubscribed", "gpu-throttled"}
_EXPLAIN_OTHER = {"straggler", "slow-loop", "hang", "collective-mismatch"}
_PAUSES = {"gc-pauses", "recompiling"}
"""These stall a rank in any phase, and the other ranks with it."""


def large_losses(run: RunData, wall: float, time: TimeAccount, findings: list[Finding]) -> Iterator[str]:
    """A run with any of these is not healthy."""
    steps = run.steady
    if time.startup > max(LARGE_SHARE * wall, LONG_START_SECONDS):
        yield f"Start-up and exit took {units.share(time.startup / wall)} of the run.{_slowest_line(run, 'startup')}"
    if time.redone > NOTABLE_SHARE * wall:
        fix = "save more often. If the script uses ddpjobs.Job, lower --checkpoint-every"
        if run.framework or run.usual("job"):
            fix = "lower --checkpoint-every"
        yield f"{units.seconds(time.redone)} of training was repeated after restarts. To lose less, {fix}."
    if not steps or run.is_too_short or steps.unmeasured:
        return
    large = max(LARGE_SHARE * (wall - time.startup), LARGE_SECONDS)
    causes, stall = {finding.cause for finding in findings}, _stall(run, steps, large)
    network, wait = time.network or 0.0, time.wait or 0.0
    if stall and not causes & {"slow-checkpoint", "straggler", "slow-input", *_PAUSES}:
        yield stall
    if time.eval > large:
        yield f"Evaluation took {units.share(time.eval / wall)} of the run. {fix_for(run, 'evaluate_less')}."
    if time.other > large and not stall and not causes & (_EXPLAIN_OTHER | _PAUSES):
        share = units.share(time.other / wall)
        yield f"{share} of the run was spent {PHASE_WORDS['other']}.{_slowest_line(run, 'other')}"
    is_slow = steps.ranks > 1 and steps.network.mean() > max(MIN_SECONDS, LARGE_SHARE * steps.mean)
    if is_slow and network > large and not (stall or causes & _EXPLAIN_NETWORK):
        yield (
            f"Communication between ranks took {units.share(network / wall)} of the run, but no slow link was found."
            " Check whether the script calls collectives of its own, such as all_reduce."
        )
    if wait > large and not (stall or causes & (_EXPLAIN_WAIT | _PAUSES)):
        yield f"Ranks spent {units.share(wait / wall)} of the run waiting for each other, but no straggler was found."


def _slowest_line(run: RunData, phase: str) -> str:
    line = run.busiest_line(list(range(run.ranks)), role="rank", phase=phase)
    return f" The slowest line is {line}." if line else ""


def _stall(run: RunData, steps: SteadySteps, large: float) -> str | None:
    """Describes the longest step if it is a stall. It may be a warm-up step."""
    dense = run.dense
    periods = np.nan_to_num(steps.all_periods) * steps.in_judged_attempts
    index = int(periods.argmax())
    if periods[index] < max(large, STALL * np.median(steps.period)):
        return None
    is_warm_up = not any(start <= dense["start"][0, index] <= end for start, end in steps.windows.values())
    if is_warm_up and periods[index] < LONG_START_SECONDS:
        return None
    seconds = np.array([dense[phase][: steps.ranks, index] for phase in OWN_PHASES])
    phase, rank = np.unravel_index(seconds.argmax(), seconds.shape)
    text = f"Step {dense['step'][index]} stalled for {units.seconds(periods[index])}."
    if seconds.max() >= periods[index] / 2:
        text += f" Rank {run.rank_numbers([int(rank)])[0]} spent most of that time {PHASE_WORDS[OWN_PHASES[phase]]}."
    elif dense["sync"][: steps.ranks, index].min() >= periods[index] / 2:
        text += " Most of that time was spent in communication between ranks."
    return text


def missing_measurements(run: RunData) -> Iterator[str]:
    """A run with any of these is not called healthy."""
    if run.steady and run.steady.unmeasured:
        yield f'{units.sentence(why_unmeasured(run.steady.unmeasured))}. Unmeasured time is shown as "other".'
    yield from map(units.sentence, run.features_off)


def remarks(run: RunData, findings: list[Finding], energy: EnergyAccount | None) -> Iterator[str]:
    yield from earlier_deaths(run)
    if steps := run.steady:
        if findings and steps.are_few:
            yield f"With only {counted(steps.count, 'step')} to judge by, findings about speed are uncertain."
        yield from _steps_left_out(run, steps)
    if run.traced:
        yield f"Only {units.ranks(run.traced)} had a trace, so the network time may include waiting for other ranks."
    if not any("span" in finding.figures for finding in findings) and (loading := note_on_loading(run)):
        yield loading
    if all(finding.cause != "missing-no-sync" for finding in findings) and (exchanges := note_on_no_sync(run)):
        yield exchanges
    gpus = energy.by_gpu.values() if energy else ()
    if any((gpu.estimated_waiting_joules or 0) > NOTABLE_SHARE * gpu.joules for gpu in gpus):
        yield "A waiting GPU still draws power. NCCL busy-waits, so the GPU can even show 100% utilization."
    if run.is_imported:
        yield from _on_imports(run)


def making_changes(run: RunData, changes: WhatIfChanges) -> Iterator[str]:
    """How to make a what-if's changes. Only for a framework, which has its own name for each."""
    for kind in ("workers", "accumulate", "compress", "reshard") if run.framework else ():
        if (value := getattr(changes, kind)) == 0:  # A DataLoader refuses persistent_workers=True without workers.
            yield f"{units.sentence(how_to(run, 'fewer_workers'))}, down to 0."
        elif value:
            fix = fix_for(run, kind, value)
            yield f"{fix.replace('fp16', 'bf16') if value == 'bf16' else fix}."


def _steps_left_out(run: RunData, steps: SteadySteps) -> Iterator[str]:
    judged = steps.in_judged_attempts
    if (incomplete := int(judged.sum()) - steps.count_with_warm_up) > NOTABLE_SHARE * len(judged):
        yield f"The step time and findings leave out {counted(incomplete, 'step')} that not every rank recorded."
    if np.count_nonzero(~judged) > NOTABLE_SHARE * len(judged):
        others = np.unique(run.dense["attempt"][~judged]).tolist()
        ours = run.setup_of(run.attempt)
        theirs = (setting for attempt in others for setting in run.setup_of(attempt).items())
        differing = {name: None for name, value in theirs if value != ours[name] and None not in (value, ours[name])}
        reason = (
            f"had a different {units.listed(differing)}"
            if differing
            else "recorded too little to be combined with the rest"
        )
        which = f"{'attempt' if len(others) == 1 else 'attempts'} {units.listed(map(str, others))}"
        yield f"The step time and findings leave out {which}, which {reason}."


def _on_imports(run: RunData) -> Iterator[str]:
    yield from imported_notes(run)
    worst = max(host_syncs(run).values(), key=lambda syncs: syncs.total, default=None)
    if worst and worst.total and not worst.are_many(run):
        yield f"{worst.describe(run)} That is too few for a host-sync finding."
    logged = max((meter.seconds for meter in run.once(gpu_meters)), default=0)
    if run.steady and logged > (1 + NOTABLE_SHARE) * run.steady.total:
        yield f"The energy covers all {units.seconds(logged)} of the nvidia-smi log, not only the traced steps."
