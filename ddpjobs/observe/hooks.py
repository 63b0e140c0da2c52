"""Every patch of torch. Each says why no public hook would do, and `Patches.undo` takes all away."""

import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import resource_tracker
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling, worker

from ddpjobs.observe.pulse import BEAT, STARTED, Pulse

STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}

_DISMISSAL = signal.SIGRTMIN + 6
"""By which torch and multiprocessing end a worker, in place of SIGTERM."""
_BLOCKED = {*STOP_SIGNALS, _DISMISSAL}
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "all_gather_single", "alltoall"),
    *("alltoall_base", "all_to_all_single", "barrier", "broadcast", "gather", "recv", "reduce", "reduce_scatter"),
    *("_reduce_scatter_base", "reduce_scatter_single", "scatter", "send"),
)
_torchs_worker_loop = worker._worker_loop

_Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()

    def undo(self) -> None:
        self._undo.close()

    def watch_progress(self, pulse: Pulse) -> None:
        """Sets the pulse after each forward pass, optimizer step, batch and collective."""
        shared, is_compiling = pulse.bytes, torch.compiler.is_compiling

        def beating(original: _Function, also: int = BEAT) -> _Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not is_compiling():
                    shared[BEAT] = shared[also] = 1
                return result

            return _uncompiled(call)

        def stepped(*_: object) -> None:
            if not is_compiling():
                shared[BEAT] = shared[STARTED] = 1

        # The global module hooks put every module on a slow path, and break torch.compile(fullgraph=True).
        self._wrap(torch.nn.Module, "__call__", functools.partial(beating, also=STARTED))
        # Loaders and collectives have no hooks. A blocking collective ends in Work.wait, or on NCCL in its own call.
        self._wrap(dataloader._BaseDataLoaderIter, "__next__", beating)
        self._wrap(dist.Work, "wait", beating)
        for name in _COLLECTIVES:
            if name in vars(dist.ProcessGroup):
                self._wrap(dist.ProcessGroup, name, beating)
        self._undo.callback(register_optimizer_step_post_hook(_uncompiled(stepped)).remove)

    def shield_workers(self) -> None:
        """Slurm signals a DataLoader's workers too. If one died of that, torch would raise before the save.

        A `worker_init_fn` would come too late, and would not reach the script's own DataLoaders.
        """

        def with_signals_blocked(original: _Function) -> _Function:
            def start(self: Any, loader: dataloader.DataLoader[Any]) -> None:
                context = loader.multiprocessing_context or multiprocessing
                if context.get_start_method() != "fork":
                    resource_tracker.ensure_running()  # Its start unblocks SIGTERM.
                before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)  # Workers are born with the mask.
                try:
                    original(self, loader)
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, before)
                for handle in (process._popen for process in self._workers):
                    handle.terminate = functools.partial(type(handle)._send_signal, weakref.proxy(handle), _DISMISSAL)

            return start

        self._wrap(dataloader._MultiProcessingDataLoaderIter, "__init__", with_signals_blocked)
        self._replace(worker, "_worker_loop", _shielded_worker_loop)

    def steady_persistent_loaders(self) -> None:
        """A DataLoader with persistent workers takes their seed from the global generator, in its first pass alone.

        A resumed process would do so in a later epoch, and all its random numbers would shift. So it gets a copy.
        """

        def from_a_copy(original: _Function) -> _Function:
            def start(self: object, loader: dataloader.DataLoader[Any]) -> None:
                if not loader.persistent_workers or loader.generator is not None:
                    original(self, loader)
                    return
                loader.generator = torch.Generator().set_state(torch.get_rng_state())
                try:
                    original(self, loader)
                finally:
                    loader.generator = None

            return start

        self._wrap(dataloader._BaseDataLoaderIter, "__init__", from_a_copy)

    def _wrap(self, owner: type, name: str, wrap: Callable[[_Function], _Function]) -> None:
        original = getattr(owner, name)
        self._replace(owner, name, functools.wraps(original)(wrap(original)))

    def _replace(self, owner: object, name: str, new: object) -> None:
        self._undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, new)


def _uncompiled(function: _Function) -> _Function:
    """Has torch.compile pass over the function's own frame. `torch.compiler.disable` takes seconds to import."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):  # Before torch 2.7.
        frames.skip_code(function.__code__)
    return function


def _shielded_worker_loop(*args: Any, **kwargs: Any) -> None:
    torchs_handlers = vars(signal_handling)["_set_worker_signal_handlers"]

    def set_handlers() -> None:
        """Unlike a mask or SIG_IGN, a handler is not passed on to a program that the worker starts."""
        torchs_handlers()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers
    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    threading.Thread(target=_await_dismissal, name="ddpjobs-dismissal", daemon=True).start()
    _torchs_worker_loop(*args, **kwargs)


def _await_dismissal() -> None:
    signal.sigwait({_DISMISSAL})
    os._exit(0)
