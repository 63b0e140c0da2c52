"""A table of results.h5 as numpy columns. pandas would slow the verdict of each run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.intervals import Intervals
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

    @property
    def cover(self) -> Intervals:
        return Intervals.union(self["start"], self.ends)
