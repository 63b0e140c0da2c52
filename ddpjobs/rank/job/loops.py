"""The generators behind `job.epochs` and `job.steps`. They count the steps, and ask the stop controller after each."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ddpjobs.observe.heartbeat import BEAT, STARTED
from ddpjobs.observe.recorder import Recorder
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch.workers import STOP_SIGNALS, shield_workers
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.decisions import DecisionHandler
from ddpjobs.rank.job.fast_forward import FastForward
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.stopping.controller import CONTINUE, StopController
from ddpjobs.stopping.vote import Decision
from ddpjobs.training.data.epoch_iterator import EpochIterator, EpochStart, LoaderIterator, shard_sizes_checksum
from ddpjobs.training.data.loader import Loader
from ddpjobs.training.data.padded_iterator import PaddedIterator
from ddpjobs.training.ddp.models import DdpModels, broadcast_buffers
from ddpjobs.training.position import Position
from ddpjobs.training.rng import Stage
from ddpjobs.training.state.frames import is_closed_by_break, user_frames
from ddpjobs.training.state.loop_wrappers import advance_enumerates, refuse_counting_wrappers
from ddpjobs.util.errors import UsageError


class Limits(NamedTuple):
    accumulate: int
    max_steps: float


class Loops:
    def __init__(
        self,
        context: RankContext,
        recorder: Recorder,
        timeline: Timeline,
        state: LoopState,
        controller: StopController,
        decisions: DecisionHandler,
        fast_forward: FastForward,
        models: DdpModels,
        before_loops: Callable[[int], None],
    ) -> None:
        self._context, self._recorder, self._timeline = context, recorder, timeline
        self._state, self._controller, self._decisions = state, controller, decisions
        self._fast_forward, self._models, self._before_loops = fast_forward, models, before_loops
        self._keys = itertools.count()
        self._checked_lines: set[object] = set()
        self._yielded = 0
        self._interruptible = True
        self._epochs_done = 0
        self._max_steps: list[float] = []
        """One for each `job.steps` of this epoch."""
        self._newest: object = None
        """The `job.steps` that began last, while it is open."""

    @property
    def are_open(self) -> bool:
        return self._state.epochs is not None or self._newest is not None

    def epochs(self, n: int, interruptible: bool) -> Iterator[int]:
        if self._controller.can_save() and self._state.epochs is not None:
            raise UsageError(
                "job.epochs cannot be nested in a script that calls job.track. Use range for the inner loop."
            )
        return self._as_outermost(self._epochs(n, interruptible), in_epochs=True)

    def steps(self, iterable: Iterable[Any], accumulate: int, max_steps: float) -> Iterator[Any]:
        state, limits = self._state, Limits(accumulate, max_steps)
        if state.epochs is None:
            yield from self._as_outermost(self._steps(iterable, limits, 0), in_epochs=False)
        elif self._decisions.may_begin_loop():
            loop, state.loops = state.loops, state.loops + 1
            self._max_steps.append(limits.max_steps)
            if self._controller.can_save():
                self._fast_forward.loop_begins(state.position())
            try:
                yield from self._steps(iterable, limits, loop)
            finally:
                self._mark("after-loop", loop)

    def _as_outermost(self, loop: Iterator[Any], *, in_epochs: bool) -> Iterator[Any]:
        state, controller, fast_forward = self._state, self._controller, self._fast_forward
        if controller.requests.catch_signals(STOP_SIGNALS):
            shield_workers()
        if controller.can_save() and not (controller.stopped or controller.a_rank_has_exited):
            fast_forward.loop_begins(state.position())
            self._before_loops(state.outer)
        outer, state.outer = state.outer, state.outer + 1
        try:
            if self._decisions.may_begin_loop() and not fast_forward.skips(outer, in_epochs=in_epochs):
                yield from loop
        except GeneratorExit:
            if controller.can_save() and not (fast_forward.target or sys.is_finalizing()) and is_closed_by_break():
                end = {"epoch": state.epoch, "is_end": True, "by_break": True} if in_epochs else {}
                self._decisions.save_after_break(fast_forward.resume_state(replace(state.position(), **end)))
            raise
        finally:
            self._mark("after-outer", outer)

    def _check_wrappers(self) -> bool:
        """Checks each loop in the script's source once. Returns True if this call did the check."""
        if self._controller.can_save() and (frames := user_frames()):
            line = frames[-1].f_code, frames[-1].f_lasti
            if line not in self._checked_lines:
                self._checked_lines.add(line)
                refuse_counting_wrappers()
                return True
        return False

    def _mark(self, stage: Stage, number: int = 0) -> None:
        if self._controller.can_save() and not (self._controller.stopped or sys.is_finalizing()):
            self._fast_forward.mark(stage, number)

    def _epochs(self, n: int, interruptible: bool) -> Iterator[int]:
        state, fast_forward = self._state, self._fast_forward
        self._controller.epochs_begin()
        state.epochs, self._interruptible = n, interruptible
        first = (fast_forward.target and fast_forward.target.epoch) or 0
        is_end = bool(fast_forward.target and fast_forward.target.is_end)
        try:
            self._check_wrappers()
            advance_enumerates(first)
            for epoch in itertools.count(first):
                state.epoch, state.loops = epoch, 0
                self._max_steps = []
                if fast_forward.target and (fast_forward.target.loop is None or epoch >= n):
                    fast_forward.finish()
                if not fast_forward.target:
                    fast_forward.epoch_begins()
                is_last = is_end or epoch >= n
                position = state.position(is_end=is_end)
                if not self._boundary(position, continues=not is_last, is_last=is_last) or is_last:
                    return
                self._mark("epoch")
                yield epoch
                if fast_forward.target:
                    raise fast_forward.loop_not_reached()
                if not self._decisions.may_continue():
                    return
                self._epochs_done += 1
                is_end = state.step >= max(self._max_steps, default=math.inf)
        finally:
            state.epochs, self._interruptible = None, True

    def _steps(self, iterable: Iterable[Any], limits: Limits, loop: int) -> Iterator[Any]:
        state, fast_forward = self._state, self._fast_forward
        outermost = state.epochs is None
        if (target := fast_forward.target) and target.loop is None:  # It was saved after this loop's end.
            fast_forward.finish()
            return
        if target and target.loop != loop:
            return
        if not target and (outermost or not isinstance(iterable, Loader)):
            self._mark("loop")
        is_first_of_its_line = self._check_wrappers()  # A loop that runs again and again saves as an epoch does.
        self._yielded = (target and target.yielded) or 0
        if outermost and not self._boundary(state.position(loop=0), continues=True, source=iterable):
            return
        self._models.restore_sync()  # The script may still hold a loop that it has left in mid-step.
        self._controller.loop_begins()
        self._timeline.note("begin", key := next(self._keys))
        try:
            make_iterator = partial(self._make_iterator, iterable, limits)
            items = fast_forward.resume_loop(iterable, make_iterator) if target else make_iterator(EpochStart())
            state.expected_steps = self._expected_steps(items, limits.max_steps)
            self._newest = items
            yield from self._take_steps(items, loop, key)
        finally:
            self._timeline.note("leave", key)
            self._newest = None
            self._controller.loop_ends(state.step)
        if outermost and self._decisions.may_continue():
            # With a larger max_steps, a later attempt can resume inside this loop.
            position = self._position_in(items, loop) if items.was_cut_short else state.position()
            self._boundary(position, continues=False, is_last=is_first_of_its_line, source=iterable)

    def _make_iterator(self, iterable: Iterable[Any], limits: Limits, start: EpochStart) -> EpochIterator:
        group, steps_left = self._context.group, max(0, limits.max_steps - self._state.step)
        if isinstance(iterable, Loader):
            return LoaderIterator(iterable, start, steps_left, limits.accumulate)
        tracked = self._fast_forward.is_tracked(iterable)
        return PaddedIterator(iterable, start, steps_left, limits.accumulate, group, tracked=tracked)

    def _take_steps(self, items: EpochIterator, loop: int, key: int) -> Iterator[Any]:
        state, timeline, controller = self._state, self._timeline, self._controller
        heartbeat = self._context.heartbeat.bytes
        epoch = -1 if state.epochs is None else state.epoch
        first = True
        for batch, item in timeline.fetching(items):
            state.current, step, finished = item, item.step, False
            try:
                if not item.is_last:
                    self._models.disable_sync()
                self._yielded += 1
                yield batch
                finished = True
                if item.samples == 0 and not item.backward_calls:
                    self._warn_of_filler()
                if step.buffers_from and item.is_last:
                    self._take_buffers_from(step.buffers_from)
            finally:
                if state.current is item:  # A loop that was left by `break` may be closed during a later one.
                    state.current = None
                    self._models.restore_sync()
                if item.is_last and (finished or item.was_used):  # A `break` may come before the work, or after it.
                    timeline.note("end", key, state.step, epoch, -1 if step.samples is None else step.samples)
                    state.step += 1
                    heartbeat[BEAT] = heartbeat[STARTED] = 1
            if not item.is_last:
                continue
            if self._newest is not items and controller.can_save():
                raise UsageError(
                    "two job.steps loops are running at once, but a checkpoint can hold the position of only one."
                    " Remove job.steps from the inner loop, or combine the two: job.steps(zip(a, b))."
                )
            decision = controller.after_step(state.step, items.remaining) if self._interruptible else CONTINUE
            if decision is not CONTINUE or first:
                if decision is not CONTINUE and not self._carry_out_in_loop(decision, items, loop):
                    return
                self._decisions.check_once(items.source)
                timeline.note("begin", key)
                first = False

    def _take_buffers_from(self, rank: int) -> None:
        """DDP gives every rank the BatchNorm statistics of rank 0, which must not be those of filler."""
        size = self._context.group.size
        broadcast_buffers([model for model in self._models.live() if model.process_group.size() == size], rank)

    def _position_in(self, items: EpochIterator, loop: int) -> Position:
        extent = {"length": items.length, "ran_out": items.ran_out, "parts": shard_sizes_checksum(items.source)}
        return self._state.position(loop=loop, offset=items.offset, yielded=self._yielded, **extent)

    def _carry_out_in_loop(self, decision: Decision, items: EpochIterator, loop: int) -> bool:
        """Returns whether the loops continue."""
        resume_state = self._fast_forward.resume_state(self._position_in(items, loop))
        captured = self._decisions.capture(decision, items.source)  # The next line may read ahead.
        if not (self._fast_forward.is_tracked(items.source) or items.has_more()):
            return True  # The next boundary decides again. Resumed here, the script would run a loop of no steps.
        return self._decisions.carry_out(decision, resume_state, captured)

    def _boundary(self, position: Position, *, continues: bool, is_last: bool = False, source: object = None) -> bool:
        """Votes between two loops or epochs. Returns whether the loops continue."""
        self._context.heartbeat.beat()
        decision = self._controller.at_boundary(position.step, self._epochs_done, continues=continues, is_last=is_last)
        if decision is not CONTINUE:
            captured = self._decisions.capture(decision, source)
            if not self._decisions.carry_out(decision, self._fast_forward.resume_state(position), captured):
                self._fast_forward.finish()
                return False
        if self._epochs_done:
            self._decisions.check_once()
        return True

    def _expected_steps(self, items: EpochIterator, max_steps: float) -> int | None:
        state = self._state
        if items.remaining is None:
            return None
        later_epochs = 0 if state.epochs is None else state.epochs - state.epoch - 1
        return int(min(max_steps, state.step + items.remaining + later_epochs * (items.steps_per_epoch or 0)))

    def _warn_of_filler(self) -> None:
        if self._models.live():
            self._recorder.warn_once(
                "filler",
                f"rank {self._context.group.rank} ran out of data and got a filler batch, but skipped job.backward."
                " Call job.backward(loss) in every training step: loss.backward() trains on the filler batch, and"
                " skipping the step makes the other ranks wait.",
            )
