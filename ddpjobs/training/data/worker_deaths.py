"""Keeps the death of a DataLoader worker out of code that would mistake it for an error of its own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferring_worker_deaths() -> Iterator[None]:
    """torch raises for a dead worker from its handler of SIGCHLD, so at any line. That handler runs after the block."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught = []
    signal.signal(signal.SIGCHLD, lambda number, _frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        if caught:
            handler(signal.SIGCHLD, None)
