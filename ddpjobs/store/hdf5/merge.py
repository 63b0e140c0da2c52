"""Merges the records of every rank and attempt into the arrays of results.h5, one array at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.config.states import State
from ddpjobs.store.hdf5.journal_tables import JournalTables
from ddpjobs.store.hdf5.spooled_table import SpooledTable
from ddpjobs.store.journal import missing
from ddpjobs.store.manifest import Attempt
from ddpjobs.store.schema import (
    ATTEMPT,
    ATTEMPTS,
    EVENTS,
    METRICS,
    RANK,
    RANKS,
    RECORDED,
    ROW_TABLES,
    STEPS,
    WORLD_SIZE,
    Column,
    Table,
)

_NEVER = np.iinfo("int64").max - 1


@dataclass(frozen=True)
class Array:
    column: Column
    dimensions: tuple[str, ...]
    values: npt.NDArray[Any]
    labels: npt.NDArray[Any] | None = None
    """For a column of labels, the texts that `values` are the places of."""


class Merger:
    def __init__(self, attempts: list[Attempt], scratch: Path) -> None:
        """Long columns wait in the folder `scratch`, until `close`."""
        self._attempts = attempts
        self._world_sizes = np.array([attempt.world_size for attempt in attempts], "int32")
        self.stacks = {table: SpooledTable(table, scratch) for table in RECORDED}
        self._starts = np.full(len(attempts), _NEVER)
        """The step from which each attempt went on."""
        self._ranges: dict[int, tuple[int, int]] = {}
        """The first and the last step that each recorded."""

    def add(self, journals: Iterable[JournalTables]) -> None:
        """They are on one clock."""
        for journal in journals:
            attempt, events, steps = journal.attempt, journal.tables[EVENTS.name], journal.tables[STEPS.name]["step"]
            for table, stack in self.stacks.items():
                stack.add(attempt, journal.rank, journal.tables[table.name])
            self._starts[attempt] = min([self._starts[attempt], *events["step"][events["name"] == "resume"]])
            if len(steps):
                self.widen(attempt, steps.min(), steps.max())

    def widen(self, attempt: int, first_step: int, last_step: int) -> None:
        """Notes that the attempt recorded these steps."""
        first, last = self._ranges.get(attempt, (_NEVER, -1))
        self._ranges[attempt] = min(first, first_step), max(last, last_step)
        self._starts[attempt] = min(self._starts[attempt], first_step)

    def groups(self) -> Iterator[tuple[str, Iterable[Array]]]:
        """Those of results.h5, by name."""
        self.add(_failures(self._attempts))
        yield ATTEMPTS.name, self._attempt_arrays()
        yield RANKS.name, self._rank_arrays()
        yield STEPS.name, self._step_arrays()
        for table in ROW_TABLES:
            yield table.name, self._row_arrays(table)

    @property
    def finished_steps(self) -> int:
        undone = self._undone_from()
        standing = (min(last + 1, undone[n]) for n, (first, last) in self._ranges.items() if first < undone[n])
        return int(max(standing, default=0))

    def close(self) -> None:
        for stack in self.stacks.values():
            stack.close()

    def _undone_from(self) -> npt.NDArray[np.int64]:
        """An attempt that goes on from step s undoes the earlier ones' steps from s on, however far it gets itself."""
        return np.minimum.accumulate(np.append(self._starts, _NEVER)[::-1])[::-1][1:]

    def _attempt_arrays(self) -> Iterator[Array]:
        columns = {column.name: missing(column.kind, len(self._attempts)) for column in ATTEMPTS.columns}
        for number, attempt in enumerate(self._attempts):
            known = {name: getattr(attempt, name, None) for name in columns} | {"attempt": number}
            known |= zip(("first_step", "last_step"), self._ranges.get(number, ()), strict=False)
            for name, value in known.items():
                if value is not None:
                    columns[name][number] = value
        return (Array(column, ("attempt",), columns[column.name]) for column in ATTEMPTS.columns)

    def _rank_arrays(self) -> Iterator[Array]:
        stack, shape = self.stacks[RANKS], (len(self._attempts), int(self._world_sizes.max(initial=0)))
        yield from (_axis(ATTEMPT, shape[0]), _axis(RANK, shape[1]))
        for column in RANKS.columns:
            values, interner = missing(column.kind, shape), stack.numberings.get(column.name)
            recorded = interner.texts[stack[column.name]] if interner else stack[column.name]
            values[stack["attempt"], stack["rank"]] = recorded
            yield Array(column, ("attempt", "rank"), values)

    def _step_arrays(self) -> Iterator[Array]:
        """One column for each step."""
        stack, ranks = self.stacks[STEPS], int(self._world_sizes.max(initial=0))
        kept = (stack["step"] < self._undone_from()[stack["attempt"]]) & (stack["rank"] >= 0)
        step = np.unique(stack["step"][kept])
        cells = np.searchsorted(step, stack["step"][kept])
        attempt, epoch = missing("int32", len(step)), missing("int32", len(step))
        attempt[cells], epoch[cells] = stack["attempt"][kept], stack["epoch"][kept]
        yield _axis(RANK, ranks)
        by_step = {STEPS["step"]: step, STEPS["epoch"]: epoch, ATTEMPT: attempt, WORLD_SIZE: self._world_sizes[attempt]}
        yield from (Array(column, ("step",), values) for column, values in by_step.items())

        cells += stack["rank"][kept] * np.int64(len(step))
        for column in STEPS.columns:
            if column not in by_step:
                values = missing(column.kind, ranks * len(step))
                values[cells] = stack[column.name] if kept.all() else stack[column.name][kept]
                yield Array(column, ("rank", "step"), values.reshape(ranks, len(step)))

    def _row_arrays(self, table: Table) -> Iterator[Array]:
        stack = self.stacks[table]
        by = "attempt" if table is EVENTS else next(name for name in ("step", "time", "start") if name in table)
        order = np.argsort(stack[by], kind="stable")
        if table is METRICS and len(self._attempts) > 1:
            order = order[self._standing_metrics()[order]]
        for column in table.stored:
            values, labels = stack[column.name][order], None
            if column.kind == "text":
                values = stack.numberings[column.name].texts[values]
            elif column.kind == "label":
                values, labels = _renumbered(values, stack.numberings[column.name].texts)
            yield Array(column, ("row",), values, labels)

    def _standing_metrics(self) -> npt.NDArray[np.bool_]:
        """Not those of undone steps, nor a value that a later attempt logged again, by name and step."""
        stack = self.stacks[METRICS]
        attempt, is_between = stack["attempt"], stack["count"] < 0
        # What was logged between steps s - 1 and s, such as an epoch's accuracy, came before the save.
        kept: npt.NDArray[np.bool_] = stack["step"] - is_between < self._undone_from()[attempt]
        keys = (stack["step"] * len(stack.numberings["name"].texts) + stack["name"]) * 2 + is_between
        cells = np.searchsorted(distinct := np.unique(keys), keys)
        latest = np.zeros(len(distinct), "int32")
        np.maximum.at(latest, cells, attempt * kept)
        kept &= attempt == latest[cells]
        return kept


def _failures(attempts: list[Attempt]) -> Iterator[JournalTables]:
    """As events of no rank: one that was killed or that hung could not record its own."""
    for number, attempt in enumerate(attempts):
        if attempt.state is State.FAILED:
            row = {"name": "failure", "start": attempt.end or np.nan, "detail": attempt.reason}
            yield JournalTables.of(number, -1, {EVENTS: row})


def _axis(column: Column, length: int) -> Array:
    return Array(column, (column.name,), np.arange(length, dtype=column.kind))


def _renumbered(numbers: npt.NDArray[Any], texts: npt.NDArray[Any]) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """In the order of their first rows, and without the texts that have none."""
    firsts = np.full(len(texts), len(numbers))
    np.minimum.at(firsts, numbers, np.arange(len(numbers)))
    order = np.argsort(firsts)
    return np.argsort(order).astype("int32")[numbers], texts[order[: np.count_nonzero(firsts < len(numbers))]]
