"""Rank 0's progress file, for `status` and the live view."""

import time
from collections.abc import Callable

from ddpjobs.store.control_files import Progress, write_progress
from ddpjobs.store.run_dir import RunFolder

MAX_GAP_SECONDS = 2.0
"""Between two writes. A write costs as much as watching twenty steps."""


class ProgressReporter:
    def __init__(self, folder: RunFolder, describe: Callable[[], Progress | None]) -> None:
        self._folder, self._describe = folder, describe
        self._is_finished = False
        self._written: Progress | None = None
        self._began = self._last = time.monotonic()

    def finish(self) -> None:
        """From now on, every change is written without delay."""
        self._is_finished = True

    def report(self) -> None:
        """Runs on the recorder's thread. `will_save` decides how the job is stopped, so a change of it is urgent."""
        progress, written, now = self._describe(), self._written, time.monotonic()
        if progress is None or progress == written:
            return
        is_urgent = self._is_finished or not written or progress.will_save != written.will_save
        if is_urgent or now - self._last > min((now - self._began) / 20, MAX_GAP_SECONDS):
            write_progress(self._folder, progress)
            self._written, self._last = progress, now
