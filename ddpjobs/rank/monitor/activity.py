"""Whether a rank that makes no training step is at work all the same: it computes, or reads or writes files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from ddpjobs.util.log import suppress_and_log

MOVING_BYTES_PER_SECOND = 1e6
WORKING_SHARE_OF_A_CORE = 0.2

_SPINNING_THREAD = re.compile("NCCL|pt_nccl|pt_gloo|gloo|pt_autograd|cuda")
"""These wait for other ranks or for the GPU, whatever the main thread does."""


class ActivityMeter:
    def __init__(self, waits: Callable[[int], bool]) -> None:
        """`waits` tells whether a process has only waited, for other ranks or the GPU, since it was last asked."""
        self._waits = waits
        self._bytes = 0
        self._cpu_seconds: dict[int, float] = {}

    def goes_on(self, family: Sequence[psutil.Process], seconds: float) -> bool:
        """Since the last call, which counts as `seconds` ago. `family` begins with the rank."""
        moved, before, self._cpu_seconds = 0, self._cpu_seconds, {}
        for process in family:
            with suppress_and_log(psutil.Error, OSError, AttributeError):
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:4]) - _spun_seconds(process)
                counters = process.io_counters()
                moved += counters.read_chars + counters.write_chars
        moves, self._bytes = moved - self._bytes >= MOVING_BYTES_PER_SECOND * seconds, moved
        waiting = {pid for pid in self._cpu_seconds if self._waits(pid)}
        used = sum(now - before.get(pid, 0.0) for pid, now in self._cpu_seconds.items() if pid not in waiting)
        rank_waits = not family or family[0].pid in waiting
        return moves or (not rank_waits and used >= WORKING_SHARE_OF_A_CORE * seconds)


def _spun_seconds(process: psutil.Process) -> float:
    spun = 0.0
    for thread in process.threads():
        with suppress_and_log(OSError):
            name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text(errors="replace")
            if thread.id != process.pid and _SPINNING_THREAD.match(name):
                spun += thread.user_time + thread.system_time
    return spun
