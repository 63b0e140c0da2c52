"""A rank's child processes, as of `mp.spawn`. A forked one has the rank's patches, and a spawned one gets them."""

import functools
import multiprocessing.spawn
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ddpjobs.observe.heartbeat import Pulse
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.rank.script.import_hooks import after_import

_LOOK_SECONDS = 0.5


class _Inheritance(list[Callable[[], None]]):
    """multiprocessing unpickles it in a new process, before that imports the script."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self),)


_inheritance = _Inheritance()


def in_spawned_children(work: Callable[[], None]) -> None:
    """`work` must pickle. Their children get it too."""
    if not _inheritance:
        describe = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: describe(name) | {"ddpjobs": _inheritance}
    _inheritance.append(work)


def _arrive(works: list[Callable[[], None]]) -> None:
    for work in works:
        with suppress(OSError):  # The rank has gone.
            work()
        in_spawned_children(work)


def share_with_children(pulse: Pulse, store: JobStore, *, has_keeper: bool) -> None:
    """Lets the rank and its children meet at an address of the script's own, and counts their steps as progress."""
    _patch_groups(pulse if has_keeper else None, store)
    in_spawned_children(functools.partial(_join_rank, pulse.address if has_keeper else None, store))


def _join_rank(address: str | None, store: JobStore) -> None:
    pulse = Pulse(address) if address else None

    def patch(_torch: object) -> None:
        _patch_groups(pulse, store)
        if pulse:
            _beat_at_progress(pulse)

    after_import("torch", patch)


def _patch_groups(pulse: Pulse | None, store: JobStore) -> None:
    from ddpjobs.observe.torch.patches import Patches

    patches, looking = Patches(), {store.rank_pid}

    def look_for_waits() -> None:
        if pulse and os.getpid() not in looking:
            looking.add(os.getpid())
            pulse.look_for_wait()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread must take none.
            with suppress(RuntimeError):
                threading.Thread(target=_look, args=[pulse], name="ddpjobs-waits", daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    patches.choose_stores(store.connect)
    patches.before_a_group_is_made(look_for_waits)


def _look(pulse: Pulse) -> None:
    while True:
        time.sleep(_LOOK_SECONDS)
        with suppress(Exception):
            pulse.look_for_wait()


def _beat_at_progress(pulse: Pulse) -> None:
    from ddpjobs.observe.steps.step_rows import Steps
    from ddpjobs.observe.steps.timeline import Timeline
    from ddpjobs.observe.torch.callbacks import Signs
    from ddpjobs.observe.torch.patches import Patches

    unwatched = Timeline(Steps(lambda *_: None, 0, has_phases=False), watching=False)
    Patches().watch_progress(pulse, Signs(unwatched, lambda _: None, lambda *_: None))
