"""Measures how fast an attempt advances, for the forecast and the goodput in `status`."""

import math
from collections.abc import Mapping, Sequence

from ddpjobs.store.control_files import Pace, Progress
from ddpjobs.store.schema import STEPS, Row, Table

MIN_SECONDS = 2.0
"""The step is read about twice a second, so a shorter time gives no useful speed."""
_IGNORED_READINGS = 2
"""Between its first step numbers, the attempt may have jumped to its checkpoint, or have been warming up."""


class PaceMeter:
    def __init__(self) -> None:
        self._step, self._readings = -1, 0
        self._first = 0, 0.0, 0.0
        self._pace: Pace | None = None

    def read(self, step: int, job_clock: float, now: float, seconds_left: float) -> Pace | None:
        """`now` is the Unix time. `job_clock` stands still while the job is suspended."""
        if step == self._step:
            return self._pace
        if step < self._step:
            self._readings, self._pace = 0, None
        self._step, self._readings = step, self._readings + 1
        if self._readings <= _IGNORED_READINGS + 1:
            self._first = step, job_clock, now
        first_step, first_clock, first_time = self._first
        if job_clock - first_clock >= MIN_SECONDS:
            step_seconds = (job_clock - first_clock) / (step - first_step)
            self._pace = Pace(
                time=now,
                step_seconds=step_seconds,
                began=first_time - _IGNORED_READINGS * step_seconds,
                deadline=now + seconds_left if math.isfinite(seconds_left) else None,
            )
        return self._pace


class MeanStep:
    """The mean of the run's kept steps. Those before this attempt's first count with the earlier attempts' mean."""

    def __init__(self, earlier: Progress | None) -> None:
        self.seconds = earlier.mean_step_seconds if earlier else None
        self._steps: int | None = None

    def read(self, tables: Mapping[Table, Sequence[Row]], _is_last: bool) -> None:
        if rows := tables.get(STEPS):
            before = self._steps or (rows[0][0] if self.seconds else 0)
            self._steps = steps = before + len(rows)
            self.seconds = (before * (self.seconds or 0) + sum(row[3] for row in rows)) / steps
