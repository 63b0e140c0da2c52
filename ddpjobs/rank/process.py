"""The one path by which a rank's process exits, whether ddpjobs launched it (main.py) or not (standalone.py).

Under torchrun a rank would just exit. Here it waits for the others, since MPI's launchers take an early exit for a
crash, and since rank 0 hosts their store. So it drops its connections by hand, which is all that they would notice.
"""

import atexit
import gc
import os
import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from ddpjobs.rank.runtime.errors import exit_failure
from ddpjobs.store.control_files import Failure, write_failure, write_mark
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.log import suppress_and_log

if TYPE_CHECKING:  # torch and MPI are loaded only after the fork and the binding.
    from ddpjobs.rank.startup import RankServices

exit_at_once = os._exit
_UNUSED_TAG = 2**31 - 1


class RankProcess(ABC):
    services: ClassVar["RankServices | None"] = None
    """Set once this process has become a rank."""

    def __init__(self, rank: int) -> None:
        self._rank, self._pid = rank, os.getpid()
        self._run_and_attempt: tuple[RunFolder, int] | None = None
        self._failed = False
        self._exiting = threading.Lock()

    @staticmethod
    def timed_wait() -> AbstractContextManager[None]:
        """What `MpiGroup` puts around a wait for other ranks. The group exists before anything can time it."""
        services = RankProcess.services
        return services.instrumentation.timed_wait() if services else nullcontext()

    def _handle_exits(self, folder: RunFolder, attempt: int) -> None:
        self._run_and_attempt = folder, attempt
        atexit.register(self._exit)
        os._exit = self._hard_exit  # The original skips the exit handlers.

    def _fail(self, failure: Failure | None) -> bool:
        """Returns whether it recorded a failure. That of a process which the script forked is not the rank's."""
        if not (failure and self._run_and_attempt and os.getpid() == self._pid):
            return False
        self._failed = True
        # A save that was refused after SIGTERM says more than the monitor's record of the signal.
        write_failure(*self._run_and_attempt, failure, overrule=failure.kind == "refusal")
        return True

    def _hard_exit(self, status: int) -> NoReturn:
        try:
            if os.getpid() == self._pid and not self._exiting.locked():
                self._fail(exit_failure(self._rank, status))
                self._exit(hard=True)
        finally:
            exit_at_once(status)

    def _exit(self, *, hard: bool = False) -> None:
        """`hard`: the script called `os._exit`, as people do where torch's own cleanup hangs."""
        if os.getpid() != self._pid or not (services := self.services):
            return
        self._exiting.acquire()
        self._before_exit(services)
        if self._failed:
            services.close()
        else:
            _leave_job(services, hard=hard)
        self._report_exit(services, hard=hard)

    @abstractmethod
    def _before_exit(self, services: "RankServices") -> None:
        """The last chance to record a failure."""

    @abstractmethod
    def _report_exit(self, services: "RankServices", *, hard: bool) -> None:
        """Makes the outcome known, after the rank's records are written."""


def _leave_job(services: "RankServices", *, hard: bool) -> None:
    import torch.distributed as dist  # The entry point imports this module before it may import torch.

    context = services.context
    services.flush()
    write_mark(context.folder, context.attempt, context.group.rank, "finished")
    if dist.is_initialized() and not hard:
        dist.destroy_process_group()
    context.group.finalize(on_long_wait=_drop_connections, before_finalize=services.instrumentation.measure_clock)
    services.close()
    if hard:
        context.group.notify_launcher()


def _live_groups() -> list[Any]:
    """Destroyed ones too, which torch no longer lists. The collector tracks only what refers to them."""
    from torch.distributed import ProcessGroup

    found: dict[int, Any] = {}
    gc.unfreeze()
    referrers = gc.get_objects()
    while referrers:
        referents = gc.get_referents(*referrers)
        found |= {id(thing): thing for thing in referents if type(thing) is ProcessGroup}
        referrers = [thing for thing in referents if type(thing) in (tuple, dict) and not gc.is_tracked(thing)]
    return list(found.values())


def _drop_connections() -> None:
    """A rank that still needs this one then fails, and does not hang.

    Destroying a group leaves its sockets open while anything refers to it. But gloo closes them all when a wait
    times out, so this waits a moment for a message that no one sends.
    """
    import torch

    for group in (group for group in _live_groups() if group.size() > 1):
        with suppress_and_log(RuntimeError):  # It is the timeout, or NCCL's refusal of a tensor on the CPU.
            peer = (group.rank() + 1) % group.size()
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
