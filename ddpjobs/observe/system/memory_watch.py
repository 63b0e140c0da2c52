"""Warns while a job runs if memory grows so that it will run out. It reads the sampler's rows as they pass."""

from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter

import numpy as np

from ddpjobs.store.schema import GPUS, NODE_MEMORY, PROCESSES, Row, Table
from ddpjobs.util import units
from ddpjobs.util.growth import MIN_BYTES, Growth, min_shm_bytes, process_name, steady_growth

HORIZON_SECONDS = 7 * 86400.0
"""For a run without a time limit."""
_MAX_POINTS = 256
_CHECK_SHARE = 0.05
"""A series is judged again when it has become so much longer."""


def _fields(table: Table, *names: str) -> Callable[[Row], Row]:
    return itemgetter(*(table.columns.index(table[name]) for name in names))


_PROCESS = _fields(PROCESSES, "time", "rank", "pid", "role", "anonymous_memory", "private_memory")
_IN_SHM = _fields(PROCESSES, "time", "rank", "shm_memory")
_GPU = _fields(GPUS, "time", "rank", "uuid", "memory", "memory_total")
_NODE = _fields(NODE_MEMORY, "time", "host", "limit", "free", "shm_used", "shm_total")


class _Series:
    """At most _MAX_POINTS points, each the lowest of the samples that it stands for."""

    def __init__(self) -> None:
        self._points: list[tuple[int, float]] = []
        self._stride, self._in_last, self._judged = 1, 1, 0
        self.growth: Growth | None = None
        self.seen = 0.0

    def add(self, time: float, size: int, least: float = MIN_BYTES) -> None:
        points, self.seen = self._points, time
        if self._in_last < self._stride:
            points[-1] = min(points[-1], (size, time))
            self._in_last += 1
            return
        if len(points) == _MAX_POINTS:
            points[:] = map(min, points[::2], points[1::2])
            self._stride, self._judged = 2 * self._stride, 0
        points.append((size, time))
        self._in_last = 1
        if len(points) >= (1 + _CHECK_SHARE) * self._judged:
            self._judged, self.growth = len(points), None
            if size - points[0][0] >= least:
                sizes, times = np.array(points).T
                self.growth = steady_growth(times, sizes, min_bytes=least)


class MemoryWatch:
    """Give it the rows of one node from the first step on, since memory always grows while a script starts."""

    def __init__(self, warn: Callable[[str], None], seconds_left: Callable[[], float]) -> None:
        self._warn, self._seconds_left = warn, seconds_left
        self._gpus: dict[str, _Series] = defaultdict(_Series)
        self._processes: dict[tuple[str, int, int, bool], _Series] = defaultdict(_Series)
        """By role, rank, process id, and whether it is the private memory."""
        self._shm, self._least_shm = _Series(), MIN_BYTES
        self._shm_of_ranks: dict[int, _Series] = defaultdict(_Series)
        self._freed = 0.0
        """The most that a worker had grown to when it ended, as workers do after an epoch."""
        self._last_sample = 0.0

    def take(self, table: Table, row: Row) -> None:
        if table is PROCESSES:
            self._take_process(*_PROCESS(row))
            time, rank, size = _IN_SHM(row)
            if size >= 0:
                self._shm_of_ranks[rank].add(time, size, self._least_shm)
        elif table is GPUS:
            self._take_gpu(*_GPU(row))
        elif table is NODE_MEMORY:
            time, host, limit, free, shm_used, shm_total = _NODE(row)
            self._take_node(time, host, limit, free)
            self._take_shm(time, host, limit, free, shm_used, shm_total)

    def _take_process(self, time: float, rank: int, pid: int, role: str, anonymous: int, private: int) -> None:
        self._processes[role, rank, pid, False].add(time, anonymous)
        if private >= 0:
            self._processes[role, rank, pid, True].add(time, private)

    def _take_gpu(self, time: float, rank: int, uuid: str, used: int, total: int) -> None:
        if min(rank, used, total) >= 0:
            (series := self._gpus[uuid]).add(time, used)
            if growth := series.growth:
                self._judge(f"rank {rank}'s GPU", growth, f"its {units.size(total)}", (total - used) / growth.rate)

    def _take_node(self, time: float, host: str, limit: int, free: int) -> None:
        """This row comes after those of the node's processes."""
        alive = {pid for (_, _, pid, _), series in self._processes.items() if series.seen > self._last_sample}
        self._last_sample = time
        for key in [key for key in self._processes if key[2] not in alive]:
            if growth := self._processes.pop(key).growth:
                self._freed = max(self._freed, growth.last)
        workers = sum(role == "worker" and not is_private for role, _, _, is_private in self._processes)
        growing = {
            key: series.growth
            for key, series in self._processes.items()
            if series.growth and (key[0] == "rank" or series.growth.last > 1.5 * self._freed)
        }
        if not growing:
            return
        # One worker's private memory stands for that of all. It includes what the others' rows show.
        own = sum(growth.rate for key, growth in growing.items() if not key[3])
        rate = max(own, *(workers * growth.rate * key[3] for key, growth in growing.items()))
        (role, rank, _, _), growth = max(growing.items(), key=lambda item: item[1].rate)
        self._judge(process_name(role, rank), growth, f"the limit of {units.size(limit)} on {host}", free / rate)

    def _take_shm(self, time: float, host: str, limit: int, free: int, used: int, total: int) -> None:
        """Other jobs use /dev/shm too, so a rank's own part must grow as well."""
        self._least_shm = min_shm_bytes(total)
        self._shm.add(time, used, self._least_shm)
        growing = {rank: series.growth for rank, series in self._shm_of_ranks.items() if series.growth}
        if growing and self._shm.growth:
            rank, growth = max(growing.items(), key=lambda item: item[1].rate)
            room, size = min((total - used, total), (free, limit))
            limit_text = f"the limit of {units.size(size)} on {host}"
            self._judge(f"rank {rank} in /dev/shm", growth, limit_text, room / self._shm.growth.rate)

    def _judge(self, subject: str, growth: Growth, limit: str, seconds: float) -> None:
        if seconds < min(self._seconds_left(), HORIZON_SECONDS):
            self._warn(
                f"the memory of {subject} has grown steadily, {growth}. At this rate it reaches {limit} in about"
                f" {units.seconds(seconds)}. `ddpjobs explain RUN` gives the likely cause and its fix."
            )
