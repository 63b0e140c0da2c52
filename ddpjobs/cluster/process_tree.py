"""Kills and reaps this process's descendants. It must adopt orphans first, or those of a killed parent escape."""

import os
import signal
import time
from collections.abc import Collection

import psutil

from ddpjobs.cluster.env import RANK_MARK, TIME_LEFT
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import sleep_unless_it_ends

TIMEOUT_SECONDS = 10.0
"""A process that waits for a disk or a driver outlasts SIGKILL."""


def kill_descendants(sparing: Collection[int] = ()) -> None:
    """Returns when they are dead, also those that were forked meanwhile. `sparing` keeps those processes' too."""
    end = time.monotonic() + TIMEOUT_SECONDS
    while sum(map(_kill, _descendants(sparing))) and time.monotonic() < end:
        time.sleep(0.01)


def kill_and_reap_descendants(sparing: Collection[int]) -> bool:
    """Returns whether they are gone. Only then have all their threads ended, and freed their GPUs' memory."""
    end = time.monotonic() + TIMEOUT_SECONDS
    while left := _descendants(sparing):
        if time.monotonic() > end:
            return False
        for child in left:
            _kill(child)
        for child in left:  # Looking for descendants is slow, and would take a core from those that are ending.
            with suppress_and_log(ChildProcessError):
                if not os.waitpid(child.pid, os.WNOHANG)[0]:  # Before Linux 5.3, each sleep lasts 50 ms.
                    sleep_unless_it_ends(child.pid, max(0.0, end - time.monotonic()))
                    os.waitpid(child.pid, os.WNOHANG)
    return True


def reap_orphans(own_child: int) -> None:
    """Reaps the orphans that have ended. If one died of SIGKILL, kills the orphans that came from a rank."""
    one_was_killed = False
    with suppress_and_log(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != own_child:
            one_was_killed |= os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1]) == -signal.SIGKILL
    for child in psutil.Process().children() if one_was_killed else ():
        with suppress_and_log(psutil.Error):
            if child.pid != own_child and child.environ().keys() & {TIME_LEFT, RANK_MARK}:
                _kill(child)


def modules_below(process: psutil.Process, module: str) -> list[psutil.Process]:
    """The first processes on each branch that run `python -u -P -m MODULE`, whichever Python that is."""
    found = []
    with suppress_and_log(psutil.Error):
        for child in process.children():
            with suppress_and_log(psutil.Error):
                found += [child] if child.cmdline()[1:5] == ["-u", "-P", "-m", module] else modules_below(child, module)
    return found


def _descendants(sparing: Collection[int]) -> list[psutil.Process]:
    found, spared = [], set(sparing)
    for child in psutil.Process().children(recursive=True):  # A parent comes before its children.
        with suppress_and_log(psutil.Error):
            if spared and (child.pid in spared or child.ppid() in spared):
                spared.add(child.pid)
            else:
                found.append(child)
    return found


def _kill(process: psutil.Process) -> bool:
    """Whether it was alive."""
    with suppress_and_log(psutil.Error):
        was_alive = process.status() != psutil.STATUS_ZOMBIE
        process.kill()  # A zombie too, since its other threads may still run.
        return was_alive
    return False
