"""What each call of torch means for the timeline. The wrappers in `timers` call these methods, and catch their faults.

The methods that run in every step do as little as they can.
"""

import itertools
import math
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.optim import Optimizer

from ddpjobs.observe.dynamo import methods_never_compiled, never_compiled
from ddpjobs.observe.steps import checksums, events
from ddpjobs.observe.steps.checksums import FIRST_SAMPLES, EpochChecksum
from ddpjobs.observe.steps.events import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, SAVE, SYNC, TRAINING
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.backward_loss import BackwardLoss
from ddpjobs.observe.torch.ddp_info import DdpInfo
from ddpjobs.observe.torch.host_syncs import HostSyncs
from ddpjobs.observe.torch.local_gradients import LocalGradients
from ddpjobs.observe.torch.sharding import ShardTraffic
from ddpjobs.util.log import log, suppress_and_log

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_CALLS = [("call", kind, None) for kind in range(4)]
_MAX_PREFETCHED = 4096
_EXCHANGES_TO_SETTLE = 4
_MAX_WITHOUT_A_STEP = 64
_MANUAL_UPDATE = 0
"""The key of an update by a script that has no optimizer, or whose optimizers step inside the backward pass."""


@methods_never_compiled
class TorchCallbacks:
    def __init__(self, timeline: Timeline, count_samples: Callable[[object], int | None]) -> None:
        self.timeline = timeline
        self.is_fetching = False
        """A DataLoader inside a dataset is part of the outer DataLoader's work."""
        self.shard_traffic = ShardTraffic(timeline)
        self.loss = BackwardLoss()
        self._count_samples = count_samples
        self._backward_depth = 0
        self._periodic: list[Callable[[], None]] = []
        self._host_syncs = HostSyncs()
        self._ddp_info = DdpInfo()
        self._gradients = LocalGradients()
        self._loss_hooks: dict[int, Any] = {0: self._queue_computed}
        self._epoch_numbers = itertools.count()
        self._counts_inputs = self._has_no_batch = self._backward_updates = True
        self._has_updated = False
        self._armed: dict[int, int] = {}
        """The gradient bytes of each DDP model that will exchange in the next backward pass."""
        self._gradient_bytes: dict[int, int] = {}
        self._is_trained: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepping: int | None = None
        self._exchanges = 0
        """Includes those that the rank has shadowed under `Join`, so that all ranks count alike."""
        self._checksums_due: dict[int, int] = {}
        self._checked: dict[int, tuple[float, int]] = {}
        """For each optimizer, the time and the exchanges of its last checksum."""
        self._kept_weights: tuple[list[torch.Tensor], int] = [], 0
        """For the final check for NaN, with the number of their optimizer."""

    def run_periodically(self, work: Callable[[], None]) -> None:
        """On the training thread: when an optimizer is made, and with each checksum of the weights."""
        self._periodic.append(work)

    def recover(self, feature: features.Feature, error: Exception, phase: int) -> None:
        """Turns a feature off after a fault, and clears what it left half done, so that the others stay right."""
        feature.fail(error)
        if feature is features.BACKWARD_TIMING:
            self._backward_depth = 0
        elif feature is features.OPTIMIZER_TIMING:
            self._stepping = None
        elif feature is features.DDP_TIMING:
            self._gradient_bytes.clear()
        if get_ident() == self.timeline.thread:
            self.timeline.phase = phase
            with suppress_and_log(Exception):
                self.timeline.enter(phase)

    def is_training_thread(self) -> bool:
        """On a GPU, an autograd thread does the work of the backward pass while the script's own thread waits."""
        if get_ident() == self.timeline.thread:
            return True
        return bool(self._backward_depth and self.timeline.thread) and torch._C._current_graph_task_id() != -1

    def begin_loader(self, *_: object) -> int | None:
        return self.timeline.enter(DATA, ("ask", None)) if get_ident() == self.timeline.thread else None

    def forget_indices(self, iterator: Any, *args: object, **kwargs: object) -> None:
        iterator._ddpjobs_drawn = deque(maxlen=_MAX_PREFETCHED)

    def begin_fetch(self, iterator: Any) -> None:
        """The iterator gets attributes. `vars` would make Python's access to all its others slower."""
        source = getattr(iterator, "_ddpjobs_epoch", None)
        if source is None or not iterator._num_yielded:
            source = self._begin_epoch(iterator, source)
        self.is_fetching = True
        self.timeline.enter(DATA, ("ask", source))

    def _begin_epoch(self, iterator: Any, last: EpochChecksum | None) -> EpochChecksum:
        if last:
            last.has_ended = True
        if not hasattr(iterator, "_ddpjobs_drawn"):
            iterator._ddpjobs_drawn = deque(maxlen=_MAX_PREFETCHED)
        length = -1
        with suppress_and_log(Exception):  # The length of a stream may be costly, and is no count of indices.
            length = -1 if iterator._dataset_kind else len(iterator._dataset)
        iterator._ddpjobs_epoch = source = EpochChecksum(next(self._epoch_numbers), iterator, length)
        return source

    def end_fetch(self, iterator: Any, batch: object, before: int) -> None:
        self.is_fetching = False
        source, drawn, samples = iterator._ddpjobs_epoch, iterator._ddpjobs_drawn, -1
        indices = drawn.popleft() if drawn else None
        if isinstance(indices, list) and indices and type(indices[0]) is int and source.is_in_order:
            indices, samples = indices.copy(), len(indices)  # A sampler may fill the same list again.
        else:
            indices = None
        try:
            if samples <= 1:  # One index may stand for a batch that was made beforehand.
                samples = self._count_samples(batch) or samples
            if source.is_starting or (source.is_early and indices and min(indices) < FIRST_SAMPLES):
                source.take_contents(batch, samples, indices)
        except Exception as error:
            features.SAMPLE_CHECKSUMS.fail(error)
        self._counts_inputs = self._has_no_batch = samples < 0
        self.timeline.enter(before, ("got", source, samples), indices)

    def fetch_raised(self, iterator: Any, error: BaseException, before: int) -> None:
        self.is_fetching = False
        if ran_out := isinstance(error, StopIteration):
            source = iterator._ddpjobs_epoch
            source.has_ended = source.start.ran_out = self._counts_inputs = self._has_no_batch = True
        elif drawn := iterator._ddpjobs_drawn:
            drawn.popleft()
        self.timeline.enter(before, ("ran_out",) if ran_out else None)

    def begin_forward(self, module: Any, args: _Args, kwargs: _Kwargs) -> None:
        own, samples = vars(module), None
        if not (own.get("_modules") or own.get("_parameters")):
            kind = events.NO_WEIGHTS
        elif is_grad_enabled():
            kind = TRAINING if module.training else events.INFERENCE
            if self.timeline.gpu and kind == TRAINING:
                self.timeline.gpu.follow_current_stream()
            if self._counts_inputs:
                samples, self._counts_inputs = self._count_inputs(args, kwargs), False
        else:
            kind = events.EVALUATION if self._is_being_evaluated(module) else events.INFERENCE
            if kind == events.EVALUATION:  # Its batch may have been the only one from a DataLoader.
                self._counts_inputs = self._has_no_batch = True
        self.timeline.enter(FORWARD, _CALLS[kind] if samples is None else ("call", kind, samples))

    def _count_inputs(self, args: _Args, kwargs: _Kwargs) -> int | None:
        try:
            is_traced = torch.compiler.is_compiling() or torch._C._get_tracing_state()
            return None if is_traced else self._count_samples((args, kwargs))
        except Exception:
            return None

    def _is_being_evaluated(self, module: Any) -> bool:
        """Scripts call `eval` on a wrapper such as DDP, or on what it wraps."""
        try:
            inner = module._modules.get("module") or module._modules.get("_orig_mod") or module
            if module.training and inner.training:
                return False
            if module not in self._is_trained:
                trained = {id(w) for one in self._optimizers for group in one.param_groups for w in group["params"]}
                self._is_trained[module] = any(id(weight) in trained for weight in module.parameters())
            return self._is_trained[module]
        except Exception:
            return False

    def begin_ddp_forward(self, args: _Args, _: _Kwargs) -> int | None:
        """In its first forward passes, DDP may wait for the other ranks to agree on its buckets."""
        if get_ident() != self.timeline.thread or not is_grad_enabled():
            return None
        if (model := args[0]).require_backward_grad_sync:
            self._armed[id(model)] = self._gradient_bytes.get(id(model), 0)
        may_wait = self._exchanges < _EXCHANGES_TO_SETTLE and not model._has_rebuilt_buckets
        return self.timeline.enter(SYNC) if may_wait else None

    def begin_backward(self, args: _Args, kwargs: _Kwargs) -> tuple[int, int, Any, bool] | None:
        """DDP queues its wait for the end of the pass. A callback that is queued earlier tells where computing ends."""
        timeline, depth, note, handle, loss = self.timeline, self._backward_depth, None, None, None
        if timeline.phase == FORWARD or not (get_ident() == timeline.thread or self.is_training_thread()):
            return None
        first: Any = args[0][0] if args[0] else None
        if timeline.gpu is None and getattr(first, "is_cuda", False):
            timeline.use_gpu(first.device)
        if timeline.gpu and not depth:
            timeline.gpu.follow_current_stream()
        if accumulates := kwargs["accumulate_grad"]:
            node = getattr(first, "grad_fn", None)
            if self._armed and node is not None:
                keeps_graph = len(args) < 3 or args[2]
                if keeps_graph or type(first) is not Tensor or first._backward_hooks is not None:
                    handle = node.register_prehook(self._queue_computed)
                else:  # The same as `register_hook` does, without the handle, which costs more than all the rest.
                    first._backward_hooks = self._loss_hooks
                    node._register_hook_dict(first)
                    first._backward_hooks = None
            if not depth:
                note, loss = ("backward", len(self._armed), sum(self._armed.values())), self.loss.read(args[0], node)
        self._backward_depth = depth + 1
        return timeline.enter(BACKWARD, note, loss), depth, handle, accumulates

    @never_compiled
    def _queue_computed(self, _: object) -> None:
        try:
            torch.autograd.Variable._execution_engine.queue_callback(self._computed)
        except Exception as error:
            features.BACKWARD_TIMING.fail(error)

    @never_compiled
    def _computed(self) -> None:
        try:
            if self._backward_depth:
                self.timeline.enter(SYNC)
        except Exception as error:
            features.BACKWARD_TIMING.fail(error)

    def end_backward(self, begun: tuple[int, int, Any, bool]) -> None:
        before, self._backward_depth, handle, accumulates = begun
        is_sharded = self.shard_traffic.so_far and not (self._backward_depth or self._gradient_bytes)
        self.timeline.enter(before, self.shard_traffic.end_pass() if is_sharded else None)
        if handle:
            handle.remove()
        if accumulates and not self._backward_depth:
            exchanges = len(self._armed) if self._gradient_bytes else 1
            self._exchanges += exchanges
            self._armed.clear()
            self._counts_inputs = self._has_no_batch
            if self._backward_updates and exchanges:
                self._updated(_MANUAL_UPDATE, before)

    def begin_scaled_update(self, args: _Args, kwargs: _Kwargs) -> object:
        if get_ident() != self.timeline.thread:
            return None
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        self.begin_update(optimizer, 0)
        return optimizer

    def begin_update(self, optimizer: object, own_frames: int) -> None:
        """One optimizer may step inside another, or inside a GradScaler's step. The outermost counts.

        No hook reports a step that raised, but the stack shows it. `own_frames` are this step's, in torch's files.
        """
        if self._backward_depth:
            self._backward_updates = True
        elif self._stepping is None or not _has_stepping_frames(own_frames + 1):
            self._stepping, self._backward_updates = id(optimizer), False
            self.timeline.enter(OPTIMIZER, ("optimize",))

    def end_update(self, optimizer: Any) -> None:
        if self._stepping == id(optimizer):
            self._stepping, key = None, id(optimizer)
            self._gradients.kept.append(None)
            if self._exchanges >= self._checksums_due.get(key, 0):
                self._check_weights(optimizer, key)
            self._updated(key, OTHER)

    def _updated(self, key: int, phase: int) -> None:
        timeline = self.timeline
        self._counts_inputs = self._has_no_batch = self._has_updated = True
        if timeline.gpu and not self._host_syncs.is_over:
            with features.HOST_SYNC_COUNTS.guard():
                if rows := self._host_syncs.after_update(key):
                    timeline.note("attach", rows)
        timeline.enter(phase, ("update", key))

    def _check_weights(self, optimizer: Optimizer, key: int) -> None:
        is_first = key not in self._checksums_due
        then, exchanges = self._checked.get(key, (-math.inf, 0))
        self._checked[key] = (now := time.monotonic()), self._exchanges
        step_seconds = (now - then) / max(self._exchanges - exchanges, 1)
        self._checksums_due[key] = checksums.next_due(self._exchanges, step_seconds)
        self._track_optimizer(optimizer)
        with features.WEIGHT_CHECKSUMS.guard():
            self._use_gpu_of(next((group["params"] for group in optimizer.param_groups), []))
            is_capturing = self.timeline.gpu and torch.cuda.is_current_stream_capturing()
            due = checksums.next_due(self._exchanges)  # It is the same on all ranks.
            offset = hash((due, due))  # A multiple of 256 would always choose the same tensors.
            source = list(self._checksums_due).index(key)
            is_possible = features.WEIGHT_CHECKSUMS.is_on and not is_capturing
            if is_first and is_possible and (rows := checksums.zero_eps(optimizer)):
                self.timeline.note("attach", rows)
            if is_possible and (rows := checksums.of_weights(optimizer, source, offset)):
                self.timeline.note("attach", rows)
                if source != self._kept_weights[1] or not self._kept_weights[0]:
                    self._kept_weights = checksums.smallest_weights(optimizer), source
        with features.LOCAL_GRADIENTS.guard():
            # With a second optimizer, updates cannot be counted as steps. A CUDA graph replays no hook.
            if len(self._checksums_due) > 1 or (self.timeline.gpu and torch.cuda.is_current_stream_capturing()):
                self._gradients.stop()
            if rows := self._gradients.check():
                self.timeline.note("attach", rows)
        with features.DDP_BUCKETS.guard():
            if features.DDP_BUCKETS.is_on and (rows := self._ddp_info.changes(optimizer)):
                self.timeline.note("attach", rows)

    def _track_optimizer(self, optimizer: Optimizer) -> None:
        with suppress_and_log(TypeError):  # An optimizer that defines `__eq__` may have no hash.
            self._optimizers.add(optimizer)
        with features.LIBRARY_SAVE_TIMING.guard():
            for work in self._periodic:
                work()

    def _use_gpu_of(self, weights: list[torch.Tensor]) -> None:
        if self.timeline.thread and self.timeline.gpu is None and weights and weights[0].is_cuda:
            self.timeline.use_gpu(weights[0].device)

    def begin_save(self, args: _Args, kwargs: _Kwargs) -> tuple[int, list[object]] | None:
        is_pickling = kwargs.get("_use_new_zipfile_serialization") is False  # A tensor, on its way to a rank.
        if is_pickling or get_ident() != self.timeline.thread or self.timeline.phase == SAVE:
            return None
        return self.timeline.enter(SAVE), [*args[1:], *kwargs.values()]

    def end_save(self, begun: tuple[int, list[object]]) -> None:
        before, arguments = begun
        file = ""
        with suppress_and_log(Exception):
            names = (getattr(one, "name", None) if hasattr(type(one), "write") else one for one in arguments)
            file = next((os.fsdecode(name) for name in names if isinstance(name, str | os.PathLike)), "")
        self.timeline.enter(before, ("saved", file))

    def begin_join(self, *_: object) -> int | None:
        return self.timeline.enter(SYNC, ("join",)) if get_ident() == self.timeline.thread else None

    def shadowed(self, *_: object) -> None:
        if get_ident() == self.timeline.thread:
            self._exchanges += 1
            self.timeline.note("shadow")

    def made_optimizer(self, _: None, optimizer: Optimizer, *args: object) -> None:
        if get_ident() == self.timeline.thread:
            self._backward_updates = False
            self._is_trained.clear()
            self._track_optimizer(optimizer)
            self.timeline.note("set_up")

    def made_ddp(self, _: None, model: Any, *args: object) -> None:
        if get_ident() == self.timeline.thread:
            self.count_gradient_bytes(model)
            self._ddp_info.follow(model)
            with features.LOCAL_GRADIENTS.guard():
                self._gradients.follow(model)
            self.timeline.note("set_up")

    def count_gradient_bytes(self, model: Any, max_element_size: int = sys.maxsize) -> None:
        with features.DDP_TIMING.guard():
            weights = [weight for weight in model._module_parameters if weight.requires_grad]
            self._gradient_bytes[id(model)] = sum(w.numel() * min(w.element_size(), max_element_size) for w in weights)
            self._use_gpu_of(weights)

    def finish(self) -> None:
        """The script has ended, perhaps while host syncs were being counted."""
        has_no_steps = self.timeline.steps.infers and self._exchanges > _MAX_WITHOUT_A_STEP and not self._has_updated
        if has_no_steps and features.OPTIMIZER_TIMING.is_on:
            log.warning("No steps were recorded, because the script made an optimizer but never called its step().")
        with features.HOST_SYNC_COUNTS.guard():
            self.timeline.note("finish", self._host_syncs.stop())
        with suppress_and_log(Exception):  # The script may have ended by a fault of the GPU, or have freed the weights.
            if self._kept_weights[0]:
                self.timeline.note("finish", checksums.final_nan_check(*self._kept_weights))
            self.timeline.note("finish", self._gradients.check())


def _has_stepping_frames(wanted: int) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and wanted:
        wanted -= frame.f_code.co_filename.endswith(("/optim/optimizer.py", "/amp/grad_scaler.py"))
        frame = frame.f_back
    return not wanted
