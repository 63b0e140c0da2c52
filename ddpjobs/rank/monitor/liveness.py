"""Checks a rank's progress, stacks and memory from its monitor, which works even while the rank holds the GIL."""

import faulthandler
import math
import os
import select
import signal
import time

import psutil

from ddpjobs.observe.heartbeat import STALE_SECONDS, Heartbeat
from ddpjobs.observe.stack_frames import short_name
from ddpjobs.rank.monitor.activity import ActivityMeter
from ddpjobs.store.control_files import Stacks
from ddpjobs.util.cgroups import oom_counter, oom_kills
from ddpjobs.util.faulthandler_dumps import main_stack
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import MAX_TICK_SECONDS, has_signal
from ddpjobs.util.resources import is_library

SLOW_WORK_FACTOR = 6
"""Start-up, or Python code that keeps moving between lines, may go this many `hang_timeout`s without progress."""
SLOW_WORK_SECONDS = 30.0
SLOW_SAVE_SECONDS = 1800.0
LONG_WORK_SECONDS = 60.0
"""`status` shows work without progress after this long, or after half of `hang_timeout` if that is sooner."""

_DUMP_SIGNAL = signal.SIGRTMIN + 5
_DUMP_TIMEOUT_SECONDS = 1.5
_MAX_CHILDREN = 4


def extra_timeout(hang_seconds: float, *, started: bool, saving: bool, busy: bool) -> float:
    """How long after its last progress a rank still counts as alive. `hang_timeout` runs from there."""
    timeout = max(SLOW_WORK_FACTOR * hang_seconds, SLOW_SAVE_SECONDS if saving else SLOW_WORK_SECONDS)
    return timeout - hang_seconds if saving or busy or not started else 0.0


class Liveness:
    """Create it before the fork. The rank then calls `enter_rank`, and the monitor calls `watch`."""

    def __init__(self, hang_seconds: float) -> None:
        self.heartbeat = Heartbeat()
        self._hang_seconds = hang_seconds
        self._dump_read_fd, self._dump_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._last_check = self._last_beat = time.monotonic()
        self._idle_seconds = 0.0
        self._dumped = 0.0, ""
        self._activity = ActivityMeter(self.heartbeat.take_wait)
        self.long_work: tuple[str, float] | None = None
        """The line at which the rank is working without progress, and the seconds since its last progress."""
        self._oom_counter = oom_counter()
        self._oom_kills = [oom_kills(self._oom_counter)] * 2

    def enter_rank(self) -> None:
        os.close(self._dump_read_fd)
        faulthandler.enable()  # A segmentation fault gets a traceback too.
        faulthandler.register(_DUMP_SIGNAL, self._dump_write_fd)

    def watch(self, pid: int) -> None:
        self._rank = psutil.Process(pid)

    def is_alive(self) -> bool:
        """Whether the rank has made progress since the last call, or is doing work that may take long."""
        last, self._last_check = self._last_check, time.monotonic()
        seconds, beaten = self._last_check - last, self.heartbeat.take_beat(self._rank.pid)
        self._oom_kills = [self._oom_kills[1], oom_kills(self._oom_counter)]
        self.long_work = None
        if beaten:
            self._last_beat = self._last_check
        elif self._activity.is_active(self._process_tree(), seconds):
            since = self._last_check - self._last_beat
            if self._hang_seconds < math.inf and since >= min(self._hang_seconds / 2, LONG_WORK_SECONDS):
                self.long_work = self._line(), since
        else:
            self._idle_seconds += min(seconds, max(self._hang_seconds / 5, MAX_TICK_SECONDS))
            return self._idle_seconds < extra_timeout(self._hang_seconds, **self.heartbeat.phases())
        self._idle_seconds = 0.0
        return True

    def _line(self) -> str:
        """The line that the rank is running. If a call holds the GIL, faulthandler is asked for it, once."""
        when, line = self.heartbeat.last_seen()
        if when > self._last_beat and self._last_check - when < STALE_SECONDS:
            return line
        if self._dumped[0] <= max(when, self._last_beat):
            with suppress_and_log(psutil.Error):
                if not self.heartbeat.knows(self._rank.pid) or self._rank.status() != psutil.STATUS_RUNNING:
                    return ""  # A signal would cut a sleep short.
                stack = main_stack(self._dump(self._rank))
                frames = [frame for frame in stack if not is_library(frame.file)] or stack
                self._dumped = self._last_check, f"{short_name(frames[-1].file)}:{frames[-1].line}" if frames else ""
        return self._dumped[1]

    def spawned_ranks(self) -> list[int]:
        """The rank's child processes that have joined a process group, as those of `mp.spawn` do."""
        return [child.pid for child in self._process_tree()[1:] if self.heartbeat.knows(child.pid)]

    def _process_tree(self) -> list[psutil.Process]:
        with suppress_and_log(psutil.Error):
            return [self._rank, *self._rank.children(recursive=True)]
        return []

    def ran_out_of_memory(self) -> bool:
        """Whether the kernel's OOM killer has just killed a process in the rank's cgroup."""
        return oom_kills(self._oom_counter) > self._oom_kills[0]

    def stacks(self) -> Stacks:
        status = "gone"
        with suppress_and_log(psutil.Error):
            status = self._rank.status()
        # A forked child, such as a DataLoader worker, has the rank's handler. The signal would kill any other.
        children = [child for child in self._process_tree()[1:] if has_signal(child.pid, "SigCgt", _DUMP_SIGNAL)]
        own = self._dump(self._rank)
        return Stacks(status=status, own=own, children=[self._dump(c, 0.3) for c in children[:_MAX_CHILDREN]])

    def _dump(self, process: psutil.Process, timeout: float = _DUMP_TIMEOUT_SECONDS) -> str:
        text = b""
        with suppress_and_log(psutil.Error):
            process.send_signal(_DUMP_SIGNAL)
        while select.select([self._dump_read_fd], [], [], 0.1 if text else timeout)[0]:
            text += os.read(self._dump_read_fd, 1 << 16)
        return text.decode(errors="replace")
