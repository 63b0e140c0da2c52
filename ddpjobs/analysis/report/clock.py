"""The time axis of a run, which is its attempts end to end without the queue, and the bins that divide it."""

import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.model.table import Floats, Integers
from ddpjobs.store.results import Results

BINS = 1024


class RunClock:
    def __init__(self, results: Results) -> None:
        attempts = results.attempts
        steps = results.dense_steps
        step_starts = np.fmin.reduce(steps["start"], axis=0, initial=np.nan)
        step_ends = np.full(len(step_starts), np.nan)
        for starts, seconds in zip(steps["start"], steps["seconds"], strict=True):  # By rank, to need no copy.
            np.fmax(step_ends, starts + seconds, out=step_ends)
        records = [(steps["attempt"], step_starts, step_ends)]
        for rows in map(results.arrays, ("spans", "events")):
            records.append((rows["attempt"], rows["start"], rows["start"] + np.nan_to_num(rows["seconds"])))
        for rows in map(results.arrays, ("processes", "gpus")):
            records.append((rows["attempt"], rows["time"], rows["time"]))
        first, last = np.full((2, len(attempts)), np.nan)
        for attempt, start, end in records:
            changes = np.flatnonzero(np.diff(attempt, prepend=-1))
            np.fmin.at(first, attempt[changes], np.fmin.reduceat(start, changes))
            np.fmax.at(last, attempt[changes], np.fmax.reduceat(end, changes))

        began, ended = attempts["start"].to_numpy(), attempts["end"].to_numpy()
        # The launcher's clock is not rank 0's. Where they contradict each other, trust the records.
        disagree = (began > last) | (ended < first)
        self._began = np.where(disagree, first, np.fmin(began, first))
        lengths = np.nan_to_num(np.where(disagree, last, np.fmax(ended, last)) - self._began).clip(0)
        self.ends: Floats = lengths.cumsum()
        self.starts: Floats = self.ends - lengths
        self.seconds = float(lengths.sum())
        self.step_starts = self(step_starts, steps["attempt"])
        self.step_ends = self(step_ends, steps["attempt"])

    def __call__(self, unix_time: npt.ArrayLike, attempt: npt.ArrayLike) -> Floats:
        """Seconds into the run."""
        return np.asarray(np.asarray(unix_time) + (self.starts - self._began)[np.asarray(attempt)])

    @property
    def cuts(self) -> list[float]:
        """Where one attempt ends and the next begins, in percent of the axis."""
        return sorted({round(100 * float(start) / self.seconds, 1) for start in self.starts[1:]} - {0.0})


def filled(row: Integers, start: Floats, end: Floats, weight: Floats | float, rows: int, edges: Floats) -> Floats:
    """Row x bin: the weighted share of the bin that the row's intervals cover. The edges are evenly spaced."""
    bins = len(edges) - 1
    first, last = (np.clip((time - edges[0]) / (edges[-1] - edges[0]) * bins, 0, bins) for time in (start, end))
    kept = (last > first) & np.isfinite(weight)
    weights = np.broadcast_to(weight, kept.shape)[kept]
    width = bins + 2
    slopes = np.zeros(rows * width)
    for place, sign in ((first[kept], 1), (last[kept], -1)):
        whole = place.astype(np.int64)
        cell = row[kept].astype(np.int64) * width + whole
        part = place - whole
        slopes += sign * np.bincount(cell, weights * (1 - part), rows * width)
        slopes += sign * np.bincount(cell + 1, weights * part, rows * width)
    return np.asarray(slopes.reshape(rows, width).cumsum(axis=1)[:, :bins].clip(0))
