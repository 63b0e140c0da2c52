"""The processes that the soak has started, directly or not. It signals no others."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

_MARKS = {
    "sampler": "ddpjobs.observe.system.sampler",
    "supervisor": "ddpjobs.launch.supervisor",
    "mpiexec": "mpiexec.hydra",
    "proxy": "hydra_pmi_proxy",
    "monitor": "-m ddpjobs.rank",
    "command": "-m ddpjobs ",
}
_FORKS = {"monitor": "rank", "rank": "worker", "worker": "worker"}
"""These keep their parent's command line."""


def living() -> dict[psutil.Process, str]:
    """Each one's role, parents first. An orphaned rank or worker passes for a monitor."""
    roles: dict[int, str] = {}
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            line, parent = " ".join(process.cmdline()), roles.get(process.ppid(), "")
            role = next((role for role, mark in _MARKS.items() if mark in line), "other")
            if role == "monitor":
                role = _FORKS.get(parent, role)
            elif role == parent:  # It has yet to become its own program.
                role = "other"
            roles[process.pid] = found[process] = role
    return found


@contextmanager
def frozen(processes: Iterable[psutil.Process]) -> Iterator[list[psutil.Process]]:
    """Yields those that have stopped. They are alive, and stay where they are, so a kill is sure to hit them there."""
    asked = []
    for process in processes:
        with suppress(psutil.Error):
            process.suspend()
            asked.append(process)
    try:
        yield [process for process in asked if _comes_to_a_stop(process)]
    finally:
        for process in asked:
            with suppress(psutil.Error):
                process.resume()


def _comes_to_a_stop(process: psutil.Process) -> bool:
    end = time.monotonic() + 2  # One that is in vfork stops only when its child moves on.
    with suppress(psutil.Error):
        while (status := process.status()) != psutil.STATUS_ZOMBIE and time.monotonic() < end:
            if status == psutil.STATUS_STOPPED:
                return True
            time.sleep(0.001)
    return False


def has_open(process: psutil.Process, paths: Iterable[str]) -> bool:
    with suppress(psutil.Error):
        return not {file.path for file in process.open_files()}.isdisjoint(paths)
    return False


def end_all() -> None:
    while processes := living():
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
