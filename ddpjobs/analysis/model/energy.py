"""The energy that each GPU used, and how much of it while its ranks waited.

Energy is read about once a second, too rarely to resolve a phase. So each interval's joules are split by the time
spent waiting in it, weighted by power where a fit shows that waiting and working draw different power.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Rows
from ddpjobs.analysis.model.types import EnergyAccount, GpuEnergy

MIN_STANDARD_ERRORS = 4.0
"""How far the fitted powers of waiting and working must differ to be used."""
MIN_SPARE_INTERVALS = 2


class GpuMeter:
    """One GPU in one attempt."""

    def __init__(self, run: RunData, samples: Rows) -> None:
        self._run, self.attempt = run, int(samples.first("attempt"))
        self.uuid, self.host, self.name = (str(samples.first(name)) for name in ("uuid", "host", "name"))
        self._from, self._to, self._used = samples["time"][:-1], samples["time"][1:], np.diff(samples["energy"])
        self.joules, self.seconds = float(samples["energy"].max()), float(np.ptp(samples["time"]))
        pinned = np.flatnonzero(run.rank_table["gpu_uuid"][self.attempt] == self.uuid).tolist()
        sampled_by = int(samples.first("rank"))
        self.ranks: list[int] = pinned or ([sampled_by] if sampled_by >= 0 else [])

    @cached_property
    def waiting(self) -> tuple[float, float] | None:
        """Seconds and joules. A GPU waits only while all its ranks do. None if a step's waits were not measured."""
        if not self.ranks:
            return None
        dense, rank = self._run.dense, self.ranks[0]
        recorded = (dense["attempt"] == self.attempt) & np.isfinite(dense["seconds"][rank])
        if not recorded.any() or np.isnan(dense["sync"][rank] + dense["data"][rank])[recorded].any():
            return None
        seconds = np.min([self._waits_of(rank) for rank in self.ranks], axis=0)
        return float(seconds.sum()), self.joules_in(seconds)

    def _waits_of(self, rank: int) -> Floats:
        dense = self._run.dense
        waits = self._in_steps(rank, dense["sync"][rank] + dense["data"][rank])
        if (barriers := self._run.once(_barriers).get((self.attempt, rank))) is None:
            return waits
        return waits + barriers.cover.within(self._from.clip(*self._training), self._trained)

    def idle_joules(self, rank: int, waits: Floats) -> float:
        """`waits` has a value for each step of the file."""
        return self.joules_in(self._in_steps(rank, waits))

    def joules_in(self, waited: Floats) -> float:
        """`waited` has a value for each interval."""
        lengths = self._to - self._from
        training = self._trained - np.clip(self._from, *self._training)
        waited = np.clip(waited, 0, training)
        parts = np.column_stack([waited, training - waited, lengths - training])
        expected = parts * _powers(parts[training > 0], self._used[training > 0])
        return float((self._used * expected[:, 0] / np.maximum(expected.sum(axis=1), 1e-12)).sum())

    @cached_property
    def _training(self) -> tuple[float, float]:
        dense = self._run.dense
        starts, seconds = (
            dense[name][self.ranks[0], dense["attempt"] == self.attempt] for name in ("start", "seconds")
        )
        return float(np.nanmin(starts)), float(np.nanmax(starts + seconds))

    @property
    def _trained(self) -> Floats:
        return np.asarray(self._to.clip(*self._training), np.float64)

    def _in_steps(self, rank: int, amounts: Floats) -> Floats:
        dense = self._run.dense
        own = (dense["attempt"] == self.attempt) & np.isfinite(amounts)
        starts = dense["start"][rank, own]
        return _amount_between(starts, starts + dense["seconds"][rank, own], amounts[own], self._from, self._to)


def _barriers(run: RunData) -> dict[tuple[int, ...], Rows]:
    return dict(run.barriers.groups("attempt", "rank"))


def _amount_between(starts: Floats, ends: Floats, amounts: Floats, lows: Floats, highs: Floats) -> Floats:
    """How much falls between each low and high, where each amount is spread evenly from its start to its end."""
    if not len(starts):
        return np.zeros(len(lows))
    sums = np.cumsum(amounts)
    moments = np.maximum.accumulate(np.column_stack([starts, ends]).ravel())
    so_far = np.column_stack([sums - amounts, sums]).ravel()
    return np.asarray(np.interp(highs, moments, so_far) - np.interp(lows, moments, so_far))


def _powers(seconds: Floats, joules: Floats) -> Floats:
    """The relative power of waiting, working, and the time outside training. Equal unless the fit is significant."""
    equal = np.ones(3)
    seconds = seconds if seconds[:, 2].any() else seconds[:, :2]
    if (spare := len(joules) - seconds.shape[1]) < MIN_SPARE_INTERVALS:
        return equal
    powers, _, rank, _ = np.linalg.lstsq(seconds, joules, rcond=1e-6)
    if rank < seconds.shape[1] or powers[:2].min() <= 0:
        return equal
    covariance = np.linalg.inv(seconds.T @ seconds) * np.square(joules - seconds @ powers).sum() / spare
    error = np.sqrt(max(covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1], 0))
    return (
        np.maximum(np.r_[powers, powers[1]][:3], 0)
        if abs(powers[0] - powers[1]) > MIN_STANDARD_ERRORS * error
        else equal
    )


def gpu_meters(run: RunData) -> list[GpuMeter]:
    groups = run.rows("gpus").measured("energy").groups("attempt", "uuid")
    return [GpuMeter(run, samples) for _, samples in groups if np.ptp(samples["time"]) > 0]


def energy_account(run: RunData, samples: int | None) -> EnergyAccount | None:
    by_uuid = defaultdict(list)
    for meter in run.once(gpu_meters):
        by_uuid[meter.uuid].append(meter)
    if not (by_gpu := {uuid: _of_gpu(attempts) for uuid, attempts in by_uuid.items()}):
        return None
    joules = sum(gpu.joules for gpu in by_gpu.values())
    waiting = [gpu.estimated_waiting_joules for gpu in by_gpu.values() if gpu.estimated_waiting_joules is not None]
    nodes = run.rows("nodes").measured("cpu_energy")
    return EnergyAccount(
        joules=joules,
        estimated_waiting_joules=sum(waiting) if waiting else None,
        joules_per_sample=joules / samples if samples else None,
        cpu_joules=sum(float(own["cpu_energy"].max()) for _, own in nodes.groups("attempt", "host")) or None,
        by_gpu=by_gpu,
    )


def _of_gpu(attempts: list[GpuMeter]) -> GpuEnergy:
    last, joules = attempts[-1], sum(meter.joules for meter in attempts)
    waits = [meter.waiting for meter in attempts if meter.waiting]
    return GpuEnergy(
        rank=min(last.ranks, default=None),
        host=last.host,
        name=last.name,
        joules=joules,
        watts=joules / sum(meter.seconds for meter in attempts),
        waiting_seconds=sum(seconds for seconds, _ in waits) if waits else None,
        estimated_waiting_joules=sum(used for _, used in waits) if waits else None,
    )
