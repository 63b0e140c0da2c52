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
        self._run = run
        self.attempt = int(samples.first("attempt"))
        self.uuid, self.host, self.name = (str(samples.first(name)) for name in ("uuid", "host", "name"))
        self._times = samples["time"]
        self._used = np.diff(samples["energy"])
        self.joules = float(samples["energy"].max())
        self.seconds = float(np.ptp(self._times))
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
        waits = self.by_interval(rank, dense["sync"][rank] + dense["data"][rank])
        if (barriers := self._run.once(_barriers).get((self.attempt, rank))) is None:
            return waits
        return waits + barriers.cover.within(self._training_times[:-1], self._training_times[1:])

    def by_interval(self, rank: int, amounts: Floats) -> Floats:
        """Spreads an amount for each step of the file evenly over that step, and sums it between samples."""
        dense = self._run.dense
        own = (dense["attempt"] == self.attempt) & np.isfinite(amounts)
        if not own.any():
            return np.zeros(len(self._used))
        starts, sums = dense["start"][rank, own], np.cumsum(amounts[own])
        moments = np.maximum.accumulate(np.column_stack([starts, starts + dense["seconds"][rank, own]]).ravel())
        so_far = np.column_stack([sums - amounts[own], sums]).ravel()
        return np.asarray(np.diff(np.interp(self._times, moments, so_far)))

    def joules_in(self, waited: Floats) -> float:
        """`waited` has a value for each interval."""
        training = np.diff(self._training_times)
        waited = np.clip(waited, 0, training)
        parts = np.column_stack([waited, training - waited, np.diff(self._times) - training])
        expected = parts * _powers(parts[training > 0], self._used[training > 0])
        return float((self._used * expected[:, 0] / np.maximum(expected.sum(axis=1), 1e-12)).sum())

    @cached_property
    def _training_times(self) -> Floats:
        """The times of the samples, clipped to the start of the first step and the end of the last."""
        dense = self._run.dense
        own = self.ranks[0], dense["attempt"] == self.attempt
        starts = dense["start"][own]
        return np.asarray(self._times.clip(np.nanmin(starts), np.nanmax(starts + dense["seconds"][own])))


def _barriers(run: RunData) -> dict[tuple[int, ...], Rows]:
    return dict(run.barriers.groups("attempt", "rank"))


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
    is_significant = abs(powers[0] - powers[1]) > MIN_STANDARD_ERRORS * error
    return np.maximum(np.r_[powers, powers[1]][:3], 0) if is_significant else equal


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
