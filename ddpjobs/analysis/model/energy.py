"""The energy that each GPU used, and how much of it while its ranks waited.

Energy is read about once a second, too rarely to resolve a phase. So each interval's joules are split by the time
spent waiting in it, weighted by power where a fit shows that waiting and working draw different power.
"""

from collections import defaultdict
from functools import cached_property, reduce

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
        self._energy = samples["energy"]
        self.joules = float(self._energy.max())
        self.seconds = float(np.ptp(self._times))
        self._steps = run.phases.steps_of.get(self.attempt, slice(0))
        pinned = run.once(_pinned_ranks, self.attempt).get(self.uuid)
        sampled_by = int(samples.first("rank"))
        self.ranks: list[int] = pinned or ([sampled_by] if sampled_by >= 0 else [])

    @cached_property
    def waiting(self) -> tuple[float, float] | None:
        """Seconds and joules. A GPU waits only while all its ranks do. None if a step's waits were not measured."""
        if not self.ranks:
            return None
        waits = [self._of("sync", rank) + self._of("data", rank) for rank in self.ranks]
        recorded = np.isfinite(self._of("seconds", self.ranks[0]))
        if not recorded.any() or (np.isnan(waits[0]) & recorded).any():
            return None
        seconds = reduce(np.minimum, map(self._waits_of, self.ranks, waits))
        return float(seconds.sum()), self.joules_in(seconds)

    def _of(self, column: str, rank: int) -> Floats:
        return np.asarray(self._run.dense[column][rank, self._steps])

    def _waits_of(self, rank: int, by_step: Floats) -> Floats:
        waits = self._spread(rank, by_step)
        if (barriers := self._run.once(_barriers).get((self.attempt, rank))) is None:
            return waits
        return waits + np.diff(barriers.cover.before(self._training_times))

    def by_interval(self, rank: int, amounts: Floats) -> Floats:
        """Spreads an amount for each step of the file evenly over that step, and sums it between samples."""
        return self._spread(rank, amounts[self._steps])

    def _spread(self, rank: int, amounts: Floats) -> Floats:
        starts, seconds = self._of("start", rank), self._of("seconds", rank)
        if not (known := np.isfinite(amounts)).all():
            starts, seconds, amounts = starts[known], seconds[known], amounts[known]
        if not len(amounts):
            return np.zeros(len(self._times) - 1)
        moments, so_far = np.empty((2, 2 * len(amounts)))
        moments[::2], moments[1::2] = starts, starts + seconds
        np.subtract(np.cumsum(amounts, out=so_far[1::2]), amounts, out=so_far[::2])
        return np.asarray(np.diff(np.interp(self._times, np.maximum.accumulate(moments), so_far)))

    def joules_in(self, waited: Floats) -> float:
        """`waited` has a value for each interval."""
        training, used = np.diff(self._training_times), np.diff(self._energy)
        waited = np.minimum(np.maximum(waited, 0), training)
        parts = np.array([waited, training - waited, np.diff(self._times) - training])
        expected = parts * _powers(parts.compress(training > 0, axis=1).T, used[training > 0])[:, None]
        return float((used * expected[0] / np.maximum(expected.sum(axis=0), 1e-12)).sum())

    @cached_property
    def _training_times(self) -> Floats:
        """The times of the samples, clipped to the start of the first step and the end of the last."""
        starts, seconds = self._of("start", self.ranks[0]), self._of("seconds", self.ranks[0])
        return np.asarray(self._times.clip(np.fmin.reduce(starts), np.fmax.reduce(starts + seconds)))


def _pinned_ranks(run: RunData, attempt: int) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, uuid in enumerate(run.rank_table["gpu_uuid"][attempt].tolist()):
        ranks[uuid].append(rank)
    return ranks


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
