"""The commands for runs that exist: status, logs and cancel."""

import os
import sys
import time
from typing import Annotated

import typer

from ddpjobs.cli.text import as_json, note, say, short_path, table
from ddpjobs.config.durations import format_duration
from ddpjobs.config.errors import UsageError
from ddpjobs.config.states import WRONG_REQUEST
from ddpjobs.launch.handle import SLOWEST_POLL_SECONDS, Run
from ddpjobs.launch.locate import find_runs, runs_in
from ddpjobs.launch.logs import Line, LogReader, labelled
from ddpjobs.launch.status import Status, describe, describe_file, refresh
from ddpjobs.store.folder import DEFAULT_PARENT, RunFolder
from ddpjobs.store.manifest import read_manifest

_HINT_SECONDS = 10.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    runs: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until all are over.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON list; with --watch, the last.")] = False,
) -> None:
    """Tell the state of runs.

    RUN is a run's folder, its job id, a results file or a folder of runs. Default: all under ./runs.
    """
    files = [run for run in runs or () if os.path.isfile(run) and not RunFolder.at(os.path.dirname(run)).holds_run()]
    copies = [describe_file(file) for file in files]
    named = [folder for run in runs or () if run not in files for folder in find_runs(run)]
    folders = list(dict.fromkeys(named if runs else runs_in(DEFAULT_PARENT)))
    readable = [folder for folder in folders if _is_readable(folder)]

    start, shown = time.monotonic(), None
    while True:
        statuses = [*map(describe, readable, refresh(readable)), *copies]
        going_on = watch and any(entry.state.active for entry in statuses[: len(readable)])
        if not json and (news := [(entry.state, entry.reason, entry.step) for entry in statuses]) != shown:
            if watch and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            print(_table(statuses) if statuses else f"There are no runs under ./{DEFAULT_PARENT}.", flush=True)
            shown = None if sys.stdout.isatty() else news
        if not going_on:
            break
        time.sleep(min(max(1.0, (time.monotonic() - start) / 30), SLOWEST_POLL_SECONDS))
    if json:
        print(as_json(statuses))
    if len(readable) < len(folders):
        raise typer.Exit(WRONG_REQUEST)


def _is_readable(folder: RunFolder) -> bool:
    """One damaged run must not hide the others."""
    try:
        read_manifest(folder)
    except UsageError as error:
        note(f"ddpjobs: {error}")
        return False
    return True


def _table(statuses: list[Status]) -> str:
    rows = [("RUN", "STATE", "JOB", "RANKS", "STEP", "TIME", "REASON")]
    for entry in statuses:
        took = format_duration(entry.seconds) if entry.seconds is not None else "-"
        counts = str(entry.ranks), str(entry.step or "-")
        rows.append((short_path(entry.dir), entry.state, entry.job_id or "-", *counts, took, entry.reason))
    return table(rows)


def logs(
    run: Annotated[str, typer.Argument(metavar="RUN", hidden=True)],
    rank: Annotated[int | None, typer.Option("--rank", "-r", metavar="R", help="That rank's output alone.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run is over.")] = False,
) -> None:
    """Print what a run's launcher and ranks printed.

    RUN is the run's folder or its job id.
    """
    found = Run(run)
    manifest = read_manifest(found.folder)
    if manifest.launcher == "none":
        raise UsageError(f"{run} was not started by ddpjobs, so its output went to its own terminal or Slurm log.")
    ranks = max([manifest.ranks, *(attempt.world_size for attempt in manifest.attempts)])
    if rank is not None and not 0 <= rank < ranks:
        raise UsageError(f"{run} has no rank {rank}. Give a rank from 0 to {ranks - 1}.")
    reader = LogReader(found.folder, None if rank is None else [rank], launcher=rank is None)

    def show(line: Line) -> None:
        print(labelled(line) if rank is None else line.text)

    for _ in found.watch() if follow else ():
        for line in reader.read():
            show(line)
        sys.stdout.flush()
        time.sleep(0.2)
    for line in reader.read(to_the_end=True):
        show(line)
    if not found.folder.launcher_log.exists():
        current = found.status()
        note(f"It has printed nothing, and is {current.state}" + (f": {current.reason}" if current.reason else "."))


def cancel(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", hidden=True)],
    now: Annotated[bool, typer.Option("--now", help="Do not wait for the script to save.")] = False,
) -> None:
    """End runs.

    Each first saves, unless --now. RUN is a run's folder, its job id or a folder of runs.
    """
    found = [Run(folder.path) for folder in dict.fromkeys(folder for run in runs for folder in find_runs(run))]
    active = []
    for run in found:
        if (state := run.state).active:
            run.cancel(now, wait=False)
            active.append(run)
        else:
            say(f"{short_path(run.dir)}: already {state}")
    for run in active:
        try:
            run.wait(_HINT_SECONDS)
        except TimeoutError:
            note(f"{short_path(run.dir)}: waiting for it to save. To end it without that, add --now.")
        state, checkpoints = run.wait(), run.folder.list_checkpoints()
        say(
            f"{short_path(run.dir)}: {state}"
            + (f"; it can be resumed from step {checkpoints[-1][1]}" if checkpoints else "")
        )
