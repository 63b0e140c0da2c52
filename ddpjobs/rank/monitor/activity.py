"""Detects whether a rank that takes no training steps is still working: computing, or reading or writing files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from ddpjobs.util.log import suppress_and_log

MIN_IO_BYTES_PER_SECOND = 1e6
MIN_CPU_FRACTION = 0.2

_SPINNING_THREAD = re.compile("NCCL|pt_nccl|pt_gloo|gloo|pt_autograd|cuda")
"""These threads spin while they wait for other ranks or the GPU, so their CPU time is not work."""


class ActivityMeter:
    def __init__(self, only_waited: Callable[[int], bool]) -> None:
        """`only_waited` tells whether a process has only waited, for ranks or the GPU, since it was last asked."""
        self._only_waited = only_waited
        self._bytes = 0
        self._cpu_seconds: dict[int, float] = {}

    def is_active(self, processes: Sequence[psutil.Process], seconds: float) -> bool:
        """Whether work was done in the `seconds` since the last call. The rank is first in `processes`."""
        io_bytes = 0
        before, self._cpu_seconds = self._cpu_seconds, {}
        for process in processes:
            with suppress_and_log(psutil.Error, OSError, AttributeError):
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:4]) - _spin_seconds(process)
                counters = process.io_counters()
                io_bytes += counters.read_chars + counters.write_chars
        does_io = io_bytes - self._bytes >= MIN_IO_BYTES_PER_SECOND * seconds
        self._bytes = io_bytes
        waiting = {pid for pid in self._cpu_seconds if self._only_waited(pid)}
        used = sum(now - before.get(pid, 0.0) for pid, now in self._cpu_seconds.items() if pid not in waiting)
        rank_waits = not processes or processes[0].pid in waiting
        return does_io or (not rank_waits and used >= MIN_CPU_FRACTION * seconds)


def _spin_seconds(process: psutil.Process) -> float:
    spun = 0.0
    for thread in process.threads():
        with suppress_and_log(OSError):
            name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text(errors="replace")
            if thread.id != process.pid and _SPINNING_THREAD.match(name):
                spun += thread.user_time + thread.system_time
    return spun
