"""Chooses a rank's number of compute threads. By default, each rank would start one for every core of its node."""

from collections.abc import Mapping, Sequence


def choose_threads(
    cores: Sequence[frozenset[int]], local_rank: int, *, cpus_per_task: int | None, node_cpus: int | None
) -> int:
    """`cores` has the CPU affinity of each rank on the node. `node_cpus` is a limit on all of those together."""
    mine = cores[local_rank]
    if cpus_per_task:
        return min(cpus_per_task, len(mine))
    share = len(mine) // sum(not mine.isdisjoint(theirs) for theirs in cores)
    return max(1, min(share, node_cpus // len(cores)) if node_cpus else share)


def user_threads(env: Mapping[str, str]) -> int | None:
    """The first number in OMP_NUM_THREADS, which may be a list for nested regions."""
    first = env.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None
