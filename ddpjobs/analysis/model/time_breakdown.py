"""Where each rank's time went, from the start of each attempt to its end."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Integers, Rows
from ddpjobs.analysis.model.types import TimeAccount

KINDS = TimeAccount.__struct_fields__

_TIMED = {"processes": "time", "gpus": "time", "nodes": "time", "clocks": "time", "spans": "start", "events": "start"}


@dataclass(frozen=True)
class TimeBreakdown:
    wall_seconds: float
    mean: TimeAccount
    by_rank: list[TimeAccount]
    """A rank has no share in an attempt that had fewer ranks."""


class AttemptTimes(NamedTuple):
    """The moments of an attempt, in Unix seconds."""

    start: float
    began: float
    """The end of its start-up."""
    left: float
    """The script had ended, and the exit began."""
    stands_until: float
    """What follows was redone."""
    end: float


def time_breakdown(run: RunData) -> TimeBreakdown:
    most = int(run.attempts["world_size"].max(initial=0))
    mean, by_rank = np.zeros(len(KINDS)), np.zeros((len(KINDS), most))
    for attempt in range(len(run.attempts)):
        account = _of_attempt(run, attempt)
        seconds = np.array([account[kind] for kind in KINDS])
        mean += seconds.mean(axis=1)
        by_rank[:, : seconds.shape[1]] += seconds[:, :most]
    return TimeBreakdown(float(mean.sum()), _named(mean), [_named(seconds) for seconds in by_rank.T])


def _named(seconds: Floats) -> TimeAccount:
    return TimeAccount(**dict(zip(KINDS, seconds.tolist(), strict=True)))


def _kept_steps(run: RunData, attempt: int) -> tuple[Integers, tuple[slice, slice]]:
    """Their places in the file, and their part of its arrays."""
    places, ranks = np.flatnonzero(run.dense["attempt"] == attempt), int(run.attempts["world_size"][attempt])
    return places, np.s_[: max(1, ranks), places[0] : places[-1] + 1] if len(places) else np.s_[:0, :0]


def course_of(run: RunData, attempt: int) -> AttemptTimes:
    dense, (places, own) = run.dense, _kept_steps(run, attempt)
    step_ends = dense["start"][own][:, -2:] + dense["seconds"][own][:, -2:]
    last_step_end = float(np.fmax.reduce(step_ends, axis=None, initial=-np.inf))
    start, end = _bounds(run, attempt, last_step_end)
    stands_until = end
    if run.attempts["last_step"][attempt] > dense["step"][places].max(initial=-1):
        saves = run.saves.where(attempt=attempt)
        kept = saves.take(saves["step"] <= dense["step"][places].max(initial=-2) + 1)
        stands_until = min(end, max(start, last_step_end, kept.ends.max(initial=start)))
    began = min(stands_until, float(np.fmin.reduce(dense["start"][own][:, :1], axis=None, initial=np.inf)))
    # The clocks are read again when the script has ended on every rank.
    ended = float(run.rows("clocks").where(attempt=attempt)["time"].max(initial=-np.inf))
    left = min(ended, stands_until) if len(places) and ended > last_step_end else stands_until
    only_started = not len(places) and run.attempts["state"][attempt] != "completed"
    return AttemptTimes(start, began if len(places) or only_started else start, left, stands_until, end)


def _of_attempt(run: RunData, attempt: int) -> dict[str, Floats]:
    dense, ranks = run.dense, max(1, int(run.attempts["world_size"][attempt]))
    places, own = _kept_steps(run, attempt)
    start, began, left, stands_until, end = run.once(course_of, attempt)
    account = {kind: np.zeros(ranks) for kind in KINDS}
    account["redone"] += end - stands_until

    def standing(rows: Rows, since: float = start, until: float = stands_until) -> Floats:
        rows = rows.where(attempt=attempt)
        return run.by_rank(rows.take((rows["start"] >= since) & (rows["start"] < until)), ranks)

    account["eval"], account["checkpoint"] = standing(run.evaluations), standing(run.saves)
    if len(places):
        firsts = np.nan_to_num(dense["start"][own][:, 0], nan=began)
        account["startup"] = (firsts - start) * (not run.is_imported)
        account["startup"] -= standing(run.evaluations, until=began) + standing(run.saves, until=began)
        sums = {name: np.nansum(dense[name][own], axis=1) for name in ("data", "forward", "backward", "optimizer")}
        account["data"], account["compute"] = sums.pop("data"), np.sum(list(sums.values()), axis=0)
        account["network"] += np.nansum(dense["sync"][own].min(axis=0))
        account["wait"] = np.nansum(dense["sync"][own], axis=1) - account["network"] + standing(run.barriers, began)
        account["startup"] += stands_until - left
    elif not run.is_imported and not (account["eval"].any() or account["checkpoint"].any()):
        account["startup"] += began - start
    return _adding_up(account, end - start)


def _bounds(run: RunData, attempt: int, last_step_end: float) -> tuple[float, float]:
    """An attempt that runs, or whose end nothing saw, lasts until its last record."""
    start, end = float(run.attempts["start"][attempt]), float(run.attempts["end"][attempt])
    if np.isnan(start):
        return 0.0, 0.0
    if np.isnan(end):
        times = (run.rows(table) for table in _TIMED)
        latest = (rows[name][rows["attempt"] == attempt] for rows, name in zip(times, _TIMED.values(), strict=True))
        end = max(float(np.fmax.reduce(moments, initial=start)) for moments in latest)
    return start, max(start, end, last_step_end)


def _adding_up(account: dict[str, Floats], wall: float) -> dict[str, Floats]:
    """The nodes' clocks and a GPU's differ a little from the launcher's, so the parts may exceed the whole."""
    account = {kind: np.maximum(seconds, 0) for kind, seconds in account.items()}
    named = np.sum(list(account.values()), axis=0)
    fitted = {kind: seconds * np.minimum(1, wall / np.maximum(named, 1e-300)) for kind, seconds in account.items()}
    return fitted | {"other": fitted["other"] + np.maximum(wall - named, 0)}
