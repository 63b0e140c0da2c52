"""A run's progress bar: redrawn in a terminal, and printed now and then in a file or a pipe."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from ddpjobs.store import control_files
from ddpjobs.util.log import log
from ddpjobs.util.text import printable

_BAR_WIDTH = 20


def _steps(progress: control_files.Progress) -> str:
    return f"step {progress.step}" + (f"/{progress.total_steps}" if progress.total_steps else "")


class TerminalBar:
    def __init__(self, console: Console) -> None:
        self._display = Progress(
            SpinnerColumn(),
            BarColumn(_BAR_WIDTH),
            TextColumn("{task.fields[steps]}", markup=False),
            TimeElapsedColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            expand=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=True,  # The logger's messages appear above the bar.
        )
        self._task = self._display.add_task("", total=None, steps="")
        self._display.start()

    def show(self, progress: control_files.Progress | None, text: str) -> None:
        self._display.live.transient = progress is None
        self._display.update(self._task, description=printable(text))
        if progress:
            total = progress.total_steps
            self._display.update(self._task, completed=progress.step, total=total, steps=_steps(progress))

    def show_unfinished_line(self, line: str) -> None:
        """Shows a line that the script is still writing, such as its own progress bar."""
        self.show(None, Text.from_ansi(line).plain)

    def print_above(self, text: str) -> None:
        if sys.stdout.isatty():
            self._display.console.print(Text.from_ansi(text))
        else:
            print(text, flush=True)

    def close(self) -> None:
        self._display.stop()


class PrintedBar:
    """Prints less often the longer the run takes."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._next = self._start + 1
        self._printed = self._latest = ""

    def show(self, progress: control_files.Progress | None, text: str) -> None:
        if progress and not progress.step:
            self._latest = self._printed
            return
        if progress:
            filled = min(_BAR_WIDTH * progress.step // (progress.total_steps or sys.maxsize), _BAR_WIDTH)
            bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] " if progress.total_steps else ""
            text = f"{bar}{_steps(progress)}  {text}"
        self._latest = text
        if (now := time.monotonic()) >= self._next:
            self._next = now + max(2.0, (now - self._start) / 10)
            self.close()

    def show_unfinished_line(self, line: str) -> None:
        self._latest = self._printed

    def print_above(self, text: str) -> None:
        print(text, flush=True)

    def close(self) -> None:
        if self._latest != self._printed:
            log.info(printable(self._latest))
            self._printed = self._latest


def open_bar() -> TerminalBar | PrintedBar:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    return TerminalBar(console) if console.is_interactive else PrintedBar()
