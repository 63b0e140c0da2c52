"""A small parent for each rank, which records how it ended. Launchers do not say which rank died, or of what."""

import os
import signal
import time
from contextlib import suppress
from typing import NoReturn

from ddpjobs.config.linux import GRACE_SECONDS, describe_exit, die_with_parent
from ddpjobs.rank.origin import Origin
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.notes import Failure, all_ranks_ended, write_failure, write_mark

MPI_STARTED, MAY_EXIT = b"s", b"e"

_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_WATCHED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}


class Keeper:
    """A rank's line to its keeper, by which it says how far it came."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def tell(self, milestone: bytes) -> None:
        with suppress(OSError):
            os.write(self._pipe, milestone)


def fork_rank(folder: RunFolder, attempt: int, origin: Origin) -> Keeper:
    """Returns in a new process, whose output goes to the rank's log."""
    folder.attempt_logs(attempt).mkdir(exist_ok=True)  # NFS may not show the supervisor's yet.
    log = os.open(folder.rank_log(attempt, origin.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    hear, tell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    if child := os.fork():
        _keep(child, hear, folder, attempt, origin)
    die_with_parent(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(hear)
    return Keeper(tell)


def _keep(child: int, hear: int, folder: RunFolder, attempt: int, origin: Origin) -> NoReturn:
    rank, told = origin.rank, False

    def note(info: signal.struct_siginfo | None) -> bool:
        if info is None or info.si_signo not in _ENDING:
            return False
        summary = f"was told to end, by {signal.Signals(info.si_signo).name}"
        write_failure(folder, attempt, Failure(rank=rank, summary=summary, kind="told"))
        return True

    while True:
        info = signal.sigwaitinfo(_WATCHED)
        told |= note(info)
        if info.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                break
        elif info.si_pid != os.getppid():  # A launcher signals the rank itself as well.
            os.kill(child, info.si_signo)

    code, milestones = os.waitstatus_to_exitcode(status), b""
    if -code in _ENDING and not told:  # The launcher may have signalled the rank first.
        told = note(signal.sigtimedwait(_ENDING, 0.5))
    with suppress(BlockingIOError):
        milestones = os.read(hear, 16)
    if code == 0 and MAY_EXIT in milestones:
        os._exit(0)
    summary = describe_exit(code)
    if MPI_STARTED not in milestones:
        summary += ' while MPI started. Set mpi to the plugin that fits: "pmi2" for MPICH, "pmix" for Open MPI.'
    elif code == 0:  # MPICH's mpiexec would kill the other ranks and call that success, and srun would hang.
        summary += " by exec or from C code, which MPI takes for a crash. End the script with sys.exit."
    write_failure(folder, attempt, Failure(rank=rank, summary=summary))
    write_mark(folder, attempt, rank, "dead")
    # Once this process exits, the launcher kills every rank, and one of them may be saving.
    end = time.monotonic() + GRACE_SECONDS
    while told and MPI_STARTED in milestones and time.monotonic() < end:
        if all_ranks_ended(folder, attempt, origin.size):
            break
        time.sleep(max(0.1, origin.size / 200))
    os._exit(128 - code if code < 0 else code or 1)
