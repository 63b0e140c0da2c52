"""How a rank whose script has ended leaves its job.

Under torchrun it would just exit. Here it waits for the others, since MPI's launchers take an early exit for a crash,
and since rank 0 hosts their store. So it drops its connections by hand, which is all that they would have noticed.
"""

import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from ddpjobs.store.control_files import write_mark
from ddpjobs.util.log import suppress_and_log

if TYPE_CHECKING:
    from ddpjobs.rank.startup import RankServices

exit_at_once = os._exit
_UNUSED_TAG = 2**31 - 1


def leave_job(services: "RankServices", *, hard: bool) -> None:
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


def before_hard_exit(handler: Callable[[int], None]) -> None:
    """`os._exit` skips the exit handlers. From now on it first calls `handler` with the code, in this process."""
    pid = os.getpid()

    def _exit(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                handler(status)
        finally:
            exit_at_once(status)

    os._exit = _exit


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
