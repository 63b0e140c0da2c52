"""From /overlap: how long the GPU is busy in a steady step, what its work hides, and what `sync` consists of."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.model import gpus
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Rows

FSDP = "FSDP1", "FSDP2"
MIN_GPU_SAMPLES = 10
"""Fewer samples of the utilization say too little about the idle time."""


def strategy(run: RunData) -> str:
    """DDP, unless the run recorded otherwise. Of several optimizers, the most sharded counts."""
    recorded = run.latest("training").where(name="strategy")["detail"].tolist()
    return next((name for name in (*FSDP, "ZeRO", "DDP", "other") if name in recorded), "DDP")


def network_share(run: RunData, column: str) -> float | None:
    """The share of the steps' `network` that is this part of `sync`. None if the parts were not recorded."""
    steps, network = run.once(_steady_column, "step"), float(run.steps.network.mean())
    if not len(steps) or not network:
        return None
    by_step = np.minimum.reduceat(_steady_column(run, column), np.unique(steps, return_index=True)[1])
    return min(float(by_step.mean()) / network, 1.0) if np.isfinite(by_step).all() else None


def gradient_share(run: RunData) -> float:
    share = run.once(network_share, "gradient_sync")
    return 1.0 if share is None else share


def hidden_loading(run: RunData) -> Floats:
    """For each rank, how much longer than `data` its CPU waits for batches in a step, while the GPU still has work."""
    return np.nan_to_num(_mean_by_rank(run, "hidden_data"))


def gpu_busy_seconds(run: RunData) -> Floats | None:
    """For each rank, how long its GPU computes in a step at least. None if that is not known for every rank."""
    if not run.steady or run.is_too_short or run.steady.unmeasured:
        return None
    steps, idle = run.steps, _mean_by_rank(run, "gpu_idle")
    # The recorded idle time includes the time in which the CPU only just keeps ahead. The driver's figure does not.
    for rank in range(steps.ranks) if run.is_on_gpus and not run.is_imported else ():
        if (unused := (1 - gpus.utilization(run, rank, MIN_GPU_SAMPLES)) * run.cycle_seconds) >= 0:
            idle[rank] = np.fmin(idle[rank], max(unused, steps["data"][rank].mean()))
    busy = (steps.seconds - steps["sync"]).mean(axis=1) - idle
    return np.asarray(busy.clip(0)) if np.isfinite(busy).all() else None


def gain_of_a_faster_host(run: RunData) -> float | None:
    """The most that a step can gain from any fix on the CPU: the idle time of the busiest GPU."""
    if (busy := run.once(gpu_busy_seconds)) is None:
        return None
    return max(float(run.steps.period.mean() - run.steps.network.mean() - busy.max()), 0.0)


def _steady_rows(run: RunData) -> list[Rows]:
    """For each unbroken stretch of the sampled steps. There are none if they cover too few steps to stand for all."""
    rows, numbers = run.latest("overlap"), run.steps.numbers[run.steps.attempt == run.attempt]
    stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1) if len(rows) else []
    limits = np.array([(one[0], one[-1] + 1) for one in stretches], np.int64)
    parts = [rows.take(slice(*edges)) for edges in rows.count_below("step", limits).tolist()]
    parts = [part.take(part.read("rank") >= 0) for part in parts if len(part)]
    return parts if sum(map(len, parts)) >= 0.9 * len(numbers) * run.steps.ranks else []


def _steady_column(run: RunData, name: str) -> npt.NDArray[Any]:
    return np.concatenate([part.read(name) for part in run.once(_steady_rows)] or [np.array([], int)])


def _mean_by_rank(run: RunData, column: str) -> Floats:
    own, ranks = run.once(_steady_column, "rank"), run.steps.ranks
    counts, sums = (np.bincount(own, weights, ranks)[:ranks] for weights in (None, _steady_column(run, column)))
    return np.asarray(sums / np.where(counts, counts, np.nan))
