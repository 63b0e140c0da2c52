"""A few bytes that a rank shares with its keeper, by which it shows that it makes progress."""

import gc
import mmap
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

BEAT, TRAINED, SAVING, BUSY = range(4)
"""The bytes. The rank sets BEAT at any progress, and the keeper clears it. TRAINED is set by the first optimizer
step. SAVING and BUSY say that the main thread is in a save, or is moving through ever new lines."""

_SAVERS = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")
_LOOKS, _BUSY_LINES = 20, 5


class Pulse:
    """Make it before the fork. Setting a byte needs no call, no lock and no thread."""

    def __init__(self) -> None:
        self.bytes = mmap.mmap(-1, mmap.PAGESIZE)
        self._lines: deque[tuple[str, int]] = deque(maxlen=_LOOKS)
        self._in_own_save = False

    def beat(self) -> None:
        self.bytes[BEAT] = 1

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._in_own_save, self.bytes[SAVING] = True, 1
        try:
            yield
        finally:
            self._in_own_save, self.bytes[SAVING] = False, 0
            self.bytes[BEAT] |= self.bytes[TRAINED]

    def look(self) -> None:
        """A chore for another thread. It tells slow work from a hang, by where the main thread is."""
        frame = None if self.bytes[BEAT] else _main_frame()
        if frame is None:
            self._lines.clear()
        else:
            self._lines.append((frame.f_code.co_filename, frame.f_lineno))
        while frame and not any(part in frame.f_code.co_filename for part in _SAVERS):
            frame = frame.f_back
        self.bytes[SAVING] = self._in_own_save or frame is not None
        self.bytes[BUSY] = len(set(self._lines)) >= _BUSY_LINES


def _main_frame() -> FrameType | None:
    collecting = gc.isenabled()
    gc.disable()  # Before Python 3.11.8, a collection inside this call can deadlock.
    try:
        return sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if collecting:
            gc.enable()
