"""The queue of a rank's marks. The training thread adds them, and the recorder's reads them once they have a time."""

import ctypes
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ddpjobs.observe.dynamo import never_compiled
from ddpjobs.observe.recorder import MAX_WAITING
from ddpjobs.observe.steps.cuda_timer import CudaTimer, Stamp
from ddpjobs.observe.steps.events import DATA, OTHER, SYNC, Note
from ddpjobs.observe.steps.like_steps import Marks
from ddpjobs.observe.steps.step_rows import StepRows

GPU_TIMEOUT_SECONDS = 2.0
_SLOTS = 4
"""Of a mark: its phase, note, value and stamp. They stand flat in the queue, so a mark leaves no object to collect."""

_T = TypeVar("_T")


class Timeline:
    def __init__(self, steps: StepRows, *, watching: bool = True) -> None:
        self.steps = steps
        self.phase = OTHER
        self.thread = threading.get_ident() if watching else None
        """The thread whose calls of torch are marked."""
        self.gpu: CudaTimer | None = None
        self._stamp: Callable[[], Stamp] = time.perf_counter
        self._marks: deque[Any] = deque(maxlen=_SLOTS * MAX_WAITING)
        self._taken: list[Any] = []
        """Marks that have left the queue, and that the GPU had yet to reach."""
        self._now = self._host_now = self._gpu_lead = 0.0
        os.register_at_fork(after_in_child=self._leak_in_child)

    @never_compiled
    def enter(self, phase: int, note: Note | None = None, value: object = None) -> int:
        """Returns the phase that it leaves."""
        before, self.phase = self.phase, phase
        self._marks.extend((phase, note, value, self._stamp()))
        return before

    def note(self, *note: object, value: object = None) -> None:
        # A loop that only replays CUDA graphs leaves no other marks.
        if self.gpu and self.thread and note[0] in ("begin", "end"):
            self.gpu.follow_current_stream()
        self.enter(self.phase, note, value)

    def use_gpu(self, device: torch.device) -> None:
        self.gpu = CudaTimer(device)
        self._stamp = self.gpu.stamp

    def fetching(self, items: Iterable[_T]) -> Iterator[_T]:
        """The same items. The wait for each is `data`."""
        before, is_fetching = self.enter(DATA), True
        try:
            for item in items:
                self.enter(before)
                is_fetching = False
                yield item
                before, is_fetching = self.enter(DATA), True
        finally:
            if is_fetching:
                self.enter(before)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait for other ranks, on any thread."""
        before = self.enter(SYNC) if threading.get_ident() == self.thread else None
        try:
            yield
        finally:
            if before is not None:
                self.enter(before)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is no part of a step, and that has a record of its own."""
        self.note("pause")
        try:
            yield
        finally:
            self.note("resume")

    def collect(self, *, wait: bool, last: bool) -> None:
        end = time.monotonic() + GPU_TIMEOUT_SECONDS
        try:
            while not self._read_marks() and wait and time.monotonic() < end:
                time.sleep(0.002)
        finally:
            if last:
                self.steps.finish()

    def _read_marks(self) -> bool:
        """False if the GPU has yet to reach some of them."""
        if self._taken and not self._feed_taken():
            return False
        self._taken = list(itertools.starmap(self._marks.popleft, itertools.repeat((), len(self._marks))))
        return not self._taken or self._feed_taken()

    def _feed_taken(self) -> bool:
        taken, stamps = self._taken, self._taken[3::_SLOTS]
        is_on_host = self.gpu is None and stamps[0] >= self._now and stamps == sorted(stamps)
        times, idle, hidden = (stamps, [], []) if is_on_host else self._read_stamps(stamps)
        end = _SLOTS * len(times)
        self._taken = taken[end:]
        if times:
            self._now, self.steps.to_unix = times[-1], time.time() - time.perf_counter() + self._gpu_lead
            phases, notes, values = (taken[slot:end:_SLOTS] for slot in range(3))
            self.steps.feed_all(Marks(phases, notes, values, times, idle, hidden))
        return not self._taken

    def _read_stamps(self, stamps: list[Stamp]) -> tuple[list[float], list[float], list[float]]:
        """The last three columns of `Marks`, as far as the GPU has come."""
        times, idle, hidden, now, has_events = [], [], [], self._now, False
        for stamp in stamps:
            if isinstance(stamp, tuple):
                assert self.gpu
                if (moment := self.gpu.read(*stamp)) is None:
                    break
                on_host, self._host_now = stamp[0] - (self._host_now or stamp[0]), stamp[0]
                self._gpu_lead, its_idle, has_events = self.gpu.lead, self.gpu.idle, True
            else:
                moment, self._host_now, on_host, its_idle = stamp - self._gpu_lead, 0.0, 0.0, 0.0
            before, now = now, max(moment, now)  # An event on a new compute stream may have passed earlier.
            times.append(now)
            idle.append(its_idle)
            hidden.append(max(on_host - (now - before), 0.0))
        return (times, idle, hidden) if has_events else (times, [], [])

    def _leak_in_child(self) -> None:
        """Freeing an event or pinned memory would abort a forked child, so nothing is freed there, even at exit."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, self._marks)))
        self.thread, self._stamp, self._marks = None, time.perf_counter, deque(maxlen=0)
