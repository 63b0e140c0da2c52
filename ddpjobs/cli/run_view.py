"""The live view of one run: its ranks' output, a progress bar, and at the end its outcome and verdict."""

import logging
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from ddpjobs.cli.foreground import SignalGuard
from ddpjobs.cli.live_view import LiveView
from ddpjobs.cli.output import echo, quoted_path, short_path
from ddpjobs.config.states import State
from ddpjobs.launch import local
from ddpjobs.launch.logs import LogReader, labelled
from ddpjobs.launch.run import Run
from ddpjobs.launch.status import describe
from ddpjobs.store import control_files
from ddpjobs.store.checkpoints import latest_checkpoint
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.durations import format_duration
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.text import counted, printable

MAX_SHOWN_RANKS = 16
"""A larger job shows only rank 0."""
POLL_SECONDS = 0.2
RANKS_LISTED_PER_SECOND = 500
"""Each poll lists the files of all ranks, so a large job is polled less often."""
_BATCH_CHARACTERS = 1 << 16


class RunView(LiveView):
    follow_command = "ddpjobs logs {} --follow"

    def __init__(self, path: Path, manifest: Manifest, guard: SignalGuard | None) -> None:
        self._folder = RunFolder(path)
        nodes = f" over {manifest.nodes} nodes" if manifest.nodes > 1 else ""
        super().__init__(path, [self._folder], f"{manifest.name} on {counted(manifest.ranks, 'rank')}{nodes}", guard)
        self._shows_all = manifest.ranks <= MAX_SHOWN_RANKS
        shown_ranks = None if self._shows_all else [0]
        verbose = log.isEnabledFor(logging.DEBUG)
        self._logs = LogReader(self._folder, shown_ranks, launcher=verbose, since=manifest.resumed_at)
        self._poll_seconds = max(POLL_SECONDS, manifest.ranks / RANKS_LISTED_PER_SECOND)
        self._next_poll = 0.0

    def _pause(self) -> bool:
        return local.interrupt(self._folder)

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
        with suppress_and_log(OSError):
            if folder.hang_report(last).exists():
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
        stop = control_files.read_halt(folder, last)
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
