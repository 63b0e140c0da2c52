"""The thread that writes a checkpoint in the background. A rank waits for it before it exits, unless it is overdue."""

import threading
from collections.abc import Callable


class WriterThread:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._may_begin, self._is_over = threading.Event(), threading.Event()
        self._is_over.set()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, write: Callable[[], None], timeout: float, on_timeout: Callable[[], None]) -> None:
        """The write begins at `release`. It cannot be interrupted, so after `timeout` it is only left behind."""
        may_begin, is_over = self._may_begin, self._is_over = threading.Event(), threading.Event()

        def watch() -> None:
            if not is_over.wait(min(timeout, threading.TIMEOUT_MAX)):
                on_timeout()
                is_over.set()

        def run() -> None:
            may_begin.wait()
            try:
                threading.Thread(target=watch, name="ddpjobs-checkpoint-timeout", daemon=True).start()
                write()
            finally:
                is_over.set()

        # A daemon, since it would wait for ever for a rank that has died.
        self._thread = threading.Thread(target=run, name="ddpjobs-checkpoint", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._may_begin.set()

    def join(self, timeout: float = threading.TIMEOUT_MAX) -> None:
        """Waits for the write. Once this has timed out, no later call waits for it."""
        self.release()
        self._is_over.wait(min(timeout, threading.TIMEOUT_MAX))
        self._is_over.set()
