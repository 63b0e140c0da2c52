"""A small parent for each rank, which records how it ended. Launchers do not say which rank died, or of what."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from ddpjobs.config.linux import describe_exit, die_with_parent
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.notes import Failure, write_failure

_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_WATCHED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}


def fork_rank(folder: RunFolder, attempt: int, rank: int) -> Callable[[], None]:
    """Returns in a new process, whose output goes to the rank's log. Call the result once MPI has started."""
    folder.attempt_logs(attempt).mkdir(exist_ok=True)  # NFS may not show the supervisor's yet.
    log = os.open(folder.rank_log(attempt, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    hear, tell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    if child := os.fork():
        _keep(child, hear, folder, attempt, rank)
    die_with_parent(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(hear)

    def mpi_started() -> None:
        os.write(tell, b".")
        os.close(tell)

    return mpi_started


def _keep(child: int, hear: int, folder: RunFolder, attempt: int, rank: int) -> NoReturn:
    while True:
        info = signal.sigwaitinfo(_WATCHED)
        if info.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                break
        elif info.si_pid != os.getppid():  # A launcher signals the rank itself as well.
            os.kill(child, info.si_signo)
        elif info.si_signo in _ENDING:
            told = f"was told to end, by {signal.Signals(info.si_signo).name}"
            write_failure(folder, attempt, Failure(rank=rank, summary=told, kind="told"))

    code = os.waitstatus_to_exitcode(status)
    if code:
        summary = describe_exit(code)
        try:
            os.read(hear, 1)
        except BlockingIOError:
            summary += ' while MPI started. Set mpi to the plugin that fits: "pmi2" for MPICH, "pmix" for Open MPI.'
        write_failure(folder, attempt, Failure(rank=rank, summary=summary))
    os._exit(code if code >= 0 else 128 - code)
