"""How much time the attempt has left. Only durations pass between hosts, whose clocks may differ."""

import math
import signal
import socket
import threading
import time
from collections.abc import Mapping

from ddpjobs.cluster.env import TIME_LEFT
from ddpjobs.cluster.job_end import JobEnd
from ddpjobs.util.process import MAX_TICK_SECONDS, process_age

FIRST_ANSWER_SECONDS = 3.0
_MAX_LAUNCH_SECONDS = 120.0


def seconds_left_at_start(env: Mapping[str, str]) -> float:
    """The seconds left of `time`. The supervisor exports what was left at the launch, and its clock at that moment."""
    left, launched, host = env[TIME_LEFT].split(" ", 2)
    since, age = time.time() - float(launched), process_age()
    clocks_agree = host == socket.gethostname() or since <= age + _MAX_LAUNCH_SECONDS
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
        if self._tick - last > MAX_TICK_SECONDS:
            self._stall, self._stall_ended = self._tick - last - MAX_TICK_SECONDS / 2, self._tick

    def notice_suspensions(self) -> None:
        """A stall of the ticks is a suspension only if SIGCONT ends it. A call that holds the GIL stalls them too."""

        def on_continue(*_: object) -> None:
            self.tick()
            if self._tick - self._stall_ended < 5 * MAX_TICK_SECONDS:
                self._suspended, self._stall = self._suspended + self._stall, 0.0

        if signal.getsignal(signal.SIGCONT) == signal.SIG_DFL:
            signal.signal(signal.SIGCONT, on_continue)


class Deadline:
    """The earlier of `time` and Slurm's end. Rank 0 keeps the deadline, and the votes tell the others."""

    def __init__(self, clock: JobClock, seconds_left: float) -> None:
        self.clock = clock
        self._own_end = clock() + seconds_left
        self._slurm_end: JobEnd | None = None

    def left(self) -> float:
        return min(self._own_end - self.clock(), self._slurm_end.seconds_left() if self._slurm_end else math.inf)

    def follow(self, seconds_left: float) -> None:
        self._own_end = self.clock() + seconds_left

    def watch_slurm(self, job_id: str, *, just_asked: bool = False) -> None:
        """Slurm's end can change while the job runs, so a thread asks again now and then.

        `just_asked`: the environment has a recent answer, which a pack gives to each of its runs.
        """
        self._slurm_end = end = JobEnd(job_id, self.clock)
        answered = threading.Event()

        def keep_asking() -> None:
            if not just_asked:
                end.ask_slurm()
            answered.set()
            while True:
                time.sleep(end.seconds_to_next_question())
                end.ask_slurm()

        threading.Thread(target=keep_asking, name="ddpjobs-slurm", daemon=True).start()
        answered.wait(FIRST_ANSWER_SECONDS)
