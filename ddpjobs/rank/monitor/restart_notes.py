"""What a rank tells its monitor in case it has to be restarted: its step, and the libraries that it has imported."""

import math
import mmap
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ddpjobs.rank.monitor.preload import ImportWatcher, NotedImport
from ddpjobs.store.control_files import write_mark
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import WAKE_UP, process_age

if TYPE_CHECKING:
    from ddpjobs.rank.startup import RankServices

SPARE_AFTER_SECONDS, SPARE_AFTER_STARTUPS = 30.0, 2
"""A rank gets its spare once it has trained for both, so a short run never pays for a second import.

Without a free core, that import halves the speed for some seconds. Any earlier, that would become a finding.
"""
_STEP, _WANTS_SPARE = range(2)
_MAX_NOTE_BYTES = 1 << 20


class RestartNotes:
    """Create it before the fork."""

    def __init__(self) -> None:
        self._monitor, self._watcher = os.getpid(), ImportWatcher()
        self._state = memoryview(mmap.mmap(-1, 16)).cast("q")
        self._monitors_end, self._ranks_end = socket.socketpair(type=socket.SOCK_DGRAM)
        self._imports: dict[str, NotedImport] = {}
        self._spare_due = 0.0
        """Zero until the script can be resumed."""

    def clear(self) -> None:
        self._state[_STEP] = self._state[_WANTS_SPARE] = 0

    @property
    def step(self) -> int:
        """For the monitor: the step of the rank's last update, from 1. Zero if it has made none."""
        return self._state[_STEP]

    @property
    def wants_spare(self) -> bool:
        return bool(self._state[_WANTS_SPARE])

    def imports(self) -> list[NotedImport]:
        """For the monitor, in the order of the imports."""
        with suppress_and_log(BlockingIOError):
            while note := self._monitors_end.recv(_MAX_NOTE_BYTES, socket.MSG_DONTWAIT):
                for noted in pickle.loads(note):
                    self._imports.setdefault(noted.module, noted)
        return list(self._imports.values())

    def watch_imports(self) -> None:
        sys.meta_path.insert(0, self._watcher)

    def note_start_of_script(self) -> None:
        self._watcher.note_start_of_script()

    def step_counter(self, services: "RankServices") -> Callable[[int], None]:
        """Returns what the rank must call before each update, with the count of the script's updates so far."""
        context, delay = services.context, max(SPARE_AFTER_SECONDS, SPARE_AFTER_STARTUPS * process_age())
        resumes_script = context.settings.resumes_script

        def note_step(updates: int) -> None:
            driver = services.driver
            self._state[_STEP] = (driver.step if driver else updates) + 1
            if self._watcher.asked_for and (imports := self._watcher.take()):
                with suppress_and_log(OSError):
                    self._ranks_end.send(pickle.dumps(imports), socket.MSG_DONTWAIT)
            if not self._spare_due:
                if resumes_script or (driver and driver.will_save):
                    self._spare_due = time.monotonic() + delay
                    if context.group.rank == 0:
                        write_mark(context.folder, context.attempt, 0, "resumable")
            elif time.monotonic() > self._spare_due:
                self._spare_due, self._state[_WANTS_SPARE] = math.inf, 1
                os.kill(self._monitor, WAKE_UP)

        return note_step
