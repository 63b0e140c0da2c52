"""A table of results.h5 as numpy columns, and stretches of time. pandas would slow the verdict of each run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.store.journal import Columns

Floats = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]


class Rows:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self["attempt"])

    def take(self, which: npt.NDArray[Any] | slice) -> "Rows":
        return Rows({name: values[which] for name, values in self._columns.items()})

    def where(self, **values: object) -> "Rows":
        return self.take(np.logical_and.reduce([self[name] == value for name, value in values.items()]))

    def measured(self, name: str) -> "Rows":
        return self.take(self[name] >= 0)

    def groups(self, *names: str) -> Iterator[tuple[tuple[Any, ...], "Rows"]]:
        """In order of appearance. The rows of a group keep their order."""
        places = defaultdict(list)
        for place, key in enumerate(zip(*(self[name].tolist() for name in names), strict=True)):
            places[key].append(place)
        return ((key, self.take(np.array(group))) for key, group in places.items())

    def sums(self, of: str, by: str) -> dict[Any, float]:
        """The largest first."""
        totals: dict[Any, float] = defaultdict(float)
        for key, value in zip(self[by].tolist(), self[of].tolist(), strict=True):
            totals[key] += value
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def ends(self) -> Floats:
        ends: Floats = self["start"] + self["seconds"]
        return ends


class Cover:
    """The time that some intervals cover, each moment once."""

    def __init__(self, starts: Floats, ends: Floats) -> None:
        order = np.argsort(starts)[: np.isfinite(starts).sum()]
        starts, ends = starts[order], np.fmax.accumulate(np.fmax(starts, ends)[order])
        opens = np.r_[True, starts[1:] > ends[:-1]][: len(starts)]
        self._starts, self._ends = starts[opens], ends[np.roll(opens, -1)]

    @classmethod
    def of(cls, rows: Rows) -> "Cover":
        return cls(rows["start"], rows.ends)

    @property
    def seconds(self) -> float:
        return float((self._ends - self._starts).sum())

    def between(self, starts: Floats, ends: Floats) -> Floats:
        """How much of each of these intervals it covers."""
        return amount_between(self._starts, self._ends, self._ends - self._starts, starts, ends)

    def holds(self, moments: Floats) -> Mask:
        ends = np.r_[-np.inf, self._ends]
        held: Mask = moments <= ends[np.searchsorted(self._starts, moments, side="right")]
        return held


def amount_between(starts: Floats, ends: Floats, amounts: Floats, lows: Floats, highs: Floats) -> Floats:
    """How much falls between each low and high, where each amount is spread evenly from its start to its end."""
    if not len(starts):
        return np.zeros(len(lows))
    sums = np.cumsum(amounts)
    moments = np.maximum.accumulate(np.column_stack([starts, ends]).ravel())
    so_far = np.column_stack([sums - amounts, sums]).ravel()
    amount: Floats = np.interp(highs, moments, so_far) - np.interp(lows, moments, so_far)
    return amount
