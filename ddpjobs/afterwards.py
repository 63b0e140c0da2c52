"""What login-node scripts ask of runs that exist. It finds their results, and hands them to the analysis."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ddpjobs.config.errors import UsageError
from ddpjobs.launch.api import load
from ddpjobs.launch.locate import find_runs
from ddpjobs.launch.request import PathLike
from ddpjobs.store.results import Results

if TYPE_CHECKING:
    from ddpjobs.analysis.answers import Explanation
    from ddpjobs.analysis.comparison import Comparison

RunLike = PathLike | int | Results


def explain(run: RunLike, what_if: Mapping[str, object] | Iterable[str] | str = ()) -> "Explanation":
    """Where a run's time and energy went, and what to change. `what_if` is such as `{"workers": 4}`."""
    from ddpjobs.analysis import explanation

    return explanation.explain(run if isinstance(run, Results) else load(run), what_if)


def compare(*runs: RunLike) -> "Comparison":
    """Runs side by side. The first is the baseline, and a folder of runs stands for them all."""
    from ddpjobs.analysis import comparison

    if len(found := _labelled(runs)) < 2:
        raise UsageError("name two runs or more to compare. For one, there is ddpjobs explain.")
    return comparison.compare(found)


def report(*runs: RunLike, output: PathLike | None = None) -> Path:
    """Writes one HTML page, and returns its path. The default is report.html, for one run in its folder."""
    from ddpjobs.analysis.report import write_report

    if not (found := _labelled(runs)):
        raise UsageError("name a run to report on. ddpjobs status lists those under ./runs.")
    file = next(iter(found.values())).path if len(found) == 1 else None
    beside = file.with_name("report.html" if file.name == "results.h5" else f"{file.stem}.html") if file else None
    default = beside if beside and os.access(beside.parent, os.W_OK) else "report.html"
    write_report(found, path := Path(os.path.expanduser(output or default)))
    return path


def import_logs(files: PathLike | Iterable[PathLike], output: PathLike) -> Results:
    """Profiler traces, nvidia-smi CSV and NCCL logs as one results file."""
    from ddpjobs.analysis import importers

    importers.import_logs([files] if isinstance(files, str | os.PathLike) else list(files), output)
    return load(output)


def _labelled(runs: Iterable[RunLike]) -> dict[str, Results]:
    """Each by what the user called it."""
    found: dict[str, Results] = {}

    def add(label: str, results: Results) -> None:
        names = (label if number == 1 else f"{label} ({number})" for number in range(1, len(found) + 2))
        found[next(name for name in names if name not in found)] = results

    for run in runs:
        if isinstance(run, Results):
            add(run.name, run)
        elif isinstance(run, int):
            add(str(run), load(run))
        elif os.path.isdir(run) and len(folders := find_runs(run)) > 1:
            for folder in folders:
                add(os.path.join(run, folder.path.name), load(folder.path))
        else:
            add(os.fspath(run), load(run))
    return found
