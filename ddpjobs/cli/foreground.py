"""How a command attends a run that ends with it: whatever becomes of its terminal, the run gets to save."""

import io
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log


class _Output(io.FileIO):
    """Ctrl-C also ends the `tee` behind a pipe, and a terminal may be closed. The run's logs have it all."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class Attendance:
    """From its making on, neither a signal nor a failed write ends the command."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, _: self._signals.put(number))
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(
                io.BufferedWriter(_Output(old.fileno(), "w", closefd=False)),
                old.encoding,
                old.errors,
                line_buffering=True,
            )
            if old
            else old
            for old in (sys.stdout, sys.stderr)
        )
        self.interrupts = 0
        """How often Ctrl-C has been obeyed."""

    def obey(self, *, pause: Callable[[], bool], cancel: Callable[[bool], None]) -> None:
        """In a thread, since a pipe that no one reads may hold up the main one.

        `pause` returns whether it could. `cancel` is told whether to kill at once.
        """

        def serve() -> None:
            while True:
                is_interrupt = self._signals.get() == signal.SIGINT
                with suppress_and_log(OSError, UsageError):  # The run's folder is gone, which the main thread will say.
                    if is_interrupt or not pause():
                        cancel(self.interrupts + is_interrupt > 1)
                self.interrupts += is_interrupt

        threading.Thread(target=serve, daemon=True).start()
