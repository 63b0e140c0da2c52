"""The vote by which all ranks save and stop at the same step.

Each rank posts a vote, and the tally is the largest of each field. A decision follows from the tally, the step and
the policy alone, and so do the steps of the next vote. A rank's clock and stop requests count only through its vote.

Inside a loop of short steps, a vote is posted at one step and read at a fixed later one, so no rank waits. A vote
blocks after a loop's first step, after a long step, after a save, and at a boundary: the start or the end of an
epoch, or of a loop outside any epoch.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from ddpjobs.stopping.forecast import Costs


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
