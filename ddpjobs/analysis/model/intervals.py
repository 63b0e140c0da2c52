"""Sets of time intervals, with union, difference and overlap."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Times = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]
Indices = npt.NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Intervals:
    """Sorted and disjoint. Each interval includes its start and excludes its end."""

    starts: Times
    ends: Times

    @classmethod
    def union(cls, starts: Times, ends: Times) -> "Intervals":
        """Intervals with NaN bounds are left out."""
        order = np.argsort(starts, kind="stable")
        order = order[np.isfinite(starts + ends)[order]]
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        return cls(starts, ends)._joined(starts[1:] <= ends[:-1])

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def seconds(self) -> float:
        return float((self.ends - self.starts).sum())

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __sub__(self, other: "Intervals") -> "Intervals":
        edges = np.unique(np.concatenate([self.starts, self.ends, other.starts, other.ends]))
        kept = self.holds(edges[:-1]) & ~other.holds(edges[:-1])
        return Intervals.union(edges[:-1][kept], edges[1:][kept])

    def holds(self, times: Times) -> Mask:
        return np.searchsorted(self.starts, times, "right") > np.searchsorted(self.ends, times, "right")

    def bridged(self, *barriers: Times) -> "Intervals":
        """Closes every gap that contains none of the barrier times."""
        times = np.sort(np.concatenate(barriers))
        return self._joined(np.searchsorted(times, self.ends[:-1]) == np.searchsorted(times, self.starts[1:], "right"))

    def within(self, starts: Times, ends: Times) -> Times:
        """How much of the set lies in each of those windows."""
        return self.before(ends) - self.before(starts)

    def before(self, times: Times) -> Times:
        """How much of the set lies before each of those times."""
        begun = np.searchsorted(self.starts, times, "right")
        sums = np.append(0.0, np.cumsum(self.ends - self.starts))
        still_to_come = np.maximum(np.append(-np.inf, self.ends)[begun] - times, 0)
        return np.asarray(sums[begun] - still_to_come)

    def _joined(self, to_next: Mask) -> "Intervals":
        if not len(self):
            return self
        return Intervals(self.starts[np.append(True, ~to_next)], self.ends[np.append(~to_next, True)])


def innermost(owner: Indices, start: Times, end: Times) -> tuple[Indices, Times, Times]:
    """Cuts nested intervals into pieces that do not overlap. Of an owner's open intervals, the latest to begin wins.

    Returns each piece's interval, start and end.
    """
    if not len(owner):
        return owner, start, end
    shift = owner * (end.max() - start.min() + 1)  # One owner after another, so that one sweep does them all.
    order = np.lexsort((-end, start + shift))
    begins, ends = (start + shift)[order], (end + shift)[order]
    outer = np.arange(len(order)) - 1
    unsettled = np.arange(len(order))
    while len(unsettled := unsettled[(outer[unsettled] >= 0) & (ends[outer[unsettled]] <= ends[unsettled])]):
        outer[unsettled] = outer[outer[unsettled]]

    cuts = np.unique(np.concatenate([begins, ends]))
    winner = np.searchsorted(begins, cuts[:-1], side="right") - 1
    unsettled = np.arange(len(winner))
    while len(unsettled := unsettled[(winner[unsettled] >= 0) & (ends[winner[unsettled]] <= cuts[unsettled])]):
        winner[unsettled] = outer[winner[unsettled]]
    pieces = np.flatnonzero(winner >= 0)
    interval = order[winner[pieces]]
    return interval, cuts[pieces] - shift[interval], cuts[pieces + 1] - shift[interval]
