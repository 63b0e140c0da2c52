"""Installs a rank's patches in the processes that it spawns, as with `mp.spawn`. Forked ones inherit them."""

import functools
import multiprocessing.spawn
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from ddpjobs.observe.heartbeat import Heartbeat
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.rank.script.import_hooks import after_import
from ddpjobs.util.log import suppress_and_log

_POLL_SECONDS = 0.5


class _ChildSetup(list[Callable[[], None]]):
    """Callbacks that run as multiprocessing unpickles this list in a new process, before it imports the script."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_in_child, (list(self),)


_child_setup = _ChildSetup()


def in_spawned_children(callback: Callable[[], None]) -> None:
    """Runs `callback` in every spawned descendant. It must be picklable."""
    if not _child_setup:
        describe = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: describe(name) | {"ddpjobs": _child_setup}
    _child_setup.append(callback)


def _run_in_child(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        with suppress_and_log(OSError):  # The rank has gone.
            callback()
        in_spawned_children(callback)


def share_with_children(heartbeat: Heartbeat, store: JobStore, *, has_monitor: bool) -> None:
    """Lets the rank and its children rendezvous at the script's own address, and counts their steps as progress."""
    _patch_groups(heartbeat if has_monitor else None, store)
    in_spawned_children(functools.partial(_join_rank, heartbeat.address if has_monitor else None, store))


def _join_rank(address: str | None, store: JobStore) -> None:
    heartbeat = Heartbeat(address) if address else None

    def patch(_torch: object) -> None:
        from ddpjobs.observe.torch.timers import watch_heartbeat_only

        _patch_groups(heartbeat, store)
        if heartbeat:
            watch_heartbeat_only(heartbeat)

    after_import("torch", patch)


def _patch_groups(heartbeat: Heartbeat | None, store: JobStore) -> None:
    from ddpjobs.observe.torch.patches import Patches

    patches, looking = Patches(), {store.rank_pid}

    def look_for_waits() -> None:
        if heartbeat and os.getpid() not in looking:
            looking.add(os.getpid())
            heartbeat.check_for_wait()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread must not get any.
            with suppress_and_log(RuntimeError):
                threading.Thread(target=_poll_for_waits, args=[heartbeat], name="ddpjobs-waits", daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    patches.choose_stores(store.connect)
    patches.before_a_group_is_made(look_for_waits)


def _poll_for_waits(heartbeat: Heartbeat) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        with suppress_and_log(Exception):
            heartbeat.check_for_wait()
