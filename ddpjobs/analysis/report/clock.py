"""The time axis of a run: its attempts end to end, without the queue."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.report.charts import Floats, Integers
from ddpjobs.store.results import Results


class RunClock:
    def __init__(self, results: Results) -> None:
        attempts = results.attempts
        first, last = _recorded(results)
        began, ended = attempts["start"].to_numpy(), attempts["end"].to_numpy()
        # The launcher's clock is not rank 0's. Where they contradict each other, trust the records.
        disagree = (began > last) | (ended < first)
        self._began = np.where(disagree, first, np.fmin(began, first))
        lengths = np.nan_to_num(np.where(disagree, last, np.fmax(ended, last)) - self._began).clip(0)
        self.ends: Floats = lengths.cumsum()
        self.starts: Floats = self.ends - lengths
        self.seconds = float(lengths.sum())

    def __call__(self, unix_time: npt.ArrayLike, attempt: npt.ArrayLike) -> Floats:
        """Seconds into the run."""
        seconds: Floats = np.asarray(unix_time) + (self.starts - self._began)[np.asarray(attempt)]
        return seconds

    @property
    def cuts(self) -> list[float]:
        """Where one attempt gives way to the next, in percent."""
        return sorted({round(100 * float(start) / self.seconds, 1) for start in self.starts[1:]} - {0.0})


def _recorded(results: Results) -> tuple[Floats, Floats]:
    """The times of each attempt's first and last record."""
    first, last = np.full((2, len(results.attempts)), np.nan)
    for attempt, start, end in _stretches(results):
        np.fmin.at(first, attempt, start)
        np.fmax.at(last, attempt, end)
    return first, last


def _stretches(results: Results) -> Iterator[tuple[Integers, Floats, Floats]]:
    steps = results.dense_steps
    yield (
        steps["attempt"],
        np.fmin.reduce(steps["start"], axis=0, initial=np.nan),
        np.fmax.reduce(steps["start"] + steps["seconds"], axis=0, initial=np.nan),
    )
    for rows in map(results.arrays, ("spans", "events")):
        yield rows["attempt"], rows["start"], rows["start"] + np.nan_to_num(rows["seconds"])
    for rows in map(results.arrays, ("processes", "gpus")):
        yield rows["attempt"], rows["time"], rows["time"]
