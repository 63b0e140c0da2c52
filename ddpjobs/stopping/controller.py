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
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.forecast import Policy, Timings
from ddpjobs.stopping.requests import StopRequests
from ddpjobs.stopping.vote import Decision, StopReason, StopVoter, VoteChannel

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


class StopController(StopVoter):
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
        on_save: Callable[[float, float], None] = lambda save, gap: None,
        on_stop: Callable[[Stop], None] = lambda stop: None,
    ) -> None:
        """`step` is the step that the loop resumes from. Only rank 0's `deadline` counts.

        `on_save` gets the seconds of a save and of the gap between two loops, for the next attempt's `timings`.
        """
        self._group, self._deadline = group, deadline
        self._on_save, self._on_stop = on_save, on_stop
        self.requests = requests
        self.stopped: Stop | None = None
        super().__init__(
            group.vote_channel,
            policy,
            timings or Timings(),
            clock=deadline.clock,
            time_left=(lambda: math.inf) if group.rank else deadline.left,
            request=requests.strongest,
            can_save=can_save,
            step=step,
        )
        self._followed_tally = self.tally
        self._step, self._epochs = step, 0
        self._saved_work = step, 0
        self._reason = StopReason.NONE
        self._vote_again: Callable[[], Decision | None] = lambda: None

    def after_step(self, step: int, remaining: int | None = None) -> Decision:
        """Every rank calls it after each step. `step` counts the finished steps, and `remaining` the loop's others."""
        if decision := self._vote_after_step(step, remaining):
            return self._answer(decision, step, partial(self._vote_after_step, step, remaining))
        return CONTINUE

    def saved(self, seconds: float) -> Decision:
        """Reports the save that was asked for. A slow save may leave no time to continue, so this decides again."""
        self._saved_work = self._step, self._epochs
        self._note_save(self._step, seconds)
        self._on_save(seconds, self.tally.costs.gap)
        decision = Decision(False, self._reason) if self._reason else self._vote_again()
        return self._answer(decision, self._step, self._vote_again)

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
        tally = self.tally
        if self._group.rank and tally is not self._followed_tally and not tally.gone:
            self._followed_tally = tally
            self._deadline.follow(tally.time_left - (self._deadline.clock() - self.tallied_at))
        return max(0.0, self._deadline.left())

    @property
    def has_timed_a_save(self) -> bool:
        return bool(self.tally.costs.save)

    @property
    def a_rank_has_exited(self) -> bool:
        """If so, no save can finish, and every decision is to continue."""
        return bool(self.tally.gone)

    def at_boundary(self, step: int, epochs: int, *, continues: bool, is_last: bool = False) -> Decision:
        """Every rank calls it between loops. `epochs` counts those that this attempt has finished.

        `continues`: an epoch or a loop begins here. Otherwise one has ended, and `is_last` says that training has.
        """
        self._epochs = epochs
        vote = partial(self._vote_at_boundary, step, continues=continues, is_last=is_last)
        return self._answer(vote(), step, vote)

    def _answer(self, decision: Decision | None, step: int, vote_again: Callable[[], Decision | None]) -> Decision:
        save, self._reason = decision or CONTINUE
        self._step, self._vote_again = step, vote_again
        save = save and (step, self._epochs) != self._saved_work
        return Decision(save, self._reason) if save or self._reason else CONTINUE
