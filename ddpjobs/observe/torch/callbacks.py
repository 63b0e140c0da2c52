"""What each call of torch means for the timeline. The wrappers in `hooks` call these, on the training thread.

The methods that run in every step do as little as they can. The others catch their own faults.
"""

import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.autograd import Variable
from torch.optim import Optimizer

from ddpjobs.observe.steps import checksums
from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import BACKWARD, DATA, FORWARD, IDLES, OPTIMIZER, OTHER, SYNC, TESTS, TRAINS, WATCHES
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch.ddp_info import DdpInfo
from ddpjobs.observe.torch.dynamo import never_compiled
from ddpjobs.observe.torch.host_syncs import HostSyncs
from ddpjobs.util.log import suppress_and_log

_PASS, _DRAWN = "_ddpjobs_pass", "_ddpjobs_drawn"
_MAX_DRAWN = 4096
_EXCHANGES_TO_SETTLE = 4
_MAX_WITHOUT_A_STEP = 64
_BY_HAND = 0
"""The key of an update by a script that has no optimizer, or whose optimizers step inside the backward pass."""


class TorchCallbacks:
    def __init__(
        self, timeline: Timeline, count_samples: Callable[[object], int | None], warn: Callable[[str, str], None]
    ) -> None:
        self.timeline = timeline
        self.backward_depth = 0
        self.is_fetching = False
        """A DataLoader inside a data set is part of the outer one's work."""
        self.now_and_then: list[Callable[[], None]] = []
        """Called when an optimizer is made, and with each checksum of the weights."""
        self.host_syncs = HostSyncs()
        self._ddp_info = DdpInfo()
        self._count_samples, self._warn = count_samples, warn
        self._pass_numbers = itertools.count()
        self._counts_inputs = self._was_not_fed = self._backward_updates = True
        self._has_updated = False
        self._armed: dict[int, int] = {}
        """The gradient bytes of each DDP model that will exchange in the next backward pass."""
        self._gradient_bytes: dict[int, int] = {}
        self._is_trained: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepping: int | None = None
        self._exchanges = 0
        """Those that the rank has shadowed too, so that all ranks count alike."""
        self._due: dict[int, int] = {}
        self._kept_weights: tuple[list[torch.Tensor], int] = [], 0
        """For a last look, and the number of their optimizer."""

    @never_compiled
    def is_training_thread(self) -> bool:
        """On a GPU, a thread of autograd's does the work of the backward pass while the script's own waits."""
        if get_ident() == self.timeline.thread:
            return True
        return bool(self.backward_depth and self.timeline.thread) and torch._C._current_graph_task_id() != -1

    @never_compiled
    def drew(self, iterator: Any, indices: object) -> None:
        """A DataLoader has chosen the samples of a batch, which may come much later."""
        if (drawn := vars(iterator).get(_DRAWN)) is None:
            drawn = vars(iterator)[_DRAWN] = deque(maxlen=_MAX_DRAWN)
        drawn.append(indices)

    @never_compiled
    def forget_drawn(self, iterator: Any) -> None:
        vars(iterator).pop(_DRAWN, None)

    @never_compiled
    def ask(self, iterator: Any) -> int:
        source = vars(iterator).get(_PASS)
        if source is None or not iterator._num_yielded:
            source = self._begin_pass(iterator, source)
        self.is_fetching = True
        return self.timeline.enter(DATA, ("ask", source))

    def _begin_pass(self, iterator: Any, earlier: EpochChecksum | None) -> EpochChecksum:
        if earlier:
            earlier.has_ended = True
        length = -1
        with suppress_and_log(Exception):  # The length of a stream may be costly, and is no count of indices.
            length = -1 if iterator._dataset_kind else len(iterator._dataset)
        source = vars(iterator)[_PASS] = EpochChecksum(next(self._pass_numbers), iterator, length)
        return source

    @never_compiled
    def got(self, iterator: Any, batch: object, before: int) -> None:
        own, self.is_fetching = vars(iterator), False
        source, drawn, samples = own[_PASS], own.get(_DRAWN), -1
        indices: Any = drawn.popleft() if drawn else None
        is_plain = isinstance(indices, list) and indices and type(indices[0]) is int and own.get("_in_order", True)
        indices = indices[:] if is_plain else None  # A sampler may fill the same list again.
        try:
            samples = len(indices) if indices else -1
            if samples <= 1:  # One index may stand for a batch that was made beforehand.
                samples = self._count_samples(batch) or samples
            if source.reads_contents:
                source.take_contents(batch, samples, indices)
        except Exception as error:
            self._warn("samples", f"the samples get no checksum ({error!r}). The job goes on.")
        self._counts_inputs = self._was_not_fed = samples < 0
        self.timeline.enter(before, ("got", source, samples, indices))

    @never_compiled
    def got_none(self, iterator: Any, error: BaseException, before: int) -> None:
        self.is_fetching = False
        if ran_out := isinstance(error, StopIteration):
            vars(iterator)[_PASS].has_ended = self._counts_inputs = self._was_not_fed = True
        elif drawn := vars(iterator).get(_DRAWN):
            drawn.popleft()
        self.timeline.enter(before, ("ran_out",) if ran_out else None)

    @never_compiled
    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        own, samples = vars(module), None
        if not (own.get("_modules") or own.get("_parameters")):
            kind = IDLES
        elif torch.is_grad_enabled():
            kind = TRAINS if module.training else WATCHES
            if self._counts_inputs:
                samples, self._counts_inputs = self._count_inputs(args, kwargs), False
        else:
            kind = TESTS if self._is_under_test(module) else WATCHES
            if kind == TESTS:  # Its batch may have been the only one from a DataLoader.
                self._counts_inputs = self._was_not_fed = True
        return self.timeline.enter(FORWARD, ("call", kind, samples))

    def _count_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        try:
            is_traced = torch.compiler.is_compiling() or torch._C._get_tracing_state()
            return None if is_traced else self._count_samples((args, kwargs))
        except Exception:
            return None

    def _is_under_test(self, module: Any) -> bool:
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

    @never_compiled
    def arm(self, model: Any) -> bool:
        """A DDP model begins a forward pass. True while the ranks may first wait to agree on its buckets."""
        if not torch.is_grad_enabled():
            return False
        if model.require_backward_grad_sync:
            self._armed[id(model)] = self._gradient_bytes.get(id(model), 0)
        return self._exchanges < _EXCHANGES_TO_SETTLE and not model._has_rebuilt_buckets

    @never_compiled
    def begin_backward(self, outputs: Any, accumulates: bool, keeps_graph: bool) -> tuple[int, Any]:
        """DDP queues its wait for the end of the pass. One that is queued earlier tells where computing ends."""
        timeline, note, handle = self.timeline, None, None
        first: Any = outputs[0] if outputs else None
        if timeline.gpu is None and getattr(first, "is_cuda", False):
            timeline.use_gpu(first.device)
        if accumulates:
            if self._armed and (node := getattr(first, "grad_fn", None)) is not None:
                if keeps_graph or type(first) is not torch.Tensor or first._backward_hooks is not None:
                    handle = node.register_prehook(self._queue_computed)
                else:  # The same as `register_hook` does, without the handle, which costs more than all the rest.
                    first._backward_hooks = {0: self._queue_computed}
                    node._register_hook_dict(first)
                    first._backward_hooks = None
            if not self.backward_depth:
                note = "backward", len(self._armed), sum(self._armed.values())
        self.backward_depth += 1
        return timeline.enter(BACKWARD, note), handle

    @never_compiled
    def _queue_computed(self, _: object) -> None:
        Variable._execution_engine.queue_callback(self._computed)

    @never_compiled
    def _computed(self) -> None:
        self.timeline.enter(SYNC)

    @never_compiled
    def end_backward(self, before: int, handle: Any, accumulates: bool) -> None:
        self.timeline.enter(before)
        self.backward_depth -= 1
        if handle:
            handle.remove()
        if accumulates and not self.backward_depth:
            exchanges = len(self._armed) if self._gradient_bytes else 1
            self._exchanges += exchanges
            self._armed.clear()
            self._counts_inputs = self._was_not_fed
            if self._backward_updates and exchanges:
                self._updated(_BY_HAND, before)

    @never_compiled
    def begin_update(self, optimizer: object, own_frames: int) -> None:
        """One optimizer may step inside another, or inside a GradScaler's step. The outermost counts.

        No hook tells of a step that raised, but the stack does. `own_frames` are this step's, in torch's files.
        """
        if self.backward_depth:
            self._backward_updates = True
        elif self._stepping is None or not _has_stepping_frames(own_frames + 1):
            self._stepping, self._backward_updates = id(optimizer), False
            self.timeline.enter(OPTIMIZER, ("optimize",))

    @never_compiled
    def end_update(self, optimizer: Any) -> None:
        if self._stepping == id(optimizer):
            self._stepping, key = None, id(optimizer)
            if self._exchanges >= self._due.get(key, 0):
                self._look_at_the_weights(optimizer, key)
            self._updated(key, OTHER)

    def _updated(self, key: int, phase: int) -> None:
        timeline = self.timeline
        self._counts_inputs = self._was_not_fed = self._has_updated = True
        if timeline.gpu and not self.host_syncs.is_over:
            with self._guarded("host syncs are not counted"):
                if rows := self.host_syncs.after_update(key):
                    timeline.note("attach", rows)
        timeline.enter(phase, ("update", key))

    def _look_at_the_weights(self, optimizer: Optimizer, key: int) -> None:
        self._due[key] = due = checksums.next_due(self._exchanges)
        self._optimizers.add(optimizer)
        with self._guarded("the weights get no checksum"):
            for callback in self.now_and_then:
                callback()
            is_capturing = self.timeline.gpu and torch.cuda.is_current_stream_capturing()
            turn = hash((due, due))  # A multiple of 256 would always choose the same tensors.
            source = list(self._due).index(key)
            if not is_capturing and (rows := checksums.of_weights(optimizer, source, turn)):
                self.timeline.note("attach", rows)
                if source != self._kept_weights[1] or not self._kept_weights[0]:
                    self._kept_weights = checksums.smallest_weights(optimizer), source
        with self._guarded("DDP's buckets are unknown"):
            if rows := self._ddp_info.news():
                self.timeline.note("attach", rows)

    @never_compiled
    def saved(self, arguments: list[object], before: int) -> None:
        file = ""
        with suppress_and_log(Exception):
            names = (getattr(one, "name", None) if hasattr(type(one), "write") else one for one in arguments)
            file = next(os.fsdecode(name) for name in names if isinstance(name, str | os.PathLike))
        self.timeline.enter(before, ("saved", file))

    @never_compiled
    def shadowed(self) -> None:
        self._exchanges += 1
        self.timeline.note("shadow")

    @never_compiled
    def made_optimizer(self, optimizer: Optimizer) -> None:
        with self._guarded("evaluations may count as training"):
            self._backward_updates = False
            self._optimizers.add(optimizer)
            self._is_trained.clear()
            for callback in self.now_and_then:
                callback()
        self.timeline.note("set_up")

    @never_compiled
    def made_ddp(self, model: Any) -> None:
        self.count_gradient_bytes(model)
        with self._guarded("DDP's buckets are unknown"):
            self._ddp_info.follow(model)
        self.timeline.note("set_up")

    @never_compiled
    def count_gradient_bytes(self, model: Any, most_each: int = sys.maxsize) -> None:
        with self._guarded("the gradient bytes are unknown"):
            weights = [weight for weight in model._module_parameters if weight.requires_grad]
            self._gradient_bytes[id(model)] = sum(w.numel() * min(w.element_size(), most_each) for w in weights)
            if self.timeline.thread and self.timeline.gpu is None and weights and weights[0].is_cuda:
                self.timeline.use_gpu(weights[0].device)

    def finish(self) -> None:
        """The script has ended, perhaps while host syncs were being counted."""
        if self.timeline.steps.infers and self._exchanges > _MAX_WITHOUT_A_STEP and not self._has_updated:
            self._warn("steps", "no step is on record: the script made an optimizer, and never called its step.")
        with self._guarded("host syncs are not counted"):
            self.timeline.note("finish", self.host_syncs.stop())
        with suppress_and_log(Exception):  # The script may have ended by a fault of the GPU, or have freed the weights.
            if self._kept_weights[0]:
                self.timeline.note("finish", checksums.last_look(*self._kept_weights))

    @contextmanager
    def _guarded(self, loss: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(loss, f"{loss} ({error!r}). The job goes on.")


def _has_stepping_frames(wanted: int) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and wanted:
        wanted -= frame.f_code.co_filename.endswith(("/optim/optimizer.py", "/amp/grad_scaler.py"))
        frame = frame.f_back
    return not wanted
