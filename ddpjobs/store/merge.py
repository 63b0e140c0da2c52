"""Merges the records of every rank and attempt into the arrays of results.h5."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.config.states import State
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.journal import Columns, missing, read_journal
from ddpjobs.store.manifest import Attempt
from ddpjobs.store.schema import (
    ATTEMPT,
    ATTEMPTS,
    CLOCKS,
    EVENTS,
    METRICS,
    RANK,
    RANKS,
    RECORDED,
    ROW_TABLES,
    SPANS,
    STEPS,
    UNIX_SECONDS,
    WORLD_SIZE,
    Column,
    Table,
)


@dataclass(frozen=True)
class Array:
    column: Column
    dimensions: tuple[str, ...]
    values: npt.NDArray[Any]


@dataclass(frozen=True)
class Records:
    """One journal's tables, or those of an imported file."""

    attempt: int
    rank: int
    tables: dict[str, Columns]

    @classmethod
    def of(cls, attempt: int, rank: int, known: Mapping[Table, Mapping[str, Any]]) -> "Records":
        """From some columns of some tables. A single value stands for a whole column, and the rest is not measured."""
        tables = {}
        for table in RECORDED:
            given = known.get(table, {})
            length = max((len(values) for values in given.values() if np.ndim(values)), default=int(bool(given)))
            tables[table.name] = {column.name: missing(column.kind, length) for column in table.columns}
            for name, values in given.items():
                tables[table.name][name][:] = values
        return cls(attempt, rank, tables)


def merge(folder: RunFolder, attempts: list[Attempt]) -> dict[str, list[Array]]:
    """The arrays of each group of results.h5, from a run's journals."""
    journals = [
        Records(attempt, rank, _on_the_common_clock(with_steps_of_spans(read_journal(path))))
        for attempt, rank, path in folder.list_journals()
        if attempt < len(attempts)
        and rank < attempts[attempt].world_size  # One may have begun since run.json was read.
    ]
    return arrange(journals, attempts)


def arrange(journals: list[Records], attempts: list[Attempt]) -> dict[str, list[Array]]:
    """The arrays of each group of results.h5, from records that are on one clock."""
    world_sizes = np.array([attempt.world_size for attempt in attempts], "int32")
    standing = _without_undone_work(journals)
    special = {METRICS: standing, EVENTS: [*journals, *_failures(attempts)]}
    rows = {table: _stack(table, special.get(table, journals)) for table in ROW_TABLES}
    rows[METRICS] = _latest_metrics(rows[METRICS])
    return {
        ATTEMPTS.name: _attempts(journals, attempts),
        RANKS.name: _ranks(journals, world_sizes),
        STEPS.name: _steps(standing, world_sizes),
        **{table.name: _as_rows(table, columns) for table, columns in rows.items()},
    }


def with_steps_of_spans(tables: dict[str, Columns]) -> dict[str, Columns]:
    """A child process does not know the step, so its spans get theirs from their times."""
    spans, steps, events = tables[SPANS.name], tables[STEPS.name], tables[EVENTS.name]
    if len(steps["step"]):
        latest = np.maximum(np.searchsorted(steps["start"], spans["start"], side="right") - 1, 0)
        is_over = spans["start"] >= steps["start"][latest] + steps["seconds"][latest]
        found = steps["step"][latest] + is_over
    else:
        found = events["step"][events["name"] == "resume"].max(initial=0)
    return tables | {SPANS.name: spans | {"step": np.where(spans["step"] < 0, found, spans["step"])}}


def _on_the_common_clock(tables: dict[str, Columns]) -> dict[str, Columns]:
    """Between the offsets that were measured at the start and at the end, a clock is taken to drift evenly."""
    times, offsets = tables[CLOCKS.name]["time"], tables[CLOCKS.name]["offset"]
    for table in RECORDED if offsets.any() else ():
        for name in (column.name for column in table.columns if column.units == UNIX_SECONDS):
            own = tables[table.name][name]
            tables[table.name][name] = own + np.interp(own, times, offsets)
    return tables


def _without_undone_work(journals: list[Records]) -> list[Records]:
    """An attempt that goes on from step s undoes the earlier ones' steps from s on, however far it gets itself."""
    starts: dict[int, int] = {}
    for journal in journals:
        events = journal.tables[EVENTS.name]
        for step in (*events["step"][events["name"] == "resume"], *journal.tables[STEPS.name]["step"][:1]):
            starts[journal.attempt] = min(int(step), starts.get(journal.attempt, int(step)))
    standing = []
    for journal in journals:
        if later := [start for attempt, start in starts.items() if attempt > journal.attempt]:
            steps, metrics = journal.tables[STEPS.name], journal.tables[METRICS.name]
            # What was logged between steps s - 1 and s, such as an epoch's accuracy, came before the save.
            kept = {
                STEPS.name: _where(steps, steps["step"] < min(later)),
                METRICS.name: _where(metrics, metrics["step"] < min(later) + (metrics["count"] < 0)),
            }
            journal = replace(journal, tables=journal.tables | kept)
        standing.append(journal)
    return standing


def _where(columns: Columns, kept: npt.NDArray[np.bool_]) -> Columns:
    return {name: values[kept] for name, values in columns.items()}


def _failures(attempts: list[Attempt]) -> Iterator[Records]:
    """As events of no rank: one that was killed or that hung could not record its own."""
    for number, attempt in enumerate(attempts):
        if attempt.state is State.FAILED:
            row = {"name": "failure", "start": attempt.end or np.nan, "detail": attempt.reason}
            yield Records.of(number, -1, {EVENTS: row})


def _axis(column: Column, length: int) -> Array:
    return Array(column, (column.name,), np.arange(length, dtype=column.kind))


def _attempts(journals: list[Records], attempts: list[Attempt]) -> list[Array]:
    columns = {column.name: missing(column.kind, len(attempts)) for column in ATTEMPTS.columns}
    for number, attempt in enumerate(attempts):
        known = {name: getattr(attempt, name, None) for name in columns} | {"attempt": number}
        steps = [steps for j in journals if j.attempt == number and len(steps := j.tables[STEPS.name]["step"])]
        if steps:
            known |= {"first_step": min(s.min() for s in steps), "last_step": max(s.max() for s in steps)}
        for name, value in known.items():
            if value is not None:
                columns[name][number] = value
    return [Array(column, ("attempt",), columns[column.name]) for column in ATTEMPTS.columns]


def _ranks(journals: list[Records], world_sizes: npt.NDArray[np.int32]) -> list[Array]:
    shape = len(world_sizes), int(world_sizes.max(initial=0))
    arrays = [Array(column, ("attempt", "rank"), missing(column.kind, shape)) for column in RANKS.columns]
    for journal in journals:
        for array in arrays:
            for value in journal.tables[RANKS.name][array.column.name]:
                array.values[journal.attempt, journal.rank] = value
    return [_axis(ATTEMPT, shape[0]), _axis(RANK, shape[1]), *arrays]


def _steps(journals: list[Records], world_sizes: npt.NDArray[np.int32]) -> list[Array]:
    """One column for each step."""
    recorded = [(journal, journal.tables[STEPS.name]) for journal in journals if journal.rank >= 0]
    step = np.unique(np.concatenate([missing("int64", 0), *(rows["step"] for _, rows in recorded)]))
    attempt, epoch = missing("int32", len(step)), missing("int32", len(step))
    for journal, rows in recorded:
        places = np.searchsorted(step, rows["step"])
        attempt[places], epoch[places] = journal.attempt, rows["epoch"]

    shape = int(world_sizes.max(initial=0)), len(step)
    by_rank = [
        Array(column, ("rank", "step"), missing(column.kind, shape))
        for column in STEPS.columns
        if column.name not in ("step", "epoch")
    ]
    for journal, rows in recorded:
        places = np.searchsorted(step, rows["step"])
        for array in by_rank:
            array.values[journal.rank, places] = rows[array.column.name]
    by_step = {STEPS["step"]: step, STEPS["epoch"]: epoch, ATTEMPT: attempt, WORLD_SIZE: world_sizes[attempt]}
    return [_axis(RANK, shape[0]), *(Array(column, ("step",), values) for column, values in by_step.items()), *by_rank]


def _stack(table: Table, journals: list[Records]) -> Columns:
    """The table's rows from all journals, each with its rank and attempt."""
    parts = [journal.tables[table.name] for journal in journals]
    columns = {c.name: np.concatenate([missing(c.kind, 0), *(part[c.name] for part in parts)]) for c in table.columns}
    lengths = [len(part[table.columns[0].name]) for part in parts]
    columns.setdefault("rank", np.repeat(np.array([journal.rank for journal in journals], "int32"), lengths))
    columns["attempt"] = np.repeat(np.array([journal.attempt for journal in journals], "int32"), lengths)
    return columns


def _latest_metrics(columns: Columns) -> Columns:
    """Drops each value that a later attempt logged again, under the same name at the same step."""
    if len(np.unique(columns["attempt"])) < 2:
        return columns
    names, name = number_labels(columns["name"])
    keys, key = np.unique((columns["step"] * len(names) + name) * 2 + (columns["count"] < 0), return_inverse=True)
    latest = np.zeros(len(keys), "int32")
    np.maximum.at(latest, key, columns["attempt"])
    return _where(columns, columns["attempt"] == latest[key])


def _as_rows(table: Table, columns: Columns) -> list[Array]:
    by = "attempt" if table is EVENTS else next(name for name in ("step", "time", "start") if name in table)
    order = np.argsort(columns[by], kind="stable")
    return [Array(column, ("row",), columns[column.name][order]) for column in table.stored]


def number_labels(labels: npt.NDArray[Any]) -> tuple[list[str], npt.NDArray[np.int32]]:
    """The distinct labels in order of appearance, and each label's place among them."""
    numbers: dict[str, int] = {}
    places = np.fromiter((numbers.setdefault(label, len(numbers)) for label in labels), "int32", len(labels))
    return list(numbers), places
