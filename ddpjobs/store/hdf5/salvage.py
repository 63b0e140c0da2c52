"""Recovers rows from an earlier results file when the journals have lost them, such as after a scratch purge."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.store.hdf5.journal_tables import JournalTables
from ddpjobs.store.hdf5.merge import Merger
from ddpjobs.store.hdf5.read import ColumnCache
from ddpjobs.store.hdf5.spooled_table import SpooledTable
from ddpjobs.store.journal import LOST_TEXT, ColumnsView
from ddpjobs.store.manifest import MAX_RANKS, Attempt
from ddpjobs.store.schema import ATTEMPTS, EVENTS, RANKS, ROW_TABLES, STEPS, UNIX_SECONDS, Table


class EarlierResults:
    """A results file from an earlier build. The methods raise one of DAMAGE_ERRORS if it cannot be read."""

    def __init__(self, path: Path, attempts: list[Attempt]) -> None:
        self._cache = ColumnCache(path, OSError)
        self._attempts = dict(self._cache.table(ATTEMPTS))
        starts = self._attempts["start"][: len(attempts)]
        self._ours = [number for number, start in enumerate(starts) if start == attempts[number].start]
        """The attempts that belong to this run. The file may have been copied from another."""

    def is_better_than(self, journal: JournalTables) -> bool:
        """Whether to use this file instead of a journal that has lost its texts, and so the names in its rows."""
        if journal.attempt not in self._ours or np.isnan(self._attempts["end"][journal.attempt]):
            return False
        columns = (values for table in journal.tables.values() for values in table.values())
        return any((values == LOST_TEXT).any() for values in columns if values.dtype == object)

    def add_lost_rows(self, merger: Merger) -> None:
        """Call this after all journals have been added to `merger`."""
        for attempt in self._ours:
            merger.add(_lost_ranks(self._cache.table(RANKS), attempt, merger.tables[RANKS]))
            merger.add(_lost_steps(self._cache.table(STEPS), attempt, merger.tables[STEPS]))
            if (first := int(self._attempts["first_step"][attempt])) >= 0:
                merger.widen(attempt, first, int(self._attempts["last_step"][attempt]))
        for table in ROW_TABLES:
            merger.add(_lost_rows(table, self._cache.table(table), self._ours, merger.tables[table]))


def _lost_ranks(earlier: ColumnsView, attempt: int, merged: SpooledTable) -> Iterator[JournalTables]:
    known = merged["rank"][merged["attempt"] == attempt]
    for rank in np.setdiff1d(np.flatnonzero(earlier["pid"][attempt] >= 0), known).tolist():
        yield JournalTables.of(attempt, rank, {RANKS: {c.name: earlier[c.name][attempt, rank] for c in RANKS.columns}})


def _lost_steps(earlier: ColumnsView, attempt: int, merged: SpooledTable) -> list[JournalTables]:
    steps = earlier["step"]
    theirs = merged["attempt"] == attempt
    lost = np.isfinite(earlier["start"]) & (earlier["attempt"] == attempt)
    if len(steps):
        known = merged["step"][theirs]
        places = np.searchsorted(steps, known).clip(max=len(steps) - 1)
        is_there = steps[places] == known
        lost[merged["rank"][theirs][is_there], places[is_there]] = False
    rows: dict[int, dict[str, Any]] = {rank: {} for rank in np.flatnonzero(lost.any(axis=1)).tolist()}
    for column in STEPS.columns if rows else ():
        values = np.broadcast_to(earlier[column.name], lost.shape)
        for rank, own in rows.items():
            own[column.name] = values[rank, lost[rank]]
    return [JournalTables.of(attempt, rank, {STEPS: own}) for rank, own in rows.items()]


def _lost_rows(
    table: Table, earlier: ColumnsView, attempts: list[int], merged: SpooledTable
) -> Iterator[JournalTables]:
    """The missing rows of each attempt and rank that has fewer rows than before."""
    usable = np.isin(earlier["attempt"], attempts)
    if table is EVENTS:
        usable &= earlier["rank"] >= 0  # The others come from run.json.
    before = np.where(usable, _origin_keys(earlier), -1)
    now = _origin_keys(merged)
    counts = _counts(now)
    short = _counts(before[usable]) - counts
    columns = {column.name: earlier[column.name] for column in table.columns} if short else {}
    kept = _comparable(table, merged) if counts & short else {}
    for key in short:
        rows = {name: values[before == key] for name, values in columns.items()}
        if key in counts:
            is_lost = _not_among({name: rows[name] for name in kept}, {n: v[now == key] for n, v in kept.items()})
            rows = {name: values[is_lost] for name, values in rows.items()}
        attempt, rank = divmod(int(key), MAX_RANKS + 1)
        yield JournalTables.of(attempt, rank - 1, {table: rows})


def _counts(keys: npt.NDArray[np.int64]) -> Counter[int]:
    return Counter(dict(zip(*np.unique(keys, return_counts=True), strict=True)))


def _origin_keys(rows: ColumnsView | SpooledTable) -> npt.NDArray[np.int64]:
    """One number for each attempt and rank. A rank may be -1."""
    return np.asarray(rows["attempt"] * np.int64(MAX_RANKS + 1) + rows["rank"] + 1)


def _comparable(table: Table, merged: SpooledTable) -> ColumnsView:
    """Times are left out, since they move a little with each measurement of the clocks."""
    return {column.name: merged.decoded(column.name) for column in table.columns if column.units != UNIX_SECONDS}


def _not_among(rows: ColumnsView, known: ColumnsView) -> npt.NDArray[np.bool_]:
    """Which of the rows are not among the known ones. Equal rows count each by itself."""

    def texts(columns: ColumnsView) -> Iterator[str]:
        return map(repr, zip(*(values.tolist() for values in columns.values()), strict=True))  # NaN equals no NaN.

    left = Counter(texts(known))
    found = []
    for row in texts(rows):
        left[row] -= 1
        found.append(left[row] < 0)
    return np.array(found, bool)
