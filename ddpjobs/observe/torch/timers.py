"""The patches that time the phases of a step and set the heartbeat. torch has hooks for the optimizer's step only."""

from threading import get_ident
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from ddpjobs.observe.dynamo import never_traced
from ddpjobs.observe.heartbeat import BEAT, STARTED, Heartbeat
from ddpjobs.observe.steps.events import OPTIMIZER, OTHER, SYNC
from ddpjobs.observe.steps.step_rows import StepRows
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.callbacks import TorchCallbacks
from ddpjobs.observe.torch.features import (
    COLLECTIVE_TIMING,
    DATA_TIMING,
    FORWARD_TIMING,
    OPTIMIZER_TIMING,
    SAMPLE_CHECKSUMS,
    Feature,
)
from ddpjobs.observe.torch.side_streams import SideStreams
from ddpjobs.observe.torch.wrapping import Function, Patcher


class Timers(Patcher):
    """The wrappers that run in every step are written out, since each further call would slow the step."""

    def __init__(self, callbacks: TorchCallbacks) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._side_streams = SideStreams(callbacks.timeline)

    def watch_progress(self, heartbeat: Heartbeat) -> None:
        """Sets the heartbeat after each forward pass, batch, collective and optimizer step, and times them."""
        self._wrap_modules(heartbeat)
        self._wrap_batches(heartbeat)
        self._wrap_collectives(heartbeat)
        self._hook_optimizers(heartbeat)

    def watch_steps(self) -> None:
        """Adds the rest of what separates steps and phases."""
        calls, enter = self._callbacks, self._callbacks.timeline.enter
        self._time(features.BACKWARD_TIMING, "_engine_run_backward", calls.begin_backward, calls.end_backward)
        self._time(features.DDP_TIMING, "_pre_forward", calls.begin_ddp_forward, enter, is_dynamo_compiling)
        self._time(features.DDP_TIMING, "Join.__exit__", calls.begin_join, enter)
        self._time(DATA_TIMING, "DataLoader.__iter__", calls.begin_loader, enter)
        # A step that a GradScaler skips calls no hook.
        self._time(OPTIMIZER_TIMING, "GradScaler.step", calls.begin_scaled_update, calls.end_update)
        self.after(features.BACKWARD_LOSS, "GradScaler.__init__", calls.loss.made_scaler)
        self.after(features.BACKWARD_LOSS, "GradScaler.scale", calls.loss.scaled)
        self.after(OPTIMIZER_TIMING, "Optimizer.__init__", calls.made_optimizer)
        self.after(OPTIMIZER_TIMING, "Optimizer.__init__", lambda *_: features.WRAPPED_MODELS.check())
        self.after(features.DDP_TIMING, "__init__", calls.made_ddp)
        self.after(features.DDP_TIMING, "_match_all_reduce_for_bwd_pass", calls.shadowed)
        self.wrap(SAMPLE_CHECKSUMS, "_next_index", _keeping_indices)
        self.before(SAMPLE_CHECKSUMS, "_reset", calls.forget_indices)
        self.before(features.SHARD_TRAFFIC, "all_gather_single", calls.shard_traffic.gathering)
        self.before(features.SHARD_TRAFFIC, "reduce_scatter_single", calls.shard_traffic.scattering)

    def watch_saves(self) -> None:
        """The libraries' savers are private names, which a script has not bound by the time that they are patched."""
        calls, unpatched = self._callbacks, list(features.LIBRARY_SAVE_TIMING.needs)

        def patch_imported_libraries() -> None:
            for need in list(filter(features.is_imported, unpatched)):
                unpatched.remove(need)
                features.LIBRARY_SAVE_TIMING.check()
                self._time(features.LIBRARY_SAVE_TIMING, need, calls.begin_save, calls.end_save)

        self._time(features.SAVE_TIMING, "save", calls.begin_save, calls.end_save)
        patch_imported_libraries()
        calls.run_periodically(patch_imported_libraries)

    def _time(
        self, feature: Feature, name: str, begin: Function, end: Function, is_tracing: Function = is_compiling
    ) -> None:
        """`begin` gets the call's `args` and `kwargs`. Unless it returns None, `end` later gets what it returned."""
        timeline, recover = self._callbacks.timeline, self._callbacks.recover

        def make_wrapper(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if is_tracing() or not feature.is_on:
                    return original(*args, **kwargs)
                before, begun = timeline.phase, None
                try:
                    begun = begin(args, kwargs)
                except Exception as error:
                    recover(feature, error, before)
                try:
                    return original(*args, **kwargs)
                finally:
                    if begun is not None:
                        try:
                            end(begun)
                        except Exception as error:
                            recover(feature, error, before)

            return call

        self.wrap(feature, name, make_wrapper)

    def _wrap_modules(self, heartbeat: Heartbeat) -> None:
        """The global module hooks would put every module on a slow path, and break torch.compile(fullgraph=True)."""
        shared, reads, callbacks, timeline = heartbeat.bytes, heartbeat.reads, self._callbacks, self._callbacks.timeline

        def call_module(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Also does the work of torch's own `__call__`, so that a submodule pays for no further frame."""
            call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
            if is_dynamo_compiling():
                return call(*args, **kwargs)
            if (before := timeline.phase) > OPTIMIZER or get_ident() != timeline.thread or not FORWARD_TIMING.is_on:
                result = call(*args, **kwargs)
            else:
                try:
                    callbacks.begin_forward(self, args, kwargs)
                except Exception as error:
                    callbacks.recover(FORWARD_TIMING, error, before)
                try:
                    result = call(*args, **kwargs)
                finally:
                    try:
                        timeline.enter(before, None if is_grad_enabled() else ("inferred",))
                    except Exception as error:
                        callbacks.recover(FORWARD_TIMING, error, before)
            shared[BEAT] = shared[STARTED] = reads[0] = 1
            return result

        def beat(*_: object) -> None:
            shared[BEAT] = shared[STARTED] = reads[0] = 1

        self.wrap(FORWARD_TIMING, "__call__", lambda _: call_module)
        if not FORWARD_TIMING.is_on:
            self.after(features.HANG_DETECTION, "__call__", beat)

    def _wrap_batches(self, heartbeat: Heartbeat) -> None:
        shared, callbacks, timeline = heartbeat.bytes, self._callbacks, self._callbacks.timeline

        def make_wrapper(original: Function) -> Function:
            def fetch(self: Any) -> Any:
                if is_dynamo_compiling():
                    return original(self)
                if callbacks.is_fetching or get_ident() != timeline.thread or not DATA_TIMING.is_on:
                    batch = original(self)
                else:
                    before = timeline.phase
                    try:
                        callbacks.begin_fetch(self)
                    except Exception as error:
                        callbacks.recover(DATA_TIMING, error, before)
                    try:
                        batch = original(self)
                    except BaseException as raised:
                        try:
                            callbacks.fetch_raised(self, raised, before)
                        except Exception as error:
                            callbacks.recover(DATA_TIMING, error, before)
                        raise
                    try:
                        callbacks.end_fetch(self, batch, before)
                    except Exception as error:
                        callbacks.recover(DATA_TIMING, error, before)
                shared[BEAT] = 1
                return batch

            return fetch

        self.wrap(DATA_TIMING, "__next__", make_wrapper)

    def _wrap_collectives(self, heartbeat: Heartbeat) -> None:
        """A blocking collective ends in Work.wait, or on NCCL in its own call. `waits` knows this method by name."""
        shared, callbacks, timeline = heartbeat.bytes, self._callbacks, self._callbacks.timeline

        def make_wrapper(original: Function) -> Function:
            def wait(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                before = None
                try:
                    if COLLECTIVE_TIMING.is_on and callbacks.is_training_thread():
                        before = timeline.enter(SYNC)
                        if timeline.gpu and self._side_streams.found_the_first():
                            self._watch_stream_waits()
                except Exception as error:
                    callbacks.recover(COLLECTIVE_TIMING, error, OTHER)
                try:
                    result = original(*args, **kwargs)
                finally:
                    if before is not None:
                        try:
                            timeline.enter(before)
                        except Exception as error:
                            callbacks.recover(COLLECTIVE_TIMING, error, before)
                shared[BEAT] = 1
                return result

            return wait

        for need in COLLECTIVE_TIMING.needs:
            self.wrap(COLLECTIVE_TIMING, need, make_wrapper)

    def _watch_stream_waits(self) -> None:
        """Only a script that has collectives on side streams pays for these."""
        callbacks, streams = self._callbacks, self._side_streams

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
            return streams.begin_wait(*args, **kwargs) if callbacks.is_training_thread() else None

        self.before(features.STREAM_WAITS, "Event.record", streams.recording)
        self._time(features.STREAM_WAITS, "Event.wait", begin, callbacks.timeline.enter)

    def _hook_optimizers(self, heartbeat: Heartbeat) -> None:
        shared, callbacks, timeline = heartbeat.bytes, self._callbacks, self._callbacks.timeline

        @never_traced
        def before_step(optimizer: Any, *_: object) -> None:
            try:
                if OPTIMIZER_TIMING.is_on and (get_ident() == timeline.thread or callbacks.is_training_thread()):
                    callbacks.begin_update(optimizer, 1)
            except Exception as error:
                callbacks.recover(OPTIMIZER_TIMING, error, OTHER)

        @never_traced
        def after_step(optimizer: Any, *_: object) -> None:
            try:
                callbacks.end_update(optimizer)
            except Exception as error:
                callbacks.recover(OPTIMIZER_TIMING, error, OTHER)
            shared[BEAT] = shared[STARTED] = 1

        self.add_hook(OPTIMIZER_TIMING, "register_optimizer_step_pre_hook", before_step)
        self.add_hook(OPTIMIZER_TIMING, "register_optimizer_step_post_hook", after_step)


def _keeping_indices(original: Function) -> Function:
    """A DataLoader chooses the samples of a batch long before the batch arrives."""

    def draw(self: Any) -> Any:
        indices = original(self)
        is_watched = not is_dynamo_compiling() and SAMPLE_CHECKSUMS.is_on
        if is_watched and (drawn := getattr(self, "_ddpjobs_drawn", None)) is not None:
            drawn.append(indices)
        return indices

    return draw


def watch_heartbeat_only(heartbeat: Heartbeat) -> None:
    """For a process that a rank has spawned: its work counts as the rank's progress, and is not timed."""
    timeline = Timeline(StepRows(lambda *_: None, has_phases=False), watching=False)
    Timers(TorchCallbacks(timeline, lambda _: None)).watch_progress(heartbeat)
