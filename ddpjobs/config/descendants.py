"""The end of all that a process has started. It must adopt orphans, or those of a killed parent escape."""

import time
from contextlib import suppress

import psutil

PATIENCE_SECONDS = 10.0
"""A process that waits for a disk or a driver outlasts SIGKILL."""


def kill_descendants() -> None:
    """Returns when they are dead, also those that were forked meanwhile."""
    end = time.monotonic() + PATIENCE_SECONDS
    while sum(map(_kill, psutil.Process().children(recursive=True))) and time.monotonic() < end:
        time.sleep(0.01)


def _kill(process: psutil.Process) -> bool:
    """Whether it was alive."""
    with suppress(psutil.Error):
        was_alive = process.status() != psutil.STATUS_ZOMBIE
        process.kill()  # A zombie too, since its other threads may still run.
        return was_alive
    return False
