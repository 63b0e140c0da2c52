"""`StopController` tells a training loop when to save and when to stop. Every rank gets the same answers.

for step in range(first + 1, last + 1):
    train()
    decision = controller.after_step(step)
    if decision.save:
        decision = controller.saved(seconds=save())
    if decision.stop:
        controller.confirm_stop()
        break
"""

import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.forecast import SLACK, WORK_PER_SAVE, Costs, Flush, Policy, SavePurpose, Segment, Timings
from ddpjobs.stopping.requests import StopRequests
from ddpjobs.stopping.vote import Decision, StopReason, StopVote, VoteChannel
from ddpjobs.util.durations import Interval
from ddpjobs.util.errors import UsageError

VOTE_SECONDS = 0.4
"""The time between two votes. A step that takes longer is long."""
MAX_STRIDE = 64
"""The most steps between two votes, which bounds the delay if steps suddenly turn slow."""
SUDDEN_SLOWDOWN = 64
"""Votes come more often near the deadline, so that it holds if steps turn this many times as slow at once."""
FLUSH_TIMEOUT_FACTOR, MIN_FLUSH_TIMEOUT_SECONDS, UNTIMED_FLUSH_TIMEOUT_SECONDS = 10, 60.0, 900.0
"""A background write is taken to hang after this many times the length of a save."""
STOP_TIMEOUT_FACTOR, MIN_STOP_TIMEOUT_SECONDS = 2, 10.0
"""The same once the job is to stop, since preemption often leaves only 30 s for the last save."""
_MIN_WAIT_SECONDS = 1.0
_STRIDE_GROWTH = 8
_STEPS_PER_LAG = 4

CONTINUE = Decision(save=False, stop=StopReason.NONE)

_T = TypeVar("_T")


class StopGroup(Protocol):
    """The ranks that stop together."""

    rank: int

    @property
    def vote_channel(self) -> VoteChannel: ...
    def all_gather(self, value: _T) -> list[_T]: ...


class Stop(NamedTuple):
    """A stop that all ranks have agreed on."""

    reason: StopReason
    message: str
    step: int
    pause: bool
    """True if the ranks must exit the script, to be resumed later. Otherwise only the loops end."""


class FlushTimeouts(NamedTuple):
    """In seconds, for the part of an asynchronous save that runs in the background."""

    write: float = math.inf
    """How long the next one may take."""
    wait: float = math.inf
    """How long training may wait for the one that is under way. After that, there is still time for a new save."""


class StopController:
    """A script with epochs or several loops also calls `at_boundary`, `loop_begins` and `loop_ends`."""

    def __init__(
        self,
        group: StopGroup,
        policy: Policy,
        deadline: Deadline,
        requests: StopRequests,
        *,
        step: int = 0,
        timings: Timings | None = None,
        can_save: Callable[[], bool] = lambda: True,
        on_save: Callable[[Costs], None] = lambda costs: None,
        on_stop: Callable[[Stop], None] = lambda stop: None,
    ) -> None:
        """`step` is the step that the loop resumes from. Only rank 0's `deadline` counts.

        `on_save` gets the costs after each save, for the next attempt's `timings`.
        """
        self._group, self._channel = group, group.vote_channel
        self._deadline, self._clock = deadline, deadline.clock
        self._policy, self._timings = policy, timings or Timings()
        self._on_save, self._on_stop = on_save, on_stop
        self.requests, self.can_save = requests, can_save
        self.stopped: Stop | None = None
        self.save_purpose = SavePurpose.LAST
        """Of the save that the last decision asked for."""
        self._tally = self._followed_tally = StopVote()
        self._tallied_at = self._posted_at = self._saved_at = self._clock()
        """When this rank posted its vote for the last tally, posted its last vote, and last saved."""
        self._posted: int | None = None
        """The step of the vote whose tally has not been read yet."""
        self._segment: tuple[Segment, float, int] | None = None
        self._step = self._saved_step = step
        self._epochs = self._saved_epochs = 0
        self._reason = StopReason.NONE
        self._pause_step = self._flush_due = math.inf
        self._vote_again: Callable[[], Decision] = lambda: CONTINUE
        self.loop_begins()

    def loop_begins(self) -> None:
        self._first_step_began: float | None = self._clock()
        self._next: float = 0
        """The step after which there is something to do."""
        self._stride = 1
        self._blocks = True

    def pause_at(self, step: int) -> None:
        """Stops as at the time limit, at the first chance at or after that step. Every rank calls it before then."""
        self._pause_step = step
        self._next = min(self._next, step)

    def after_step(self, step: int, remaining: int | None = None) -> Decision:
        """Every rank calls it after each step. `step` counts the finished steps, and `remaining` the loop's others."""
        if step < self._next:
            if self._posted is not None:
                self._channel.nudge()
            return CONTINUE
        if remaining == 0 or self._tally.gone:  # What is due after the last batch waits for the next boundary.
            return CONTINUE
        if self._blocks or step >= min(self._next_save_step(), self._pause_step):
            if self._first_step_began is not None:
                self._timings.add_first_step(self._clock() - self._first_step_began)
                self._first_step_began = None
            self._post(step, remaining, "steps")
        elif self._posted is None:
            self._post(step, remaining, "steps")
            self._wake_at(step + _lag(self._stride))
            return CONTINUE
        posted = self._read()
        decision = self._decide_in_loop(step, step if posted is None else posted)
        return self._answer(decision, step, partial(self.after_step, step, remaining))

    def saved(self, seconds: float, flush: Future[Flush] | None = None) -> Decision:
        """Reports the save that was asked for. A slow save may leave no time to continue, so this decides again.

        For an asynchronous save, `seconds` is its stall. The caller must wait for `flush` before it stops.
        """
        if flush:
            self._timings.add_async_save(seconds, flush, self._clock())
            self._flush_due = self._clock() + max(
                STOP_TIMEOUT_FACTOR * self._tally.costs.save, MIN_STOP_TIMEOUT_SECONDS
            )
        else:
            self._timings.add_save(seconds, is_periodic=self.save_purpose is not SavePurpose.LAST)
        self._saved_step, self._saved_epochs = self._step, self._epochs
        self._saved_at = self._clock()
        self._segment = None  # The save's time counts for no segment, and the next vote comes at once.
        self._next, self._blocks = 0, True
        self._report_costs()
        return Decision(False, self._reason) if self._reason else self._vote_again()

    def flush_timeouts(self) -> FlushTimeouts:
        costs = self._tally.costs
        write = max(FLUSH_TIMEOUT_FACTOR * costs.save, MIN_FLUSH_TIMEOUT_SECONDS)
        wait = self.time_left() - self._policy.seconds_to_stop(costs._replace(flush_left=0.0), can_save=True)
        if self._reason:
            wait = min(wait, self._flush_due - self._clock())
        return FlushTimeouts(write if costs.save else UNTIMED_FLUSH_TIMEOUT_SECONDS, max(wait, _MIN_WAIT_SECONDS))

    def saved_unasked(self, step: int, seconds: float) -> None:
        """Reports a save that no decision asked for, such as the script's own. It puts off the next one."""
        self._timings.add_save(seconds)
        self._saved_step, self._saved_at = step, self._clock()
        self._report_costs()

    def _report_costs(self) -> None:
        costs = self._timings.costs(self._clock())
        if costs.flush or not costs.flush_left:  # Otherwise the first flush has yet to be timed.
            self._on_save(costs._replace(gap=self._tally.costs.gap))

    def confirm_stop(self) -> Stop:
        """Every rank calls it when it acts on a decision to stop."""
        messages = self._group.all_gather(self.requests.messages.get(self._reason))
        message = next(filter(None, messages), "the job reached its time limit")
        stop = Stop(self._reason, message, self._step, self.would_pause())
        self._on_stop(stop)
        self.stopped = stop
        return stop

    def would_pause(self) -> bool:
        """Whether the last decision is a stop after which the run is to be resumed."""
        if self._reason is StopReason.LIMIT:
            return self._policy.pauses(self.can_save())
        return self.can_save() and self._reason in (StopReason.SIGNAL, StopReason.CANCEL)

    def time_left(self) -> float:
        """Seconds until the deadline. The other ranks learn of changes to rank 0's from the votes."""
        tally = self._tally
        if self._group.rank and tally is not self._followed_tally and not tally.gone:
            self._followed_tally = tally
            self._deadline.follow(tally.time_left - (self._clock() - self._tallied_at))
        return max(0.0, self._deadline.left())

    @property
    def has_timed_a_save(self) -> bool:
        return bool(self._tally.costs.save)

    @property
    def a_rank_has_exited(self) -> bool:
        """If so, no save can finish, and every decision is to continue."""
        return bool(self._tally.gone)

    def at_boundary(self, step: int, epochs: int, *, continues: bool, is_last: bool = False) -> Decision:
        """Every rank calls it between loops. `epochs` counts those that this attempt has finished.

        `continues`: an epoch or a loop begins here. Otherwise one has ended, and `is_last` says that training has.
        """
        if self._tally.gone:
            return CONTINUE
        self._epochs = epochs
        self._post(step, None, "lead" if continues else None if is_last else "gap")
        self._read()
        tally, policy = self._tally, self._policy
        needed = policy.seconds_for_lead(tally.costs, self.can_save())
        if continues:
            decision = self._decide(step, needed)
        else:
            if is_last:  # The code after the loops may fail or run out of time, and that must not cost the training.
                worth_saving = policy.every != Interval()
            else:
                worth_saving = policy.every is None and tally.unsaved >= WORK_PER_SAVE * tally.costs.save
            decision = self._decide(step, needed + tally.costs.gap, worth_saving)
            if decision.stop is StopReason.LIMIT:
                decision = Decision(self.can_save(), StopReason.NONE)
        vote_again = partial(self.at_boundary, step, epochs, continues=continues, is_last=is_last)
        return self._answer(decision, step, vote_again)

    def epochs_begin(self) -> None:
        self._timings.forget_leads()

    def loop_ends(self, step: int) -> None:
        self._first_step_began = None
        if self._segment and self._segment[0] == "steps":
            self._segment = "gap", self._clock(), step

    def should_save_after_break(self, step: int) -> bool:
        """Whether to save, as at the loops' normal end. A rank that leaves them alone cannot."""
        if self._tally.gone or self._policy.every == Interval():
            return False
        self._post(step, None, None, leaving=True)
        self._read()
        return not (self._tally.gone or self._tally.staying)

    def _answer(self, decision: Decision, step: int, vote_again: Callable[[], Decision]) -> Decision:
        """Keeps the decision for `saved` and `confirm_stop`. It asks for no second save of the same work."""
        self._step, self._reason = step, decision.stop
        self._vote_again = vote_again
        save = decision.save and (step, self._epochs) != (self._saved_step, self._saved_epochs)
        return Decision(save, decision.stop) if save or decision.stop else CONTINUE

    def _post(self, step: int, remaining: int | None, segment: Segment | None, *, leaving: bool = False) -> None:
        if self._posted is not None:  # Its loop has ended, or a save is due. The new vote replaces it.
            self._read()
        now = self._clock()
        if self._segment:
            self._timings.add(self._segment[0], now - self._segment[1], step - self._segment[2])
        self._segment = segment and (segment, now, step)
        if not self._tally.gone:
            can_save = self.can_save()
            time_left = math.inf if self._group.rank else self._deadline.left()
            facts = self.requests.strongest(), -time_left, -(remaining or 0), now - self._saved_at
            costs = self._timings.costs(now)
            self._channel.post(StopVote(0, *facts, can_save, not can_save, leaving, not leaving, costs))
            self._posted, self._posted_at = step, now

    def _read(self) -> int | None:
        posted, self._posted = self._posted, None
        if posted is not None:
            self._tally, self._tallied_at = self._channel.read(), self._posted_at
        if self._tally.can_save and self._tally.cannot_save:
            raise UsageError("only some ranks have called job.track. Call job.track on every rank.")
        return posted

    def _decide_in_loop(self, step: int, posted: int) -> Decision:
        tally = self._tally
        self._blocks = tally.costs.step >= VOTE_SECONDS
        spare = tally.time_left - self._policy.seconds_to_stop(tally.costs, self.can_save())
        period = max(0.0, min(VOTE_SECONDS, spare / SUDDEN_SLOWDOWN))
        fitting = period / tally.costs.step if tally.costs.step else math.inf
        self._stride = max(1, int(min(fitting, self._stride * _STRIDE_GROWTH, MAX_STRIDE)))
        post_at = step + 1 if self._blocks else max(posted + self._stride, step + (posted == step))
        ahead = post_at - posted + (0 if self._blocks else _lag(self._stride))
        steps_left = -tally.minus_steps_left
        needed = self._policy.seconds_for_steps(tally.costs, self.can_save(), ahead, may_end_loop=steps_left <= ahead)
        decision = self._decide(step, needed)
        if post_at == step and decision == CONTINUE:
            self._post(step, max(0, int(steps_left) - (step - posted)), "steps")
            post_at += _lag(self._stride)
        self._wake_at(post_at)
        return decision

    def _decide(self, step: int, needed: float, worth_saving: bool = False) -> Decision:
        tally, policy = self._tally, self._policy
        if tally.gone or tally.leaving:  # No save could finish.
            return CONTINUE
        stop = StopReason(int(tally.request))
        signalled_for_limit = stop is StopReason.SIGNAL and tally.time_left < 1  # By the supervisor or by Slurm.
        if signalled_for_limit or (not stop and (tally.time_left < needed or step >= self._pause_step)):
            stop = StopReason.LIMIT
        # The first save comes at once. It shows that saving works, and tells the forecast how long it takes.
        first = not tally.costs.save and (policy.every is None or tally.time_left < math.inf)
        due = first or step >= self._next_save_step() or tally.unsaved >= policy.save_seconds(tally.costs)
        save = self.can_save() and bool(stop or due or worth_saving)
        # A flush would be given up at the stop that follows, and then share the disk with a second write.
        is_near_limit = not first and tally.time_left < needed + SLACK * tally.costs.save
        if stop or worth_saving or is_near_limit:
            self.save_purpose = SavePurpose.LAST
        else:
            self.save_purpose = SavePurpose.FIRST if first else SavePurpose.PERIODIC
        return Decision(save, stop)

    def _next_save_step(self) -> float:
        every = self._policy.every.steps if self._policy.every else math.inf
        return (self._saved_step // every + 1) * every if self.can_save() else math.inf

    def _wake_at(self, step: int) -> None:
        self._next = min(step, self._next_save_step(), self._pause_step)


def _lag(stride: int) -> int:
    """The steps from posting a vote to reading the tally."""
    return -(-stride // _STEPS_PER_LAG)
