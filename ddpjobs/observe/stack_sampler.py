"""A light stack sampler: at which lines a rank and the processes that it starts with multiprocessing spend time."""

import multiprocessing
import multiprocessing.util
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from ddpjobs.observe.record_pipe import RecordSender
from ddpjobs.observe.stack_frames import CodeLocation, main_frame, own_frames, place_of
from ddpjobs.store.schema import LINES, Row, Table
from ddpjobs.util.log import suppress_and_log

CHILD_PERIOD_SECONDS = 0.1
IDLE = CodeLocation("(idle)", "")
"""A DataLoader worker that has no batch to load."""
WORKER_NAME = "pt_data_worker"
"""What torch calls such a worker's process, from 2.5 on."""

_MIN_SUM_SECONDS, _MAX_SUM_SECONDS = 2.0, 300.0
_MAX_SAMPLE_SECONDS = 60.0


class StackSampler:
    """Runs in the rank. Sums up its children's samples, and takes one of the rank itself before each write."""

    def __init__(self, add: Callable[[Table, Row], None], phase: Callable[[], str]) -> None:
        self._add, self._phase = add, phase
        self._sums: dict[Row, tuple[float, float, int]] = {}
        self._began = self._summed = self._sampled = time.monotonic()

    def take(self, sample: Row) -> None:
        start, seconds, samples = self._sums.get(key := (*sample[:4], sample[7]), (sample[4], 0.0, 0))
        self._sums[key] = start, seconds + sample[5], samples + 1

    def collect(self, *, wait: bool, last: bool) -> None:
        now = time.monotonic()
        if not wait and (frame := main_frame()):  # With `wait`, the main thread is waiting for this one.
            self.take(_sample(place_of(frame), "rank", now - self._sampled, self._phase()))
            self._sampled = now
        if last or now - self._summed > min(max((now - self._began) / 4, _MIN_SUM_SECONDS), _MAX_SUM_SECONDS):
            for key, sums in self._sums.items():
                self._add(LINES, (*key[:4], *sums, key[4]))
            self._sums, self._summed = {}, now


def _sample(place: CodeLocation, role: str, seconds: float, phase: str = "") -> Row:
    seconds = min(seconds, _MAX_SAMPLE_SECONDS)
    return *place, os.getpid(), role, time.time() - seconds, seconds, 1, phase


class _ChildSampler:
    """multiprocessing hands this to each of its processes, by fork or by pickle. There it starts to sample."""

    sampled_pid = 0

    def __init__(self, start: bool = False) -> None:
        multiprocessing.util.register_after_fork(self, _ChildSampler.start)
        if start:
            self.start()

    def __reduce__(self) -> tuple[object, ...]:
        return _ChildSampler, (True,)

    def start(self) -> None:
        if _ChildSampler.sampled_pid != os.getpid():
            _ChildSampler.sampled_pid = os.getpid()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread must take none.
            with suppress_and_log(RuntimeError):
                threading.Thread(target=_sample_this_child, name="ddpjobs-lines", daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def follow_children() -> None:
    """The dictionary is private. It is the one thing that every start method passes on."""
    vars(multiprocessing.current_process())["_config"]["ddpjobs"] = _ChildSampler()


def _sample_this_child() -> None:
    sender, jitter, sampled = RecordSender(), random.Random(), time.monotonic()
    is_named = False
    with suppress_and_log(Exception):
        while sender.is_open:
            time.sleep(CHILD_PERIOD_SECONDS * jitter.uniform(0.5, 1.5))
            last, sampled = sampled, time.monotonic()
            place, role = _location_and_role(main_frame())
            sender.add(LINES, _sample(place, role, sampled - last))
            if role == "worker" and not is_named:
                is_named = True
                _name_this_worker()


def _name_this_worker() -> None:
    """The node's sampler knows a worker by its name, and torch 2.4 gives it none."""
    if getattr(sys.modules.get("torch"), "__version__", "").startswith("2.4."):
        with suppress_and_log(OSError), open("/proc/self/comm", "w") as name:
            name.write(WORKER_NAME)


def _location_and_role(frame: FrameType | None) -> tuple[CodeLocation, str]:
    """The frame is released when this returns. Held longer, it would keep the script's tensors alive."""
    assert frame
    functions = [one.f_code.co_name for one in own_frames(frame)]
    if "_worker_loop" not in functions:
        return place_of(frame), "child"
    place = place_of(frame)
    return (IDLE if place.inside.startswith("select (") and "fetch" not in functions else place), "worker"
