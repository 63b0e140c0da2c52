"""memory-growth: a rank, its workers or its GPU use ever more memory. util/growth.py has the thresholds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Integers, Rows
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.config.states import State
from ddpjobs.util import units
from ddpjobs.util.growth import (
    MIN_BYTES,
    MIN_SAMPLES,
    WARM_UP_STEPS,
    Growth,
    min_shm_bytes,
    process_name,
    steady_growth,
)

MIN_SAMPLES_BEFORE_DEATH = 3
MIN_STEPS = 10
"""Over fewer, the samples only show the swings within a step."""
UNRECORDED_SECONDS = 1.0
"""A rank that is killed loses its newest steps."""

_KEPT_TENSORS = "store loss.item() or tensor.detach().cpu() and not the tensor, which keeps its graph alive"
FIXES = {
    "rank": f"Find what the loop keeps from every step, such as a list or a sum of losses or outputs: {_KEPT_TENSORS},"
    " and empty such lists and caches regularly",
    "gpu": f"Find the GPU tensors that the loop keeps from every step: {_KEPT_TENSORS}. Detach any state that is"
    " carried into the next step, and evaluate under torch.no_grad()",
    "worker": "Find what the dataset keeps from every sample, such as a cache, a list or open readers, and limit or"
    " release it. Each DataLoader worker has its own copy",
    "copied": "Keep the dataset's index in a NumPy array, a tensor or an Arrow table, and not in Python lists or dicts."
    " Reading a Python object changes its reference count, so each DataLoader worker ends up copying them all",
    "shm": "Copy what the loop keeps from a batch, with tensor.clone() or .tolist(). A tensor from a DataLoader worker"
    " stays in /dev/shm for as long as anything refers to it",
    "child": "Find what that process keeps from every step or sample, and limit or release it",
}


class Leak(NamedTuple):
    kind: str
    """A key of FIXES."""
    rank: int
    growth: Growth
    seen: float
    """The time of the process's last sample."""
    copies: int = 1
    """How many processes grow like this one."""

    @property
    def is_in_workers(self) -> bool:
        return self.kind in ("worker", "copied")

    def __str__(self) -> str:
        subject = {
            "gpu": f"The memory in use on rank {self.rank}'s GPU",
            "shm": f"The memory that rank {self.rank} holds in /dev/shm",
            "copied": f"The memory that a DataLoader worker of rank {self.rank} has copied from its rank",
        }.get(self.kind, f"The memory of {process_name(self.kind, self.rank)}")
        return f"{subject} grew steadily, {self.growth}"


def memory_growth(run: RunData) -> Finding | None:
    attempt = len(run.attempts) - 1
    if not (leaks := run.once(find_leaks, attempt)):
        if run.once(_most_samples, attempt) < MIN_SAMPLES:
            is_recorded = len(run.rows("processes")) or len(run.rows("gpus"))
            raise NotCheckable("too few samples of memory" if is_recorded else "memory was not recorded")
        return None
    fastest = {leak.kind: leak for leak in reversed(leaks)}
    leak = min(fastest.values(), key=lambda leak: (_limit(run, attempt, leak, leaks)[0], -leak.growth.rate))
    growth, ranks = leak.growth, sorted({one.rank for one in leaks if one.kind == leak.kind})
    starts = _step_starts(run, attempt)
    per_step = growth.rate * float(starts[-1] - starts[0]) / max(len(starts) - 1, 1)
    evidence = f"{leak}" + (f", which is {units.size(per_step)} per step." if per_step else ".")
    if others := [rank for rank in ranks if rank != leak.rank]:
        evidence += f" The same happens on {units.ranks(others)}."
    seconds, limit = _limit(run, attempt, leak, leaks)
    is_known = math.isfinite(seconds)
    if is_known:
        verb = "reaches" if run.results.state.active else "would have reached"
        steps = f" ({seconds * growth.rate / per_step:,.0f} steps)" if per_step else ""
        evidence += f" At this rate it {verb} {limit} in another {units.seconds(seconds)}{steps}."
    elif limit:
        evidence += f" {limit}"
    return Finding(
        ranks=ranks,
        evidence=evidence,
        fix=FIXES[leak.kind],
        figures={
            "where": "worker" if leak.is_in_workers else leak.kind,
            "first_bytes": growth.first,
            "last_bytes": growth.last,
            "bytes_per_second": growth.rate,
            "bytes_per_step": per_step or None,
            "seconds_to_limit": seconds if is_known else None,
        },
    )


def workers_leak(run: RunData) -> bool:
    return any(leak.is_in_workers for leak in run.once(find_leaks, len(run.attempts) - 1))


def find_leaks(run: RunData, attempt: int) -> list[Leak]:
    """The fastest first."""
    if not len(run.attempts):
        return []
    has_failed = run.attempts["state"][attempt] == State.FAILED
    samples = MIN_SAMPLES_BEFORE_DEATH if has_failed else MIN_SAMPLES
    leaks = list(_process_leaks(run, attempt, samples))
    gpus = run.once(_in_training, "gpus", attempt).measured("memory")
    gpus = gpus.varying("memory", within=("uuid", "rank"), by_at_least=MIN_BYTES)
    for (_, rank), rows in gpus.groups("uuid", "rank"):
        if rank >= 0 and (growth := _growth(rows["time"], rows["memory"], samples)):
            leaks.append(Leak("gpu", rank, growth, growth.end))
    return sorted(leaks, key=lambda leak: -leak.growth.rate)


def _process_leaks(run: RunData, attempt: int, samples: int) -> Iterator[Leak]:
    """Mapped files are left out: their pages count as resident once they are read, but the kernel can drop them."""
    processes = run.once(_in_training, "processes", attempt).passing("memory", lambda sizes: sizes > 0)
    if not (filling := _filling_shm(run, attempt, samples)):
        kinds = "memory", "anonymous_memory", "private_memory"
        processes = processes.varying(*kinds, within=("rank", "pid"), by_at_least=MIN_BYTES)
    for (rank, _), rows in processes.groups("rank", "pid"):
        times, role, anonymous = rows["time"], rows["role"][-1], rows["anonymous_memory"]
        is_split = anonymous[0] >= 0  # Older files have only the sum.
        if growth := _growth(times, anonymous if is_split else rows["memory"], samples):
            yield Leak(role, rank, growth, times[-1])
        elif role == "worker":
            read = rows.measured("private_memory")
            if growth := _growth(read["time"], read["private_memory"], samples):
                workers = int(run.usual("workers", rank) or 1) * len(_neighbours(run, attempt, rank))
                yield Leak("copied", rank, growth, times[-1], workers)
        if role == "rank" and is_split:
            least = filling.get(host_of(run, attempt, rank))
            if least and (growth := _growth(*_held_in_shm(rows), samples, least)):
                yield Leak("shm", rank, growth, times[-1])


def _filling_shm(run: RunData, attempt: int, samples: int) -> dict[str, float]:
    """For each host whose /dev/shm fills up, the growth from which a rank is to blame. Other jobs use it too."""
    found = {}
    for (host,), node in run.once(_in_training, "node_memory", attempt).groups("host"):
        if _growth(node["time"], node["shm_used"], samples, least := min_shm_bytes(node["shm_total"][-1])):
            found[host] = least
    return found


def _held_in_shm(rows: Rows) -> tuple[Floats, Integers]:
    """Older files show only the pages that the rank has read."""
    if len(mapped := rows.measured("shm_memory")):
        return mapped["time"], mapped["shm_memory"]
    return rows["time"], rows["memory"] - rows["anonymous_memory"]


def _growth(times: Floats, sizes: Integers, samples: int, least: float = MIN_BYTES) -> Growth | None:
    return steady_growth(times, sizes, samples, least) if len(sizes) and np.ptp(sizes) >= least else None


def _step_starts(run: RunData, attempt: int) -> Floats:
    starts = np.fmin.reduce(run.dense["start"], initial=np.inf)[run.dense["attempt"] == attempt]
    return np.asarray(starts[np.isfinite(starts)])


def _in_training(run: RunData, table: str, attempt: int) -> Rows:
    rows, starts = run.rows(table).where(attempt=attempt), run.once(_step_starts, attempt)
    if len(starts) < MIN_STEPS:
        return rows.take(slice(0))
    end = starts[-1] + UNRECORDED_SECONDS * (run.attempts["state"][attempt] == State.FAILED)
    return rows.between("time", starts[WARM_UP_STEPS], end)


def _most_samples(run: RunData, attempt: int) -> int:
    """Of any one process or GPU, as far as the first rank shows."""
    processes, gpus = (run.once(_in_training, table, attempt).measured("memory") for table in ("processes", "gpus"))
    return max(len(processes.where(rank=0, role="rank")), len(gpus.where(rank=0)))


def host_of(run: RunData, attempt: int, rank: int) -> str:
    hosts = run.rank_table["host"][attempt]
    return str(hosts[rank]) if 0 <= rank < len(hosts) else ""


def _neighbours(run: RunData, attempt: int, rank: int) -> list[int]:
    """The ranks on the same node, this one included."""
    return np.flatnonzero(run.rank_table["host"][attempt] == host_of(run, attempt, rank)).tolist()


def _limit(run: RunData, attempt: int, leak: Leak, leaks: list[Leak]) -> tuple[float, str]:
    """The seconds from the last sample to the limit, and its name. If there are none, perhaps a sentence on why."""
    if leak.kind == "gpu":
        rows = run.once(_in_training, "gpus", attempt).where(rank=leak.rank).measured("memory_total")
        if not len(rows):
            return math.inf, ""
        total = float(rows["memory_total"][-1])
        return max(total - leak.growth.last, 0) / leak.growth.rate, f"the GPU's {units.size(total)}"
    host = host_of(run, attempt, leak.rank)
    if not len(node := run.once(_in_training, "node_memory", attempt).where(host=host)):
        return math.inf, ""
    recent = node["time"][max(len(node) - 3, 0)]
    if leak.seen < recent:
        return math.inf, "That memory is freed whenever the process ends, as workers do after an epoch."
    neighbours = set(_neighbours(run, attempt, leak.rank))
    growing = [one for one in leaks if one.rank in neighbours and one.kind != "gpu" and one.seen >= recent]
    rate = sum(one.growth.rate * one.copies for one in growing)
    limits = [(float(node["free"][-1]) / rate, f"the limit of {units.size(node['limit'][-1])} on {host}")]
    if leak.kind == "shm":  # Files in /dev/shm count against the job's memory too.
        total, used = float(node["shm_total"][-1]), float(node["shm_used"][-1])
        rate = sum(one.growth.rate for one in growing if one.kind == "shm")
        limits.append(((total - used) / rate, f"the {units.size(total)} of /dev/shm on {host}"))
    return min(limits)
