"""How much time the attempt has left. Only durations pass between hosts, whose clocks may differ."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from ddpjobs.config import slurm
from ddpjobs.config.environment import TIME_LEFT
from ddpjobs.config.linux import LONGEST_TICK_SECONDS, process_age

FIRST_ANSWER_SECONDS = 3.0
ASK_SLURM_SECONDS = (3.0, 60.0)
"""The least and the most between two questions. They come oftener near the job's start and near its end."""
_SLOWEST_LAUNCH_SECONDS = 120.0
_AS_GOOD_AS_NEVER_SECONDS = 300 * 86400
"""Slurm gives a job with no limit a year."""

Clock = Callable[[], float]


def seconds_left_at_start(env: Mapping[str, str]) -> float:
    """What is left of `time`. The supervisor said so when it launched the ranks, and by its clock when that was."""
    left, launched, host = env[TIME_LEFT].split(" ", 2)
    since, age = time.time() - float(launched), process_age()
    clocks_agree = host == socket.gethostname() or since <= age + _SLOWEST_LAUNCH_SECONDS
    return float(left) - (max(since, age) if clocks_agree else age)


class JobClock:
    """A monotonic clock that stands still while Slurm has the job suspended, as Slurm's own count does."""

    def __init__(self) -> None:
        self._read = time.monotonic
        self._suspended = self._stall = self._stall_ended = 0.0
        self._tick = self._read()

    def __call__(self) -> float:
        return self._read() - self._suspended

    def tick(self) -> None:
        """Call it about twice a second."""
        last, self._tick = self._tick, self._read()
        if self._tick - last > LONGEST_TICK_SECONDS:
            self._stall, self._stall_ended = self._tick - last - LONGEST_TICK_SECONDS / 2, self._tick

    def notice_suspensions(self) -> None:
        """A stall of the ticks is a suspension only if SIGCONT ends it. A call that holds the GIL stalls them too."""

        def on_continue(*_: object) -> None:
            self.tick()
            if self._tick - self._stall_ended < 5 * LONGEST_TICK_SECONDS:
                self._suspended, self._stall = self._suspended + self._stall, 0.0

        if signal.getsignal(signal.SIGCONT) == signal.SIG_DFL:
            signal.signal(signal.SIGCONT, on_continue)


class Deadline:
    """The earlier of `time` and Slurm's end. Rank 0 keeps it, and each vote tells the others."""

    def __init__(self, clock: Clock, seconds_left: float) -> None:
        self._clock = clock
        self._own_end, self._slurms_end = clock() + seconds_left, math.inf

    def left(self) -> float:
        return min(self._own_end, self._slurms_end) - self._clock()

    def follow(self, seconds_left: float) -> None:
        self._own_end = self._clock() + seconds_left

    def watch_slurm(self, job_id: str) -> None:
        """Slurm's end can change while the job runs, so a thread keeps asking."""
        with suppress(KeyError, ValueError):  # For a container with no squeue. It exists from Slurm 23.02.
            if 0 < (left := int(os.environ["SLURM_JOB_END_TIME"]) - time.time()) < _AS_GOOD_AS_NEVER_SECONDS:
                self._slurms_end = self._clock() + left
        answered = threading.Event()
        threading.Thread(target=self._keep_asking, args=(job_id, answered), name="ddpjobs-slurm", daemon=True).start()
        answered.wait(FIRST_ANSWER_SECONDS)

    def _keep_asking(self, job_id: str, answered: threading.Event) -> None:
        start, (least, most) = self._clock(), ASK_SLURM_SECONDS
        while True:
            asked = self._clock()
            with suppress(slurm.SlurmError):
                if (left := slurm.seconds_left(job_id)) is not None:
                    # It counts in whole seconds.
                    self._slurms_end = asked + left - 1 if left < _AS_GOOD_AS_NEVER_SECONDS else math.inf
            answered.set()
            time.sleep(min(max(min(asked - start, self.left()) / 10, least), most))
