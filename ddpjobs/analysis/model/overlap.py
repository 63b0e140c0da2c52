"""From /overlap: how long the GPU is busy in a steady step, what its work hides, and what `sync` consists of."""

import numpy as np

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
    rows, network = run.once(_steady_rows), float(run.steps.network.mean())
    if not len(rows) or not network:
        return None
    steps, least = [], []
    for numbers, values in rows.blocks("step", column):  # results.h5 has its rows in the order of their steps.
        firsts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
        steps.append(numbers[firsts])
        least.append(np.minimum.reduceat(values, firsts))
    by_step = np.minimum.reduceat(np.concatenate(least), np.unique(np.concatenate(steps), return_index=True)[1])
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
        if len(gpus.gpu_of_rank(run, rank).measured("utilization")) >= MIN_GPU_SAMPLES:
            unused = (1 - gpus.utilization(run, rank)) * run.cycle_seconds
            idle[rank] = np.fmin(idle[rank], max(unused, steps["data"][rank].mean()))
    busy = (steps.seconds - steps["sync"]).mean(axis=1) - idle
    return np.asarray(busy.clip(0)) if np.isfinite(busy).all() else None


def gain_of_a_faster_host(run: RunData) -> float | None:
    """The most that a step can gain from any fix on the CPU: the idle time of the busiest GPU."""
    if (busy := run.once(gpu_busy_seconds)) is None:
        return None
    return max(float(run.steps.period.mean() - run.steps.network.mean() - busy.max()), 0.0)


def _steady_rows(run: RunData) -> Rows:
    """None of them, if they cover too few of the steps to stand for all."""
    rows, numbers = run.latest("overlap"), run.dense["step"][run.steps.indices]
    numbers = numbers[run.dense["attempt"][run.steps.indices] == run.attempt]
    masks = [np.isin(steps, numbers) & (ranks >= 0) for steps, ranks in rows.blocks("step", "rank")]
    rows = rows.take(np.concatenate(masks)) if masks else rows
    return rows if len(rows) >= 0.9 * len(numbers) * run.steps.ranks else rows.take(np.s_[:0])


def _mean_by_rank(run: RunData, column: str) -> Floats:
    counts, sums = np.zeros((2, ranks := run.steps.ranks))
    for own, values in run.once(_steady_rows).blocks("rank", column):
        counts += np.bincount(own, minlength=ranks)[:ranks]
        sums += np.bincount(own, values, ranks)[:ranks]
    return np.asarray(sums / np.where(counts, counts, np.nan))
