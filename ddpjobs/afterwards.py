"""What login-node scripts ask of runs that exist. It finds their results, and hands them to the analysis."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ddpjobs.launch.api import load
from ddpjobs.launch.locate import find_runs
from ddpjobs.launch.request import PathLike
from ddpjobs.store.results import Results

if TYPE_CHECKING:
    from ddpjobs.analysis.answers import Explanation
    from ddpjobs.analysis.compared import Comparison

RunLike = PathLike | int | Results


def explain(run: RunLike, what_if: Mapping[str, object] | Iterable[str] | str = ()) -> "Explanation":
    """Where a run's time and energy went, and what to change. `what_if` is such as `{"workers": 4}`."""
    from ddpjobs.analysis import explanation

    return explanation.explain(run if isinstance(run, Results) else _sparing(run), what_if)


def compare(*runs: RunLike) -> "Comparison":
    """Runs side by side. The first is the baseline, and a folder of runs stands for them all."""
    from ddpjobs.analysis import comparison

    return comparison.compare(_labelled(runs))


def report(*runs: RunLike, output: PathLike | None = None) -> Path:
    """Writes one HTML page, and returns its path. The default is report.html, for one run or a sweep in its folder."""
    from ddpjobs.analysis.report import write_report

    found = _labelled(runs)
    write_report(found, path := Path(os.path.expanduser(output or _place_for_a_report(list(found.values())))))
    return path


def _place_for_a_report(runs: list[Results]) -> Path:
    files, place = [run.path for run in runs if run.path], Path("report.html")
    if len(files) == len(runs) == 1:
        place = files[0].with_name("report.html" if files[0].name == "results.h5" else f"{files[0].stem}.html")
    elif all(run.grid for run in runs) and len({file.parent.parent for file in files}) == 1:
        place = files[0].parent.with_name("report.html") if files[0].name == "results.h5" else place
    return place if os.access(place.parent, os.W_OK) else Path("report.html")


def import_logs(files: PathLike | Iterable[PathLike], output: PathLike) -> Results:
    """Profiler traces, nvidia-smi CSV and NCCL logs as one results file."""
    from ddpjobs.analysis import importers

    importers.import_logs([files] if isinstance(files, str | os.PathLike) else list(files), output)
    return load(output)


def _sparing(run: PathLike | int) -> Results:
    return load(run, sparing=True)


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
            add(str(run), _sparing(run))
        elif os.path.isdir(run) and len(folders := find_runs(run)) > 1:
            for folder in folders:
                add(os.path.join(run, folder.path.name), _sparing(folder.path))
        else:
            add(os.fspath(run), _sparing(run))
    return found
