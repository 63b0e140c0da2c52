"""What a keeper sees of its rank from outside, even while that holds the GIL: progress, stacks and memory."""

import faulthandler
import os
import re
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ddpjobs.config.linux import LONGEST_TICK_SECONDS
from ddpjobs.observe.pulse import Pulse
from ddpjobs.store.notes import Stacks

SLOW_WORK_FACTOR, SLOW_WORK_SECONDS = 6, 30.0
"""A start, or Python code that keeps moving, may go so many `hang_timeout`s without progress, and at least this."""
SLOW_SAVE_SECONDS = 1800.0
MOVING_BYTES_PER_SECOND = 1e6
WORKING_SHARE_OF_A_CORE = 0.2

_DUMP_SIGNAL = signal.SIGRTMIN + 5
_DUMP_PATIENCE_SECONDS = 1.5
_MOST_CHILDREN = 4


def extra_patience(hang_seconds: float, *, started: bool, saving: bool, busy: bool) -> float:
    """How long after its last progress a rank still counts as alive. `hang_timeout` runs from there."""
    patience = max(SLOW_WORK_FACTOR * hang_seconds, SLOW_SAVE_SECONDS if saving else SLOW_WORK_SECONDS)
    return patience - hang_seconds if saving or busy or not started else 0.0


class Vitals:
    """Make it before the fork. The rank then calls `enter_rank`, and the keeper `watch`."""

    def __init__(self, hang_seconds: float) -> None:
        self.pulse = Pulse()
        self._hang_seconds = hang_seconds
        self._dumps, self._dump_here = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._looked, self._quiet = time.monotonic(), 0.0
        self._has_beaten = False
        self._bytes = self._cpu_seconds = 0.0
        self._oom_kills = [_oom_kills()] * 2

    def enter_rank(self) -> None:
        os.close(self._dumps)
        faulthandler.enable()  # A segmentation fault gets a traceback too.
        faulthandler.register(_DUMP_SIGNAL, self._dump_here)

    def watch(self, pid: int) -> None:
        self._rank = psutil.Process(pid)

    def is_alive(self) -> bool:
        """Whether the rank has made progress since the last call, or is at work that may take long."""
        last, self._looked = self._looked, time.monotonic()
        seconds, beaten = self._looked - last, self.pulse.take_beat()
        self._oom_kills = [self._oom_kills[1], _oom_kills()]
        self._has_beaten |= beaten
        if beaten or self._is_at_work(seconds):
            self._quiet = 0.0
            return True
        self._quiet += min(seconds, max(self._hang_seconds / 5, LONGEST_TICK_SECONDS))
        return self._quiet < extra_patience(self._hang_seconds, **self.pulse.phases())

    def _is_at_work(self, seconds: float) -> bool:
        """It reads or writes files, or computes and has yet to use torch. Later, a rank that spins may be waiting."""
        moved = cpu = 0.0
        for process in self._family():
            with suppress(psutil.Error, OSError, AttributeError):
                cpu += sum(process.cpu_times()[:4])
                counters = process.io_counters()
                moved += counters.read_chars + counters.write_chars
        moves = moved - self._bytes >= MOVING_BYTES_PER_SECOND * seconds
        computes = cpu - self._cpu_seconds >= WORKING_SHARE_OF_A_CORE * seconds
        self._bytes, self._cpu_seconds = moved, cpu
        return moves or (computes and not self._has_beaten)

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self._rank, *self._rank.children(recursive=True)]
        return []

    def ran_out_of_memory(self) -> bool:
        """Whether the kernel has just killed a process of this node for memory. It counts those of cgroups too."""
        return _oom_kills() > self._oom_kills[0]

    def stacks(self) -> Stacks:
        status = "gone"
        with suppress(psutil.Error):
            status = self._rank.status()
        own, children = self._dump(self._rank), [child for child in self._family()[1:] if _would_dump(child)]
        return Stacks(status=status, own=own, children=[self._dump(c, 0.3) for c in children[:_MOST_CHILDREN]])

    def _dump(self, process: psutil.Process, patience: float = _DUMP_PATIENCE_SECONDS) -> str:
        text = b""
        with suppress(psutil.Error):
            process.send_signal(_DUMP_SIGNAL)
        while select.select([self._dumps], [], [], 0.1 if text else patience)[0]:
            text += os.read(self._dumps, 1 << 16)
        return text.decode(errors="replace")


def _would_dump(process: psutil.Process) -> bool:
    """A forked child, such as a loader's worker, has the rank's handler. The signal would kill any other."""
    with suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text(errors="replace")):
            return bool(int(caught[1], 16) >> (_DUMP_SIGNAL - 1) & 1)
    return False


def _oom_kills() -> int:
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
