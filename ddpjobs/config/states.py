"""The states of a run, and the exit code of each."""

from enum import StrEnum
from typing import NamedTuple

WRONG_REQUEST = 2


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    STOPPED = "stopped"
    TIMEOUT = "timeout"
    FAILED = "failed"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"
    """The run was imported, and its files do not say how it ended."""

    @property
    def active(self) -> bool:
        """Whether the run is queued or running."""
        return self in (State.PENDING, State.RUNNING)

    @property
    def died(self) -> bool:
        return self in (State.FAILED, State.TIMEOUT)

    @property
    def exit_code(self) -> int:
        if self in (State.COMPLETED, State.STOPPED):
            return 0
        return 75 if self is State.PAUSED else 1


class Outcome(NamedTuple):
    """A state, and why the run is in it."""

    state: State
    reason: str = ""
