"""A run's goodput: the share of its allocation that went into steps which were kept. And its restarts."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ddpjobs.config.states import State
from ddpjobs.store.hdf5.read import DAMAGE_ERRORS, ColumnCache
from ddpjobs.store.journal import ColumnsView
from ddpjobs.store.manifest import Restart
from ddpjobs.store.schema import ATTEMPTS, EVENTS, PROCESSES, STEPS
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

Tables = Callable[[str], ColumnsView]
"""Gives a group of results.h5 by its name."""


def goodput(tables: Tables, state: State) -> float | None:
    """None if no step was recorded. A run that died keeps only the steps before its last checkpoint."""
    steps, events = tables(STEPS.name), tables(EVENTS.name)
    if not len(steps["step"]):
        return None
    is_recorded = np.isfinite(seconds := steps["seconds"])
    total, ranks = seconds.sum(axis=0, where=is_recorded), np.count_nonzero(is_recorded, axis=0)
    kept = ranks > 0
    if state.died:
        kept &= steps["step"] < events["step"][np.isin(events["name"], ["save", "resume"])].max(initial=0)
    allocated = _allocated_seconds(tables)
    return min(1.0, float((total[kept] / ranks[kept]).sum() / allocated)) if allocated > 0 else None


def read_goodput(results: Path, state: State) -> float | None:
    with suppress_and_log(UsageError, *DAMAGE_ERRORS):
        columns = ColumnCache(results, lambda error: error)
        tables = {table.name: columns.table(table) for table in (ATTEMPTS, STEPS, EVENTS, PROCESSES)}
        return goodput(tables.__getitem__, state)
    return None


def restarts(attempts: ColumnsView) -> list[Restart]:
    return [
        Restart(
            attempt=number,
            time=float(attempts["start"][number]),
            cause=attempts["fault_kind"][number - 1],
            reason=attempts["reason"][number - 1],
        )
        for number in np.flatnonzero(attempts["started_by"] == "restart").tolist()
    ]


def _allocated_seconds(tables: Tables) -> float:
    """An attempt whose end was not recorded lasts until its last record."""
    attempts = tables(ATTEMPTS.name)
    ends = attempts["end"].copy()
    for number in np.flatnonzero(np.isnan(ends)):
        steps, events, samples = tables(STEPS.name), tables(EVENTS.name), tables(PROCESSES.name)
        last_step = np.flatnonzero(steps["attempt"] == number)[-1:]
        times = (
            (steps["start"][:, last_step] + steps["seconds"][:, last_step]).ravel(),
            events["start"][events["attempt"] == number],
            samples["time"][samples["attempt"] == number],
        )
        ends[number] = np.fmax.reduce(np.concatenate(times), initial=attempts["start"][number])
    return float(np.nansum(ends - attempts["start"]))
