"""Shields DataLoader workers from stop signals, which Slurm sends to every process of a job.

If a worker died of such a signal, torch would raise before the checkpoint is saved. A `worker_init_fn` would come too
late, and would not reach the script's own DataLoaders.
"""

import functools
import multiprocessing
import os
import signal
import threading
import weakref
from multiprocessing import resource_tracker
from typing import Any

from ddpjobs.observe.torch.features import WORKER_SIGNALS
from ddpjobs.observe.torch.wrapping import Function, Patcher

STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}

_TERMINATE = signal.SIGRTMIN + 6
"""The signal by which torch and multiprocessing end a worker, in place of SIGTERM."""
_BLOCKED = {*STOP_SIGNALS, _TERMINATE}
_original_loops = [getattr(module, name) for module, name in WORKER_SIGNALS.find("_worker_loop")]


def shield_workers() -> Patcher:
    patcher = Patcher()
    patcher.wrap(WORKER_SIGNALS, "__init__", _with_signals_blocked)
    for module, name in WORKER_SIGNALS.find("_worker_loop"):
        patcher.replace(module, name, _shielded_worker_loop)  # Not a closure, since `spawn` pickles it.
    return patcher


def _with_signals_blocked(original: Function) -> Function:
    """It goes on after a fault too, because workers that ignore SIGTERM need the other signal to end."""

    def start(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        with WORKER_SIGNALS.guard():
            if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
                resource_tracker.ensure_running()  # Its start unblocks SIGTERM.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)  # Workers inherit the mask.
        try:
            original(self, loader, *args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        with WORKER_SIGNALS.guard():
            for handle in (process._popen for process in self._workers):
                handle.terminate = functools.partial(type(handle)._send_signal, weakref.proxy(handle), _TERMINATE)

    return start


def _shielded_worker_loop(*args: Any, **kwargs: Any) -> None:
    with WORKER_SIGNALS.guard():
        Patcher().after(WORKER_SIGNALS, "_set_worker_signal_handlers", _ignore_stop_signals)
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        threading.Thread(target=_exit_when_told, name="ddpjobs-terminate", daemon=True).start()
    _original_loops[0](*args, **kwargs)


def _ignore_stop_signals(*_: object) -> None:
    """Unlike a mask or SIG_IGN, a handler is not passed on to a program that the worker starts."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit_when_told() -> None:
    signal.sigwait({_TERMINATE})
    os._exit(0)
