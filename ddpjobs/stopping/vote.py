"""The vote by which all ranks save and stop at the same step.

Each rank hands in a vote, and the tally is the largest of each field. A decision follows from the tally, the step and
the policy alone, and so do the steps of the next vote. A rank's own clock and wishes reach it only through its vote.

Inside a loop of short steps, a vote is posted at one step and read at a fixed later one, so no rank waits. A vote
blocks after a loop's first step, after a long step, after a save, and at an edge: the start or the end of an epoch, or
of a loop that is in none.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from ddpjobs.stopping.forecast import WORK_PER_SAVE, Costs, Leg, Policy, Timings
from ddpjobs.util.durations import Interval
from ddpjobs.util.errors import UsageError

VOTE_SECONDS = 0.4
"""The time between two votes. A step that takes longer is long."""
MAX_STRIDE = 64
"""The most steps between two votes, which bounds the delay if steps suddenly turn slow."""
SUDDEN_SLOWDOWN = 64
"""Votes come oftener near the deadline, so that it holds if steps turn this many times as slow at once."""
_STRIDE_GROWTH = 8
_STEPS_PER_LAG = 4


class StopReason(IntEnum):
    """Why to stop. A later one beats an earlier one."""

    NONE = 0
    LIMIT = 1
    ASKED = 2
    SIGNAL = 3
    CANCEL = 4


class StopVote(NamedTuple):
    """Durations and flags, never a clock's reading."""

    gone: float = 0.0
    """The rank has left its script."""
    wish: float = 0.0
    stragglers: float = -math.inf
    """The time left, negated. Rank 0 alone gives it."""
    nearness: float = -math.inf
    """The steps left in the loop, negated."""
    unsaved: float = 0.0
    """The seconds since the last save."""
    tracking: float = 0.0
    not_tracking: float = 0.0
    leaving: float = 0.0
    """The rank has left the loops by `break`."""
    staying: float = 0.0
    costs: Costs = Costs()

    def as_numbers(self) -> list[float]:
        return [*self[:-1], *self.costs]

    @classmethod
    def of_numbers(cls, numbers: Sequence[float]) -> "StopVote":
        plain = len(cls._fields) - 1
        return cls._make([*numbers[:plain], Costs(*numbers[plain:])])


class Decision(NamedTuple):
    save: bool
    halt: StopReason


class VoteChannel(Protocol):
    """Carries one vote at a time."""

    def post(self, vote: StopVote) -> None: ...
    def nudge(self) -> None: ...
    def read(self) -> StopVote: ...


class StopVoter:
    def __init__(
        self,
        channel: VoteChannel,
        policy: Policy,
        timings: Timings,
        *,
        clock: Callable[[], float],
        time_left: Callable[[], float],
        wish: Callable[[], StopReason],
        step: int,
    ) -> None:
        self._channel, self.policy, self._timings = channel, policy, timings
        self._clock, self._time_left, self._wish = clock, time_left, wish
        self.tracking = False
        self.totals = StopVote()
        """The last one that was read."""
        self.tallied_at = self._posted_at = clock()
        """When this rank handed in its vote for that."""
        self._every_steps = policy.every.steps if policy.every else math.inf
        self._saved_step, self._saved_at = step, clock()
        self._leg: tuple[Leg, float, int] | None = None
        self._first_step_began: float | None = None
        self._next: float = 0
        """The step after which there is something to do."""
        self._stride = 1
        self._posted: int | None = None
        self._blocks = True

    def loop_begins(self) -> None:
        self._first_step_began, self._next, self._stride, self._blocks = self._clock(), 0, 1, True

    def loop_ends(self, step: int) -> None:
        self._first_step_began = None
        if self._leg and self._leg[0] == "steps":
            self._leg = "gap", self._clock(), step

    def after_step(self, step: int, remaining: int | None) -> Decision | None:
        """`remaining` is the steps that the loop has left, if that is known."""
        if step < self._next:
            if self._posted is not None:
                self._channel.nudge()
            return None
        if remaining == 0 or self.totals.gone:  # What is due after the last batch waits for the next edge.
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

    def at_edge(self, step: int, *, goes_on: bool, last_epoch: bool = False) -> Decision | None:
        """`goes_on`: an epoch or a loop begins here. Otherwise one has ended, and none may follow."""
        if self.totals.gone:
            return None
        self._post(step, None, "lead" if goes_on else None if last_epoch else "gap")
        self._read()
        totals, policy = self.totals, self.policy
        needed = policy.seconds_for_lead(totals.costs, self.tracking)
        if goes_on:
            return self._decide(step, needed)
        if last_epoch:  # The code after the loops may fail or run out of time, and that must not cost the training.
            worth_it = policy.every != Interval()
        else:
            worth_it = policy.every is None and totals.unsaved >= WORK_PER_SAVE * totals.costs.save
        decision = self._decide(step, needed + totals.costs.gap, worth_it)
        return Decision(self.tracking, StopReason.NONE) if decision and decision.halt is StopReason.LIMIT else decision

    def after_break(self, step: int) -> bool:
        """Whether to save, as at the loops' normal end. A rank that leaves them alone cannot."""
        if self.totals.gone or self.policy.every == Interval():
            return False
        self._post(step, None, None, leaving=True)
        self._read()
        return not (self.totals.gone or self.totals.staying)

    def epochs_begin(self) -> None:
        self._timings.forget_leads()

    def saved(self, step: int, seconds: float) -> None:
        """The save's time counts for no leg, and the next vote comes at once."""
        self._timings.add_save(seconds)
        self._saved_step, self._saved_at = step, self._clock()
        self._leg, self._next, self._blocks = None, 0, True

    def _post(self, step: int, remaining: int | None, leg: Leg | None, *, leaving: bool = False) -> None:
        if self._posted is not None:  # Its loop has ended, or a save is due. The new vote says all that it did.
            self._read()
        now = self._clock()
        if self._leg:
            self._timings.add(self._leg[0], now - self._leg[1], step - self._leg[2])
        self._leg = leg and (leg, now, step)
        if not self.totals.gone:
            facts = self._wish(), -self._time_left(), -(remaining or 0), now - self._saved_at
            self._channel.post(
                StopVote(0, *facts, self.tracking, not self.tracking, leaving, not leaving, self._timings.costs())
            )
            self._posted, self._posted_at = step, now

    def _read(self) -> int | None:
        posted, self._posted = self._posted, None
        if posted is not None:
            self.totals, self.tallied_at = self._channel.read(), self._posted_at
        if self.totals.tracking and self.totals.not_tracking:
            raise UsageError("some ranks have called job.track, and others have not. Call it on every rank.")
        return posted

    def _decide_in_loop(self, step: int, posted: int) -> Decision | None:
        totals = self.totals
        self._blocks = totals.costs.step >= VOTE_SECONDS
        spare = -totals.stragglers - self.policy.seconds_to_stop(totals.costs, self.tracking)
        fitting = (
            max(0.0, min(VOTE_SECONDS, spare / SUDDEN_SLOWDOWN)) / totals.costs.step if totals.costs.step else math.inf
        )
        self._stride = max(1, int(min(fitting, self._stride * _STRIDE_GROWTH, MAX_STRIDE)))
        post_at = step + 1 if self._blocks else max(posted + self._stride, step + (posted == step))
        ahead = post_at - posted + (0 if self._blocks else _lag(self._stride))
        needed = self.policy.seconds_for_steps(
            totals.costs, self.tracking, ahead, may_end_loop=-totals.nearness <= ahead
        )
        decision = self._decide(step, needed)
        if post_at == step and not decision:
            self._post(step, max(0, int(-totals.nearness) - (step - posted)), "steps")
            post_at += _lag(self._stride)
        self._wake_at(post_at)
        return decision

    def _decide(self, step: int, needed: float, worth_saving: bool = False) -> Decision | None:
        totals, policy = self.totals, self.policy
        if totals.gone or totals.leaving:  # No save could finish.
            return None
        halt = StopReason(int(totals.wish))
        signalled_for_limit = halt is StopReason.SIGNAL and totals.stragglers > -1  # By the supervisor or by Slurm.
        if signalled_for_limit or (not halt and -totals.stragglers < needed):
            halt = StopReason.LIMIT
        # The first save comes at once. It shows that saving works, and tells the forecast how long it takes.
        first = not totals.costs.save and (policy.every is None or totals.stragglers > -math.inf)
        due = first or self._steps_are_due(step) or totals.unsaved >= policy.save_seconds(totals.costs)
        save = self.tracking and bool(halt or due or worth_saving)
        return Decision(save, halt) if save or halt else None

    def _steps_are_due(self, step: int) -> bool:
        return step >= self._next_save_step()

    def _next_save_step(self) -> float:
        every = self._every_steps
        return (self._saved_step // every + 1) * every if self.tracking else math.inf

    def _wake_at(self, step: int) -> None:
        self._next = min(step, self._next_save_step())


def _lag(stride: int) -> int:
    """The steps from posting a vote to reading the tally."""
    return -(-stride // _STEPS_PER_LAG)
