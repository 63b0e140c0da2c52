"""`ddpjobs compare`: runs against the first of them."""

from collections.abc import Mapping

from msgspec.structs import replace

from ddpjobs.analysis.compare.interference import find_slowdown
from ddpjobs.analysis.compare.settings_diff import differences, encodable
from ddpjobs.analysis.compare.text import rows
from ddpjobs.analysis.compare.types import NOISE, PHASES, Basis, ComparedRun, Comparison, Phase
from ddpjobs.analysis.explain.explain import explain_run
from ddpjobs.analysis.model.metrics import final_values
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Explanation
from ddpjobs.store.results import Results
from ddpjobs.util.errors import UsageError

__all__ = ["ComparedRun", "Comparison", "Phase", "compare", "rows"]

Explained = Mapping[str, tuple[RunData, Explanation]]


def compare(runs: Mapping[str, Results]) -> Comparison:
    """`runs` are by their labels, and the first is the baseline."""
    return compare_explained(explain_all(runs))


def explain_all(runs: Mapping[str, Results]) -> Explained:
    return {label: (data := RunData(results), explain_run(data)) for label, results in runs.items()}


def compare_explained(runs: Explained) -> Comparison:
    if len(runs) < 2:
        raise UsageError("a comparison needs two different runs, so name two runs or more. For one: ddpjobs explain.")
    runs = _baseline_first(runs)
    labels, (records, explanations) = list(map(encodable, runs)), zip(*runs.values(), strict=True)
    compared = [
        replace(
            _against(explanations[0], run, label, data.results), slowdown=find_slowdown(records[0], data, labels[0])
        )
        for label, data, run in zip(labels, records, explanations, strict=True)
    ]
    if len(runs) == 2 and (reverse := find_slowdown(records[1], records[0], labels[1])) and reverse.causes:
        compared[0] = replace(compared[0], slowdown=reverse)
    settings = differences([(data.results, explanation) for data, explanation in runs.values()])
    return Comparison(baseline=labels[0], runs=compared, settings=settings)


def _baseline_first(runs: Explained) -> Explained:
    """Nobody chose the first run of a sweep, so one that is too short gives way to the first that is not."""
    first, (data, _) = next(iter(runs.items()))
    judged = (label for label, (_, run) in runs.items() if not run.too_short)
    baseline = next(judged, first) if data.results.grid else first
    return {baseline: runs[baseline], **runs}


def _against(baseline: Explanation, run: Explanation, label: str, results: Results) -> ComparedRun:
    basis: Basis | None = None
    speedup = efficiency = phase = None
    if (old := cost(baseline, "sample")) and (new := cost(run, "sample")):
        basis, speedup = "sample", old / new
        efficiency = speedup * baseline.ranks / run.ranks if run.ranks != baseline.ranks else None
        phase = _phase(baseline, run, baseline.ranks * old, run.ranks * new)
    elif (old := cost(baseline, "step")) and (new := cost(run, "step")):
        basis, speedup, phase = "step", old / new, _phase(baseline, run, old, new)
    return ComparedRun(
        label=label,
        name=run.name,
        state=run.state,
        ranks=run.ranks,
        nodes=run.nodes,
        attempts=run.attempts,
        steps=run.steps,
        too_short=run.too_short,
        wall_seconds=run.wall_seconds,
        step_seconds=run.step_seconds,
        samples_per_second=run.samples_per_second,
        joules=run.energy.joules if run.energy else None,
        joules_per_sample=run.energy.joules_per_sample if run.energy else None,
        finding=next(iter(run.findings), None),
        basis=basis,
        speedup=speedup,
        scaling_efficiency=efficiency,
        phase=phase,
        reason=run.reason,
        grid={encodable(name): encodable(value) for name, value in results.grid.items()},
        metrics=final_values(results.arrays("metrics")),
    )


def cost(run: Explanation, basis: Basis) -> float | None:
    """The seconds for a step, or for a sample of the data set, with the evaluations and saves between steps."""
    if not run.step_seconds:
        return None
    seconds = sum(_parts(run).values())
    if basis == "step":
        return seconds
    return seconds / (run.samples_per_second * run.step_seconds) if run.samples_per_second else None


def _parts(run: Explanation) -> dict[str, float]:
    """Where each rank reads every sample, it takes so many steps to do the work of one."""
    step = run.step_seconds or 0.0
    copies = next((finding.figures["copies"] for finding in run.findings if finding.cause == "duplicated-data"), 1)
    between = {name: copies * seconds for name, seconds in (run.between_steps or {}).items()}
    return dict.fromkeys(PHASES, 0.0) | (run.step_time or {"other": step}) | between | {"copies": (copies - 1) * step}


def _phase(baseline: Explanation, run: Explanation, old_cost: float, new_cost: float) -> Phase | None:
    old, new = split_by_phase(baseline, old_cost), split_by_phase(run, new_cost)
    if old is None or new is None or abs(new_cost / old_cost - 1) < NOISE:
        return None
    shares = {name: (new[name] - old[name]) / (new_cost - old_cost) for name in PHASES}
    name = max(shares, key=shares.__getitem__)
    return Phase(name=name, baseline_seconds=old[name], seconds=new[name], share=shares[name])


def split_by_phase(run: Explanation, seconds: float) -> dict[str, float] | None:
    """`seconds`, in the proportions of the run's mean step. None if its phases were not measured."""
    if not run.step_time or not sum(run.step_time.values()) > run.step_time["other"]:
        return None
    parts = _parts(run)
    return {name: seconds * part / sum(parts.values()) for name, part in parts.items()}
