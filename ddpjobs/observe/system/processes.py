"""Samples of every process of a job on one node: the ranks, and all that they have started."""

import functools
import math
import os
import re
import time
from collections.abc import Iterator, Mapping

import psutil

from ddpjobs.observe.stack_sampler import WORKER_NAME
from ddpjobs.observe.system.tcp_counters import TcpCounters
from ddpjobs.store.schema import PROCESSES, Row, Table
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import SIGNAL_PROBE_NAME, SPARE_NAME

PRIVATE_MEMORY_SHARE, PRIVATE_MEMORY_SECONDS = 0.002, 0.15
"""Reading a worker's private memory may take this share of one core, and this much more at the start. So may reading
what the ranks hold in /dev/shm."""

_SHM_MAPPING = re.compile(r"(?m)^(\w+)-(\w+) .* /dev/shm/")
_LIST_EVERY = 5
"""While the node starts no process, they are listed at every fifth sample. A container may fake the newest id."""
_LETTERS = {"running": "R", "sleeping": "S", "disk-sleep": "D", "stopped": "T", "tracing-stop": "t", "zombie": "Z"}
_debug_once = functools.cache(log.debug)


class ProcessTree:
    def __init__(self, ranks: Mapping[int, int], monitors: Mapping[int, int]) -> None:
        """Both give a rank by process id. A monitor becomes the parent of its rank's orphans."""
        self._ranks, self._monitors = ranks, monitors
        self._members: dict[int, tuple[psutil.Process, int]] = {}
        self._unrelated: set[int] = {os.getpid()}
        self._newest, self._unlisted = "", 0
        """The id that the kernel gave out last, and the samples since the processes were listed."""
        self._traffic: TcpCounters | None = TcpCounters()
        self._read_worker, self._next_read = 0, time.monotonic() - PRIVATE_MEMORY_SECONDS / PRIVATE_MEMORY_SHARE
        self._shm_used, self._reads_shm, self._next_shm_read = 0, False, self._next_read
        self.resident_bytes = 0
        """The sum over the processes of the last sample."""
        # Since Linux 5.14 this is off by default, and each process's wait for block I/O then reads as 0.
        self._counts_delays = _read("/proc/sys/kernel/task_delayacct") == "1"
        if not self._counts_delays:
            log.debug("Time spent waiting for disks may be missing: the sysctl kernel.task_delayacct is not 1.")

    def rank_of(self, pid: int) -> int:
        return self._members[pid][1] if pid in self._members else -1

    def sample(self) -> Iterator[tuple[Table, Row]]:
        traffic, self.resident_bytes = {}, 0
        try:
            traffic = self._traffic.update(self._members) if self._traffic else {}
        except OSError as error:
            log.debug(f"TCP bytes are not counted for each process: the kernel gives no socket statistics ({error}).")
            self._traffic = None
        self._reads_shm = self._shm_is_fuller() and time.monotonic() >= self._next_shm_read
        for pid, (process, rank) in self._members.items():
            with suppress_and_log(psutil.Error, OSError):
                yield PROCESSES, self._row(process, rank, traffic.get(pid, (-1, -1)))

    def find_new_processes(self) -> None:
        """Only new ids are looked at, since a shared node may have thousands of processes."""
        before, self._newest = self._newest, _read("/proc/loadavg").rpartition(" ")[2]
        self._unlisted = (self._unlisted + 1) % _LIST_EVERY if self._newest == before != "" else 0
        if self._unlisted:
            return
        alive = set(psutil.pids())
        self._unrelated &= alive
        self._members = {pid: member for pid, member in self._members.items() if pid in alive}
        new = {}
        for pid in alive - self._unrelated - self._members.keys():
            with suppress_and_log(psutil.Error):
                if (process := psutil.Process(pid)).name() in (SIGNAL_PROBE_NAME, SPARE_NAME):
                    self._unrelated.add(pid)
                else:
                    new[pid] = process, process.ppid()
        while found := {pid: rank for pid, (_, parent) in new.items() if (rank := self._find_rank(pid, parent)) >= 0}:
            self._members |= {pid: (new.pop(pid)[0], rank) for pid, rank in found.items()}
        self._unrelated |= new.keys()

    def _find_rank(self, pid: int, parent: int) -> int:
        return self._ranks.get(pid, self._monitors.get(parent, self.rank_of(parent)))

    def _row(self, process: psutil.Process, rank: int, traffic: tuple[int, int]) -> Row:
        now, pid = time.time(), process.pid
        with process.oneshot():
            state = _LETTERS.get(status := process.status(), status)
            waits_in = "" if state == "R" else _waits_in(pid)  # Next, since most waits are short.
            name, cpu, switches = process.name(), process.cpu_times(), process.num_ctx_switches()
            role = "rank" if pid in self._ranks else "worker" if name == WORKER_NAME else "child"
            running, queued, disk = math.nan, math.nan, (-1, -1)
            try:
                running, queued = (int(word) / 1e9 for word in _read(f"/proc/{pid}/schedstat").split()[:2])
            except ValueError:
                _debug_once("The time that a process waits for a core is missing: /proc/PID/schedstat has no figures.")
            try:
                disk = process.io_counters()[2:4]
            except (psutil.AccessDenied, AttributeError, ValueError) as error:
                _debug_once(f"A process's disk bytes are missing: cannot read /proc/PID/io ({type(error).__name__}).")
            memory = process.memory_info()
            self.resident_bytes += memory.rss
            return (
                *(now, rank, pid, process.ppid(), role, name, state, process.num_threads()),
                *(memory.rss, cpu.user + cpu.system, queued, *switches, *disk, *traffic),
                *(running, cpu.iowait if cpu.iowait or self._counts_delays else math.nan, waits_in),
                *(memory.rss - memory.shared, self._private_bytes(pid) if role == "worker" else -1),
                self._shm_bytes(pid) if role == "rank" and self._reads_shm else -1,
            )

    def _shm_is_fuller(self) -> bool:
        before = self._shm_used
        with suppress_and_log(OSError):
            self._shm_used = psutil.disk_usage("/dev/shm").used
        return self._shm_used > before

    def _shm_bytes(self, pid: int) -> int:
        """A worker's batch counts as the rank's resident memory only once the rank has read it."""
        began = time.thread_time()
        maps = _read(f"/proc/{pid}/maps")
        size = sum(int(end, 16) - int(start, 16) for start, end in _SHM_MAPPING.findall(maps))
        self._next_shm_read += (time.thread_time() - began) / PRIVATE_MEMORY_SHARE
        return size if maps else -1

    def _private_bytes(self, pid: int) -> int:
        """A page that a forked worker copies from its rank was resident before, so only this figure shows the copy.

        The kernel walks all of the process's pages for it. So one worker is read, and only as often as is cheap.
        """
        if self._read_worker not in self._members:
            self._read_worker = pid
        if pid != self._read_worker or time.monotonic() < self._next_read:
            return -1
        began = time.thread_time()
        found = re.search(r"Private_Dirty: +(\d+) kB", _read(f"/proc/{pid}/smaps_rollup"))
        self._next_read += (time.thread_time() - began) / PRIVATE_MEMORY_SHARE
        return 1024 * int(found[1]) if found else -1


def _waits_in(pid: int) -> str:
    """The kernel gives 0 for a process that has woken meanwhile, and if it hides its symbols."""
    return "" if (name := _read(f"/proc/{pid}/wchan")) == "0" else name


def _read(path: str) -> str:
    with suppress_and_log(OSError), open(path, "rb", 0) as file:
        return file.read().decode(errors="replace").strip()
    return ""
