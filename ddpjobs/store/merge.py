"""Merges the journals of every rank and attempt into the arrays of results.h5."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.store.folder import RunFolder
from ddpjobs.store.journal import Columns, missing, read_journal
from ddpjobs.store.manifest import Attempt
from ddpjobs.store.schema import ATTEMPT, ATTEMPTS, METRICS, RANK, RANKS, SPANS, STEPS, WORLD_SIZE, Column, Table


@dataclass(frozen=True)
class Array:
    column: Column
    dimensions: tuple[str, ...]
    values: npt.NDArray[Any]


@dataclass(frozen=True)
class _Journal:
    attempt: int
    rank: int
    tables: dict[str, Columns]


def merge(folder: RunFolder, attempts: list[Attempt]) -> dict[str, list[Array]]:
    """The arrays of each group of results.h5."""
    journals = [
        _Journal(attempt, rank, read_journal(path))
        for attempt, rank, path in folder.list_journals()
        if attempt < len(attempts)
        and rank < attempts[attempt].world_size  # One may have begun since run.json was read.
    ]
    world_sizes = np.array([attempt.world_size for attempt in attempts], "int32")
    return {
        ATTEMPTS.name: _attempts(journals, attempts),
        RANKS.name: _ranks(journals, world_sizes),
        STEPS.name: _steps(journals, world_sizes),
        METRICS.name: _as_rows(METRICS, _latest_metrics(_stack(METRICS, journals))),
        SPANS.name: _as_rows(SPANS, _stack(SPANS, journals)),
    }


def _axis(column: Column, length: int) -> Array:
    return Array(column, (column.name,), np.arange(length, dtype=column.kind))


def _attempts(journals: list[_Journal], attempts: list[Attempt]) -> list[Array]:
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


def _ranks(journals: list[_Journal], world_sizes: npt.NDArray[np.int32]) -> list[Array]:
    shape = len(world_sizes), int(world_sizes.max(initial=0))
    arrays = [Array(column, ("attempt", "rank"), missing(column.kind, shape)) for column in RANKS.columns]
    for journal in journals:
        for array in arrays:
            for value in journal.tables[RANKS.name][array.column.name]:
                array.values[journal.attempt, journal.rank] = value
    return [_axis(ATTEMPT, shape[0]), _axis(RANK, shape[1]), *arrays]


def _steps(journals: list[_Journal], world_sizes: npt.NDArray[np.int32]) -> list[Array]:
    """One column for each step. A step that was done again belongs to the last attempt that recorded it."""
    recorded = [(journal, journal.tables[STEPS.name]) for journal in journals]
    step = np.unique(np.concatenate([missing("int64", 0), *(rows["step"] for _, rows in recorded)]))
    attempt, epoch = missing("int32", len(step)), missing("int32", len(step))
    for journal, rows in recorded:  # In the order of the attempts.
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
        kept = attempt[places] == journal.attempt
        for array in by_rank:
            array.values[journal.rank, places[kept]] = rows[array.column.name][kept]
    by_step = {STEPS["step"]: step, STEPS["epoch"]: epoch, ATTEMPT: attempt, WORLD_SIZE: world_sizes[attempt]}
    return [_axis(RANK, shape[0]), *(Array(column, ("step",), values) for column, values in by_step.items()), *by_rank]


def _stack(table: Table, journals: list[_Journal]) -> Columns:
    """The table's rows from all journals, each with its rank and attempt."""
    parts = [journal.tables[table.name] for journal in journals]
    columns = {c.name: np.concatenate([missing(c.kind, 0), *(part[c.name] for part in parts)]) for c in table.columns}
    lengths = [len(part["step"]) for part in parts]
    columns["rank"] = np.repeat(np.array([journal.rank for journal in journals], "int32"), lengths)
    columns["attempt"] = np.repeat(np.array([journal.attempt for journal in journals], "int32"), lengths)
    return columns


def _latest_metrics(columns: Columns) -> Columns:
    """Drops each value that a later attempt logged again, under the same name at the same step."""
    if len(np.unique(columns["attempt"])) < 2:
        return columns
    names, name = number_labels(columns["name"])
    keys, key = np.unique(columns["step"] * len(names) + name, return_inverse=True)
    latest = np.zeros(len(keys), "int32")
    np.maximum.at(latest, key, columns["attempt"])
    kept = columns["attempt"] == latest[key]
    return {name: values[kept] for name, values in columns.items()}


def _as_rows(table: Table, columns: Columns) -> list[Array]:
    order = np.argsort(columns["step"], kind="stable")
    return [Array(column, ("row",), columns[column.name][order]) for column in (*table.columns, RANK, ATTEMPT)]


def number_labels(labels: npt.NDArray[Any]) -> tuple[list[str], npt.NDArray[np.int32]]:
    """The distinct labels in order of appearance, and each label's place among them."""
    numbers: dict[str, int] = {}
    places = np.fromiter((numbers.setdefault(label, len(numbers)) for label in labels), "int32", len(labels))
    return list(numbers), places
