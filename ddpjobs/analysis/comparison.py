"""`ddpjobs compare`: runs against the first of them. `--json` prints these Structs, so their fields are public."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from ddpjobs.analysis import phrases
from ddpjobs.analysis.answers import Explanation, Finding
from ddpjobs.analysis.differences import differences, encodable
from ddpjobs.analysis.explanation import explain
from ddpjobs.config.errors import UsageError
from ddpjobs.store.results import Results

NOISE = 0.03
"""Runs whose costs are closer than this have no difference to explain."""
MOST_SIDE_BY_SIDE = 3
"""With more runs, each is a row and not a column."""
MOST_SETTING_COLUMNS = 4
WIDEST_VALUE = 32

Basis = Literal["sample", "step"]

_PHASES = {
    "data": "waiting for batches",
    "compute": "computing",
    "network": "the network",
    "wait": "waiting for other ranks",
    "eval": "evaluating",
    "checkpoint": "saving",
    "copies": "samples that another rank has too",
    "other": "what is outside the measured phases",
}


class Phase(Struct, frozen=True, kw_only=True):
    """The part of a step that explains most of a difference."""

    name: str
    baseline_seconds: float
    seconds: float
    """For each sample, or step, and summed over the ranks. Perfect scaling would leave it as it was."""
    share: float
    """Of the whole difference. Above 1 if other phases went the other way."""


class ComparedRun(Struct, frozen=True, kw_only=True):
    """What was not measured is None."""

    label: str
    name: str
    state: str
    ranks: int
    nodes: int | None
    attempts: int
    steps: int
    too_short: bool
    wall_seconds: float
    step_seconds: float | None
    samples_per_second: float | None
    joules: float | None
    joules_per_sample: float | None
    finding: Finding | None
    """The costliest."""
    basis: Basis | None
    """What `speedup` and `phase` count: samples, or steps if either run's samples are unknown."""
    speedup: float | None
    scaling_efficiency: float | None
    """The speed-up over the ratio of the ranks. None if they are as many, or if samples are unknown."""
    phase: Phase | None
    """None too if there is no difference to speak of."""


class Comparison(Struct, frozen=True, kw_only=True):
    baseline: str
    runs: list[ComparedRun]
    """The baseline first."""
    settings: dict[str, list[str | None]]
    """Only those that differ, each with its value in each run."""


def compare(runs: Mapping[str, Results]) -> Comparison:
    """`runs` are by their labels, and the first is the baseline."""
    return compare_explained({label: (results, explain(results)) for label, results in runs.items()})


def compare_explained(runs: Mapping[str, tuple[Results, Explanation]]) -> Comparison:
    if len(runs) < 2:
        raise UsageError("a comparison needs two different runs. Name another, or look at one with: ddpjobs explain.")
    _, baseline = next(iter(runs.values()))
    compared = [_against(baseline, run, encodable(label)) for label, (_, run) in runs.items()]
    return Comparison(baseline=compared[0].label, runs=compared, settings=differences(list(runs.values())))


def _against(baseline: Explanation, run: Explanation, label: str) -> ComparedRun:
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
    return dict.fromkeys(_PHASES, 0.0) | (run.step_time or {"other": step}) | between | {"copies": (copies - 1) * step}


def _phase(baseline: Explanation, run: Explanation, old_cost: float, new_cost: float) -> Phase | None:
    old, new = split_by_phase(baseline, old_cost), split_by_phase(run, new_cost)
    if old is None or new is None or abs(new_cost / old_cost - 1) < NOISE:
        return None
    shares = {name: (new[name] - old[name]) / (new_cost - old_cost) for name in _PHASES}
    name = max(shares, key=shares.__getitem__)
    return Phase(name=name, baseline_seconds=old[name], seconds=new[name], share=shares[name])


def split_by_phase(run: Explanation, seconds: float) -> dict[str, float] | None:
    """`seconds`, in the proportions of the run's mean step. None if its phases were not measured."""
    if not run.step_time or not sum(run.step_time.values()) > run.step_time["other"]:
        return None
    parts = _parts(run)
    return {name: seconds * part / sum(parts.values()) for name, part in parts.items()}


def rows(comparison: Comparison) -> tuple[list[list[str]], list[str]]:
    """The rows of a table, with its heading first, and the sentences that go below it."""
    runs = comparison.runs
    is_wide = len(runs) <= MOST_SIDE_BY_SIDE
    settings = list(comparison.settings.items())
    shown = settings if is_wide else settings[:MOST_SETTING_COLUMNS]
    table = [
        ["run", *(run.label for run in runs)],
        *([_clipped([key])[0], *_clipped(values)] for key, values in shown),
        *([heading, *map(cell, runs)] for heading, cell in _figures(runs, is_wide).items()),
    ]
    sentences = [*(_one_by_one(runs) if is_wide else _in_sum(runs)), *_caveats(runs)]
    if left_out := [key for key, _ in settings[len(shown) :]]:
        sentences.append(f"They also differ in {phrases.listed(left_out)}. --json has every value.")
    if not settings:
        sentences.append("No recorded setting differs.")
    return table if is_wide else [list(row) for row in zip(*table, strict=True)], sentences


def _figures(runs: list[ComparedRun], is_wide: bool) -> dict[str, Callable[[ComparedRun], str]]:
    """With a row for each run, only the columns that say something, so that the row fits a line."""
    scaled = any(run.scaling_efficiency for run in runs)
    figures: list[tuple[str, bool, Callable[[ComparedRun], str]]] = [
        ("state", is_wide or any(run.state != "completed" for run in runs), lambda run: run.state),
        ("attempts", is_wide and any(run.attempts > 1 for run in runs), lambda run: str(run.attempts)),
        ("steps", is_wide, lambda run: f"{run.steps:,}"),
        ("time", is_wide, lambda run: _or_dash(run.wall_seconds or None, phrases.seconds)),
        ("energy", is_wide and any(run.joules for run in runs), lambda run: _or_dash(run.joules, phrases.joules)),
        ("step", True, lambda run: _or_dash(run.step_seconds, phrases.seconds)),
        ("samples/s", True, lambda run: _or_dash(run.samples_per_second, phrases.figure)),
        ("speed-up", True, lambda run: _or_dash(run.speedup, phrases.times)),
        ("scaling", scaled, lambda run: _or_dash(run.scaling_efficiency, phrases.share)),
        (
            "energy/sample",
            is_wide or any(run.joules_per_sample for run in runs),
            lambda run: _or_dash(run.joules_per_sample, phrases.joules),
        ),
        ("explained by", True, _phase_cell),
        ("first finding", True, lambda run: run.finding.cause if run.finding else "-" if run.too_short else "none"),
    ]
    return {heading: cell for heading, wanted, cell in figures if wanted}


def _or_dash(value: float | None, text: Callable[[float], str]) -> str:
    return "-" if value is None else text(value)


def _phase_cell(run: ComparedRun) -> str:
    if not run.phase:
        return "-"
    return f"{'more' if run.phase.seconds > run.phase.baseline_seconds else 'less'} {run.phase.name}"


def _clipped(values: list[str | None]) -> list[str]:
    """A long value is cut to the part where it begins to differ from the others."""
    known = [value for value in values if value]
    same = next((n for n, letters in enumerate(zip(*known, strict=False)) if len(set(letters)) > 1), None)
    same = min(map(len, known), default=0) if same is None and len(set(known)) > 1 else same or 0

    def clip(value: str) -> str:
        if len(value) > WIDEST_VALUE and same > WIDEST_VALUE // 2:
            value = "..." + value[min(same - WIDEST_VALUE // 4, len(value) - WIDEST_VALUE + 3) :]
        return value if len(value) <= WIDEST_VALUE else value[: WIDEST_VALUE - 3] + "..."

    return ["-" if value is None else clip(value) for value in values]


def _one_by_one(runs: list[ComparedRun]) -> Iterator[str]:
    baseline, *others = runs
    for run in others:
        if run.speedup is not None:
            yield f"{run.label} {_speed(run, run.speedup, baseline)}{_why(run)}{_energy(run, baseline)}"


def _in_sum(runs: list[ComparedRun]) -> Iterator[str]:
    baseline = runs[0]
    speedups = {n: run.speedup for n, run in enumerate(runs) if run.speedup is not None}
    if len(speedups) > 1:
        for word, pick in (("fastest", max), ("slowest", min)):
            run = runs[number := pick(speedups, key=speedups.__getitem__)]
            more = f" It {_speed(run, speedups[number], baseline)}{_why(run)}" if number else ""
            yield f"The {word} is {run.label}{'' if number else ', the baseline'}.{more}"
    costs = {run.label: run.joules_per_sample for run in runs if run.joules_per_sample}
    if len(costs) > 1:
        label = min(costs, key=costs.__getitem__)
        yield f"{label} uses the least energy, {phrases.joules(costs[label])} a sample."


def _speed(run: ComparedRun, speedup: float, baseline: ComparedRun) -> str:
    pace = "about as fast" if abs(speedup - 1) < NOISE else f"{speedup:.2f} times as fast"
    if run.scaling_efficiency is None:
        return f"{'trains' if run.basis == 'sample' else 'steps'} {pace} as {baseline.label}."
    ranks = f"{run.ranks:,} against {baseline.ranks:,} ranks"
    return f"trains {pace} as {baseline.label}, on {ranks}: {run.scaling_efficiency:.0%} of perfect scaling."


def _why(run: ComparedRun) -> str:
    if not (phase := run.phase):
        return ""
    change = "loss" if phase.seconds > phase.baseline_seconds else "gain"
    if run.scaling_efficiency is not None:
        change += " against that"
    part = "All" if phase.share >= 0.995 else f"{phase.share:.0%}"
    count, unit = (1000, "for 1,000 samples, summed over the ranks") if run.basis == "sample" else (1, "a step")
    old, new = (phrases.seconds(count * seconds) for seconds in (phase.baseline_seconds, phase.seconds))
    return f" {part} of the {change} is in {_PHASES[phase.name]}, which went from {old} to {new} {unit}."


def _energy(run: ComparedRun, baseline: ComparedRun) -> str:
    if not (run.joules_per_sample and baseline.joules_per_sample):
        return ""
    change = run.joules_per_sample / baseline.joules_per_sample - 1
    amount = "about as much" if abs(change) < NOISE else f"{abs(change):.0%} {'more' if change > 0 else 'less'}"
    return f" A sample takes {amount} energy."


def _caveats(runs: list[ComparedRun]) -> Iterator[str]:
    if not runs[0].step_seconds:
        yield f"The baseline, {runs[0].label}, has no timed step, so there is no speed-up. Name another run first."
    groups = {
        "No step was timed in {}.": [run for run in runs[1:] if not run.step_seconds],
        "Too few steps to judge the speed by: {}.": [run for run in runs if run.too_short and run.step_seconds],
        "Still running, so the figures will change: {}.": [run for run in runs if run.state == "running"],
        "Compared by the step, which is fair only if a step is the same work, since samples are unknown: {}.": [
            run for run in runs[1:] if run.basis == "step"
        ],
    }
    for sentence, group in groups.items():
        if group:
            yield sentence.format(phrases.listed(run.label for run in group))
