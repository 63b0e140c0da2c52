"""The rows that an earlier results file has and the journals have lost, as to a purge of scratch space."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.store.hdf5.journal_tables import JournalTables
from ddpjobs.store.hdf5.merge import Merger
from ddpjobs.store.hdf5.read import ColumnCache
from ddpjobs.store.hdf5.spooled_table import SpooledTable
from ddpjobs.store.journal import LOST_TEXT, STRINGS, ColumnsView
from ddpjobs.store.manifest import MAX_RANKS, Attempt
from ddpjobs.store.schema import ATTEMPTS, EVENTS, RANKS, ROW_TABLES, STEPS, UNIX_SECONDS, Table

_Mask = npt.NDArray[np.bool_]


class EarlierResults:
    """Its methods raise OSError if the file cannot be read."""

    def __init__(self, path: Path, attempts: list[Attempt]) -> None:
        with _as_os_error():
            self._cache = ColumnCache(path, lambda error: OSError(str(error)))
            self._attempts = dict(self._cache.table(ATTEMPTS))
            starts = self._attempts["start"][: len(attempts)]
            self._ours = [number for number, start in enumerate(starts) if start == attempts[number].start]
            """The file may be another run's."""

    def is_better_than(self, journal: JournalTables) -> bool:
        """A journal whose texts are damaged has all its rows still, but without their names."""
        if journal.attempt not in self._ours or np.isnan(self._attempts["end"][journal.attempt]):
            return False
        columns = (values for table in journal.tables.values() for values in table.values())
        return any((values == LOST_TEXT).any() for values in columns if values.dtype == object)

    def add_lost_rows(self, merger: Merger) -> None:
        """To a merger that has had all journals."""
        with _as_os_error():
            for attempt in self._ours:
                merger.add(_lost_places(self._cache.table(RANKS), attempt, merger.stacks[RANKS]))
                merger.add(_lost_steps(self._cache.table(STEPS), attempt, merger.stacks[STEPS]))
                if (first := int(self._attempts["first_step"][attempt])) >= 0:
                    merger.widen(attempt, first, int(self._attempts["last_step"][attempt]))
            for table in ROW_TABLES:
                merger.add(_lost_rows(table, self._cache.table(table), self._ours, merger.stacks[table]))


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise OSError(str(error)) from error


def _lost_places(earlier: ColumnsView, attempt: int, stack: SpooledTable) -> Iterator[JournalTables]:
    known = stack["rank"][stack["attempt"] == attempt]
    for rank in np.setdiff1d(np.flatnonzero(earlier["pid"][attempt] >= 0), known).tolist():
        yield JournalTables.of(attempt, rank, {RANKS: {c.name: earlier[c.name][attempt, rank] for c in RANKS.columns}})


def _lost_steps(earlier: ColumnsView, attempt: int, stack: SpooledTable) -> list[JournalTables]:
    steps, theirs = earlier["step"], stack["attempt"] == attempt
    lost = np.isfinite(earlier["start"]) & (earlier["attempt"] == attempt)
    if len(steps):
        known = stack["step"][theirs]
        places = np.searchsorted(steps, known).clip(max=len(steps) - 1)
        is_there = steps[places] == known
        lost[stack["rank"][theirs][is_there], places[is_there]] = False
    rows: dict[int, dict[str, Any]] = {rank: {} for rank in np.flatnonzero(lost.any(axis=1)).tolist()}
    for column in STEPS.columns if rows else ():
        values = np.broadcast_to(earlier[column.name], lost.shape)
        for rank, own in rows.items():
            own[column.name] = values[rank, lost[rank]]
    return [JournalTables.of(attempt, rank, {STEPS: own}) for rank, own in rows.items()]


def _lost_rows(table: Table, earlier: ColumnsView, attempts: list[int], stack: SpooledTable) -> Iterator[JournalTables]:
    """Of each attempt and rank that has fewer rows now."""
    usable = np.isin(earlier["attempt"], attempts)
    if table is EVENTS:
        usable &= earlier["rank"] >= 0  # The others come from run.json.
    before, now = np.where(usable, _owners(earlier), -1), _owners(stack)
    counts = dict(zip(*np.unique(now, return_counts=True), strict=True))
    short = [
        key
        for key, count in zip(*np.unique(before[usable], return_counts=True), strict=True)
        if count > counts.get(key, 0)
    ]
    columns = {column.name: earlier[column.name] for column in table.columns} if short else {}
    kept = _comparable(table, stack) if counts.keys() & short else {}
    for key in short:
        rows = {name: values[before == key] for name, values in columns.items()}
        if key in counts:
            is_lost = _beyond({name: rows[name] for name in kept}, {n: v[now == key] for n, v in kept.items()})
            rows = {name: values[is_lost] for name, values in rows.items()}
        attempt, rank = divmod(int(key), MAX_RANKS + 1)
        yield JournalTables.of(attempt, rank - 1, {table: rows})


def _owners(rows: ColumnsView | SpooledTable) -> npt.NDArray[np.int64]:
    """One number for each attempt and rank. A rank may be -1."""
    return np.asarray(rows["attempt"] * np.int64(MAX_RANKS + 1) + rows["rank"] + 1)


def _comparable(table: Table, stack: SpooledTable) -> ColumnsView:
    """Times are left out, since they move a little with each measurement of the clocks."""
    return {
        column.name: stack.numberings[column.name].texts[stack[column.name]]
        if column.kind in STRINGS
        else stack[column.name]
        for column in table.columns
        if column.units != UNIX_SECONDS
    }


def _beyond(rows: ColumnsView, known: ColumnsView) -> _Mask:
    """Which of the rows are not among the known ones. Equal rows count each by itself."""

    def texts(columns: ColumnsView) -> Iterator[str]:
        return map(repr, zip(*(values.tolist() for values in columns.values()), strict=True))  # NaN equals no NaN.

    left, found = Counter(texts(known)), []
    for row in texts(rows):
        left[row] -= 1
        found.append(left[row] < 0)
    return np.array(found, bool)
