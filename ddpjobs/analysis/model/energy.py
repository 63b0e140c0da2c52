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
        is_unknown = np.isnan(waits[0])
        if is_unknown.all() or not np.isnan(self._of("seconds", self.ranks[0])[is_unknown]).all():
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
        step = starts[1:].searchsorted(self._times)
        ahead = (1 - (self._times - starts[step]) / np.maximum(seconds[step], 1e-12)).clip(0, 1)
        return np.asarray(np.diff(amounts.cumsum()[step] - amounts[step] * ahead))

    def joules_in(self, waited: Floats) -> float:
        """`waited` has a value for each interval."""
        training, used = np.diff(self._training_times), np.diff(self._energy)
        waited = waited.clip(0, training)
        parts = np.array([waited, training - waited, np.diff(self._times) - training])
        powers = _powers(parts * (trains := training > 0), used * trains, int(trains.sum()))
        return float(powers[0] * (used * waited / np.maximum(powers @ parts, 1e-12)).sum())

    @cached_property
    def _training_times(self) -> Floats:
        """The times of the samples, clipped to the start of the first step and the end of the last."""
        starts, seconds = self._of("start", self.ranks[0]), self._of("seconds", self.ranks[0])
        if np.isnan(starts[0] + seconds[-1]):  # The rank has not recorded its attempt's first or last step.
            starts, seconds = starts[known := np.isfinite(seconds)], seconds[known]
        return np.asarray(self._times.clip(starts[0], starts[-1] + seconds[-1]))


def _pinned_ranks(run: RunData, attempt: int) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, uuid in enumerate(run.rank_table["gpu_uuid"][attempt].tolist()):
        ranks[uuid].append(rank)
    return ranks


def _barriers(run: RunData) -> dict[tuple[int, ...], Rows]:
    return dict(run.barriers.groups("attempt", "rank"))


def _powers(seconds: Floats, joules: Floats, intervals: int) -> Floats:
    """The relative power of waiting, working, and the time outside training. Equal unless the fit is significant.

    `seconds` has a row for each of the three. The normal equations are far quicker than `lstsq` for a thousand GPUs.
    """
    equal = np.ones(3)
    seconds = seconds if seconds[2].any() else seconds[:2]
    if (spare := intervals - len(seconds)) < MIN_SPARE_INTERVALS:
        return equal
    sizes, axes = np.linalg.eigh(np.einsum("in,jn->ij", seconds, seconds))
    if not sizes[0] > 1e-12 * sizes[-1]:
        return equal
    inverse = axes / sizes @ axes.T
    if (powers := inverse @ (seconds @ joules))[:2].min() <= 0:
        return equal
    covariance = inverse * np.square(joules - powers @ seconds).sum() / spare
    error = np.sqrt(max(covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1], 0))
    is_significant = abs(powers[0] - powers[1]) > MIN_STANDARD_ERRORS * error
    return np.maximum(np.append(powers, powers[1])[:3], 0) if is_significant else equal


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
