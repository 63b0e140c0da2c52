"""Rank 0's note of how far the job has come, for `status` and the live view."""

import time
from collections.abc import Callable

from ddpjobs.store.control_files import Progress, write_progress
from ddpjobs.store.run_dir import RunFolder

MAX_GAP_SECONDS = 2.0
"""Between two notes. One costs as much as watching twenty steps."""


class ProgressReporter:
    def __init__(self, folder: RunFolder, describe: Callable[[], Progress | None]) -> None:
        self.describe, self.has_ended = describe, False
        self._folder = folder
        self._written: Progress | None = None
        self._began = self._last = time.monotonic()

    def report(self) -> None:
        """A chore for the recorder's thread. `will_save` decides how the job is stopped, and so is urgent."""
        progress, written, now = self.describe(), self._written, time.monotonic()
        if progress is None or progress == written:
            return
        is_urgent = self.has_ended or not written or progress.will_save != written.will_save
        if is_urgent or now - self._last > min((now - self._began) / 20, MAX_GAP_SECONDS):
            write_progress(self._folder, progress)
            self._written, self._last = progress, now
