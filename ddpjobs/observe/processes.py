"""Samples of every process of a job on one node: the ranks, and all that they have started."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil

from ddpjobs.observe.sockets import Traffic
from ddpjobs.store.schema import PROCESSES, Row, Table

_WORKER = "pt_data_worker"
"""The name that torch gives to a DataLoader's workers."""
_LETTERS = {"running": "R", "sleeping": "S", "disk-sleep": "D", "stopped": "T", "tracing-stop": "t", "zombie": "Z"}


class Family:
    def __init__(self, ranks: Mapping[int, int], keepers: Mapping[int, int]) -> None:
        """Both give a rank by process id. A keeper becomes the parent of its rank's orphans."""
        self._ranks, self._keepers = ranks, keepers
        self._members: dict[int, tuple[psutil.Process, int]] = {}
        self._strangers: set[int] = {os.getpid()}
        self._traffic: Traffic | None = Traffic()

    def rank_of(self, pid: int) -> int:
        return self._members[pid][1] if pid in self._members else -1

    def sample(self) -> Iterator[tuple[Table, Row]]:
        traffic = {}
        try:
            traffic = self._traffic.update(self._members) if self._traffic else {}
        except OSError:
            self._traffic = None
        for pid, (process, rank) in self._members.items():
            with suppress(psutil.Error, OSError):
                yield PROCESSES, (time.time(), rank, pid, *self._vitals(process), *traffic.get(pid, (-1, -1)))

    def look_for_newcomers(self) -> None:
        """Only new ids are looked at, since a shared node may have thousands of processes."""
        alive = set(psutil.pids())
        self._strangers &= alive
        self._members = {pid: member for pid, member in self._members.items() if pid in alive}
        new = {}
        for pid in alive - self._strangers - self._members.keys():
            with suppress(psutil.Error):
                new[pid] = (process := psutil.Process(pid)), process.ppid()
        while kin := {pid: rank for pid, (_, parent) in new.items() if (rank := self._descent(pid, parent)) >= 0}:
            self._members |= {pid: (new.pop(pid)[0], rank) for pid, rank in kin.items()}
        self._strangers |= new.keys()

    def _descent(self, pid: int, parent: int) -> int:
        return self._ranks.get(pid, self._keepers.get(parent, self.rank_of(parent)))

    def _vitals(self, process: psutil.Process) -> Row:
        with process.oneshot():
            name, cpu, switches = process.name(), process.cpu_times(), process.num_ctx_switches()
            role = "rank" if process.pid in self._ranks else "worker" if name == _WORKER else "child"
            state, queued, disk = process.status(), float("nan"), (-1, -1)
            with suppress(OSError, IndexError), open(f"/proc/{process.pid}/schedstat", "rb", 0) as file:
                queued = int(file.read().split()[1]) / 1e9
            with suppress(psutil.AccessDenied, AttributeError, ValueError):
                disk = process.io_counters()[2:4]
            return (
                *(process.ppid(), role, name, _LETTERS.get(state, state), process.num_threads()),
                *(process.memory_info().rss, cpu.user + cpu.system, queued, *switches, *disk),
            )
