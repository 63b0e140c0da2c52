"""Small JSON files through which a run's processes report progress, stops and failures, and users ask to cancel."""

import os
import socket
import time
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from ddpjobs.config.states import Outcome, State
from ddpjobs.store.run_dir import Mark, RunFolder
from ddpjobs.util.durations import format_duration
from ddpjobs.util.errors import UsageError
from ddpjobs.util.faulthandler_dumps import Stack
from ddpjobs.util.files import read_bytes, replacing
from ddpjobs.util.log import suppress_and_log

RESERVED_BYTES = 1 << 18
MAX_MEGABYTES = 16
"""A control file that is larger, or damaged, counts as not written."""

_Content = TypeVar("_Content")
Cancel = Literal["now", "gently"]


class Pace(msgspec.Struct, frozen=True, kw_only=True):
    """How fast an attempt advances. The times are Unix times."""

    time: float
    """When its latest step ended."""
    step_seconds: float
    """The mean, with evaluations and saves."""
    began: float
    """When its start-up ended."""
    deadline: float | None


class Progress(msgspec.Struct, kw_only=True):
    """Rank 0's progress."""

    attempt: int
    step: int = 0
    total_steps: int | None = None
    epoch: int | None = None
    metrics: dict[str, float | None] = {}
    """The last value of each metric. None stands for one that is not finite, which JSON cannot hold."""
    will_save: bool = False
    """Whether the ranks would save if they were asked to stop: they track something, and are in a loop."""
    pace: Pace | None = None
    mean_step_seconds: float | None = None
    """Of the steps that were kept, in all attempts. It excludes evaluations and saves."""


class StopRecord(msgspec.Struct, kw_only=True):
    """Why the ranks agreed to end their loops early."""

    cause: Literal["limit", "asked", "signal", "cancel"]
    reason: str
    paused: bool
    """Whether the ranks exited the script there. Otherwise the script continued after its loops."""
    step: int
    time: float = msgspec.field(default_factory=time.time)

    @property
    def outcome(self) -> Outcome:
        if self.cause == "signal" and not self.paused:
            lost = "so training did not finish and was not saved. Call job.track to make the script resumable."
            return Outcome(State.FAILED, f"{self.reason} at step {self.step}, {lost}")
        state = State.CANCELLED if self.cause == "cancel" else State.PAUSED if self.paused else State.STOPPED
        return Outcome(state, self.reason)


class Measured(msgspec.Struct, kw_only=True):
    """Timings that one attempt passes to the next one's forecast, in seconds. Zero means not measured."""

    save: float = 0.0
    """From the start of a save until its checkpoint counts."""
    gap: float = 0.0
    save_cost: float = 0.0
    """What a periodic save takes from training."""
    flush: float = 0.0
    """The part of a periodic save that runs in the background."""


class LongWork(msgspec.Struct, kw_only=True):
    """A rank that has not taken a step for a long time but is not hung, since it is computing or doing file I/O."""

    rank: int
    line: str
    seconds: float
    host: str = msgspec.field(default_factory=socket.gethostname)

    def __str__(self) -> str:
        where = f", now at {self.line}" if self.line else ""
        return f"rank {self.rank} on {self.host} has worked for {format_duration(self.seconds)} without a step{where}"


class Failure(msgspec.Struct, kw_only=True):
    """Why one rank ended badly."""

    rank: int
    summary: str
    """What follows "rank 3 on node7", or a whole message if the rank refused to start."""
    kind: Literal["own", "refusal", "disconnected", "told"] = "own"
    """A rank that was `disconnected` from another, or `told` by its launcher to end, is seldom the cause."""
    error: str = ""
    """The exception's type and message. If it came from a DataLoader worker, the original's."""
    stack: Stack = ()
    host: str = msgspec.field(default_factory=socket.gethostname)
    time: float = msgspec.field(default_factory=time.time)


def write_record(path: Path, content: object) -> None:
    with replacing(path, durable=False) as temporary:
        temporary.write_bytes(msgspec.json.encode(content))


def read_record(path: Path, kind: type[_Content]) -> _Content | None:
    try:
        return msgspec.json.decode(read_bytes(path, MAX_MEGABYTES), type=kind)
    except (OSError, UsageError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def write_progress(folder: RunFolder, progress: Progress) -> None:
    write_record(folder.progress, progress)


def read_progress(folder: RunFolder, attempt: int) -> Progress | None:
    progress = latest_progress(folder)
    return progress if progress and progress.attempt == attempt else None


def latest_progress(folder: RunFolder) -> Progress | None:
    """Of whichever attempt was the last to report any."""
    return read_record(folder.progress, Progress)


def steps_before(folder: RunFolder, attempt: int) -> int:
    """The step that the earlier attempts reached."""
    progress = latest_progress(folder)
    return progress.step if progress and progress.attempt < attempt else 0


def write_stop(folder: RunFolder, attempt: int, record: StopRecord) -> None:
    write_record(folder.halt(attempt), record)


def read_stop(folder: RunFolder, attempt: int) -> StopRecord | None:
    return read_record(folder.halt(attempt), StopRecord)


def write_measured(folder: RunFolder, measured: Measured) -> None:
    with suppress_and_log(OSError):
        write_record(folder.timings, measured)


def read_measured(folder: RunFolder) -> Measured:
    return read_record(folder.timings, Measured) or Measured()


def write_long_work(folder: RunFolder, attempt: int, work: LongWork | None) -> None:
    with suppress_and_log(OSError):
        if work:
            write_record(folder.long_work(attempt), work)
        else:
            folder.long_work(attempt).unlink()


def read_long_work(folder: RunFolder, attempt: int) -> LongWork | None:
    return read_record(folder.long_work(attempt), LongWork)


def read_failure(folder: RunFolder, attempt: int, rank: int) -> Failure | None:
    return read_record(folder.failure(attempt, rank), Failure)


def write_failure(folder: RunFolder, attempt: int, failure: Failure, *, overrule: bool = False) -> None:
    """Keeps a rank's first failure, unless `overrule` is set. Never raises, since there is an error already."""
    with suppress_and_log(OSError):
        if overrule or not folder.failure(attempt, failure.rank).exists():
            release_reserved_space(folder)
            write_record(folder.failure(attempt, failure.rank), failure)


def withdraw_failure(folder: RunFolder, attempt: int, rank: int) -> None:
    with suppress_and_log(OSError):
        folder.failure(attempt, rank).unlink()


def reserve_space(folder: RunFolder) -> None:
    """Sets aside a little disk space, so that a failure can still be recorded when the disk is full."""
    with suppress_and_log(OSError):
        folder.reserved_space.write_bytes(os.urandom(RESERVED_BYTES))


def release_reserved_space(folder: RunFolder) -> None:
    with suppress_and_log(OSError):
        folder.reserved_space.unlink()


def write_mark(folder: RunFolder, attempt: int, rank: int, kind: Mark) -> None:
    with suppress_and_log(OSError):
        folder.mark(attempt, rank, kind).touch()


def all_ranks_ended(folder: RunFolder, attempt: int, ranks: int) -> bool:
    return len({*folder.marked_ranks(attempt, "finished"), *folder.marked_ranks(attempt, "dead")}) >= ranks


class Failures:
    """A snapshot of the rank failures of one attempt."""

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._all = [failure for path in folder.failures(attempt) if (failure := read_record(path, Failure))]

    @property
    def first(self) -> Failure | None:
        """The earliest failure that is not the consequence of another."""
        causes = [failure for failure in self._all if failure.kind in ("own", "refusal")]
        return min(causes or self._all, key=lambda failure: failure.time, default=None)

    @property
    def ranks_were_told(self) -> bool:
        """Whether the launcher told ranks to end, though none had failed by itself."""
        kinds = {failure.kind for failure in self._all}
        return "told" in kinds and not kinds & {"own", "refusal"}

    @property
    def peer_vanished(self) -> bool:
        """Whether ranks lost a peer that recorded no failure, as when its node or the network goes down."""
        first = self.first
        return bool(first and first.kind == "disconnected" and not self._folder.marked_ranks(self._attempt, "finished"))

    def blame(self) -> str | None:
        """What ended the attempt, in words."""
        if (first := self.first) is None:
            return None
        if first.kind == "refusal":
            return first.summary
        if first.kind == "disconnected" and (finished := self._folder.marked_ranks(self._attempt, "finished")):
            return (
                f"rank {finished[0]} had already left its script while rank {first.rank} on {first.host} was still"
                " communicating with it. Make every rank run the same steps and collectives."
            )
        return f"rank {first.rank} on {first.host} {first.summary}"


def request_cancel(folder: RunFolder, how: Cancel) -> None:
    write_record(folder.cancel_request, how)


def cancel_requested(folder: RunFolder) -> Cancel | None:
    how = read_record(folder.cancel_request, str)
    return None if how is None else "now" if how == "now" else "gently"
