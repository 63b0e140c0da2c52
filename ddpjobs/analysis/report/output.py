"""Writes the report, and refuses to overwrite a file that is not an HTML page."""

import os
from collections.abc import Mapping
from pathlib import Path

from ddpjobs.analysis.report.page import render
from ddpjobs.store.results import Results
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import mode_of, replacing

_FIX = "Name another file with -o, as in: -o report.html"


def write_report(runs: Mapping[str, Results], output: Path) -> None:
    """Writes the report on `runs`, by their labels. The first is the baseline of the others."""
    if not runs:
        raise UsageError("no run was given. Name at least one run. ddpjobs status lists the runs under ./runs.")
    target = Path(os.path.realpath(output))
    try:
        if target.exists() and (why := _why_not_replaceable(target, runs)):
            raise UsageError(f"{output} {why}. {_FIX}")
        mode = mode_of(*(run.path for run in runs.values() if run.path))
        with (
            replacing(target, mode=mode) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(render(runs))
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
