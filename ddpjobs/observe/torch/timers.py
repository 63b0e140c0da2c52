"""The patches that time the phases of a step and set the heartbeat. torch has hooks for the optimizer's step only."""

from functools import partial
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling

from ddpjobs.observe.heartbeat import BEAT, Heartbeat
from ddpjobs.observe.steps.events import OTHER, SYNC
from ddpjobs.observe.steps.step_rows import StepRows
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features, step_wrappers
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
    def __init__(self, callbacks: TorchCallbacks) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._side_streams = SideStreams(callbacks.timeline)

    def watch_progress(self, heartbeat: Heartbeat) -> None:
        """Sets the heartbeat after each forward pass, batch, collective and optimizer step, and times them."""
        calls = self._callbacks
        self.wrap(FORWARD_TIMING, "__call__", lambda _: step_wrappers.timed_module_call(calls, heartbeat))
        if not FORWARD_TIMING.is_on:
            self.after(features.HANG_DETECTION, "__call__", lambda *_: heartbeat.note_module_call())
        self.wrap(DATA_TIMING, "__next__", partial(step_wrappers.timed_fetch, calls, heartbeat))
        self._wrap_collectives(heartbeat)
        before_step, after_step = step_wrappers.optimizer_hooks(calls, heartbeat)
        self.add_hook(OPTIMIZER_TIMING, "register_optimizer_step_pre_hook", before_step)
        self.add_hook(OPTIMIZER_TIMING, "register_optimizer_step_post_hook", after_step)

    def watch_steps(self) -> None:
        """Adds the rest of what separates steps and phases."""
        calls, enter = self._callbacks, self._callbacks.timeline.enter
        self.wrap(features.BACKWARD_TIMING, "_engine_run_backward", partial(step_wrappers.timed_backward, calls))
        self.wrap(features.DDP_TIMING, "_pre_forward", partial(step_wrappers.counted_ddp_forward, calls))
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
        self.wrap(SAMPLE_CHECKSUMS, "_next_index", step_wrappers.keeping_indices)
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

    def _time(self, feature: Feature, name: str, begin: Function, end: Function) -> None:
        """`begin` gets the call's `args` and `kwargs`. Unless it returns None, `end` later gets what it returned."""
        timeline, recover = self._callbacks.timeline, self._callbacks.recover

        def make_wrapper(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or not feature.is_on:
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


def watch_heartbeat_only(heartbeat: Heartbeat) -> None:
    """For a process that a rank has spawned: its work counts as the rank's progress, and is not timed."""
    timeline = Timeline(StepRows(lambda *_: None, has_phases=False), watching=False)
    Timers(TorchCallbacks(timeline, lambda _: None)).watch_progress(heartbeat)
