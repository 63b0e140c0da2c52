"""The generators behind `job.epochs` and `job.steps`. They count steps, and obey the stop controller after each."""

import itertools
import math
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.observe.heartbeat import BEAT, STARTED
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch.workers import STOP_SIGNALS, shield_workers
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.breakable import BreakableSteps
from ddpjobs.rank.job.checkpoint_writer import NonFiniteWeights
from ddpjobs.rank.job.checkpointer import Checkpointer, ResumeState
from ddpjobs.rank.job.fast_forward import FastForward
from ddpjobs.rank.job.fsdp_support import require_fsdp_support
from ddpjobs.rank.job.loop_state import LoopState, Position
from ddpjobs.rank.job.registry import Captured
from ddpjobs.rank.stop_setup import exit_if_paused
from ddpjobs.stopping.controller import CONTINUE, StopController
from ddpjobs.stopping.forecast import Flush, SavePurpose
from ddpjobs.stopping.vote import Decision, StopReason
from ddpjobs.training.data.epoch_iterator import EpochIterator, EpochStart, LoaderIterator, shard_sizes_checksum
from ddpjobs.training.data.loader import Loader
from ddpjobs.training.data.padded_iterator import PaddedIterator
from ddpjobs.training.ddp.local_sgd import LocalRounds
from ddpjobs.training.ddp.models import DdpModels, broadcast_buffers, rebuild_buckets
from ddpjobs.training.rng import Stage
from ddpjobs.training.sharding import fsdp1, fsdp2
from ddpjobs.training.state.frames import is_closed_by_break, user_frames
from ddpjobs.training.state.iterators import advance_enumerates, refuse_counting_wrappers
from ddpjobs.util.errors import UsageError

_EMPTY_LOOPS_TO_WARN = 3
_MAX_EMPTY_LOOPS = 100_000
_STOPPED = (
    "training has stopped, so job.epochs and job.steps yield nothing, but the script keeps calling them."
    " Add this line to the loop around them: if job.stop_reason: break"
)


class Loops:
    def __init__(
        self,
        context: RankContext,
        timeline: Timeline,
        state: LoopState,
        controller: StopController,
        checkpointer: Checkpointer,
        fast_forward: FastForward,
        models: DdpModels,
        rounds: LocalRounds,
    ) -> None:
        self._context, self._timeline, self._state = context, timeline, state
        self._controller, self._checkpointer = controller, checkpointer
        self._fast_forward, self._models, self._rounds = fast_forward, models, rounds
        self._has_checked_state = False
        self._empty_loops = 0
        self._keys = itertools.count()
        self._checked_lines: set[object] = set()
        self._yielded = 0
        self._interruptible = True
        self._epochs_done = 0
        self._max_steps: list[float] = []
        """One for each `job.steps` of this epoch."""
        self._newest: object = None
        """The `job.steps` that began last, while it is open."""
        self._newest_key = -1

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
        def end_round() -> None:
            if self._newest is not None and self._newest_key == key:  # The collector may close an older loop.
                self._rounds.end_round()

        steps = self._steps_in_place(iterable, accumulate, max_steps, key := next(self._keys))
        return BreakableSteps(steps, end_round) if self._rounds.count else steps

    def _steps_in_place(
        self, iterable: Iterable[Any], accumulate: int, max_steps: float, key: int
    ) -> Generator[Any, None, None]:
        """As the outermost loop, or inside `epochs`."""
        require_fsdp_support()
        state = self._state
        if state.epochs is None:
            yield from self._as_outermost(self._steps(iterable, accumulate, max_steps, 0, key), in_epochs=False)
        elif self._may_begin_loop():
            loop, state.loops = state.loops, state.loops + 1
            self._max_steps.append(max_steps)
            if self._controller.can_save():
                self._fast_forward.loop_begins(state.position())
            try:
                yield from self._steps(iterable, accumulate, max_steps, loop, key)
            finally:
                self._mark("after-loop", loop)

    def fix_bucket_order(self, models: Iterable[DistributedDataParallel]) -> None:
        if not all(list(map(rebuild_buckets, models))) and self._context.group.rank == 0:
            self._context.recorder.warn_once(
                "buckets",
                "a resumed run's weights may differ from an uninterrupted run's by rounding errors. With static_graph"
                " and similar DDP options, ddpjobs cannot make the ranks sum gradients in the same order every time.",
            )

    def _models_on_all_ranks(self) -> list[DistributedDataParallel]:
        return [model for model in self._models.live() if model.process_group.size() == self._context.group.size]

    def _as_outermost(self, loop: Iterator[Any], *, in_epochs: bool) -> Iterator[Any]:
        state, controller, fast_forward = self._state, self._controller, self._fast_forward
        if controller.requests.catch_signals(STOP_SIGNALS):
            shield_workers()
        if controller.can_save() and not (controller.stopped or controller.a_rank_has_exited):
            fast_forward.loop_begins(state.position())
            self.fix_bucket_order(self._models_on_all_ranks())
            with self._context.heartbeat.saving():
                self._checkpointer.registry.begin(state.outer)
        outer, state.outer = state.outer, state.outer + 1
        try:
            if self._may_begin_loop() and not fast_forward.skips(outer, in_epochs=in_epochs):
                yield from loop
        except GeneratorExit:
            if controller.can_save() and not (fast_forward.target or sys.is_finalizing()) and is_closed_by_break():
                end = {"epoch": state.epoch, "is_end": True, "by_break": True} if in_epochs else {}
                self._save_after_break(replace(state.position(), **end))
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
                if not self._may_continue():
                    return
                self._epochs_done += 1
                is_end = state.step >= max(self._max_steps, default=math.inf)
        finally:
            state.epochs, self._interruptible = None, True

    def _steps(self, iterable: Iterable[Any], accumulate: int, max_steps: float, loop: int, key: int) -> Iterator[Any]:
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

        def make_iterator(start: EpochStart) -> EpochIterator:
            steps_left = max(0, max_steps - state.step)
            if isinstance(iterable, Loader):
                return LoaderIterator(iterable, start, steps_left, accumulate)
            tracked = fast_forward.is_tracked(iterable)
            return PaddedIterator(iterable, start, steps_left, accumulate, self._context.group, tracked=tracked)

        self._models.restore_sync()  # The script may still hold a loop that it has left in mid-step.
        self._controller.loop_begins()
        self._timeline.note("begin", key)
        try:
            items = fast_forward.resume_loop(iterable, make_iterator) if target else make_iterator(EpochStart())
            state.expected_steps = self._expected_steps(items, max_steps)
            self._newest, self._newest_key = items, key
            yield from self._take_steps(items, loop, key)
            self._rounds.end_round()
        finally:
            self._timeline.note("leave", key)
            self._newest = None
            self._controller.loop_ends(state.step)
        if outermost and self._may_continue():
            # With a larger max_steps, a later attempt can resume inside this loop.
            position = self._position_in(items, loop) if items.was_cut_short else state.position()
            self._boundary(position, continues=False, is_last=is_first_of_its_line, source=iterable)

    def _take_steps(self, items: EpochIterator, loop: int, key: int) -> Iterator[Any]:
        state, timeline, controller = self._state, self._timeline, self._controller
        heartbeat = self._context.heartbeat.bytes
        epoch = -1 if state.epochs is None else state.epoch
        first, rounds = True, self._rounds
        rounds.resume()
        for batch, item in timeline.fetching(items):
            state.current, step, finished = item, item.step, False
            try:
                if not item.is_last:
                    self._models.disable_sync()
                self._yielded += 1
                if rounds.count:
                    rounds.begin_step()
                yield batch
                finished = True
                if rounds.count and item.is_last:
                    rounds.end_step()
                if item.samples == 0 and not item.backward_calls:
                    self._warn_of_filler()
                if step.buffers_from and item.is_last:
                    # DDP gives every rank the BatchNorm statistics of rank 0, which must not be those of filler.
                    broadcast_buffers(self._models_on_all_ranks(), step.buffers_from)
            finally:
                if state.current is item:  # A loop that was left by `break` may be closed during a later one.
                    state.current = None
                    self._models.restore_sync()
                if item.is_last and (finished or item.was_used):  # A `break` may come before the work, or after it.
                    timeline.note("end", key, epoch, -1 if step.samples is None else step.samples, value=state.step)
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
            must_act = decision is not CONTINUE
            if must_act and not self._carry_out(decision, self._position_in(items, loop), items.source, items):
                return
            if must_act or first:
                self._check_state_once(items.source)
                timeline.note("begin", key)
                first = False

    def _position_in(self, items: EpochIterator, loop: int) -> Position:
        extent = {"length": items.length, "ran_out": items.ran_out, "parts": shard_sizes_checksum(items.source)}
        return self._state.position(loop=loop, offset=items.offset, yielded=self._yielded, **extent)

    def _boundary(self, position: Position, *, continues: bool, is_last: bool = False, source: object = None) -> bool:
        """Votes between two loops or epochs. Returns whether the loops continue."""
        self._context.heartbeat.beat()
        decision = self._controller.at_boundary(position.step, self._epochs_done, continues=continues, is_last=is_last)
        if decision is not CONTINUE and not self._carry_out(decision, position, source):
            self._fast_forward.finish()
            return False
        if self._epochs_done:
            self._check_state_once()
        return True

    def _carry_out(
        self, decision: Decision, position: Position, source: object, items: EpochIterator | None = None
    ) -> bool:
        """Saves and stops as decided, and returns whether the loops continue. `items` is the open loop, if any."""
        if decision.stop is StopReason.SCRIPT:  # Training is over, and its last checkpoint must have all its steps.
            self._rounds.end_round()
        resume_state = self._fast_forward.resume_state(position)
        captured = self._capture(source) if decision.save else None  # The next line may read ahead.
        if items is not None and not (self._fast_forward.is_tracked(items.source) or items.has_more()):
            return True  # The next boundary decides again. Resumed here, the script would run a loop of no steps.
        if decision.save:
            self._has_checked_state = True
            decision = self._controller.saved(*self._save_as_decided(decision, resume_state, captured))
            self._context.writer_thread.release()  # Only now, or it would take the GIL from the vote.
        if decision.stop is StopReason.SCRIPT and self._rounds.have_unshared_steps:  # It came during that save.
            self._rounds.end_round()
            self._save_as_decided(decision, resume_state, captured := self._capture(source))
            self._context.writer_thread.release()
        if decision.stop:
            if self._checkpointer.is_writing and not self._checkpointer.wait():
                self._save_as_decided(decision, resume_state, captured or self._capture(source))
            self._controller.confirm_stop()
        return self._may_continue()

    def _capture(self, source: object) -> Captured | UsageError:
        with self._rounds.shared_weights(only_if_finite=True):
            return self._checkpointer.capture(source)

    def _save_as_decided(
        self, decision: Decision, resume_state: ResumeState, captured: Captured | UsageError | None
    ) -> tuple[float, Future[Flush] | None]:
        start = time.monotonic()
        try:
            return self._save(resume_state, captured, self._controller.save_purpose)
        except NonFiniteWeights as error:  # The run continues, since the script may recover. It is not requeued.
            if self._controller.would_pause() and decision.stop is not StopReason.CANCEL:
                raise
            if self._context.group.rank == 0:
                self._context.recorder.warn_once("not finite", str(error))
            return time.monotonic() - start, None

    def _save(
        self,
        resume_state: ResumeState,
        captured: Captured | UsageError | None = None,
        purpose: SavePurpose = SavePurpose.LAST,
    ) -> tuple[float, Future[Flush] | None]:
        message = self._controller.requests.messages.get(StopReason.SCRIPT)
        resume_state = resume_state._replace(stop_message=message)
        with self._rounds.shared_weights(only_if_finite=True):
            return self._checkpointer.save(resume_state, captured=captured, purpose=purpose)

    def _save_after_break(self, position: Position) -> None:
        if not self._controller.stopped and self._controller.should_save_after_break(position.step):
            try:
                self._save(self._fast_forward.resume_state(position))
            except UsageError as error:  # A generator is being closed, so Python would only print the error.
                self._context.log_on_main(str(error))

    def _check_state_once(self, source: object = None) -> None:
        """After the attempt's first step or epoch, refuses what a later save would refuse."""
        if not self._has_checked_state:
            self._has_checked_state = True
            self._checkpointer.registry.check_all_claimed()
            controller = self._controller
            if controller.can_save() and not (controller.has_timed_a_save or controller.a_rank_has_exited):
                self._checkpointer.check(source)

    def _may_begin_loop(self) -> bool:
        """Around the loop may be one of the script's own, which waits for a step that will never come."""
        if self._may_continue():
            return True
        self._empty_loops += 1
        if self._empty_loops == _EMPTY_LOOPS_TO_WARN:
            self._context.log_on_main(_STOPPED)
        if self._empty_loops > _MAX_EMPTY_LOOPS:
            raise UsageError(_STOPPED)
        return False

    def _may_continue(self) -> bool:
        if stop := self._controller.stopped:
            exit_if_paused(stop, self._context.group.rank)
        return stop is None

    def _expected_steps(self, items: EpochIterator, max_steps: float) -> int | None:
        state = self._state
        if items.remaining is None:
            return None
        later_epochs = 0 if state.epochs is None else state.epochs - state.epoch - 1
        return int(min(max_steps, state.step + items.remaining + later_epochs * (items.steps_per_epoch or 0)))

    def _warn_of_filler(self) -> None:
        if self._models.live() or fsdp2.modules() or fsdp1.wrappers():
            self._context.recorder.warn_once(
                "filler",
                f"rank {self._context.group.rank} ran out of data and got a filler batch, but skipped job.backward."
                " Call job.backward(loss) in every step. A plain loss.backward() trains on the filler, and without a"
                " backward pass the other ranks wait for this one.",
            )
