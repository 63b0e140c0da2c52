"""Collects what the report shows, fills in page.html, and writes the page."""

import os
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path

import jinja2
import numpy as np
from markupsafe import Markup
from msgspec.structs import asdict

from ddpjobs.analysis.compare.compare import compare_data, cost, split_by_phase
from ddpjobs.analysis.compare.ranking import choose
from ddpjobs.analysis.compare.settings_diff import encodable
from ddpjobs.analysis.compare.text import MAX_SIDE_BY_SIDE, is_side_by_side, is_sweep, rows, slowdowns
from ddpjobs.analysis.explain.explain import explain_run
from ddpjobs.analysis.explain.text import group_by_reason, headline
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Explanation
from ddpjobs.analysis.report import charts, timeline
from ddpjobs.analysis.report.activity import KEYS, Activity
from ddpjobs.analysis.report.charts import MAX_SINGLE, Lane, Plot, grouped, rank_lanes
from ddpjobs.analysis.report.metrics import metrics_plot, metrics_table
from ddpjobs.analysis.report.overlay import overlay
from ddpjobs.analysis.report.power import power
from ddpjobs.store.hdf5.read import release
from ddpjobs.store.metrics.best_values import directions, is_diagnostic
from ddpjobs.store.results import Results
from ddpjobs.util import units
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import mode_of, replacing
from ddpjobs.util.text import counted
from ddpjobs.util.version import __version__

Table = list[list[str]]

MAX_PLOTTED_RUNS = 24
MAX_SINGLED_OUT = 3
MAX_BARS = 48
FEW_LANES = 4
MAX_ATTEMPTS = 100
MAX_TEXT = 2000
MIN_SHARE = 0.001
"""A part below this share of the longest bar is invisible, and is left out of the legend."""

_FIX = "Name another file with -o, as in: -o report.html"


def write_report(runs: Mapping[str, Results], output: Path, by: str | None = None) -> None:
    """Writes the report on `runs`, by their labels. The baseline is the first, or the best by the metric `by`."""
    if not runs:
        raise UsageError("no run was given. Name at least one. To list your runs, use ddpjobs status.")
    target = Path(os.path.realpath(output))
    try:
        if target.exists() and (why := _why_not_replaceable(target, runs)):
            raise UsageError(f"{output} {why}. {_FIX}")
        mode = mode_of(*(run.path for run in runs.values() if run.path))
        with (
            replacing(target, mode=mode) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(_render(runs, by))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}. {_FIX}") from None


def _why_not_replaceable(target: Path, runs: Mapping[str, Results]) -> str | None:
    if not target.is_file():
        return "is a directory" if target.is_dir() else "is not a regular file"
    if any(run.path and run.path.exists() and target.samefile(run.path) for run in runs.values()):
        return "is one of the inputs"
    with target.open("rb") as file:
        beginning = file.read(16).lower()
    if beginning and not beginning.startswith(b"<!doctype html") and target.suffix.lower() not in (".html", ".htm"):
        return "exists and is not an HTML page"
    return None


def _render(runs: Mapping[str, Results], by: str | None) -> str:
    data = {label: RunData(results) for label, results in runs.items()}
    if by is not None and len(runs) == 1:  # Nothing is ranked, but a mistyped name is still refused.
        choose(by, [results.curves for results in runs.values()])
    if by is None and all(results.grid for results in runs.values()):
        names = directions([results.curves for results in runs.values()])
        by = next((name for name in names if not is_diagnostic(name)), None)
    comparison = compare_data(data, by) if len(runs) > 1 else None
    curves = None
    if comparison:
        labels = {encodable(label): label for label in runs}
        ordered = {labels[run.label]: runs[labels[run.label]] for run in comparison.runs}
        curves = overlay(comparison, [results.curves for results in ordered.values()])
        if comparison.by is not None:
            runs, data = ordered, {label: data[label] for label in ordered}
    explanations = {label: run.once(explain_run) for label, run in data.items()}
    plotted = list(runs)[:MAX_PLOTTED_RUNS]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printable
    )
    environment.loader = jinja2.PackageLoader(__package__, ".")
    return environment.get_template("page.html").render(
        runs=explanations,
        commands={label: _command(results) for label, results in runs.items()},
        plots={label: _plots(data[label], explanations[label], len(plotted)) for label in plotted},
        comparison=rows(comparison) if comparison else None,
        overlay=curves,
        is_ranked=comparison and comparison.by is not None,
        slowdowns=slowdowns(comparison) if comparison else [],
        costs=_costs(explanations) if comparison else None,
        folded=comparison and not is_side_by_side(comparison),
        is_sweep=comparison and is_sweep(comparison),
        version=__version__,
        units=units,
        counted=counted,
        headline=headline,
        group_by_reason=group_by_reason,
    )


def _command(results: Results) -> str:
    """Empty for an imported run."""
    return f"{results.attrs.get('script', '')} {shlex.join(results.attrs.get('arguments', []))}".strip()


def _printable(value: object) -> object:
    """Shortens a user's text, and escapes its unprintable characters."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = value if len(value) <= MAX_TEXT else f"{value[:MAX_TEXT]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _plots(run: RunData, explanation: Explanation, plotted_runs: int) -> dict[str, object]:
    """One run's plots and tables. A plot whose data were not measured is None or absent."""
    # The runs share the page's size. Each corner of a polygon takes about 10 bytes.
    corners = min(40_000, 80_000 // plotted_runs)
    metric_charts = min(24, 96 // plotted_runs)
    table_rows = min(1000, 2400 // plotted_runs)
    # The ranks that findings name keep their own lanes, so that a group's mean does not hide them.
    named = (rank for finding in explanation.findings if len(finding.ranks) <= MAX_SINGLE for rank in finding.ranks)
    singled_out = list(dict.fromkeys(named))[:MAX_SINGLED_OUT]

    release(run.results.dense_steps)  # A large run's report needs the memory, and mostly other columns.
    activity = Activity(run)
    metrics = list(run.results.curves.items())
    release(run.results.dense_steps)
    plots: dict[str, object] = {
        "metrics": metrics_plot(metrics, metric_charts),
        "metrics_table": metrics_table(metrics[:table_rows]),
        "metrics_count": len(metrics),
        "attempts": _attempts(run.results, min(table_rows, MAX_ATTEMPTS)),
        "restarts": _restarts(explanation, min(table_rows, MAX_ATTEMPTS)),
    }
    plots["time"], plots["time_table"] = _time_by_rank(activity, explanation, singled_out)
    if activity.clock.seconds > 0:
        shares = activity.whole_run()
        plots["power"] = power(activity, shares, singled_out, corners)
        limits = {"most_single": FEW_LANES, "groups": FEW_LANES} if plotted_runs > MAX_SIDE_BY_SIDE else {}
        groups = grouped(activity.ranks, singled_out, **limits)
        if 0 < len(explanation.recorded_ranks) < activity.ranks:
            groups = [range(rank, rank + 1) for rank in explanation.recorded_ranks[:MAX_SINGLE]]
        if groups and (explanation.steps or len(run.results.spans) or activity.children.exist):
            plots["whole_run"] = timeline.whole_run(activity, shares, groups, corners)
            plots["close_up"] = timeline.close_up(activity, groups, corners)
    return plots


def _time_by_rank(activity: Activity, explanation: Explanation, singled_out: list[int]) -> tuple[Plot | None, Table]:
    by_rank = [asdict(account) for account in explanation.time_by_rank]
    groups = grouped(len(by_rank), singled_out)
    numbers = explanation.recorded_ranks
    lanes = rank_lanes(activity.results, [range(numbers[own[0]], numbers[own[-1]] + 1) for own in groups])
    means = [{kind: np.array([by_rank[n][kind] for n in own], float).mean() for kind in by_rank[0]} for own in groups]
    caption = "A bar with several ranks shows their mean." if len(groups) < len(by_rank) else ""
    if activity.unmeasured:
        caption += " Time in phases that were not measured is shown as other."
    if not (plot := _bars(lanes, means, "Where each rank's time went", caption.strip())):
        return None, []
    table = [["", *(key.label for key in plot.legend)]]
    for lane, mean in zip(lanes, means, strict=True):
        table.append([lane.label, *(_seconds(mean[key.kind]) for key in plot.legend)])
    return plot, table


def _costs(explanations: dict[str, Explanation]) -> Plot | None:
    """The time of a sample in each run, or of a step if a run's samples are unknown."""
    timed = {label: run for label, run in explanations.items() if run.step_seconds}
    if not 0 < len(timed) <= MAX_BARS:
        return None
    by_sample = all(run.samples_per_second for run in timed.values())
    accounts = []
    for run in timed.values():
        seconds = cost(run, "sample" if by_sample else "step") or 0.0
        parts = split_by_phase(run, seconds) or {"other": seconds}
        accounts.append(parts | {"redone": parts.get("copies", 0.0)})
    what = f"Time per {'sample' if by_sample else 'step'} in each run, after warm-up"
    return _bars(list(map(Lane, timed)), accounts, what, f"{what}. Shorter is faster.")


def _bars(lanes: list[Lane], accounts: list[dict[str, float]], description: str, caption: str) -> Plot | None:
    """Stacked bars of seconds. A part that is missing or NaN is not drawn. None if there is no time to show."""
    seconds = np.fmax([[account.get(key.kind, 0.0) for key in KEYS] for account in accounts], 0)
    if not (longest := float(seconds.sum(axis=-1).max(initial=0))):
        return None
    edges = np.pad(seconds.cumsum(axis=1), ((0, 0), (1, 0)))
    seen = np.flatnonzero(seconds.max(axis=0) >= MIN_SHARE * longest)
    marks = [(KEYS[k].kind, [charts.stairs(own[k : k + 2], np.ones(1)) for own in edges]) for k in seen]
    return Plot([charts.lane_chart(description, lanes, marks, longest)], [KEYS[kind] for kind in seen], caption)


def _seconds(value: float) -> str:
    return units.seconds(value) if isfinite(value) else "-"


def _utc(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}" if isfinite(time) else ""


def _restarts(explanation: Explanation, most: int) -> Table:
    """A table of the last `most` restarts."""
    table = [["restart", "time (UTC)", "time lost", "cause", "reason"]]
    for number, one in list(enumerate(explanation.restarts, 1))[-most:]:
        table.append([str(number), _utc(one.time), _seconds(one.lost_seconds or 0), one.cause, one.reason])
    return table


def _attempts(results: Results, most: int) -> Table:
    """A table of the last `most` attempts."""
    table = [["attempt", "job", "ranks", "start (UTC)", "duration", "steps", "state", "reason"]]
    for row in results.attempts.tail(most).to_dict("records"):
        start = _utc(row["start"])
        duration = _seconds(row["end"] - row["start"])
        steps = f"{row['first_step']:,} to {row['last_step']:,}" if row["last_step"] >= 0 else ""
        cells = row["job_id"], f"{row['world_size']:,}", start, duration, steps, row["state"], row["reason"]
        table.append([str(row["attempt"]), *(cell or "-" for cell in cells)])
    return table
