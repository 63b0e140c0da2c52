"""Times marks on the GPU, with CUDA events that are read late. Nothing here waits for the GPU."""

import ctypes
import threading
import time
from collections import deque
from typing import Any

import torch

from ddpjobs.util.log import suppress_and_log

Stamp = float | tuple[float, Any]
"""The host's `perf_counter`, alone or with an event."""

_RELAXED_CAPTURE = 2
_reader = threading.local()


class CudaTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: deque[Any] = deque()
        self._last: Any = None
        self._chain = 0.0
        """The GPU's time at the last event, counted from the first."""
        self._offset = -float("inf")

    def stamp(self) -> Stamp:
        """For the training thread. During the capture of a CUDA graph, an event would become part of the graph."""
        host = time.perf_counter()
        try:
            if torch.cuda.is_current_stream_capturing():
                return host
            event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
        except (RuntimeError, IndexError):  # After a fault of CUDA, the script's own next call reports it.
            return host
        return host, event

    def has_passed(self, event: Any) -> bool:
        prepare_reading_thread(self._device)
        return bool(event.query())

    def read(self, host: float, event: Any) -> tuple[float, float]:
        """For the recorder's thread, in order: the event's time on the GPU, and what turns that into the host's.

        The GPU reached it after the host recorded it and before now, and those two bounds keep the offset true.
        """
        if self._last is not None:
            self._chain += self._last.elapsed_time(event) / 1000
            self._free.append(self._last)
        self._last = event
        self._offset = min(max(self._offset, host - self._chain), time.perf_counter() - self._chain)
        return self._chain, self._offset


def prepare_reading_thread(device: torch.device) -> None:
    """Without this, asking about an event would open a context on GPU 0, and break another thread's graph capture."""
    if getattr(_reader, "is_ready", False):
        return
    _reader.is_ready = True
    torch.cuda.set_device(device)
    with suppress_and_log(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
