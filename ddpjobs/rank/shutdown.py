"""How a rank whose script has ended leaves its job.

Under torchrun it would just exit. Here it waits for the others, since MPI's launchers take an early exit for a crash,
and since rank 0 keeps their store. So it does by hand the one thing that they would notice: it drops its connections.
"""

import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from ddpjobs.rank.context import RankContext
from ddpjobs.store.control_files import write_mark
from ddpjobs.util.log import suppress_and_log

exit_at_once = os._exit
_UNUSED_TAG = 2**31 - 1


def leave(context: RankContext, *, hard: bool = False) -> None:
    """`hard`: the script called `os._exit`, as people do where torch's own clean-up hangs."""
    import torch.distributed as dist  # The entry point imports this module before it may import torch.

    context.watch.script_has_ended()
    write_mark(context.folder, context.attempt, context.world.rank, "finished")
    if dist.is_initialized() and not hard:
        dist.destroy_process_group()
    context.world.finalize(on_long_wait=_drop_connections, before_finalize=context.watch.measure_clock)
    context.watch.close()
    if hard:
        context.world.notify_launcher()


def before_hard_exit(last_act: Callable[[int], None]) -> None:
    """`os._exit` skips the exit handlers. From now on it first calls `last_act` with the code, in this process."""
    pid = os.getpid()

    def _exit(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                last_act(status)
        finally:
            exit_at_once(status)

    os._exit = _exit


def _live_groups() -> list[Any]:
    """Destroyed ones too, which torch no longer lists. The collector tracks only what refers to them."""
    from torch.distributed import ProcessGroup

    found: dict[int, Any] = {}
    gc.unfreeze()
    holders = gc.get_objects()
    while holders:
        held = gc.get_referents(*holders)
        found |= {id(thing): thing for thing in held if type(thing) is ProcessGroup}
        holders = [thing for thing in held if type(thing) in (tuple, dict) and not gc.is_tracked(thing)]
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
