"""The live view of a run: its ranks' output, a progress bar, and at the end its verdict."""

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from ddpjobs.cli.output import note, pasteable, say, short_path
from ddpjobs.config.states import State
from ddpjobs.launch.logs import LogReader, labelled
from ddpjobs.launch.run import Run
from ddpjobs.store import control_files
from ddpjobs.store.manifest import Manifest, read_manifest
from ddpjobs.util.durations import format_duration
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted, printable

SHOWN_RANKS = 16
"""A larger job shows rank 0 alone."""
POLL_SECONDS = 0.2
LISTED_RANKS_A_SECOND = 500
"""Each look lists the files of all ranks, so a large job is looked at less often."""
_BAR_WIDTH = 20
_BATCH_CHARACTERS = 1 << 16


class Viewer:
    def __init__(self, run: Run, interrupts: Callable[[], int] = lambda: 0) -> None:
        """`interrupts` tells how often Ctrl-C has been pressed to cancel the run."""
        self._run, self._interrupts, self._is_cancelling = run, interrupts, False
        manifest = read_manifest(run.folder)
        self._shows_all = manifest.ranks <= SHOWN_RANKS
        self._logs = LogReader(run.folder, None if self._shows_all else [0], since=manifest.resumed_at)
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._bar = _LiveBar(self._console) if self._console.is_interactive else _PrintedBar()
        self._last_poll, self._poll_seconds = 0.0, max(POLL_SECONDS, manifest.ranks / LISTED_RANKS_A_SECOND)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, manifest: Manifest) -> None:
        over = not manifest.state.active
        if not over and time.monotonic() - self._last_poll < self._poll_seconds:
            return
        self._last_poll = time.monotonic()
        attempt = len(manifest.attempts) - 1
        self._print_news(to_the_end=over)
        if manifest.state is State.PENDING:
            self._bar.show(None, manifest.reason or "waits to start")
        elif progress := control_files.read_progress(self._run.folder, attempt):
            self._bar.show(progress, _details(progress))
        elif not over:
            self._bar.show(None, Text.from_ansi(self._logs.unfinished(attempt, 0)).plain, fleeting=True)

    def conclude(self) -> int:
        """Prints how it ended and the short verdict, and returns the exit code."""
        status, folder = self._run.status(), self._run.folder
        last = status.attempts - 1 if status.attempts > read_manifest(folder).resumed_at else -1
        if not self._shows_all and (guilty := control_files.Failures(folder, last).first) and guilty.rank:
            for line in deque(LogReader(folder, [guilty.rank], since=last).read(to_the_end=True), 40):
                print(labelled(line))
        with suppress_and_log(OSError):
            for text in folder.hang_report(last).read_text(errors="replace").splitlines():
                say(text)
        took = f" in {format_duration(status.seconds)}" if status.seconds else ""
        steps = f" after {counted(status.step, 'step')}" if status.step else ""
        attempts = f" over {status.attempts} attempts" if status.attempts > 1 else ""
        reason = f": {status.reason}" if status.reason else ""
        (note if status.state.exit_code else say)(f"{status.name}: {status.state}{steps}{took}{attempts}{reason}")
        if status.state.exit_code == 1:
            say(f"Logs: ddpjobs logs {pasteable(folder.path)}")
        halt = control_files.read_halt(folder, last)
        is_over = status.state is State.COMPLETED or (status.state is State.STOPPED and halt and halt.cause == "asked")
        if not is_over and (checkpoints := folder.list_checkpoints()):
            say(f"Go on from step {checkpoints[-1][1]}: ddpjobs resume {pasteable(folder.path)}")
        if folder.results.exists():
            say(f"Results: {short_path(folder.results)}")
        if status.step and folder.results.exists():
            self._judge()
        return status.state.exit_code

    def _judge(self) -> None:
        """The run's own outcome must reach the user, whatever becomes of its explanation."""
        from ddpjobs.analysis.explain.explain import explain
        from ddpjobs.analysis.explain.text import short

        try:
            said = short(explain(self._run.results(sparing=True)))
        except Exception as error:
            note(f"ddpjobs: the run could not be explained ({error!r}).")
            return
        for label, text in (*said, ("More", f"ddpjobs explain {pasteable(self._run.dir)}")):
            say(f"{label}: {text}")

    def _print_news(self, *, to_the_end: bool) -> None:
        """A little at a time. After a second Ctrl-C, no one wants to see the rest of a flood."""
        batch, size = [], 0
        for line in self._logs.read(to_the_end=to_the_end):
            batch.append(labelled(line))
            if (size := size + len(batch[-1])) >= _BATCH_CHARACTERS:
                if self._interrupts() > 1:
                    return
                self._print(batch)
                batch, size = [], 0
        self._print(batch)

    def _print(self, lines: list[str]) -> None:
        if self._interrupts() and not self._is_cancelling:
            self._is_cancelling = True
            self._console.print("Cancelling. Press Ctrl-C again to kill the ranks.")
        if not lines:
            return
        text = "\n".join(lines)
        if self._console.is_interactive and sys.stdout.isatty():
            self._console.print(Text.from_ansi(text))  # Above the bar.
        else:
            print(text, flush=True)


def _details(progress: control_files.Progress) -> str:
    metrics = [f"{name} {'not finite' if v is None else format(v, '.4g')}" for name, v in progress.metrics.items()]
    return "  ".join(([] if progress.epoch is None else [f"epoch {progress.epoch}"]) + metrics[:4])


def _count(progress: control_files.Progress) -> str:
    return f"step {progress.step}" + (f"/{progress.total_steps}" if progress.total_steps else "")


class _LiveBar:
    """For a terminal."""

    def __init__(self, console: Console) -> None:
        self._display = Progress(
            SpinnerColumn(),
            BarColumn(_BAR_WIDTH),
            TextColumn("{task.fields[count]}", markup=False),
            TimeElapsedColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            expand=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._display.add_task("", total=None, count="")
        self._display.start()

    def show(self, progress: control_files.Progress | None, text: str, *, fleeting: bool = False) -> None:
        self._display.live.transient = progress is None
        self._display.update(self._task, description=printable(text))
        if progress:
            self._display.update(
                self._task, completed=progress.step, total=progress.total_steps, count=_count(progress)
            )

    def close(self) -> None:
        self._display.stop()


class _PrintedBar:
    """For a file or a pipe: a line now and then, less often as the run goes on."""

    def __init__(self) -> None:
        self._start = self._next = time.monotonic()
        self._printed = self._latest = ""

    def show(self, progress: control_files.Progress | None, text: str, *, fleeting: bool = False) -> None:
        if fleeting or (progress and not progress.step):
            self._latest = self._printed
            return
        if progress:
            filled = min(_BAR_WIDTH * progress.step // (progress.total_steps or sys.maxsize), _BAR_WIDTH)
            bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] " if progress.total_steps else ""
            text = f"{bar}{_count(progress)}  {text}"
        self._latest = text
        if (now := time.monotonic()) >= max(self._next, self._start + 1):
            self._next = now + max(2.0, (now - self._start) / 10)
            self.close()

    def close(self) -> None:
        if self._latest != self._printed:
            note(self._latest)
            self._printed = self._latest
