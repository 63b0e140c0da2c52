"""The loops that move a rank through its epochs and steps. They are where the job votes."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ddpjobs.observe.heartbeat import BEAT, STARTED
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.fast_forward import FastForward
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.rank.job.decisions import StopController
from ddpjobs.stopping.vote import Decision
from ddpjobs.training.data.epoch_iterator import EpochIterator, EpochStart, LoaderIterator, shard_sizes_checksum
from ddpjobs.training.data.loader import Loader
from ddpjobs.training.data.padded_iterator import PaddedIterator
from ddpjobs.training.ddp.evaluation import broadcast_buffers
from ddpjobs.training.ddp.models import DdpModels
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
        place: LoopState,
        stop_controller: StopController,
        replay: FastForward,
        models: DdpModels,
        before_loops: Callable[[int], None],
    ) -> None:
        self._models, self._before_loops = models, before_loops
        self._lines: set[object] = set()
        self._yielded = 0
        self._context, self._place, self._stop_controller, self._replay = context, place, stop_controller, replay
        self._timeline, self._keys = context.watch.timeline, itertools.count()
        self._interruptible = True
        self._epochs_done = 0
        self._caps: list[float] = []
        """The `max_steps` of each `job.steps` of this epoch."""
        self._newest: object = None
        """The `job.steps` that began last, while it is open."""

    @property
    def are_open(self) -> bool:
        return self._place.epochs is not None or self._newest is not None

    def epochs(self, n: int, interruptible: bool) -> Iterator[int]:
        if self._stop_controller.voter.tracking and self._place.epochs is not None:
            raise UsageError("job.epochs cannot run inside another, in a job that saves. Use range for the inner one.")
        return self._as_outermost(self._epochs(n, interruptible), in_epochs=True)

    def steps(self, iterable: Iterable[Any], limits: Limits) -> Iterator[Any]:
        place = self._place
        if place.epochs is None:
            yield from self._as_outermost(self._steps(iterable, limits, 0), in_epochs=False)
        elif self._stop_controller.may_begin():
            loop, place.loops = place.loops, place.loops + 1
            self._caps.append(limits.max_steps)
            if self._stop_controller.voter.tracking:
                self._replay.begins_loop(place.position())
            try:
                yield from self._steps(iterable, limits, loop)
            finally:
                self._passes("after-loop", loop)

    def _as_outermost(self, loop: Iterator[Any], *, in_epochs: bool) -> Iterator[Any]:
        self._stop_controller.stop_requests.catch_signals()
        if self._stop_controller.voter.tracking and not (
            self._stop_controller.halt or self._stop_controller.voter.totals.gone
        ):
            self._replay.begins_loop(self._place.position())
            self._before_loops(self._place.outer)
        outer, self._place.outer = self._place.outer, self._place.outer + 1
        try:
            if self._stop_controller.may_begin() and not self._replay.skips(outer, in_epochs=in_epochs):
                yield from loop
        except GeneratorExit:
            if (
                self._stop_controller.voter.tracking
                and not (self._replay.target or sys.is_finalizing())
                and is_closed_by_break()
            ):
                end = {"epoch": self._place.epoch, "is_end": True, "by_break": True} if in_epochs else {}
                self._stop_controller.save_after_break(
                    self._replay.resume_state(replace(self._place.position(), **end))
                )
            raise
        finally:
            self._passes("after-outer", outer)

    def _check_wrappers(self) -> bool:
        """Once for each line of the script that has a loop. Returns whether this was that time."""
        if self._stop_controller.voter.tracking and (frames := user_frames()):
            line = frames[-1].f_code, frames[-1].f_lasti
            if line not in self._lines:
                self._lines.add(line)
                refuse_counting_wrappers()
                return True
        return False

    def _passes(self, stage: Stage, number: int = 0) -> None:
        if self._stop_controller.voter.tracking and not (self._stop_controller.halt or sys.is_finalizing()):
            self._replay.passes(stage, number)

    def _epochs(self, n: int, interruptible: bool) -> Iterator[int]:
        place, replay = self._place, self._replay
        self._stop_controller.voter.epochs_begin()
        place.epochs, self._interruptible = n, interruptible
        is_end = bool(replay.target and replay.target.is_end)
        try:
            self._check_wrappers()
            advance_enumerates((replay.target and replay.target.epoch) or 0)
            for epoch in itertools.count((replay.target and replay.target.epoch) or 0):
                place.epoch, place.loops, self._caps = epoch, 0, []
                if replay.target and (replay.target.loop is None or epoch >= n):
                    replay.arrive()
                if not replay.target:
                    replay.begins_epoch()
                is_last = is_end or epoch >= n
                if not self._edge(place.position(is_end=is_end), goes_on=not is_last, last_epoch=is_last) or is_last:
                    return
                self._passes("epoch")
                yield epoch
                if replay.target:
                    raise replay.lost()
                if not self._stop_controller.may_go_on():
                    return
                self._epochs_done += 1
                is_end = place.step >= max(self._caps, default=math.inf)
        finally:
            place.epochs, self._interruptible = None, True

    def _steps(self, iterable: Iterable[Any], limits: Limits, loop: int) -> Iterator[Any]:
        place, replay, outermost = self._place, self._replay, self._place.epochs is None
        if (target := replay.target) and target.loop is None:  # It was saved after this loop's end.
            replay.arrive()
            return
        if target and target.loop != loop:
            return
        if not target and (outermost or not isinstance(iterable, Loader)):
            self._passes("loop")
        is_first_of_its_line = self._check_wrappers()  # A loop that runs again and again saves as an epoch does.
        self._yielded = (target and target.yielded) or 0
        if outermost and not self._edge(place.position(loop=0), goes_on=True, source=iterable):
            return
        self._models.restore_sync()  # The script may still hold a loop that it has left in mid-step.
        self._stop_controller.voter.loop_begins()
        self._timeline.note("begin", key := next(self._keys))
        try:
            make_pass = partial(self._make_pass, iterable, limits)
            items = replay.rejoin(iterable, make_pass) if target else make_pass(EpochStart())
            place.expected_steps = self._expected_steps(items, limits.max_steps)
            self._newest = items
            yield from self._take_steps(items, loop, key)
        finally:
            self._timeline.note("leave", key)
            self._newest = None
            self._stop_controller.voter.loop_ends(place.step)
        if (
            outermost and self._stop_controller.may_go_on()
        ):  # With a larger max_steps, a later attempt may go on in the loop.
            position = self._position_in(items, loop) if items.was_cut_short else place.position()
            self._edge(position, goes_on=False, last_epoch=is_first_of_its_line, source=iterable)

    def _make_pass(self, iterable: Iterable[Any], limits: Limits, start: EpochStart) -> EpochIterator:
        world, most_steps = self._context.world, max(0, limits.max_steps - self._place.step)
        if isinstance(iterable, Loader):
            return LoaderIterator(iterable, start, most_steps, limits.accumulate)
        tracked = self._replay.keeps_own_place(iterable)
        return PaddedIterator(iterable, start, most_steps, limits.accumulate, world, tracked=tracked)

    def _take_steps(self, items: EpochIterator, loop: int, key: int) -> Iterator[Any]:
        place, timeline, voter, heartbeat = (
            self._place,
            self._timeline,
            self._stop_controller.voter,
            self._context.heartbeat.bytes,
        )
        epoch, first = -1 if place.epochs is None else place.epoch, True
        for batch, item in timeline.fetching(items):
            place.current, step, finished = item, item.step, False
            try:
                if not item.is_last:
                    self._models.disable_sync()
                self._yielded += 1
                yield batch
                finished = True
                if item.samples == 0 and not item.backwards:
                    self._warn_of_filler()
                if step.buffers_from and item.is_last:
                    self._take_buffers_from(step.buffers_from)
            finally:
                if place.current is item:  # A loop that was left by `break` may be closed during a later one.
                    place.current = None
                    self._models.restore_sync()
                if item.is_last and (finished or item.worked):  # A `break` may come before the work, or after it.
                    timeline.note("end", key, place.step, epoch, -1 if step.samples is None else step.samples)
                    place.step += 1
                    heartbeat[BEAT] = heartbeat[STARTED] = 1
            if not item.is_last:
                continue
            if self._newest is not items and voter.tracking:
                raise UsageError(
                    "two job.steps overlap, and a job that saves can keep its place in one alone."
                    " Loop plainly over the inner one, or join the two: job.steps(zip(a, b))."
                )
            decision = voter.after_step(place.step, items.remaining) if self._interruptible else None
            if decision or first:
                if decision and not self._obey_in_loop(decision, items, loop):
                    return
                self._stop_controller.check_once(items.source)
                timeline.note("begin", key)
                first = False

    def _take_buffers_from(self, rank: int) -> None:
        """DDP gives every rank the BatchNorm statistics of rank 0, which must not be those of filler."""
        size = self._context.world.size
        broadcast_buffers([model for model in self._models.live() if model.process_group.size() == size], rank)

    def _position_in(self, items: EpochIterator, loop: int) -> Position:
        extent = {"length": items.length, "ran_out": items.ran_out, "parts": shard_sizes_checksum(items.source)}
        return self._place.position(loop=loop, offset=items.offset, yielded=self._yielded, **extent)

    def _obey_in_loop(self, decision: Decision, items: EpochIterator, loop: int) -> bool:
        position = self._position_in(items, loop)
        resume_state = self._replay.resume_state(position)
        captured = (
            self._stop_controller.capture(items.source) if decision.save else None
        )  # The next line may read ahead.
        if not (self._replay.keeps_own_place(items.source) or items.has_more()):
            return True  # The next edge decides again. Resumed here, the script would run a loop of no steps.
        voter = self._stop_controller.voter
        return self._stop_controller.obey(
            decision,
            resume_state,
            self._epochs_done,
            lambda: voter.after_step(position.step, items.remaining),
            captured,
        )

    def _edge(self, position: Position, *, goes_on: bool, last_epoch: bool = False, source: object = None) -> bool:
        """Whether the loops go on."""

        def vote() -> Decision | None:
            return self._stop_controller.voter.at_edge(position.step, goes_on=goes_on, last_epoch=last_epoch)

        self._context.heartbeat.beat()
        decision = vote()
        captured = self._stop_controller.capture(source) if decision and decision.save else None
        if decision and not self._stop_controller.obey(
            decision, self._replay.resume_state(position), self._epochs_done, vote, captured
        ):
            self._replay.arrive()
            return False
        if self._epochs_done:
            self._stop_controller.check_once()
        return True

    def _expected_steps(self, items: EpochIterator, max_steps: float) -> int | None:
        place = self._place
        if items.remaining is None:
            return None
        later_epochs = 0 if place.epochs is None else place.epochs - place.epoch - 1
        return int(min(max_steps, place.step + items.remaining + later_epochs * (items.steps_per_epoch or 0)))

    def _warn_of_filler(self) -> None:
        if self._models.live():
            self._context.recorder.warn_once(
                "filler",
                f"rank {self._context.world.rank} had no data for a step, and did not call job.backward on its filler."
                " In training it must: loss.backward counts filler as real, and the others wait for a rank that skips.",
            )
