"""The commands for runs that exist: status, logs and cancel."""

import math
import os
import sys
import time
from typing import Annotated

import typer

from ddpjobs.cli.output import as_json, note, say, short_path
from ddpjobs.cli.status_table import status_table
from ddpjobs.config.states import WRONG_REQUEST
from ddpjobs.launch.cancel import cancel_runs
from ddpjobs.launch.locate import find_run, find_runs, runs_in, sweep_named
from ddpjobs.launch.logs import LogReader, PackLogs, labelled
from ddpjobs.launch.run import Run
from ddpjobs.launch.status import Watcher, describe, describe_file, refresh, watch_all
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.run_dir import DEFAULT_PARENT, RunFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import printable

_HINT_SECONDS = 10.0
_SLOWEST_REDRAW_SECONDS = 30.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    runs: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until all are over.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON list; with --watch, the last.")] = False,
) -> None:
    """Tell the state of runs.

    RUN is a run's folder, its job id, a results file, a sweep or a folder of runs. Default: all under ./runs.
    """
    files = [run for run in runs or () if os.path.isfile(run) and not RunFolder.at(os.path.dirname(run)).holds_run()]
    copies = [describe_file(file) for file in files]
    named = [folder for run in runs or () if run not in files for folder in find_runs(run)]
    folders = list(dict.fromkeys(named if runs else runs_in(DEFAULT_PARENT)))
    readable = [folder for folder in folders if _is_readable(folder)]

    watcher, start, shown = Watcher(), time.monotonic(), None
    while True:
        statuses = [*map(describe, readable, watcher.refresh(readable)), *copies]
        going_on = watch and any(entry.state.active for entry in statuses[: len(readable)])
        if not json and (news := [(entry.state, entry.reason, entry.step) for entry in statuses]) != shown:
            if watch and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            print(status_table(statuses) if statuses else f"There are no runs under ./{DEFAULT_PARENT}.", flush=True)
            shown = None if sys.stdout.isatty() else news
        if not going_on:
            break
        time.sleep(min(max(1.0, (time.monotonic() - start) / 30), _SLOWEST_REDRAW_SECONDS))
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


def logs(
    run: Annotated[str, typer.Argument(metavar="RUN", hidden=True)],
    rank: Annotated[int | None, typer.Option("--rank", "-r", metavar="R", help="That rank's output alone.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run is over.")] = False,
) -> None:
    """Print what a run's launcher and ranks printed.

    RUN is the folder or the job id of a run or a sweep.
    """
    sweep = sweep_named(run, folders := find_runs(run))
    folders = folders if sweep else [find_run(run)]
    manifests = [read_manifest(folder) for folder in folders]
    if manifests[0].launcher == "none":
        raise UsageError(f"{run} was not started by ddpjobs, so its output went to its own terminal or Slurm log.")
    ranks = max(size for one in manifests for size in (one.ranks, *(attempt.world_size for attempt in one.attempts)))
    if rank is not None and not 0 <= rank < ranks:
        raise UsageError(f"{run} has no rank {rank}. Give a rank from 0 to {ranks - 1}.")
    readers = {folder: LogReader(folder, None if rank is None else [rank], launcher=rank is None) for folder in folders}
    packs = PackLogs(sweep, manifests[0].secrets) if sweep and rank is None else None

    def show(*, to_the_end: bool) -> None:
        for text in packs.read() if packs else ():
            print(f"[pack] {text}")
        for folder, reader in readers.items():
            for line in reader.read(to_the_end=to_the_end):
                print(
                    f"[{printable(folder.path.name)}] " * bool(sweep) + (labelled(line) if rank is None else line.text)
                )
        sys.stdout.flush()

    for _ in (watch_all(folders) if sweep else Run(run).watch()) if follow else ():
        show(to_the_end=False)
        time.sleep(0.2)
    show(to_the_end=True)
    if not (any(folder.launcher_log.exists() for folder in folders) or (sweep and sweep.pack_logs())):
        current = refresh(folders[:1])[0]
        note(f"It has printed nothing, and is {current.state}" + (f": {current.reason}" if current.reason else "."))


def cancel(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", hidden=True)],
    now: Annotated[bool, typer.Option("--now", help="Do not wait for the script to save.")] = False,
) -> None:
    """End runs.

    Each first saves, unless --now. RUN is a run's folder, its job id, a sweep or a folder of runs.
    """
    folders = list(dict.fromkeys(folder for run in runs for folder in find_runs(run)))
    active = cancel_runs(folders, now=now)
    for folder in (folder for folder in folders if folder not in active):
        say(f"{short_path(folder.path)}: already {read_manifest(folder).state}")
    hint_at = time.monotonic() + _HINT_SECONDS
    for manifests in watch_all(active):
        saving = [folder for folder, manifest in zip(active, manifests, strict=True) if manifest.state.active]
        if saving and time.monotonic() > hint_at:
            hint_at = math.inf
            for folder in saving:
                note(f"{short_path(folder.path)}: waiting for it to save. To end it without that, add --now.")
    for folder, manifest in zip(active, manifests, strict=True):
        checkpoints = folder.list_checkpoints()
        say(
            f"{short_path(folder.path)}: {manifest.state}"
            + (f"; it can be resumed from step {checkpoints[-1][1]}" if checkpoints else "")
        )
