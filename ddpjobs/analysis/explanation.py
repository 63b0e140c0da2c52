"""Explains a run: its accounts, its findings and a what-if."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ddpjobs.analysis import phrases
from ddpjobs.analysis.accounts import account_for_time
from ddpjobs.analysis.answers import EnergyAccount, Explanation, TimeAccount, WhatIf
from ddpjobs.analysis.changes import as_typed, parse_changes
from ddpjobs.analysis.energy import account_for_energy
from ddpjobs.analysis.findings import find_causes
from ddpjobs.analysis.findings.gpus import are_many, syncs_a_step
from ddpjobs.analysis.findings.input import note_on_loading
from ddpjobs.analysis.record import Record, Undecided
from ddpjobs.analysis.replay import predict
from ddpjobs.analysis.steps import FEWEST_STEPS, Steps
from ddpjobs.config.errors import UsageError
from ddpjobs.config.words import counted
from ddpjobs.store.results import Results

NOTABLE_SHARE = 0.1
"""Of the energy or the time, for a note."""
UNNAMED_SHARE = 0.3


def explain(results: Results, what_if: Mapping[str, object] | Iterable[str] | str = ()) -> Explanation:
    record, dense = Record(results), results.dense_steps
    prediction = _what_if(record, as_typed(what_if))
    accounts, steps = account_for_time(record), record.warm
    samples = int(dense["samples"].sum(where=dense["samples"] > 0)) if steps and steps.mean_samples else None
    energy = account_for_energy(record, samples)
    findings, not_checked = find_causes(record)
    notes = [*_on_the_steps(record, has_findings=bool(findings)), *_on_the_time(accounts.mean, accounts.wall_seconds)]
    if not any("span" in finding.figures for finding in findings):
        notes += filter(None, [note_on_loading(record)])
    return Explanation(
        name=results.name,
        state=str(results.state),
        reason=results.reason,
        ranks=int(results.arrays("attempts")["world_size"][0]) if record.traced else record.ranks,
        nodes=len(record.hosts) or None,
        attempts=len(record.attempts),
        steps=len(dense["step"]),
        samples=samples,
        wall_seconds=accounts.wall_seconds,
        step_seconds=steps.mean if steps else None,
        samples_per_second=steps.mean_samples / steps.mean if steps and steps.mean_samples else None,
        step_time=_step_time(steps) if steps and steps.has_phases else None,
        time=accounts.mean,
        time_by_rank=accounts.by_rank,
        recorded_ranks=record.numbers(list(range(len(accounts.by_rank)))),
        energy=energy,
        transports=record.transports,
        findings=findings,
        not_checked=not_checked,
        too_short=not steps or steps.count < FEWEST_STEPS,
        notes=[*notes, *_on_gpus(record, energy)],
        what_if=prediction,
    )


def _what_if(record: Record, typed: dict[str, str]) -> WhatIf | None:
    try:
        return predict(record, parse_changes(typed), typed) if typed else None
    except Undecided as why:
        asked = " ".join(f"{key}={value}" for key, value in typed.items())
        raise UsageError(
            f"this run cannot tell what {asked} would do: {why}. Ask it of a watched DDP run of ten steps or more."
        ) from None


def _step_time(steps: Steps) -> dict[str, float]:
    parts = {name: float(getattr(steps, name).mean()) for name in ("data", "compute", "network", "wait", "other")}
    return {name: seconds * steps.mean / sum(parts.values()) for name, seconds in parts.items()}


def _on_the_steps(record: Record, *, has_findings: bool) -> Iterator[str]:
    steps, attempts = record.warm, record.attempts
    if steps and has_findings and steps.count < FEWEST_STEPS:
        yield f"With {counted(steps.count, 'step')} after warm-up, it is too short to tell a habit from chance."
    if record.traced:
        yield f"Only {phrases.ranks(record.traced)} had a trace, so the network's time may hide waits for others."
    if steps and steps.has_phases and (share := float(steps.other.mean()) / steps.mean) > UNNAMED_SHARE:
        line = record.busiest_line(list(range(steps.ranks)), role="rank", phase="other")
        seen = f", most of all at {line.name}" if line else ""
        yield f"{phrases.share(share)} of a step is outside the model, the optimizer and the DataLoader{seen}."
    if steps and not steps.has_phases:
        yield "Watching was off, so the steps have no phases, and their time counts as other."
    if steps and len(np.unique(attempts["world_size"][attempts["last_step"] >= 0])) > 1:
        yield f"The attempts had different numbers of ranks. The findings are about those with {steps.ranks}."


def _on_the_time(time: TimeAccount, wall: float) -> Iterator[str]:
    if time.redone > NOTABLE_SHARE * wall:
        yield (
            f"{phrases.seconds(time.redone)} of work was lost and done again. With Job, a shorter --checkpoint-every"
            " loses less when an attempt is killed."
        )


def _on_gpus(record: Record, energy: EnergyAccount | None) -> Iterator[str]:
    if energy and any(
        (gpu.estimated_waiting_joules or 0) > NOTABLE_SHARE * gpu.joules for gpu in energy.by_gpu.values()
    ):
        yield (
            "A waiting GPU still draws power: it keeps its clocks up and its memory alive. Under NCCL it even waits by"
            " spinning in a kernel, and shows 100% utilization while it does no work."
        )
    most = max((sum(lines.values()) for lines in syncs_a_step(record).values()), default=0)
    if record.is_imported and most and not are_many(most, record):
        where = "a step" if record.warm else "in the trace"
        yield f"The host syncs with the GPU {phrases.figure(most)} times {where}, which is too few to matter."
