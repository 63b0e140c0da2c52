"""Puts the page in its place, and over nothing that matters."""

import os
from collections.abc import Mapping
from pathlib import Path

from ddpjobs.analysis.report.page import render
from ddpjobs.store.results import Results
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import mode_of, replacing

_REMEDY = "Name another file with -o, as in: -o report.html"


def write_report(runs: Mapping[str, Results], output: Path) -> None:
    """Writes the report on `runs`, by their labels. The first is the baseline of the others."""
    if not runs:
        raise UsageError("a report needs a run. Name at least one: ddpjobs status lists those under ./runs.")
    target = Path(os.path.realpath(output))
    try:
        if target.exists() and (why := _why_kept(target, runs)):
            raise UsageError(f"{output} {why}. {_REMEDY}")
        mode = mode_of(*(run.path for run in runs.values() if run.path))
        with (
            replacing(target, mode=mode) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(render(runs))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}. {_REMEDY}") from None


def _why_kept(target: Path, runs: Mapping[str, Results]) -> str | None:
    if not target.is_file():
        return "is a folder" if target.is_dir() else "is not a plain file"
    if any(run.path and run.path.exists() and target.samefile(run.path) for run in runs.values()):
        return "is one of the inputs"
    with target.open("rb") as file:
        beginning = file.read(16).lower()
    if beginning and not beginning.startswith(b"<!doctype html") and target.suffix.lower() not in (".html", ".htm"):
        return "exists and is not an HTML page"
    return None
