"""`Rows`: a table of results.h5 as numpy columns, with filtering and grouping.

This is not pandas, because a DataFrame loads every column and copies them all on each filter. On 1,024 ranks x 10,000
steps, `explain` with DataFrames took twice the CPU time, and 1.7 GB of memory instead of 0.7 GB. Importing pandas also
added 0.25 s to the 0.4 s that the verdict takes at the end of a small run.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.model.intervals import Intervals
from ddpjobs.store.hdf5.read import BLOCK_VALUES, Coded, coded, is_uniform, rows_of
from ddpjobs.store.hdf5.spooled_table import Interner
from ddpjobs.store.journal import ColumnsView
from ddpjobs.util.process import thread_map

Floats = npt.NDArray[np.float64]
Integers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

_ALL, _NONE = slice(None), slice(0, 0)
_SORTED_AT_ONCE = 1 << 16
"""So many keys stay in the CPU's cache."""


class Rows:
    """Some rows of a table. A column is gathered only when it is read, since there may be millions of rows."""

    def __init__(self, columns: "ColumnsView | _Grouped", indices: Integers | slice = _ALL) -> None:
        """A slice is either everything, or has a start and a stop that lie in the table."""
        self._columns, self._indices = columns, indices

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return self.coded(name).decoded

    def __len__(self) -> int:
        if not isinstance(indices := self._indices, slice):
            return len(indices)
        return len(self["attempt"]) if indices is _ALL else int(indices.stop - indices.start)

    def coded(self, name: str) -> Coded:
        columns, indices = self._columns, self._indices
        values, texts = columns.coded(name) if isinstance(columns, _Grouped) else coded(columns, name)
        if not isinstance(indices, slice) and is_uniform(values) and len(indices) <= len(values):
            return Coded(values[: len(indices)], texts)
        return Coded(values[indices], texts)

    def first(self, name: str) -> Any:
        columns, indices = self._columns, self._indices
        if isinstance(columns, _Grouped) and isinstance(indices, slice) and indices.start in columns.group_at and self:
            return columns.firsts[name][columns.group_at[indices.start]]
        return self.take(np.s_[:1])[name][0]

    def read(self, name: str) -> npt.NDArray[Any]:
        """`self[name]` for a few close rows of a long column of numbers. The rest of the column stays in the file."""
        columns, rows = self._columns, self._indices
        if isinstance(columns, _Grouped) or not len(self):
            return self[name]
        if isinstance(rows, slice):
            return rows_of(columns, name, rows)
        around = slice(int(rows.min()), int(rows.max()) + 1)
        return np.asarray(rows_of(columns, name, around)[rows - around.start])

    def count_below(self, name: str, limits: npt.NDArray[Any]) -> Integers:
        """For a long, sorted column of numbers: `self[name].searchsorted(limits)`, without keeping the column."""
        parts = (self.take(np.s_[first : first + BLOCK_VALUES]) for first in range(0, len(self), BLOCK_VALUES))
        return sum((part.read(name).searchsorted(limits) for part in parts), np.zeros(limits.shape, np.int64))

    def distinct(self, name: str) -> dict[Any, int]:
        """Each value, with the number of its rows."""
        values, texts = self.coded(name)
        if is_uniform(values):
            return {self.take(np.s_[:1])[name].tolist()[0]: len(values)}
        if texts is None:
            return Counter(values.tolist())
        counts = np.bincount(values, minlength=len(texts)).tolist()
        return {text: count for text, count in zip(texts.tolist(), counts, strict=True) if count}

    def take(self, which: npt.NDArray[Any] | slice) -> "Rows":
        """Consecutive rows, such as those of a span of time, stay views of their columns."""
        if isinstance(which, np.ndarray) and which.dtype == bool:
            if (count := np.count_nonzero(which)) == len(which):
                return self
            first = int(which.argmax())
            which = slice(first, first + count) if which[first : first + count].all() else np.flatnonzero(which)
        if not isinstance(indices := self._indices, slice):
            return Rows(self._columns, indices[which])
        offset = indices.start or 0
        if not isinstance(which, slice):
            return Rows(self._columns, which + offset if offset else which)
        kept = range(offset, offset + len(self))[which]
        return Rows(self._columns, slice(kept.start, kept.start + len(kept)) if kept.step == 1 else np.array(kept, int))

    def where(self, **values: object) -> "Rows":
        rows = self
        for name, value in values.items():
            rows = rows.passing(name, lambda found, value=value: found == value)  # type: ignore[misc]
        return rows

    def passing(self, name: str, test: Callable[[npt.NDArray[Any]], Any]) -> "Rows":
        """`test` gives a mask of the values that pass. It need not see a label or a constant more than once."""
        if self._indices is _NONE:
            return self
        values, texts = self.coded(name)
        if is_uniform(values):
            return self if test(Coded(values[:1], texts).decoded)[0] else Rows(self._columns, _NONE)
        if texts is None:
            return self.take(test(values))
        passes = np.flatnonzero(test(texts))
        return self.take(values == int(passes[0]) if len(passes) == 1 else np.isin(values, passes))

    def measured(self, name: str) -> "Rows":
        """Drops the rows in which this column is NaN or -1."""
        return self.passing(name, lambda values: values >= 0)

    def between(self, name: str, first: float, last: float) -> "Rows":
        return self.passing(name, lambda values: (values >= first) & (values <= last))

    def groups(self, *names: str) -> Iterator[tuple[tuple[Any, ...], "Rows"]]:
        """In order of appearance. The rows of a group keep their order."""
        if not len(self):
            return
        grouped = _Grouped(self, _keys([self.coded(name).values for name in names]))
        labels = zip(*(grouped.firsts[name].tolist() for name in names), strict=True)
        for label, rows in zip(labels, grouped.slices, strict=True):
            yield label, Rows(grouped, rows)

    def totals(self, name: str, by: str) -> dict[Any, float]:
        """The sum of a column for each value of `by`. It is several times quicker than `groups`."""
        values, texts = self.coded(by)
        if texts is None:
            return summed(self[name], values)
        return dict(zip(texts.tolist(), np.bincount(values, self[name], len(texts)).tolist(), strict=True))

    def varying(self, *names: str, within: tuple[str, ...], by_at_least: float) -> "Rows":
        """The rows of each group in which one of these columns, which have no NaN, has such a range."""
        if not len(self):
            return self
        keys = _keys([self.coded(name).values for name in within])
        varies = np.zeros(keys.max() + 1, bool)
        for values in itertools.filterfalse(is_uniform, map(self.__getitem__, names)):
            least, most = (np.full(len(varies), start) for start in (values.max(), values.min()))
            np.minimum.at(least, keys, values)
            np.maximum.at(most, keys, values)
            varies |= most - least >= by_at_least
        return self.take(varies[keys])

    def inside(self, holds: Callable[[int, Floats], Mask]) -> Mask:
        """For each row, what `holds(rank, times)` says of its midpoint."""
        columns = {"attempt": self["attempt"], "rank": self["rank"], "row": np.arange(len(self))}
        middles = (self["start"] + self.ends) / 2
        inside = np.zeros(len(self), bool)
        for (rank,), own in Rows(columns).groups("rank"):
            inside[own["row"]] = holds(rank, middles[own["row"]])
        return inside

    @property
    def ends(self) -> Floats:
        return np.asarray(self["start"] + self["seconds"])

    @property
    def cover(self) -> Intervals:
        return Intervals.union(self["start"], self.ends)


class _Gathered(dict[str, npt.NDArray[Any]]):
    """The columns of some rows, each gathered once."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __missing__(self, name: str) -> npt.NDArray[Any]:
        return self.setdefault(name, self._rows[name])


class _Grouped:
    """Rows in the order of their keys. Each column is reordered once for all groups, and only if it is read."""

    def __init__(self, rows: Rows, keys: Integers) -> None:
        self._rows, self._columns = rows, dict[str, Coded]()
        counts = np.bincount(keys)
        firsts = np.full(len(counts), len(keys))
        for first in range(0, len(keys), _SORTED_AT_ONCE):  # Most groups have begun after the first rows.
            np.minimum.at(firsts, part := keys[first : first + _SORTED_AT_ONCE], np.arange(first, first + len(part)))
            if np.count_nonzero(firsts < len(keys)) == np.count_nonzero(counts):
                break
        groups = np.argsort(firsts)[: np.count_nonzero(counts)]
        ends = counts.cumsum()[groups]
        self._keys = keys.astype(np.min_scalar_type(len(counts)))  # Small types sort by radix.
        self._starts = counts.cumsum() - counts
        self.slices = list(map(slice, (ends - counts[groups]).tolist(), ends.tolist()))
        """Of each group, in order of appearance."""
        self.group_at = {rows.start: group for group, rows in enumerate(self.slices)}
        self.firsts = _Gathered(rows.take(firsts[groups]))

    @cached_property
    def _places(self) -> Integers:
        """Where each row goes. Ranks take turns in a table, so scattering is five times as fast as gathering."""
        places, size = np.empty(len(self._keys), np.int64), max(_SORTED_AT_ONCE, len(self._starts))
        parts = [slice(first, first + size) for first in range(0, len(places), size)]
        counts = np.array([np.bincount(self._keys[part], minlength=len(self._starts)) for part in parts])
        shifts = self._starts + counts.cumsum(axis=0) - counts.cumsum(axis=1)

        def place(number: int) -> None:
            order = np.argsort(self._keys[parts[number]], kind="stable")
            places[parts[number]][order] = np.arange(len(order)) + np.repeat(shifts[number], counts[number])

        list(thread_map(place, range(len(parts))))
        return places

    def coded(self, name: str) -> Coded:
        if name not in self._columns:
            values, texts = self._rows.coded(name)
            if len(self.slices) > 1 and not is_uniform(values):
                values, unordered = np.empty_like(values), values
                values[self._places] = unordered
            self._columns[name] = Coded(values, texts)
        return self._columns[name]


def summed(amounts: npt.NDArray[Any], by: npt.NDArray[Any]) -> dict[Any, float]:
    """The total for each value of `by`, the largest first."""
    totals: dict[Any, float] = defaultdict(float)
    for key, amount in zip(by.tolist(), amounts.tolist(), strict=True):
        totals[key] += amount
    return largest_first(totals)


def largest_first(amounts: dict[Any, float]) -> dict[Any, float]:
    return dict(sorted(amounts.items(), key=lambda item: -item[1]))


def _keys(columns: list[npt.NDArray[Any]]) -> Integers:
    """A number for each row, as from `_numbered`, which is equal for rows that are equal in all columns."""
    first, *others = [values for values in columns if not is_uniform(values)] or columns[:1]
    keys = _numbered(first)
    for values in others:
        by_key = np.empty(keys.max() + 1, values.dtype)
        by_key[keys] = values
        if (by_key[keys] != values).any():  # Often one column implies the next, as a rank does its GPU.
            numbers = _numbered(values)
            keys = _numbered(keys * (numbers.max() + 1) + numbers)
    return keys


def _numbered(values: npt.NDArray[Any]) -> Integers:
    """Equal values get equal numbers, from 0 and below their count."""
    if values.dtype == object:
        return Interner().of(values.tolist()).astype(np.int64)
    if values.dtype.kind == "i" and int(values.max()) - (least := int(values.min())) < len(values):
        return np.asarray(np.subtract(values, least, dtype=np.int64))
    return np.searchsorted(np.unique(values), values)
