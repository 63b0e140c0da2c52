"""What each call of torch means for the timeline. The wrappers call these methods, and catch their faults."""

import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.optim import Optimizer

from ddpjobs.observe.dynamo import methods_never_compiled, never_compiled
from ddpjobs.observe.steps import events
from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import DATA, FORWARD, OPTIMIZER, OTHER, SAVE, SYNC, TRAINING
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.backward_loss import BackwardLoss
from ddpjobs.observe.torch.host_syncs import HostSyncs
from ddpjobs.observe.torch.sharding import ShardTraffic
from ddpjobs.observe.torch.weight_checks import WeightChecks
from ddpjobs.util.log import log, suppress_and_log

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_CALLS = [("call", kind, None) for kind in range(4)]
_MAX_PREFETCHED = 4096
_MAX_WITHOUT_A_STEP = 64
MANUAL_UPDATE = 0
"""The key of an update by a script that has no optimizer, or whose optimizers step inside the backward pass."""


@methods_never_compiled
class TorchCallbacks:
    def __init__(self, timeline: Timeline, count_samples: Callable[[object], int | None]) -> None:
        self.timeline = timeline
        self.is_fetching = False
        """A DataLoader inside a dataset is part of the outer DataLoader's work."""
        self.shard_traffic = ShardTraffic(timeline)
        self.loss = BackwardLoss()
        self.count_samples = never_compiled(count_samples)
        self.counts_inputs = self.has_no_batch = True
        """Whether the next forward pass's samples are counted, and whether no DataLoader has told the step's."""
        self.backward_depth = 0
        self.backward_updates = True
        """Whether a backward pass ends a step."""
        self.armed: dict[int, int] = {}
        """The gradient bytes of each DDP model that will exchange in the next backward pass."""
        self.gradient_bytes: dict[int, int] = {}
        self.exchanges = 0
        """Includes those that the rank has shadowed under `Join`, so that all ranks count alike."""
        self._periodic: list[Callable[[], None]] = []
        self._host_syncs = HostSyncs()
        self._weights = WeightChecks(timeline)
        self._epoch_numbers = itertools.count()
        self._has_updated = False
        self._is_trained: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepping: int | None = None

    def run_periodically(self, work: Callable[[], None]) -> None:
        """On the training thread: when an optimizer is made, and with each checksum of the weights."""
        self._periodic.append(work)

    def recover(self, feature: features.Feature, error: Exception, phase: int) -> None:
        """Turns a feature off after a fault, and clears what it left half done, so that the others stay right."""
        feature.fail(error)
        if feature is features.BACKWARD_TIMING:
            self.backward_depth = 0
        elif feature is features.OPTIMIZER_TIMING:
            self._stepping = None
        elif feature is features.DDP_TIMING:
            self.gradient_bytes.clear()
        if get_ident() == self.timeline.thread:
            self.timeline.phase = phase
            with suppress_and_log(Exception):
                self.timeline.enter(phase)

    def is_training_thread(self) -> bool:
        """On a GPU, an autograd thread does the work of the backward pass while the script's own thread waits."""
        if get_ident() == self.timeline.thread:
            return True
        return bool(self.backward_depth and self.timeline.thread) and torch._C._current_graph_task_id() != -1

    def begin_loader(self, *_: object) -> int | None:
        return self.timeline.enter(DATA, ("ask", None)) if get_ident() == self.timeline.thread else None

    def forget_indices(self, iterator: Any, *args: object, **kwargs: object) -> None:
        iterator._ddpjobs_drawn = deque(maxlen=_MAX_PREFETCHED if getattr(iterator, "_in_order", True) else 0)

    def begin_epoch(self, iterator: Any) -> EpochChecksum:
        if last := getattr(iterator, "_ddpjobs_epoch", None):
            last.has_ended = True
        if not hasattr(iterator, "_ddpjobs_drawn"):
            self.forget_indices(iterator)
        length = -1
        with suppress_and_log(Exception):  # The length of a stream may be costly, and is no count of indices.
            length = -1 if iterator._dataset_kind else len(iterator._dataset)
        iterator._ddpjobs_epoch = source = EpochChecksum(next(self._epoch_numbers), iterator, length)
        return source

    def fetch_raised(self, iterator: Any, error: BaseException, before: int) -> None:
        self.is_fetching = False
        if ran_out := isinstance(error, StopIteration):
            source = iterator._ddpjobs_epoch
            source.has_ended = source.start.ran_out = self.counts_inputs = self.has_no_batch = True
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
            if self.counts_inputs:
                samples, self.counts_inputs = self._count_inputs(args, kwargs), False
        else:
            kind = events.EVALUATION if self._is_being_evaluated(module) else events.INFERENCE
            if kind == events.EVALUATION:  # Its batch may have been the only one from a DataLoader.
                self.counts_inputs = self.has_no_batch = True
        self.timeline.enter(FORWARD, _CALLS[kind] if samples is None else ("call", kind, samples))

    def _count_inputs(self, args: _Args, kwargs: _Kwargs) -> int | None:
        try:
            is_traced = torch.compiler.is_compiling() or torch._C._get_tracing_state()
            return None if is_traced else self.count_samples((args, kwargs))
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

    def follow_gpu(self, loss: Any) -> None:
        if self.timeline.gpu is None:
            self.timeline.use_gpu(loss.device)
        if self.timeline.gpu and not self.backward_depth:
            self.timeline.gpu.follow_current_stream()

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
        if self.backward_depth:
            self.backward_updates = True
        elif self._stepping is None or not _has_stepping_frames(own_frames + 1):
            self._stepping, self.backward_updates = id(optimizer), False
            self.timeline.enter(OPTIMIZER, ("optimize",))

    def end_update(self, optimizer: Any) -> None:
        if self._stepping == (key := id(optimizer)):
            self._stepping, weights = None, self._weights
            weights.gradients.steps += 1
            if weights.gradients.arrived:
                weights.gradients.sort_out()
            if self.exchanges >= weights.due.get(key, 0):
                self._track_optimizer(optimizer)
                weights.check(optimizer, self.exchanges)
            self.updated(key, OTHER)

    def updated(self, key: int, phase: int) -> None:
        timeline = self.timeline
        self.counts_inputs = self.has_no_batch = self._has_updated = True
        if timeline.gpu and not self._host_syncs.is_over:
            with features.HOST_SYNC_COUNTS.guard():
                if rows := self._host_syncs.after_update(key):
                    timeline.note("attach", rows)
        timeline.enter(phase, ("update", key))

    def _track_optimizer(self, optimizer: Optimizer) -> None:
        with suppress_and_log(TypeError):  # An optimizer that defines `__eq__` may have no hash.
            self._optimizers.add(optimizer)
        with features.LIBRARY_SAVE_TIMING.guard():
            for work in self._periodic:
                work()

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
            self.exchanges += 1
            self.timeline.note("shadow")

    def made_optimizer(self, _: None, optimizer: Optimizer, *args: object) -> None:
        if get_ident() == self.timeline.thread:
            self.backward_updates = False
            self._is_trained.clear()
            self._track_optimizer(optimizer)
            self.timeline.note("set_up")

    def made_ddp(self, _: None, model: Any, *args: object) -> None:
        if get_ident() == self.timeline.thread:
            self.count_gradient_bytes(model)
            self._weights.follow(model)
            self.timeline.note("set_up")

    def count_gradient_bytes(self, model: Any, max_element_size: int = sys.maxsize) -> None:
        with features.DDP_TIMING.guard():
            weights = [weight for weight in model._module_parameters if weight.requires_grad]
            self.gradient_bytes[id(model)] = sum(w.numel() * min(w.element_size(), max_element_size) for w in weights)
            self._weights.use_gpu_of(weights)

    def finish(self) -> None:
        """The script has ended, perhaps while host syncs were being counted."""
        has_no_steps = self.timeline.steps.infers and self.exchanges > _MAX_WITHOUT_A_STEP and not self._has_updated
        if has_no_steps and features.OPTIMIZER_TIMING.is_on:
            log.warning("No steps were recorded, because the script made an optimizer but never called its step().")
        with features.HOST_SYNC_COUNTS.guard():
            self.timeline.note("finish", self._host_syncs.stop())
        self._weights.finish()


def _has_stepping_frames(wanted: int) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and wanted:
        wanted -= frame.f_code.co_filename.endswith(("/optim/optimizer.py", "/amp/grad_scaler.py"))
        frame = frame.f_back
    return not wanted
