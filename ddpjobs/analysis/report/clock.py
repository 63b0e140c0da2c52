"""The time axis of a run: its attempts end to end, without the queue."""

import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.report.charts import Floats
from ddpjobs.store.results import Results


class RunClock:
    def __init__(self, results: Results) -> None:
        attempts = results.attempts
        first, last = _recorded(results)
        began, ended = attempts["start"].to_numpy(), attempts["end"].to_numpy()
        # The launcher's clock is not rank 0's. Where the two cannot both be right, the records are.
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
    """The first and last moment of each attempt that anything was recorded at."""
    first, last = np.full((2, len(results.attempts)), np.nan)
    steps = results.dense_steps
    stretches = [
        (
            steps["attempt"],
            np.fmin.reduce(steps["start"], axis=0, initial=np.nan),
            np.fmax.reduce(steps["start"] + steps["seconds"], axis=0, initial=np.nan),
        ),
        *((t["attempt"], t["start"], t["start"] + t["seconds"].fillna(0)) for t in (results.spans, results.events)),
        *((t["attempt"], t["time"], t["time"]) for t in (results.processes, results.gpus)),
    ]
    for attempt, start, end in stretches:
        np.fmin.at(first, np.asarray(attempt), np.asarray(start))
        np.fmax.at(last, np.asarray(attempt), np.asarray(end))
    return first, last
