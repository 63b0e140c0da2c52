"""Collects what the report shows, and fills in page.html."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from math import isfinite

import jinja2
import numpy as np
from markupsafe import Markup
from msgspec.structs import asdict

from ddpjobs.analysis.compare.compare import compare_explained, cost, explain_all, split_by_phase
from ddpjobs.analysis.compare.interference_text import slowdowns
from ddpjobs.analysis.compare.text import MAX_SIDE_BY_SIDE, is_side_by_side, is_sweep, rows
from ddpjobs.analysis.explain.text import headline
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Explanation
from ddpjobs.analysis.report import timeline
from ddpjobs.analysis.report.activity import ACCOUNT, Activity
from ddpjobs.analysis.report.bars import bars
from ddpjobs.analysis.report.charts import Lane, Plot
from ddpjobs.analysis.report.children import Children
from ddpjobs.analysis.report.groups import MAX_SINGLE, culprits, grouped, rank_lanes
from ddpjobs.analysis.report.metrics import MetricCharts, metrics
from ddpjobs.analysis.report.power import power
from ddpjobs.store.results import Results
from ddpjobs.util import units
from ddpjobs.util.text import counted
from ddpjobs.util.version import __version__

TextTable = list[list[str]]

MAX_PLOTTED_RUNS = 24
MAX_BARS = 48
FEW_LANES = 4
MAX_ATTEMPTS = 100
MAX_TEXT = 2000


@dataclass(frozen=True)
class SizeBudget:
    """A run's share of the page's size."""

    corners: int
    """The most polygon corners in a plot. Each takes about 10 bytes."""
    metric_charts: int
    table_rows: int
    few_lanes: bool

    @classmethod
    def among(cls, runs: int) -> "SizeBudget":
        return cls(min(40_000, 80_000 // runs), min(24, 96 // runs), min(1000, 2400 // runs), runs > MAX_SIDE_BY_SIDE)


@dataclass(frozen=True, kw_only=True)
class Plots:
    """None where the data were not measured."""

    time: Plot | None
    time_table: TextTable
    whole_run: Plot | None
    close_up: Plot | None
    power: Plot | None
    metrics: MetricCharts | None
    attempts: TextTable


@dataclass(frozen=True, kw_only=True)
class Section:
    label: str
    command: str
    explanation: Explanation
    plots: Plots | None
    """None after the first MAX_PLOTTED_RUNS runs."""


def render(runs: Mapping[str, Results]) -> str:
    explained = explain_all(runs)
    comparison = compare_explained(explained) if len(runs) > 1 else None
    budget = SizeBudget.among(min(len(runs), MAX_PLOTTED_RUNS))
    sections = [
        Section(
            label=label,
            command=_command(run.results),
            explanation=explanation,
            plots=_plots(run, explanation, budget) if number < MAX_PLOTTED_RUNS else None,
        )
        for number, (label, (run, explanation)) in enumerate(explained.items())
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printable
    )
    return environment.from_string(_resource("page.html")).render(
        style=Markup(_resource("page.css")),
        sections=sections,
        comparison=rows(comparison) if comparison else None,
        slowdowns=slowdowns(comparison) if comparison else [],
        costs=_costs(sections) if comparison else None,
        folded=comparison and not is_side_by_side(comparison),
        is_sweep=comparison and is_sweep(comparison),
        most_plotted=MAX_PLOTTED_RUNS,
        version=__version__,
        units=units,
        counted=counted,
        headline=headline,
    )


def _command(results: Results) -> str:
    """Empty for an imported run."""
    return f"{results.attrs.get('script', '')} {shlex.join(results.attrs.get('arguments', []))}".strip()


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _printable(value: object) -> object:
    """Shortens a user's text, and escapes its unprintable characters."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = value if len(value) <= MAX_TEXT else f"{value[:MAX_TEXT]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _plots(run: RunData, explanation: Explanation, budget: SizeBudget) -> Plots:
    results = run.results
    activity = Activity(run)
    singled_out = culprits(explanation)
    whole_run = close_up = watts = None
    if activity.clock.seconds > 0:
        shares = activity.whole_run()
        watts = power(activity, shares, singled_out, budget.corners)
        limits = {"most_single": FEW_LANES, "groups": FEW_LANES} if budget.few_lanes else {}
        children = Children(results, activity.clock)
        groups = grouped(activity.ranks, singled_out, **limits)
        if 0 < len(recorded := explanation.recorded_ranks) < activity.ranks:
            groups = [range(rank, rank + 1) for rank in recorded[:MAX_SINGLE]]
        if groups and (explanation.steps or len(results.spans) or children.exist):
            whole_run = timeline.whole_run(activity, shares, children, groups, budget.corners)
            close_up = timeline.close_up(activity, children, groups, budget.corners)
    time, time_table = _time_by_rank(activity, explanation, singled_out)
    return Plots(
        time=time,
        time_table=time_table,
        whole_run=whole_run,
        close_up=close_up,
        power=watts,
        metrics=metrics(results.arrays("metrics"), budget.metric_charts, budget.table_rows),
        attempts=_attempts(results, min(budget.table_rows, MAX_ATTEMPTS)),
    )


def _time_by_rank(
    activity: Activity, explanation: Explanation, singled_out: list[int]
) -> tuple[Plot | None, TextTable]:
    by_rank = [asdict(account) for account in explanation.time_by_rank]
    groups = grouped(len(by_rank), singled_out)
    numbers = explanation.recorded_ranks
    lanes = rank_lanes(activity.results, [range(numbers[own[0]], numbers[own[-1]] + 1) for own in groups])
    means = [{kind: np.array([by_rank[n][kind] for n in own], float).mean() for kind, _ in ACCOUNT} for own in groups]
    caption = "A bar with several ranks shows their mean." if len(groups) < len(by_rank) else ""
    if activity.unmeasured:
        caption += " Time in phases that were not measured is shown as other."
    if not (plot := bars(lanes, means, "Where each rank's time went", caption.strip())):
        return None, []
    table = [
        [lane.label, *(_seconds(mean[kind]) for kind, _ in plot.legend)]
        for lane, mean in zip(lanes, means, strict=True)
    ]
    return plot, [["", *(key.label for key in plot.legend)], *table]


def _seconds(value: float) -> str:
    return units.seconds(value) if isfinite(value) else "-"


def _costs(sections: list[Section]) -> Plot | None:
    """The time of a sample in each run, or of a step if a run's samples are unknown."""
    timed = {section.label: section.explanation for section in sections if section.explanation.step_seconds}
    if not 0 < len(timed) <= MAX_BARS:
        return None
    by_sample = all(run.samples_per_second for run in timed.values())
    accounts = []
    for run in timed.values():
        seconds = cost(run, "sample" if by_sample else "step") or 0.0
        parts = split_by_phase(run, seconds) or {"other": seconds}
        accounts.append(parts | {"redone": parts.get("copies", 0.0)})
    what = f"Time per {'sample' if by_sample else 'step'} in each run, after warm-up"
    return bars(list(map(Lane, timed)), accounts, what, f"{what}. Shorter is faster.")


def _attempts(results: Results, most: int) -> TextTable:
    """A table of the last `most` attempts."""
    table = [["attempt", "job", "ranks", "start (UTC)", "duration", "steps", "state", "reason"]]
    for attempt in results.attempts.tail(most).to_dict("records"):
        start = attempt["start"]
        took = attempt["end"] - attempt["start"]
        table.append(
            [
                str(attempt["attempt"]),
                attempt["job_id"] or "-",
                f"{attempt['world_size']:,}",
                f"{datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M:%S}" if isfinite(start) else "-",
                _seconds(took),
                f"{attempt['first_step']:,} to {attempt['last_step']:,}" if attempt["last_step"] >= 0 else "-",
                attempt["state"],
                attempt["reason"] or "-",
            ]
        )
    return table
