"""Evidence about the GPUs, for both `explain` and `compare`: utilization, throttling and sharing."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Figures, NotCheckable
from ddpjobs.util import units

POWER_CAP = 0x4
REASONS = {POWER_CAP: "its power limit", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "the power brake"}
"""By the bits of NVML's clock throttle reasons."""
ANY_REASON = sum(REASONS)
_FAULTS = ANY_REASON - POWER_CAP
MIN_REASON_SHARE = 0.2
"""A reason is named if it was given for this share of the lost clock. A GPU at full load has stray bits of others."""
MIN_PRESENCE = 0.5
"""A process uses a GPU if it is on that GPU in this share of the samples."""
MAX_UTILIZATION = 0.97
"""A GPU that is busier than this is not slowed by its syncs, unless they come close together."""
NO_CLOCKS = "GPU clocks were not recorded"
NO_PROCESSES = "GPU processes were not recorded"


def gpu_samples(run: RunData, table: str = "gpus") -> Rows:
    """The samples during the steady steps, or all samples if the GPUs were not sampled then."""
    return run.once(_in_training, table) if len(run.once(_in_training, "gpus")) else run.latest(table)


def _in_training(run: RunData, table: str) -> Rows:
    return run.in_training(run.latest(table), "time")


def _gpu_key(run: RunData, rank: int) -> tuple[str, str | int]:
    """The column and the value that select the samples of the rank's GPU."""
    uuid = run.rank_table["gpu_uuid"][run.attempt, rank]
    return ("uuid", uuid) if uuid else ("rank", rank)


def gpu_of_rank(run: RunData, rank: int) -> Rows:
    """The samples of the rank's GPU."""
    column, value = _gpu_key(run, rank)
    return run.once(_samples_by, column).get((value,)) or run.once(gpu_samples).take(np.s_[:0])


def _samples_by(run: RunData, column: str) -> dict[tuple[Any, ...], Rows]:
    return dict(run.once(gpu_samples).groups(column))


def utilization(run: RunData, rank: int, min_samples: int = 1) -> float:
    """Of the rank's GPU, from 0 to 1. NaN if it was not measured that often."""
    column, value = _gpu_key(run, rank)
    share, samples = run.once(_utilizations, column).get(value, (math.nan, 0))
    return share if samples >= min_samples else math.nan


def _utilizations(run: RunData, by: str) -> dict[Any, tuple[float, int]]:
    samples = run.once(gpu_samples).measured("utilization")
    percents = samples.totals("utilization", by)
    return {gpu: (percents[gpu] / count / 100, count) for gpu, count in samples.distinct(by).items()}


def no_gpu_data(run: RunData, reason: str) -> NotCheckable:
    """`reason` is given only if the run has a GPU."""
    if run.is_on_gpus or len(run.latest("gpus")) or any(run.per_rank("gpu")):
        return NotCheckable(reason)
    return NotCheckable("the files show no GPU" if run.is_imported else "no GPU")


def short_name(gpu: str) -> str:
    return gpu[:12] if gpu.startswith("GPU-") else gpu


def with_clocks(samples: Rows) -> Rows:
    return samples.measured("throttle").measured("sm_clock")


class Throttling:
    """How far throttling held one GPU's clock below `full_clock`, in MHz. The samples come from `with_clocks`."""

    def __init__(self, samples: Rows, full_clock: float) -> None:
        self._samples = samples
        self._is_throttled = samples["throttle"] & ANY_REASON > 0
        self.full_clock = full_clock
        lost = (1 - samples["sm_clock"] / max(full_clock, 1)).clip(0)
        cuts = {
            bits: float((lost * (samples["throttle"] & bits > 0)).mean()) for bits in (*REASONS, ANY_REASON, _FAULTS)
        }
        self.cut = cuts[ANY_REASON]
        """The mean share of the clock that was lost."""
        self.cut_by_faults = cuts[_FAULTS]
        """The part of `cut` that was lost for another reason than the power limit."""
        self.reasons = [reason for bits, reason in REASONS.items() if cuts[bits] > MIN_REASON_SHARE * self.cut]
        self.is_power_limit = self.reasons == [REASONS[POWER_CAP]]
        self.host = str(samples.first("host"))
        what = "raise the GPU's power limit" if self.is_power_limit else "check the GPU's cooling and power supply"
        self.request = f"ask the cluster's administrators to {what}"

    @property
    def figures(self) -> Figures:
        """`sm_clock` is the mean clock while throttled."""
        clock = float(self._samples["sm_clock"][self._is_throttled].mean())
        return {"sm_clock": clock, "cut": self.cut, "reasons": self.reasons}

    def describe(self, baseline: Rows | None = None) -> str:
        name = short_name(self._samples.first("uuid")) + (f" on {self.host}" if self.host else "")
        text = (
            f"{name} was throttled by {units.listed(self.reasons)} for {units.share(self._is_throttled.mean())} of"
            f" the time. Its clock was then {self.figures['sm_clock']:,.0f} MHz instead of {self.full_clock:,.0f} MHz."
        )
        for column, label, unit in (("power_limit", "Power limit", "W"), ("temperature", "Peak temperature", "C")):
            if np.isfinite(now := np.fmax.reduce(self._samples[column])):
                before = np.fmax.reduce(baseline[column]) if baseline else np.nan
                change = f" ({before:.0f} {unit} in the faster run)" if abs(now - before) > 0 else ""
                text += f" {label}: {now:.0f} {unit}{change}."
        return text


class GpuUsers(NamedTuple):
    gpu: str
    ranks: list[int]
    other_processes: int
    """The number of processes from outside the run."""

    @property
    def total(self) -> int:
        return len(self.ranks) + self.other_processes

    def __str__(self) -> str:
        text = f"{units.ranks(self.ranks)} shared {short_name(self.gpu)}"
        if self.other_processes:
            noun = "process" if self.other_processes == 1 else "processes"
            text += f" with {self.other_processes} {noun} from outside the run"
        return text


def gpu_users(run: RunData) -> list[GpuUsers]:
    """For each GPU that has a rank. A rank is on the GPU where NVML saw it, or else on the one it was pinned to."""
    gpus, processes = run.once(gpu_samples), gpu_samples(run, "gpu_processes")
    sample_counts = Counter(gpus.distinct("uuid"))
    with_mig = gpus.where(mig=1).distinct("uuid")
    seen_on, foreign = defaultdict(list), Counter[str]()
    for (uuid, rank, _), own in processes.groups("uuid", "rank", "pid"):
        if len(own) >= MIN_PRESENCE * sample_counts[uuid]:
            seen_on[rank].append(uuid)
            foreign[uuid] += rank < 0
    ranks_on = defaultdict(list)
    devices = run.per_rank("gpu")
    for rank, (uuid, host) in enumerate(zip(run.per_rank("gpu_uuid"), run.per_rank("host"), strict=True)):
        if uuid in with_mig:
            has_own_slice = uuid not in ranks_on and devices.count(devices[rank]) == 1
            ranks_on[uuid if has_own_slice else devices[rank]].append(rank)
        elif seen_on[rank] and uuid not in seen_on[rank]:
            ranks_on[seen_on[rank][0]].append(rank)
        elif uuid or devices[rank]:
            ranks_on[uuid or f"GPU {devices[rank]} of {host}"].append(rank)
    if run.is_on_gpus and not len(processes.measured("rank")):
        # In a container NVML reports the host's process ids, so the run's own processes look foreign.
        foreign.subtract({gpu: len(ranks) for gpu, ranks in ranks_on.items()})
    return [GpuUsers(gpu, ranks, 0 if gpu in with_mig else max(0, foreign[gpu])) for gpu, ranks in ranks_on.items()]
