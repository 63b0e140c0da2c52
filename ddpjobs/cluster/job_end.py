"""Tracks when Slurm will end this job. Sites forbid polling, so the controller is rarely asked."""

import math
import os
import time
from collections.abc import Callable

from ddpjobs.cluster import slurm
from ddpjobs.util.log import suppress_and_log

ASK_SLURM_SECONDS = (60.0, 600.0)
"""The shortest and the longest pause between two queries."""
END_TIME = "SLURM_JOB_END_TIME"
"""Slurm sets it from 23.02, and does not update it when the limit changes."""

_UNLIMITED_SECONDS = 300 * 86400
"""Slurm gives a job with no limit a year."""


class JobEnd:
    def __init__(self, job_id: str, clock: Callable[[], float]) -> None:
        self._job_id = job_id
        self._clock = clock
        self._end = math.inf
        with suppress_and_log(KeyError, ValueError):  # It is all that a container without squeue has.
            if 0 < (left := int(os.environ[END_TIME]) - time.time()) < _UNLIMITED_SECONDS:
                self._end = clock() + left

    def seconds_left(self) -> float:
        return self._end - self._clock()

    def ask_slurm(self) -> None:
        asked = self._clock()
        with suppress_and_log(slurm.SlurmError):
            if (left := slurm.seconds_left(self._job_id)) is not None:  # Slurm counts in whole seconds.
                self._end = asked + left - 1 if left < _UNLIMITED_SECONDS else math.inf

    def seconds_to_next_question(self) -> float:
        """Shorter near the end, so that a limit that was raised is seen before the job pauses."""
        shortest, longest = ASK_SLURM_SECONDS
        return min(max(self.seconds_left() / 2, shortest), longest)
