"""Where each rank's time went, from the start of each attempt to its end."""

from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Integers, Rows
from ddpjobs.analysis.model.types import TimeAccount
from ddpjobs.store.hdf5.goodput import restarts
from ddpjobs.store.manifest import Restart

KINDS = TimeAccount.__struct_fields__

_PHASES_NEEDED = {
    "data": {"data"},
    "compute": {"forward", "backward", "optimizer"},
    "network": {"sync"},
    "wait": {"sync"},
}
_TIMES = {"processes": "time", "gpus": "time", "nodes": "time", "clocks": "time", "spans": "start", "events": "start"}


class AttemptTimes(NamedTuple):
    """Points in an attempt, in Unix seconds."""

    start: float
    began: float
    """Start-up ended."""
    left: float
    """The script ended, and shutdown began."""
    kept_until: float
    """Work after this point was redone by the next attempt."""
    end: float


def time_breakdown(run: RunData) -> tuple[float, TimeAccount, list[TimeAccount]]:
    """The wall time, its mean account, and each rank's. A rank gets no time from an attempt that it was not part of."""
    most = int(run.attempts["world_size"].max(initial=0))
    mean, by_rank = np.zeros(len(KINDS)), np.zeros((len(KINDS), most))
    for attempt in range(len(run.attempts)):
        seconds = _of_attempt(run, attempt)
        mean += seconds.mean(axis=1)
        by_rank[:, : seconds.shape[1]] += seconds[:, :most]
    missing = _unmeasured_kinds(run)
    return float(mean.sum()), _named(mean, missing), [_named(own, missing) for own in by_rank.T]


def step_breakdown(run: RunData) -> dict[str, float | None] | None:
    """Where the mean steady step goes. None if the run was not watched."""
    if not (steps := run.steady) or not steps.is_watched:
        return None
    total, missing = float(steps.seconds.mean()), _unmeasured_kinds(run)
    parts = {
        kind: float((steps["data"] if kind == "data" else getattr(steps, kind)).mean())
        for kind in _PHASES_NEEDED
        if kind not in missing
    }
    if "network" in parts and not _communicates(run, steps.ranks):
        parts["network"] = 0.0
    parts["other"] = max(0.0, total - sum(parts.values()))
    return dict.fromkeys(_PHASES_NEEDED) | {kind: seconds * steps.mean / total for kind, seconds in parts.items()}


def restarts_with_losses(run: RunData) -> list[Restart]:
    def lost_seconds(attempt: int) -> float:
        _, own = _kept_steps(run, attempt - 1)
        ends = run.dense["start"][own][:, -1:] + run.dense["seconds"][own][:, -1:]
        since = np.fmax.reduce(ends, axis=None, initial=run.once(attempt_times, attempt - 1).began)
        return max(0.0, float(run.once(attempt_times, attempt).began - since))

    return [replace(one, lost_seconds=lost_seconds(one.attempt)) for one in restarts(run.results.arrays("attempts"))]


def _unmeasured_kinds(run: RunData) -> list[str]:
    """Empty under --no-watch, where whole steps count as `other` and every account is a number."""
    if not (steps := run.steady) or not (steps.is_watched or run.features_off):
        return []
    return [kind for kind, phases in _PHASES_NEEDED.items() if phases.intersection(steps.unmeasured)]


def _communicates(run: RunData, ranks: int) -> bool:
    """A single rank's `sync` is DDP's own overhead. A single imported trace may have had peers."""
    return ranks > 1 or run.is_imported


def _named(seconds: Floats, missing: list[str]) -> TimeAccount:
    parts: dict[str, Any] = dict(zip(KINDS, seconds.tolist(), strict=True))
    parts["other"] += sum(parts[kind] for kind in missing)
    parts.update(dict.fromkeys(missing))
    return TimeAccount(**parts)


def _kept_steps(run: RunData, attempt: int) -> tuple[Integers, tuple[slice, slice]]:
    """The attempt's steps that were not redone: their indices, and their slice of the rank x step arrays."""
    indices, ranks = np.flatnonzero(run.dense["attempt"] == attempt), int(run.attempts["world_size"][attempt])
    return indices, np.s_[: max(1, ranks), indices[0] : indices[-1] + 1] if len(indices) else np.s_[:0, :0]


def attempt_times(run: RunData, attempt: int) -> AttemptTimes:
    dense, (indices, own) = run.dense, _kept_steps(run, attempt)
    step_ends = dense["start"][own][:, -2:] + dense["seconds"][own][:, -2:]
    last_step_end = float(np.fmax.reduce(step_ends, axis=None, initial=-np.inf))
    start, end = _bounds(run, attempt, last_step_end)
    kept_until = end
    if run.attempts["last_step"][attempt] > dense["step"][indices].max(initial=-1):
        saves = run.saves.where(attempt=attempt)
        kept = saves.take(saves["step"] <= dense["step"][indices].max(initial=-2) + 1)
        kept_until = min(end, max(start, last_step_end, kept.ends.max(initial=start)))
    began = min(kept_until, float(np.fmin.reduce(dense["start"][own][:, :1], axis=None, initial=np.inf)))
    # The clocks are read again when the script has ended on every rank.
    ended = float(run.rows("clocks").where(attempt=attempt)["time"].max(initial=-np.inf))
    left = min(ended, kept_until) if len(indices) and ended > last_step_end else kept_until
    only_started = not len(indices) and run.attempts["state"][attempt] != "completed"
    return AttemptTimes(start, began if len(indices) or only_started else start, left, kept_until, end)


def _of_attempt(run: RunData, attempt: int) -> Floats:
    """The seconds of each kind on each rank."""
    dense, ranks = run.dense, max(1, int(run.attempts["world_size"][attempt]))
    indices, own = _kept_steps(run, attempt)
    start, began, left, kept_until, end = run.once(attempt_times, attempt)
    account = {kind: np.zeros(ranks) for kind in KINDS}
    account["redone"] += end - kept_until

    def seconds_of(rows: Rows, since: float = start, until: float = kept_until) -> Floats:
        rows = rows.where(attempt=attempt)
        return run.by_rank(rows.take((rows["start"] >= since) & (rows["start"] < until)), ranks)

    account["eval"], account["checkpoint"] = seconds_of(run.evaluations), seconds_of(run.saves)
    if len(indices):
        firsts = np.nan_to_num(dense["start"][own][:, 0], nan=began)
        if not run.is_imported:
            account["startup"] = firsts - start
        account["startup"] -= seconds_of(run.evaluations, until=began) + seconds_of(run.saves, until=began)
        sums = {
            name: run.phases.sums(name, attempt)[:ranks]
            for name in ("data", "forward", "backward", "optimizer", "sync")
        }
        account["data"], account["compute"] = sums["data"], sums["forward"] + sums["backward"] + sums["optimizer"]
        network = np.nansum(dense["sync"][own].min(axis=0))
        account["wait"] = sums["sync"] - network + seconds_of(run.barriers, began)
        if _communicates(run, ranks):
            account["network"] += network
        account["startup"] += kept_until - left
    elif not run.is_imported and not (account["eval"].any() or account["checkpoint"].any()):
        account["startup"] += began - start
    # The clocks of nodes and GPUs differ a little from the launcher's, so the parts may exceed the whole.
    seconds = np.maximum([account[kind] for kind in KINDS], 0)
    named = seconds.sum(axis=0)
    seconds *= np.minimum(1, (end - start) / np.maximum(named, 1e-300))
    seconds[KINDS.index("other")] += np.maximum(end - start - named, 0)
    return np.asarray(seconds)


def _bounds(run: RunData, attempt: int, last_step_end: float) -> tuple[float, float]:
    """An attempt that is still running, or whose end was not recorded, lasts until its last record."""
    start, end = float(run.attempts["start"][attempt]), float(run.attempts["end"][attempt])
    if np.isnan(start):
        return 0.0, 0.0
    if np.isnan(end):
        times = [run.rows(table).where(attempt=attempt)[column] for table, column in _TIMES.items()]
        end = float(np.fmax.reduce(np.concatenate(times), initial=start))
    return start, max(start, end, last_step_end)
