"""Every patch of torch. Each says why no public hook would do, and `Patches.undo` takes all away."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import resource_tracker
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling, worker

from ddpjobs.observe.heartbeat import BEAT, STARTED, Heartbeat
from ddpjobs.observe.steps.events import DATA, FORWARD, OPTIMIZER, SAVE, SYNC, Note
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch.callbacks import TorchCallbacks
from ddpjobs.observe.torch.dynamo import never_traced, passed_over

STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}

_DISMISSAL = signal.SIGRTMIN + 6
"""By which torch and multiprocessing end a worker, in place of SIGTERM."""
_BLOCKED = {*STOP_SIGNALS, _DISMISSAL}
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "all_gather_single", "alltoall"),
    *("alltoall_base", "all_to_all_single", "barrier", "broadcast", "gather", "recv", "reduce", "reduce_scatter"),
    *("_reduce_scatter_base", "reduce_scatter_single", "scatter", "send", "monitored_barrier"),
)
_SAVERS = {
    "torch.serialization": "save",
    "torch.distributed.checkpoint.state_dict_saver": "_save_state_dict",
    "safetensors.torch": "serialize_file",
    "lightning.fabric.plugins.io.torch_io": "_atomic_save",
    "lightning_fabric.plugins.io.torch_io": "_atomic_save",
}
"""By module. Those of other packages are names that a script has not bound by the time that they are patched."""
_torchs_worker_loop = worker._worker_loop

_Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()

    def undo(self) -> None:
        self._undo.close()

    def watch_progress(self, heartbeat: Heartbeat, callbacks: TorchCallbacks) -> None:
        """Sets the heartbeat after each forward pass, optimizer step, batch and collective, and marks their phases."""
        shared, reads, timeline = heartbeat.bytes, heartbeat.reads, callbacks.timeline

        def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            """It does the work of torch's own `__call__` too, so that a submodule pays for no further frame."""
            call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
            if is_dynamo_compiling():
                return call(*args, **kwargs)
            if timeline.phase > OPTIMIZER or get_ident() != timeline.thread:
                result = call(*args, **kwargs)
            else:
                before = callbacks.call(self, args, kwargs)
                try:
                    result = call(*args, **kwargs)
                finally:
                    timeline.enter(before, None if is_grad_enabled() else ("watched",))
            shared[BEAT] = shared[STARTED] = reads[0] = 1
            return result

        def fetching(original: _Function) -> _Function:
            def fetch(self: Any) -> Any:
                if is_dynamo_compiling():
                    return original(self)
                if callbacks.is_fetching or get_ident() != timeline.thread:
                    batch = original(self)
                else:
                    before = callbacks.ask(self)
                    try:
                        batch = original(self)
                    except BaseException as error:
                        callbacks.got_none(self, error, before)
                        raise
                    callbacks.got(self, batch, before)
                shared[BEAT] = 1
                return batch

            return passed_over(fetch)

        def waiting(original: _Function) -> _Function:
            def wait(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                before = timeline.enter(SYNC) if callbacks.is_training_thread() else None
                try:
                    result = original(*args, **kwargs)
                finally:
                    if before is not None:
                        timeline.enter(before)
                shared[BEAT] = 1
                return result

            return passed_over(wait)

        @never_traced
        def before_step(optimizer: Any, *_: object) -> None:
            if get_ident() == timeline.thread or callbacks.is_training_thread():
                callbacks.begin_update(optimizer, 1)

        @never_traced
        def after_step(optimizer: Any, *_: object) -> None:
            callbacks.end_update(optimizer)
            shared[BEAT] = shared[STARTED] = 1

        # The global module hooks put every module on a slow path, and break torch.compile(fullgraph=True).
        self._wrap(torch.nn.Module, "__call__", lambda _: passed_over(call_module))
        # Loaders and collectives have no hooks. A blocking collective ends in Work.wait, or on NCCL in its own call.
        self._wrap(dataloader._BaseDataLoaderIter, "__next__", fetching)
        self._wrap(dist.Work, "wait", waiting)
        self._wrap(dist, "_broadcast_coalesced", waiting)  # DDP's, of buffers.
        for name in _COLLECTIVES:
            if name in vars(dist.ProcessGroup):
                self._wrap(dist.ProcessGroup, name, waiting)
        self._undo.callback(register_optimizer_step_pre_hook(before_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(after_step).remove)

    def watch_steps(self, callbacks: TorchCallbacks) -> None:
        """The rest of what tells steps and phases apart. torch has a hook for none of it."""
        timeline = callbacks.timeline

        def propagating(original: _Function) -> _Function:
            def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
                if is_compiling() or timeline.phase == FORWARD or not callbacks.is_training_thread():
                    return original(outputs, *args, **kwargs)
                accumulates = kwargs.get("accumulate_grad", False)
                before, handle = callbacks.begin_backward(outputs, accumulates, len(args) < 2 or args[1])
                try:
                    return original(outputs, *args, **kwargs)
                finally:
                    callbacks.end_backward(before, handle, accumulates)

            return passed_over(run_backward)

        def arming(original: _Function) -> _Function:
            def pre_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or get_ident() != timeline.thread or not callbacks.arm(self):
                    return original(self, *args, **kwargs)
                before = timeline.enter(SYNC)
                try:
                    return original(self, *args, **kwargs)
                finally:
                    timeline.enter(before)

            return passed_over(pre_forward)

        def scaling(original: _Function) -> _Function:
            """A step that a GradScaler skips calls no hook."""

            def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                if is_compiling() or get_ident() != timeline.thread:
                    return original(self, optimizer, *args, **kwargs)
                callbacks.begin_update(optimizer, 0)
                try:
                    return original(self, optimizer, *args, **kwargs)
                finally:
                    callbacks.end_update(optimizer)

            return passed_over(step)

        def drawing(original: _Function) -> _Function:
            def next_index(self: Any) -> Any:
                callbacks.drew(self, indices := original(self))
                return indices

            return passed_over(next_index)

        def resetting(original: _Function) -> _Function:
            def reset(self: Any, *args: Any, **kwargs: Any) -> None:
                callbacks.forget_drawn(self)
                original(self, *args, **kwargs)

            return passed_over(reset)

        self._wrap(torch.autograd, "_engine_run_backward", propagating)
        self._wrap(DistributedDataParallel, "_pre_forward", arming)
        self._wrap(torch.amp.grad_scaler.GradScaler, "step", scaling)
        self._wrap(dataloader._BaseDataLoaderIter, "_next_index", drawing)
        self._wrap(dataloader._BaseDataLoaderIter, "_reset", resetting)
        self._wrap(dataloader.DataLoader, "__iter__", _in_phase(timeline, DATA, ("ask", None)))
        self._wrap(Join, "__exit__", _in_phase(timeline, SYNC, ("join",)))
        self._after(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", timeline, lambda _: callbacks.shadowed())
        self._after(DistributedDataParallel, "__init__", timeline, callbacks.made_ddp)
        self._after(torch.optim.Optimizer, "__init__", timeline, callbacks.made_optimizer)

    def watch_saves(self, callbacks: TorchCallbacks) -> None:
        timeline, waiting = callbacks.timeline, dict(_SAVERS)

        def saving(original: _Function) -> _Function:
            def save(*args: Any, **kwargs: Any) -> Any:
                is_pickling = kwargs.get("_use_new_zipfile_serialization") is False  # A tensor, on its way to a rank.
                if is_compiling() or is_pickling or get_ident() != timeline.thread or timeline.phase == SAVE:
                    return original(*args, **kwargs)
                before = timeline.enter(SAVE)
                try:
                    return original(*args, **kwargs)
                finally:
                    callbacks.saved([*args[1:], *kwargs.values()], before)

            return passed_over(save)

        def patch_what_is_imported() -> None:
            for name in waiting.keys() & sys.modules.keys():
                if hasattr(sys.modules[name], waiting[name]):
                    self._wrap(sys.modules[name], waiting.pop(name), saving)

        patch_what_is_imported()
        self._replace(torch, "save", torch.serialization.save)
        callbacks.now_and_then.append(patch_what_is_imported)

    def after_ddp_is_made(self, work: Callable[[DistributedDataParallel], None]) -> None:
        self._after(DistributedDataParallel, "__init__", None, work)

    def around_join(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """For each `Join` over all ranks. `after` is called only where they all come to its end."""

        def is_ours(join: Any) -> bool:
            return bool(join._enable and dist.get_world_size(join._process_group) == dist.get_world_size())

        def leaving(original: _Function) -> _Function:
            def leave(self: Any, kind: object, *args: Any) -> None:
                original(self, kind, *args)
                if kind is None and is_ours(self):
                    after()

            return leave

        self._after(Join, "__enter__", None, lambda join: before() if is_ours(join) else None)
        self._wrap(Join, "__exit__", leaving)

    def before_a_group_is_made(self, work: Callable[[], None]) -> None:
        def preparing(original: _Function) -> _Function:
            def make(*args: Any, **kwargs: Any) -> Any:
                work()
                return original(*args, **kwargs)

            return make

        self._wrap(dist.distributed_c10d, "_new_process_group_helper", preparing)

    def choose_stores(self, connect: _Function) -> None:
        """`connect` gets torch's function that makes the store of an env:// or tcp:// rendezvous, and its arguments."""

        def choosing(original: _Function) -> _Function:
            def create(hostname: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any) -> Any:
                return connect(functools.partial(original, **kwargs), hostname, port, rank, world_size, *args)

            return create

        self._wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", choosing)

    def before_files_are_used(self, saving: _Function, loading: _Function) -> None:
        """They get the file of torch.save with its object, and that of torch.load. torch may open it in C."""

        def announcing_save(original: _Function) -> _Function:
            def save(obj: object, f: object, *args: Any, **kwargs: Any) -> Any:
                if not is_compiling():
                    saving(f, obj)
                return original(obj, f, *args, **kwargs)

            return passed_over(save)

        def announcing_load(original: _Function) -> _Function:
            def open_file(name_or_buffer: object, mode: str) -> Any:
                if "r" in mode:
                    loading(name_or_buffer)
                return original(name_or_buffer, mode)

            return open_file

        self._wrap(torch.serialization, "save", announcing_save)
        self._replace(torch, "save", torch.serialization.save)
        self._wrap(torch.serialization, "_open_file_like", announcing_load)

    def before_backward(self, work: Callable[[], None]) -> None:
        self._wrap(torch.autograd, "_engine_run_backward", _preceded_by(work))

    def around_updates(self, after_step: Callable[[Any], None], before_zeroing: Callable[[], None]) -> None:
        hook = never_traced(lambda optimizer, *_: after_step(optimizer))
        self._undo.callback(register_optimizer_step_post_hook(hook).remove)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            self._wrap(owner, "zero_grad", _preceded_by(before_zeroing))

    def when_weights_are_read(self, work: Callable[[], None]) -> None:
        """By `state_dict`, a copy or a pickle."""
        self._wrap(torch.nn.Module, "_save_to_state_dict", _preceded_by(work))
        for name in ("__deepcopy__", "__reduce_ex__"):
            self._wrap(torch.nn.Parameter, name, _preceded_by(work))

    def open_passes(self, open_pass: _Function) -> None:
        """It stands for `iter(loader)`, and gets the loader and torch's own function."""

        def opening(original: _Function) -> _Function:
            return passed_over(lambda loader: open_pass(loader, original))

        self._wrap(dataloader.DataLoader, "__iter__", opening)

    def start_default_group(self, start: _Function) -> None:
        """It stands for `init_process_group`, and gets torch's own function and its arguments."""
        self._wrap(
            dist, "init_process_group", lambda original: lambda *args, **kwargs: start(original, *args, **kwargs)
        )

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

    def _after(self, owner: type, name: str, timeline: Timeline | None, work: Callable[[Any], None]) -> None:
        """`work` gets the object after each call of its method. With a timeline, only that one's thread counts."""

        def followed(original: _Function) -> _Function:
            def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = original(self, *args, **kwargs)
                if not is_compiling() and (timeline is None or get_ident() == timeline.thread):
                    work(self)
                return result

            return passed_over(call)

        self._wrap(owner, name, followed)

    def _wrap(self, owner: object, name: str, wrap: Callable[[_Function], _Function]) -> None:
        """What another release of torch lacks is not watched."""
        if original := getattr(owner, name, None):
            wrapper = functools.wraps(original)(wrap(original))
            if isinstance(owner, type):  # Pickle must find it by this name, or it would try to take it apart.
                wrapper.__qualname__ = f"{owner.__qualname__}.{name}"
            self._replace(owner, name, wrapper)

    def _replace(self, owner: object, name: str, new: object) -> None:
        self._undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, new)


def _preceded_by(work: Callable[[], None]) -> Callable[[_Function], _Function]:
    def wrap(original: _Function) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                work()
            return original(*args, **kwargs)

        return passed_over(call)

    return wrap


def _in_phase(timeline: Timeline, phase: int, note: Note) -> Callable[[_Function], _Function]:
    def wrap(original: _Function) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or get_ident() != timeline.thread:
                return original(*args, **kwargs)
            before = timeline.enter(phase, note)
            try:
                return original(*args, **kwargs)
            finally:
                timeline.enter(before)

        return passed_over(call)

    return wrap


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
