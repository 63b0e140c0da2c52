"""Starts a run or a sweep, and shows its progress and its outcome."""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import typer

from ddpjobs.cli.foreground import SignalGuard
from ddpjobs.cli.options import INTERRUPTED
from ddpjobs.cli.output import echo, quoted_path, short_path
from ddpjobs.cli.status import status_table
from ddpjobs.config.states import State
from ddpjobs.launch.cancel import cancel_runs
from ddpjobs.launch.exit_reason import PACK_WARNS
from ddpjobs.launch.locate import runs_in
from ddpjobs.launch.logs import LogReader, Tail, labelled
from ddpjobs.launch.request import Request
from ddpjobs.launch.run import Run
from ddpjobs.launch.start import interrupt, start
from ddpjobs.launch.status import describe, overall, refresh, watch_all
from ddpjobs.store import control_files
from ddpjobs.store.checkpoints import latest_checkpoint
from ddpjobs.store.manifest import Manifest, read_manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import SweepFolder
from ddpjobs.util.durations import format_duration
from ddpjobs.util.log import log
from ddpjobs.util.text import counted, printable

MAX_SHOWN_RANKS = 16
"""A larger job shows only rank 0."""
POLL_SECONDS = 0.2
RANKS_LISTED_PER_SECOND = 500
"""Each poll lists the files of all ranks, so a large job is polled less often."""
_BATCH_CHARACTERS = 1 << 16


def start_and_show(request: Request, wait: bool) -> NoReturn:
    """Exits with the exit code of the run or the sweep. Work that goes to Slurm's queue is followed only if `wait`."""
    guard = None if request.is_queued else SignalGuard()
    path = start(request, attached=guard is not None)
    view = SweepView(path, request, guard) if request.sweep else RunView(path, request, guard)
    raise typer.Exit(code=view.show(wait))


class LiveView(ABC):
    """What runs and sweeps share: the first lines, the polling, Ctrl-C and the exit code."""

    follow_command: str
    """What a user types to follow the runs later. `{}` stands for the directory."""

    def __init__(self, path: Path, request: Request, title: str, guard: SignalGuard | None) -> None:
        """`path` is the run's or the sweep's directory. There is a `guard` unless the runs went to Slurm's queue."""
        self._path = path
        self._request = request
        self._runs = request.folders(path)
        self._title = f"{title}, in {short_path(path)}"
        self._guard = guard
        self._is_cancelling = False

    def show(self, wait: bool) -> int:
        if self._guard:
            self._guard.forward(partial(interrupt, self._request, self._path), partial(cancel_runs, self._runs))
            echo(f"Running {self._title}")
        else:
            all_queued = self._announce_jobs()
            if not wait:
                echo(f"To follow progress: {self.follow_command.format(quoted_path(self._path))}")
                return 0 if all_queued else State.FAILED.exit_code
        try:
            manifests = self._follow()
        except KeyboardInterrupt:
            cancel = f"ddpjobs cancel {quoted_path(self._path)}"
            log.info(printable(f"stopped waiting, but the job continues. To cancel the job: {cancel}"))
            return INTERRUPTED
        self._summarize(manifests)
        return overall(manifest.state for manifest in manifests).exit_code

    def _announce_jobs(self) -> bool:
        """Returns whether Slurm accepted every run."""
        ids = {run: read_manifest(run).job_id for run in self._runs}
        jobs = list(dict.fromkeys(job.partition("_")[0] for job in ids.values() if job))
        echo(f"Submitted {'jobs' if len(jobs) > 1 else 'job'} {', '.join(jobs)}: {self._title}")
        if refused := refresh([run for run, job in ids.items() if not job]):
            log.error(printable(f"{len(refused)} of the runs could not be queued: {refused[0].reason}"))
        return not refused

    def _follow(self) -> list[Manifest]:
        for manifests in watch_all(self._runs):
            self._announce_cancel()
            self._update(manifests)
        return manifests

    def _announce_cancel(self) -> None:
        if self._guard and self._guard.interrupts and not self._is_cancelling:
            self._is_cancelling = True
            log.warning("cancelling. Press Ctrl-C again to kill the ranks without saving.")

    @abstractmethod
    def _update(self, manifests: list[Manifest]) -> None:
        """Shows what has changed since the last call."""

    @abstractmethod
    def _summarize(self, manifests: list[Manifest]) -> None:
        """Prints how the runs ended, and what to do next."""


class RunView(LiveView):
    """The ranks' output, a progress bar, and at the end the outcome and the verdict."""

    follow_command = "ddpjobs logs {} --follow"

    def __init__(self, path: Path, request: Request, guard: SignalGuard | None) -> None:
        manifest = request.manifest
        self._folder = RunFolder(path)
        nodes = f" over {manifest.nodes} nodes" if manifest.nodes > 1 else ""
        super().__init__(path, request, f"{manifest.name} on {counted(manifest.ranks, 'rank')}{nodes}", guard)
        self._shows_all = manifest.ranks <= MAX_SHOWN_RANKS
        shown_ranks = None if self._shows_all else [0]
        verbose = log.isEnabledFor(logging.DEBUG)
        self._logs = LogReader(self._folder, shown_ranks, launcher=verbose, since=manifest.resumed_at)
        self._poll_seconds = max(POLL_SECONDS, manifest.ranks / RANKS_LISTED_PER_SECOND)
        self._next_poll = 0.0

    def _follow(self) -> list[Manifest]:
        from ddpjobs.cli.progress_bar import open_bar  # rich is slow to import.

        with closing(open_bar()) as self._bar:
            return super()._follow()

    def _update(self, manifests: list[Manifest]) -> None:
        (manifest,) = manifests
        is_over = not manifest.state.active
        if not is_over and time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + self._poll_seconds
        attempt = len(manifest.attempts) - 1
        self._print_new_output(to_the_end=is_over)
        if manifest.state is State.PENDING:
            self._bar.show(None, manifest.reason or "waiting to start")
        elif progress := control_files.read_progress(self._folder, attempt):
            self._bar.show(progress, _epoch_and_metrics(progress))
        elif not is_over:
            self._bar.show_unfinished_line(self._logs.unfinished(attempt, 0))

    def _print_new_output(self, *, to_the_end: bool) -> None:
        """Prints in batches, so that a flood of output takes little memory and a second Ctrl-C cuts it short."""
        batch = []
        size = 0
        for line in self._logs.read(to_the_end=to_the_end):
            batch.append(labelled(line))
            if (size := size + len(batch[-1])) >= _BATCH_CHARACTERS:
                if self._guard and self._guard.interrupts > 1:
                    return
                self._announce_cancel()
                self._bar.print_above("\n".join(batch))
                batch.clear()
                size = 0
        if batch:
            self._bar.print_above("\n".join(batch))

    def _summarize(self, manifests: list[Manifest]) -> None:
        folder = self._folder
        status = describe(folder, manifests[0])
        last = status.attempts - 1 if status.attempts > manifests[0].resumed_at else -1
        if not self._shows_all and (failure := control_files.Failures(folder, last).first) and failure.rank:
            for line in deque(LogReader(folder, [failure.rank], since=last).read(to_the_end=True), 40):
                print(labelled(line))
        with suppress(OSError):  # Most runs have no hang report.
            for text in folder.hang_report(last).read_text(errors="replace").splitlines():
                echo(text)
        steps = f" after {counted(status.step, 'step')}" if status.step else ""
        took = f" in {format_duration(status.seconds)}" if status.seconds else ""
        attempts = f" over {status.attempts} attempts" if status.attempts > 1 else ""
        reason = f": {status.reason}" if status.reason else ""
        outcome = printable(f"{status.name}: {status.state}{steps}{took}{attempts}{reason}")
        (log.error if status.state.exit_code else echo)(outcome)
        if status.state.exit_code == State.FAILED.exit_code:
            echo(f"Logs: ddpjobs logs {quoted_path(folder.path)}")
        stop = control_files.read_stop(folder, last)
        script_stopped_itself = status.state is State.STOPPED and stop and stop.cause == "asked"
        if status.state is not State.COMPLETED and not script_stopped_itself and (saved := latest_checkpoint(folder)):
            echo(f"To resume from step {saved.step}: ddpjobs resume {quoted_path(folder.path)}")
        if folder.results.exists():
            echo(f"Results: {short_path(folder.results)}")
            if status.step:
                self._print_verdict()

    def _print_verdict(self) -> None:
        from ddpjobs.analysis.explain.explain import explain
        from ddpjobs.analysis.explain.text import short

        try:
            lines = short(explain(Run(self._path).results(sparing=True)))
        except Exception as error:  # A bug in the analysis must not change the command's exit code.
            log.warning(f"could not analyze the run's results ({error!r}). The run itself is not affected.")
            log.debug("the analysis failed here:", exc_info=True)
            return
        for label, text in (*lines, ("More", f"ddpjobs explain {quoted_path(self._path)}")):
            echo(f"{label}: {text}")


def _epoch_and_metrics(progress: control_files.Progress) -> str:
    metrics = [f"{name} {'not finite' if v is None else format(v, '.4g')}" for name, v in progress.metrics.items()]
    return "  ".join(([] if progress.epoch is None else [f"epoch {progress.epoch}"]) + metrics[:4])


class SweepView(LiveView):
    """A line when a run starts or ends, and at the end the table of runs."""

    follow_command = "ddpjobs status {} --watch"

    def __init__(self, path: Path, request: Request, guard: SignalGuard | None) -> None:
        packed = f", packed on {counted(request.pack.nodes, 'node')}" if request.pack else ""
        super().__init__(path, request, f"{counted(len(request.runs), 'run')} of {request.name}{packed}", guard)
        self._pack_log = Tail(SweepFolder(path).pack(request.pack.id).launcher_log) if request.pack else None
        self._shown = {run: (State.PENDING, len(request.runs[run.path.name].attempts)) for run in self._runs}
        self._shown_warnings: set[str] = set()

    def _update(self, manifests: list[Manifest]) -> None:
        for line in self._pack_log.new_lines() if self._pack_log else ():
            if line.startswith(PACK_WARNS) and line not in self._shown_warnings:  # A requeued pack repeats them.
                self._shown_warnings.add(line)
                log.warning(line.removeprefix(PACK_WARNS))
        ended = sum(not manifest.state.active for manifest in manifests)
        for run, manifest in zip(self._runs, manifests, strict=True):
            if manifest.attempts and self._shown[run] != (current := (manifest.state, len(manifest.attempts))):
                self._shown[run] = current
                echo(f"[{ended}/{len(self._runs)}] {run.path.name}: {_state_text(manifest)}")

    def _summarize(self, manifests: list[Manifest]) -> None:
        print("\n" + status_table(list(map(describe, self._runs, manifests))), flush=True)
        states = Counter(manifest.state for manifest in manifests)
        sweep = quoted_path(self._path)
        echo(", ".join(f"{count} {state}" for state, count in states.most_common()))
        failed = [run for run, manifest in zip(self._runs, manifests, strict=True) if manifest.state is State.FAILED]
        if failed:
            echo(f"Logs: ddpjobs logs {quoted_path(failed[0].path) if failed[0].launcher_log.exists() else sweep}")
        if overall(states).exit_code:
            echo(f"To resume the unfinished runs: ddpjobs resume {sweep}")
        if len(runs_in(self._path)) > 1 and any(manifest.step for manifest in manifests):
            echo(f"To compare the runs: ddpjobs compare {sweep}")


def _state_text(manifest: Manifest) -> str:
    if manifest.state is State.RUNNING and (slot := manifest.attempts[-1].slot):
        return f"running on {slot}"
    return manifest.state + (f": {manifest.secrets.in_text(manifest.reason)}" if manifest.reason else "")
