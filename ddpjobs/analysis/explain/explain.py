"""Builds a run's Explanation: where the time and energy went, the findings, and a what-if."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from ddpjobs.analysis.explain import notes
from ddpjobs.analysis.findings import find_causes
from ddpjobs.analysis.model.energy import energy_account
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.time_breakdown import restarts_with_losses, step_breakdown, time_breakdown
from ddpjobs.analysis.model.types import Explanation, NotCheckable, WhatIf
from ddpjobs.analysis.what_if.parse import as_typed, parse_changes
from ddpjobs.analysis.what_if.simulate import predict
from ddpjobs.store.results import Results
from ddpjobs.util.errors import UsageError


def explain(results: Results, what_if: Mapping[str, object] | Iterable[str] | str = ()) -> Explanation:
    return explain_run(RunData(results), what_if)


def explain_run(run: RunData, what_if: Mapping[str, object] | Iterable[str] | str = ()) -> Explanation:
    results, dense = run.results, run.results.dense_steps
    prediction = _what_if(run, as_typed(what_if))
    wall, time, time_by_rank = time_breakdown(run)
    steps = run.steady
    samples = steps.all_samples if steps and steps.mean_samples else None
    energy = energy_account(run, samples)
    goodput = results.goodput  # Before the findings, while a long run's steps are still in memory.
    findings, not_checked = find_causes(run)
    concerns = [*notes.large_losses(run, wall, time, findings), *notes.missing_measurements(run)]
    too_short = not steps or steps.are_few
    return Explanation(
        name=results.name,
        state=str(results.state),
        reason=results.reason,
        ranks=int(results.arrays("attempts")["world_size"][0]) if run.traced else run.ranks,
        nodes=len(run.hosts) or None,
        attempts=len(run.attempts),
        steps=len(dense["step"]),
        steady_steps=steps.count if steps else 0,
        samples=samples,
        wall_seconds=wall,
        goodput=goodput,
        restarts=restarts_with_losses(run),
        step_seconds=steps.mean if steps else None,
        samples_per_second=steps.mean_samples / steps.mean if steps and steps.mean_samples else None,
        step_time=step_breakdown(run),
        unmeasured_phases=steps.unmeasured if steps else [],
        between_steps=run.between_steps if steps else None,
        time=time,
        time_by_rank=time_by_rank,
        recorded_ranks=run.rank_numbers(list(range(len(time_by_rank)))),
        energy=energy,
        transports=run.transports,
        findings=findings,
        not_checked=not_checked,
        too_short=too_short,
        healthy=not (too_short or results.state.died or findings or concerns),
        notes=[*concerns, *notes.remarks(run, findings, energy)],
        what_if=prediction,
    )


def _what_if(run: RunData, typed: dict[str, str]) -> WhatIf | None:
    if not typed:
        return None
    try:
        prediction = predict(run, changes := parse_changes(typed), typed)
    except NotCheckable as why:
        asked = " ".join(f"{key}={value}" for key, value in typed.items())
        raise UsageError(f"cannot predict {asked} from this run: {why}.") from None
    return replace(prediction, notes=[*notes.making_changes(run, changes), *prediction.notes])
