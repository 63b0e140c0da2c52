"""The vote by which all ranks save and stop at the same step.

Each rank posts a vote, and the tally is the largest of each field. A decision follows from the tally, the step and
the policy alone, and so do the steps of the next vote. A rank's clock and stop requests count only through its vote.

Inside a loop of short steps, a vote is posted at one step and read at a fixed later one, so no rank waits. A vote
blocks after a loop's first step, after a long step, after a save, and at a boundary: the start or the end of an
epoch, or of a loop outside any epoch.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from ddpjobs.stopping.forecast import WORK_PER_SAVE, Costs, Policy, Segment, Timings
from ddpjobs.util.durations import Interval
from ddpjobs.util.errors import UsageError

VOTE_SECONDS = 0.4
"""The time between two votes. A step that takes longer is long."""
MAX_STRIDE = 64
"""The most steps between two votes, which bounds the delay if steps suddenly turn slow."""
SUDDEN_SLOWDOWN = 64
"""Votes come more often near the deadline, so that it holds if steps turn this many times as slow at once."""
_STRIDE_GROWTH = 8
_STEPS_PER_LAG = 4


class StopReason(IntEnum):
    """Why to stop. A higher value takes precedence."""

    NONE = 0
    LIMIT = 1
    SCRIPT = 2
    SIGNAL = 3
    CANCEL = 4


class StopVote(NamedTuple):
    """Durations and flags, never a clock's reading."""

    gone: float = 0.0
    """The rank has exited its script."""
    request: float = 0.0
    minus_time_left: float = -math.inf
    """Negated, so that the tally has the smallest. Only rank 0 gives it."""
    minus_steps_left: float = -math.inf
    unsaved: float = 0.0
    """The seconds since the last save."""
    can_save: float = 0.0
    cannot_save: float = 0.0
    leaving: float = 0.0
    """The rank has left the loops by `break`."""
    staying: float = 0.0
    costs: Costs = Costs()

    @property
    def time_left(self) -> float:
        return -self.minus_time_left

    def as_numbers(self) -> list[float]:
        return [*self[:-1], *self.costs]

    @classmethod
    def of_numbers(cls, numbers: Sequence[float]) -> "StopVote":
        plain = len(cls._fields) - 1
        return cls._make([*numbers[:plain], Costs(*numbers[plain:])])


class Decision(NamedTuple):
    save: bool
    stop: StopReason
    """NONE, which is false, to continue."""


class VoteChannel(Protocol):
    """Carries one vote at a time."""

    def post(self, vote: StopVote) -> None: ...
    def nudge(self) -> None: ...
    def read(self) -> StopVote: ...


class StopVoter:
    """The half of `StopController` that schedules the votes and decides from their tallies."""

    def __init__(
        self,
        channel: VoteChannel,
        policy: Policy,
        timings: Timings,
        *,
        clock: Callable[[], float],
        time_left: Callable[[], float],
        request: Callable[[], StopReason],
        can_save: Callable[[], bool],
        step: int,
    ) -> None:
        self._channel, self._policy, self._timings = channel, policy, timings
        self._clock, self._time_left, self._request = clock, time_left, request
        self.can_save = can_save
        self.tally = StopVote()
        """The last tally that was read."""
        self.tallied_at = self._posted_at = clock()
        """When this rank posted its vote for that tally."""
        self._every_steps = policy.every.steps if policy.every else math.inf
        self._saved_step, self._saved_at = step, clock()
        self._segment: tuple[Segment, float, int] | None = None
        self._posted: int | None = None
        self.loop_begins()

    def loop_begins(self) -> None:
        self._first_step_began: float | None = self._clock()
        self._next: float = 0
        """The step after which there is something to do."""
        self._stride = 1
        self._blocks = True

    def loop_ends(self, step: int) -> None:
        self._first_step_began = None
        if self._segment and self._segment[0] == "steps":
            self._segment = "gap", self._clock(), step

    def _vote_after_step(self, step: int, remaining: int | None) -> Decision | None:
        if step < self._next:
            if self._posted is not None:
                self._channel.nudge()
            return None
        if remaining == 0 or self.tally.gone:  # What is due after the last batch waits for the next boundary.
            return None
        if self._blocks or self._steps_are_due(step):
            if self._first_step_began is not None:
                self._timings.add_first_step(self._clock() - self._first_step_began)
                self._first_step_began = None
            self._post(step, remaining, "steps")
        elif self._posted is None:
            self._post(step, remaining, "steps")
            self._wake_at(step + _lag(self._stride))
            return None
        posted = self._read()
        return self._decide_in_loop(step, step if posted is None else posted)

    def _vote_at_boundary(self, step: int, *, continues: bool, is_last: bool = False) -> Decision | None:
        if self.tally.gone:
            return None
        self._post(step, None, "lead" if continues else None if is_last else "gap")
        self._read()
        tally, policy = self.tally, self._policy
        needed = policy.seconds_for_lead(tally.costs, self.can_save())
        if continues:
            return self._decide(step, needed)
        if is_last:  # The code after the loops may fail or run out of time, and that must not cost the training.
            worth_it = policy.every != Interval()
        else:
            worth_it = policy.every is None and tally.unsaved >= WORK_PER_SAVE * tally.costs.save
        decision = self._decide(step, needed + tally.costs.gap, worth_it)
        return (
            Decision(self.can_save(), StopReason.NONE) if decision and decision.stop is StopReason.LIMIT else decision
        )

    def should_save_after_break(self, step: int) -> bool:
        """Whether to save, as at the loops' normal end. A rank that leaves them alone cannot."""
        if self.tally.gone or self._policy.every == Interval():
            return False
        self._post(step, None, None, leaving=True)
        self._read()
        return not (self.tally.gone or self.tally.staying)

    def epochs_begin(self) -> None:
        self._timings.forget_leads()

    def _note_save(self, step: int, seconds: float) -> None:
        """The save's time counts for no segment, and the next vote comes at once."""
        self._timings.add_save(seconds)
        self._saved_step, self._saved_at = step, self._clock()
        self._segment, self._next, self._blocks = None, 0, True

    def _post(self, step: int, remaining: int | None, segment: Segment | None, *, leaving: bool = False) -> None:
        if self._posted is not None:  # Its loop has ended, or a save is due. The new vote replaces it.
            self._read()
        now = self._clock()
        if self._segment:
            self._timings.add(self._segment[0], now - self._segment[1], step - self._segment[2])
        self._segment = segment and (segment, now, step)
        if not self.tally.gone:
            can_save = self.can_save()
            facts = self._request(), -self._time_left(), -(remaining or 0), now - self._saved_at
            self._channel.post(StopVote(0, *facts, can_save, not can_save, leaving, not leaving, self._timings.costs()))
            self._posted, self._posted_at = step, now

    def _read(self) -> int | None:
        posted, self._posted = self._posted, None
        if posted is not None:
            self.tally, self.tallied_at = self._channel.read(), self._posted_at
        if self.tally.can_save and self.tally.cannot_save:
            raise UsageError("only some ranks have called job.track. Call job.track on every rank.")
        return posted

    def _decide_in_loop(self, step: int, posted: int) -> Decision | None:
        tally = self.tally
        self._blocks = tally.costs.step >= VOTE_SECONDS
        spare = tally.time_left - self._policy.seconds_to_stop(tally.costs, self.can_save())
        fitting = (
            max(0.0, min(VOTE_SECONDS, spare / SUDDEN_SLOWDOWN)) / tally.costs.step if tally.costs.step else math.inf
        )
        self._stride = max(1, int(min(fitting, self._stride * _STRIDE_GROWTH, MAX_STRIDE)))
        post_at = step + 1 if self._blocks else max(posted + self._stride, step + (posted == step))
        ahead = post_at - posted + (0 if self._blocks else _lag(self._stride))
        needed = self._policy.seconds_for_steps(
            tally.costs, self.can_save(), ahead, may_end_loop=-tally.minus_steps_left <= ahead
        )
        decision = self._decide(step, needed)
        if post_at == step and not decision:
            self._post(step, max(0, int(-tally.minus_steps_left) - (step - posted)), "steps")
            post_at += _lag(self._stride)
        self._wake_at(post_at)
        return decision

    def _decide(self, step: int, needed: float, worth_saving: bool = False) -> Decision | None:
        tally, policy = self.tally, self._policy
        if tally.gone or tally.leaving:  # No save could finish.
            return None
        stop = StopReason(int(tally.request))
        signalled_for_limit = stop is StopReason.SIGNAL and tally.time_left < 1  # By the supervisor or by Slurm.
        if signalled_for_limit or (not stop and tally.time_left < needed):
            stop = StopReason.LIMIT
        # The first save comes at once. It shows that saving works, and tells the forecast how long it takes.
        first = not tally.costs.save and (policy.every is None or tally.time_left < math.inf)
        due = first or self._steps_are_due(step) or tally.unsaved >= policy.save_seconds(tally.costs)
        save = self.can_save() and bool(stop or due or worth_saving)
        return Decision(save, stop) if save or stop else None

    def _steps_are_due(self, step: int) -> bool:
        return step >= self._next_save_step()

    def _next_save_step(self) -> float:
        every = self._every_steps
        return (self._saved_step // every + 1) * every if self.can_save() else math.inf

    def _wake_at(self, step: int) -> None:
        self._next = min(step, self._next_save_step())


def _lag(stride: int) -> int:
    """The steps from posting a vote to reading the tally."""
    return -(-stride // _STEPS_PER_LAG)
