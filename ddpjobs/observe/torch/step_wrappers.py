"""The wrappers that run in every step. They catch their own faults, and leave all that is rare to `TorchCallbacks`.

A step's own work has pushed this code out of the CPU's caches, so each further call costs about a microsecond. That is
why they are written out. A Python function that they call must be one that is never compiled.
"""

from threading import get_ident
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from ddpjobs.observe.dynamo import never_compiled, never_traced
from ddpjobs.observe.heartbeat import BEAT, STARTED, Heartbeat
from ddpjobs.observe.steps.checksums import FIRST_SAMPLES
from ddpjobs.observe.steps.events import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, SYNC, TRAINING
from ddpjobs.observe.torch.callbacks import MANUAL_UPDATE, TorchCallbacks
from ddpjobs.observe.torch.features import (
    BACKWARD_TIMING,
    DATA_TIMING,
    DDP_TIMING,
    FORWARD_TIMING,
    OPTIMIZER_TIMING,
    SAMPLE_CHECKSUMS,
)
from ddpjobs.observe.torch.wrapping import Function

_TRAINING_CALL = "call", TRAINING, None
_EXCHANGES_TO_SETTLE = 4


def keeping_indices(original: Function) -> Function:
    """A DataLoader chooses the samples of a batch long before the batch arrives."""

    def draw(self: Any) -> Any:
        indices = original(self)
        is_watched = not is_dynamo_compiling() and SAMPLE_CHECKSUMS.is_on
        if is_watched and (drawn := getattr(self, "_ddpjobs_drawn", None)) is not None:
            drawn.append(indices)
        return indices

    return draw


def timed_fetch(calls: TorchCallbacks, heartbeat: Heartbeat, original: Function) -> Function:
    """The iterator gets attributes. `vars` would make Python's access to all its others slower."""
    shared, timeline, count_samples = heartbeat.bytes, calls.timeline, calls.count_samples

    def fetch(self: Any) -> Any:
        if is_dynamo_compiling():
            return original(self)
        if calls.is_fetching or get_ident() != timeline.thread or not DATA_TIMING.is_on:
            batch = original(self)
            shared[BEAT] = 1
            return batch
        before = timeline.phase
        try:
            source: Any = (self._num_yielded and getattr(self, "_ddpjobs_epoch", None)) or calls.begin_epoch(self)
            calls.is_fetching = True
            timeline.enter(DATA, ("ask", source))
        except Exception as error:
            calls.recover(DATA_TIMING, error, before)
            source = None
        if source is None:
            return original(self)
        try:
            batch = original(self)
        except BaseException as raised:
            try:
                calls.fetch_raised(self, raised, before)
            except Exception as error:
                calls.recover(DATA_TIMING, error, before)
            raise
        try:
            calls.is_fetching = False
            own = drawn.popleft() if (drawn := self._ddpjobs_drawn) else None
            if isinstance(own, list) and own and type(own[0]) is int:
                samples = len(indices := own.copy())  # A sampler may fill the same list again.
            else:
                samples, indices = -1, None
            try:
                if samples <= 1:  # One index may stand for a batch that was made beforehand.
                    samples = count_samples(batch) or samples
                if source.is_starting or (source.is_early and indices and min(indices) < FIRST_SAMPLES):
                    source.take_contents(batch, samples, indices)
            except Exception as error:
                SAMPLE_CHECKSUMS.fail(error)
            calls.counts_inputs = calls.has_no_batch = samples < 0
            timeline.enter(before, ("got", source, samples), indices)
        except Exception as error:
            calls.recover(DATA_TIMING, error, before)
        shared[BEAT] = 1
        return batch

    return fetch


def timed_module_call(calls: TorchCallbacks, heartbeat: Heartbeat) -> Function:
    """The global module hooks would put every module on a slow path, and break torch.compile(fullgraph=True)."""
    shared, reads, timeline = heartbeat.bytes, heartbeat.reads, calls.timeline

    def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Also does the work of torch's own `__call__`, so that a submodule pays for no further frame."""
        call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
        if is_dynamo_compiling():
            return call(*args, **kwargs)
        if (before := timeline.phase) > OPTIMIZER or get_ident() != timeline.thread or not FORWARD_TIMING.is_on:
            result = call(*args, **kwargs)
        else:
            try:
                trains = is_grad_enabled() and self._modules and self.training  # A frozen script has neither.
                if trains and not (calls.counts_inputs or timeline.gpu):
                    timeline.enter(FORWARD, _TRAINING_CALL)
                else:
                    calls.begin_forward(self, args, kwargs)
            except Exception as error:
                calls.recover(FORWARD_TIMING, error, before)
            try:
                result = call(*args, **kwargs)
            finally:
                try:
                    timeline.enter(before, None if is_grad_enabled() else ("inferred",))
                except Exception as error:
                    calls.recover(FORWARD_TIMING, error, before)
        shared[BEAT] = shared[STARTED] = reads[0] = 1
        return result

    return call_module


def counted_ddp_forward(calls: TorchCallbacks, original: Function) -> Function:
    """In its first forward passes, DDP may wait for the other ranks to agree on its buckets."""
    timeline = calls.timeline

    def pre_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or get_ident() != timeline.thread or not (DDP_TIMING.is_on and is_grad_enabled()):
            return original(self, *args, **kwargs)
        before = timeline.phase
        try:
            if self.require_backward_grad_sync:
                calls.armed[id(self)] = calls.gradient_bytes.get(id(self), 0)
            if calls.exchanges < _EXCHANGES_TO_SETTLE and not self._has_rebuilt_buckets:
                timeline.enter(SYNC)
        except Exception as error:
            calls.recover(DDP_TIMING, error, before)
        try:
            return original(self, *args, **kwargs)
        finally:
            try:
                if timeline.phase != before:
                    timeline.enter(before)
            except Exception as error:
                calls.recover(DDP_TIMING, error, before)

    return pre_forward


def timed_backward(calls: TorchCallbacks, original: Function) -> Function:
    """DDP queues its wait for the end of the pass. A callback that is queued earlier tells where computing ends."""
    timeline, armed, queue = calls.timeline, calls.armed, torch.autograd.Variable._execution_engine.queue_callback

    @never_compiled
    def computed() -> None:
        try:
            if calls.backward_depth:
                timeline.enter(SYNC)
        except Exception as error:
            BACKWARD_TIMING.fail(error)

    @never_compiled
    def queue_computed(_: object) -> None:
        try:
            queue(computed)
        except Exception as error:
            BACKWARD_TIMING.fail(error)

    hooks: dict[int, Any] = {0: queue_computed}

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (before := timeline.phase) == FORWARD or not BACKWARD_TIMING.is_on:
            return original(*args, **kwargs)
        if get_ident() != timeline.thread and not calls.is_training_thread():
            return original(*args, **kwargs)
        depth, note, handle, loss = calls.backward_depth, None, None, None
        try:
            first = roots[0] if (roots := args[0]) else None
            if (is_cuda := getattr(first, "is_cuda", False)) or timeline.gpu:
                calls.follow_gpu(first)
            if kwargs["accumulate_grad"]:
                node = getattr(first, "grad_fn", None)
                if armed and node is not None:
                    keeps_graph = len(args) < 3 or args[2]
                    if keeps_graph or type(first) is not Tensor or first._backward_hooks is not None:
                        handle = node.register_prehook(queue_computed)
                    else:  # The same as `register_hook` does, without the handle, which costs more than all the rest.
                        first._backward_hooks = hooks
                        node._register_hook_dict(first)
                        first._backward_hooks = None
                if not depth:
                    note = "backward", len(armed), sum(armed.values())
                    loss = calls.loss.read(first, node, is_cuda) if len(roots) == 1 else None
            calls.backward_depth = depth + 1
            timeline.enter(BACKWARD, note, loss)
        except Exception as error:
            calls.recover(BACKWARD_TIMING, error, before)
        try:
            return original(*args, **kwargs)
        finally:
            try:
                calls.backward_depth = depth
                is_sharded = not (calls.gradient_bytes or depth) and calls.shard_traffic.so_far
                timeline.enter(before, calls.shard_traffic.end_pass() if is_sharded else None)
                if handle:
                    handle.remove()
                if note:
                    exchanges = len(armed) if calls.gradient_bytes else 1
                    calls.exchanges += exchanges
                    armed.clear()
                    calls.counts_inputs = calls.has_no_batch
                    if calls.backward_updates and exchanges:
                        calls.updated(MANUAL_UPDATE, before)
            except Exception as error:
                calls.recover(BACKWARD_TIMING, error, before)

    return run_backward


def optimizer_hooks(calls: TorchCallbacks, heartbeat: Heartbeat) -> tuple[Function, Function]:
    shared, timeline = heartbeat.bytes, calls.timeline

    @never_traced
    def before_step(optimizer: Any, _args: object, _kwargs: object) -> None:
        try:
            if OPTIMIZER_TIMING.is_on and (get_ident() == timeline.thread or calls.is_training_thread()):
                calls.begin_update(optimizer, 1)
        except Exception as error:
            calls.recover(OPTIMIZER_TIMING, error, OTHER)

    @never_traced
    def after_step(optimizer: Any, _args: object, _kwargs: object) -> None:
        try:
            calls.end_update(optimizer)
        except Exception as error:
            calls.recover(OPTIMIZER_TIMING, error, OTHER)
        shared[BEAT] = shared[STARTED] = 1

    return before_step, after_step
