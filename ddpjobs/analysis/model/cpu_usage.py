"""What each rank and its child processes took of the CPUs while it trained."""

from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData


class Usage(NamedTuple):
    """In seconds for each second."""

    own: float
    queued: float
    """The rank's main thread was ready, and had no core."""
    children: float
    children_queued: float


def usage(run: RunData) -> dict[int, Usage]:
    """For each rank that was sampled twice during the judged steps of the latest attempt."""
    return run.once(_usage)


def _usage(run: RunData) -> dict[int, Usage]:
    found = {}
    for (rank,), family in run.in_training(run.latest("processes"), "time").groups("rank"):
        is_own = family["role"] == "rank"
        if is_own.sum() < 2 or not (seconds := np.ptp(family["time"][is_own])):
            continue
        order = np.argsort(family["pid"], kind="stable")
        same, own = np.diff(family["pid"][order]) == 0, is_own[order][1:]
        cpu, queued = (np.diff(family[name][order]) / seconds for name in ("cpu_seconds", "queued_seconds"))
        sums = (values[same & whose].sum() for whose in (own, ~own) for values in (cpu, queued))
        found[rank] = Usage(*map(float, sums))
    return found


def cores_of_rank(run: RunData, rank: int) -> float | None:
    """The rank's share of its node. Its affinity may be the same as its neighbours'."""
    cores, threads = run.per_rank("cores")[rank], run.per_rank("threads")[rank]
    if cores < 1:
        return None
    if granted := run.settings.get("cpus_per_task"):
        return float(min(granted, cores))
    neighbours = next((len(ranks) for ranks in run.hosts.values() if rank in ranks), 1)
    return float(max(cores / neighbours, threads if threads == cores > 1 else 0))
