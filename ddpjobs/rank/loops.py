"""Where a rank stands in its epochs and steps, and the loops that move it on. They are where the job votes."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ddpjobs.config.errors import UsageError
from ddpjobs.observe.pulse import BEAT, STARTED
from ddpjobs.rank.pilot import Pilot
from ddpjobs.rank.replay import Replay
from ddpjobs.rank.session import Session
from ddpjobs.rank.vote import Decision
from ddpjobs.training.loader import Loader
from ddpjobs.training.passes import Pass, Step
from ddpjobs.training.position import Position
from ddpjobs.training.randomness import Stage


class Place:
    """Where the script is. Unlike its loops, it exists in a rank's child processes too."""

    def __init__(self, start: Position | None) -> None:
        self.step = start.step if start else 0
        self.epoch = (start and start.epoch) or 0
        self.epochs: int | None = None
        """The length of the `job.epochs` that is open."""
        self.outer = 0
        """The outermost loops that have begun."""
        self.loops = 0
        """The `job.steps` that have begun in this epoch."""
        self.current: Step | None = None
        self.expected_steps: int | None = None
        """The step at which training will end, if the loops go on as they are."""

    def open_epoch(self) -> int | None:
        return None if self.epochs is None else self.epoch

    def as_numbers(self) -> tuple[int, int, int]:
        """For a loader to shuffle by."""
        if self.epochs is None:
            return 0, 0, max(0, self.outer - 1)
        return self.epoch + 1, max(0, self.loops - 1), self.outer - 1

    def position(self, **in_loop: Any) -> Position:
        return Position(step=self.step, outer=max(0, self.outer - 1), epoch=self.open_epoch(), **in_loop)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """For work that interrupts a step and has samples of its own."""
        step, self.current = self.current, None
        try:
            yield
        finally:
            self.current = step


class Loops:
    def __init__(self, session: Session, place: Place, pilot: Pilot, replay: Replay) -> None:
        self._session, self._place, self._pilot, self._replay = session, place, pilot, replay
        self._timeline, self._keys = session.watch.timeline, itertools.count()
        self._interruptible = True
        self._epochs_done = 0
        self._newest: object = None
        """The `job.steps` that began last, while it is open."""

    @property
    def are_open(self) -> bool:
        return self._place.epochs is not None or self._newest is not None

    def epochs(self, n: int, interruptible: bool) -> Iterator[int]:
        if self._pilot.voter.tracking and self._place.epochs is not None:
            raise UsageError("job.epochs cannot run inside another, in a job that saves. Use range for the inner one.")
        return self._as_outermost(self._epochs(n, interruptible), in_epochs=True)

    def steps(self, iterable: Iterable[Any]) -> Iterator[Any]:
        place = self._place
        if place.epochs is None:
            yield from self._as_outermost(self._steps(iterable, 0), in_epochs=False)
        elif self._pilot.may_begin():
            loop, place.loops = place.loops, place.loops + 1
            try:
                yield from self._steps(iterable, loop)
            finally:
                self._passes("after-loop", loop)

    def _as_outermost(self, loop: Iterator[Any], *, in_epochs: bool) -> Iterator[Any]:
        self._pilot.wishes.catch_signals()
        outer, self._place.outer = self._place.outer, self._place.outer + 1
        try:
            if self._pilot.may_begin() and not self._replay.skips(outer, in_epochs=in_epochs):
                yield from loop
        finally:
            self._passes("after-outer", outer)

    def _passes(self, stage: Stage, number: int = 0) -> None:
        if self._pilot.voter.tracking and not (self._pilot.halt or sys.is_finalizing()):
            self._replay.passes(stage, number)

    def _epochs(self, n: int, interruptible: bool) -> Iterator[int]:
        place, replay = self._place, self._replay
        self._pilot.voter.epochs_begin()
        place.epochs, self._interruptible = n, interruptible
        try:
            for epoch in itertools.count((replay.target and replay.target.epoch) or 0):
                place.epoch, place.loops = epoch, 0
                if replay.target and (replay.target.loop is None or epoch >= n):
                    replay.arrive()
                if not replay.target:
                    replay.trail.forget("epoch", "after-loop", "loop")
                if not self._edge(place.position(), goes_on=epoch < n, last_epoch=epoch >= n) or epoch >= n:
                    return
                self._passes("epoch")
                yield epoch
                if replay.target:
                    raise replay.lost()
                if not self._pilot.may_go_on():
                    return
                self._epochs_done += 1
        finally:
            place.epochs, self._interruptible = None, True

    def _steps(self, iterable: Iterable[Any], loop: int) -> Iterator[Any]:
        place, replay, outermost = self._place, self._replay, self._place.epochs is None
        if (target := replay.target) and target.loop is None:  # It was saved after this loop's end.
            replay.arrive()
            return
        if target and target.loop != loop:
            return
        if not target and (outermost or not isinstance(iterable, Loader)):
            self._passes("loop")
        if outermost and not self._edge(place.position(loop=0), goes_on=True):
            return
        self._pilot.voter.loop_begins()
        self._timeline.note("begin", key := next(self._keys))
        try:
            items = replay.rejoin(iterable) if target else Pass(iterable)
            place.expected_steps = self._expected_steps(iterable, items)
            self._newest = items
            yield from self._take_steps(items, loop, key)
        finally:
            self._timeline.note("leave", key)
            self._newest = None
            self._pilot.voter.loop_ends(place.step)
        if outermost and self._pilot.may_go_on():
            self._edge(place.position(), goes_on=False)

    def _take_steps(self, items: Pass, loop: int, key: int) -> Iterator[Any]:
        place, timeline, voter, pulse = self._place, self._timeline, self._pilot.voter, self._session.pulse.bytes
        epoch, first = -1 if place.epochs is None else place.epoch, True
        for batch, step in timeline.fetching(items):
            place.current, finished = step, False
            try:
                yield batch
                finished = True
            finally:
                place.current = None
                if finished or step.worked:  # A `break` may come before the step's work, or after it.
                    timeline.note("end", key, place.step, epoch, -1 if step.samples is None else step.samples)
                    place.step += 1
                    pulse[BEAT] = pulse[STARTED] = 1
            if self._newest is not items and voter.tracking:
                raise UsageError(
                    "two job.steps overlap, and a job that saves can keep its place in one alone."
                    " Loop plainly over the inner one, or join the two: job.steps(zip(a, b))."
                )
            decision = voter.after_step(place.step, items.remaining) if self._interruptible else None
            if decision or first:
                if decision and not self._obey_in_loop(decision, items, loop):
                    return
                self._pilot.check_once()
                timeline.note("begin", key)
                first = False

    def _obey_in_loop(self, decision: Decision, items: Pass, loop: int) -> bool:
        position = self._place.position(loop=loop, offset=items.offset, length=items.length)
        bookmark = self._replay.bookmark(position)
        if not (self._replay.keeps_own_place(items.source) or items.has_more()):
            return True  # The next edge decides again. Resumed here, the script would run a loop of no steps.
        voter = self._pilot.voter
        return self._pilot.obey(
            decision, bookmark, self._epochs_done, lambda: voter.after_step(position.step, items.remaining)
        )

    def _edge(self, position: Position, *, goes_on: bool, last_epoch: bool = False) -> bool:
        """Whether the loops go on."""

        def vote() -> Decision | None:
            return self._pilot.voter.at_edge(position.step, goes_on=goes_on, last_epoch=last_epoch)

        self._session.pulse.beat()
        decision = vote()
        if decision and not self._pilot.obey(decision, self._replay.bookmark(position), self._epochs_done, vote):
            self._replay.arrive()
            return False
        if self._epochs_done:
            self._pilot.check_once()
        return True

    def _expected_steps(self, iterable: Iterable[Any], items: Pass) -> int | None:
        place = self._place
        if items.remaining is None:
            return None
        later_epochs = 0 if place.epochs is None else place.epochs - place.epoch - 1
        each = len(iterable) if isinstance(iterable, Loader) else items.length or 0
        return place.step + items.remaining + later_epochs * each
