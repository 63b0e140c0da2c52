"""One rank's reasons to stop: a signal, a cancel, or the script's own word. They count once they are voted on."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ddpjobs.observe.torch.patches import STOP_SIGNALS, Patches
from ddpjobs.stopping.vote import StopReason


class StopRequests:
    def __init__(self, rank: int, on_signal: Callable[[str], None]) -> None:
        self._rank, self._on_signal, self._pid = rank, on_signal, os.getpid()
        self.reasons: dict[StopReason, str] = {}
        self._scripts_handlers: dict[signal.Signals, Any] = {}

    def strongest(self) -> StopReason:
        return max(list(self.reasons), default=StopReason.NONE)

    def add(self, cause: StopReason, reason: str) -> None:
        self.reasons.setdefault(cause, reason)

    def catch_signals(self) -> None:
        """From now on they only set a flag. A handler that the script already has for SIGTERM is still called."""
        if self._scripts_handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            if number is signal.SIGTERM or signal.getsignal(number) == signal.SIG_DFL:
                self._scripts_handlers[number] = signal.signal(number, self._handle)
        Patches().shield_workers()

    def ignore_signals(self) -> bool:
        """For a rank whose script is over. Returns whether SIGTERM was only a flag until now."""
        ours = [number for number in self._scripts_handlers if signal.getsignal(number) == self._handle]
        for number in ours if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, signal.SIG_IGN)
        return signal.SIGTERM in ours and not callable(self._scripts_handlers[signal.SIGTERM])

    def _handle(self, number: int, frame: FrameType | None) -> None:
        received = signal.Signals(number)
        scripts = self._scripts_handlers[received]
        if os.getpid() != self._pid and not callable(scripts):  # A forked child, which `terminate` must still end.
            signal.signal(number, scripts)
            signal.raise_signal(number)
            return
        self._on_signal(received.name)
        # The other two are what sbatch's --signal sends before the limit.
        cause = StopReason.SIGNAL if received is signal.SIGTERM else StopReason.LIMIT
        self.add(cause, f"rank {self._rank} on {socket.gethostname()} got {received.name}")
        if callable(scripts):
            scripts(number, frame)
