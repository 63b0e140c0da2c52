"""The collective calls by which a job's ranks coordinate, on any transport. Tensors travel by torch.distributed.

observe/ and the hang report recognise a waiting rank by the names of this file and the transports', so every long
wait must be in one of those.
"""

import math
import os
import socket
import sys
import threading
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from ddpjobs.rank.runtime.errors import RANK_EXITED
from ddpjobs.stopping.agreement import Mailbox
from ddpjobs.stopping.vote import StopVote
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import counted

EMPTY_DATASET_TIMEOUT_SECONDS = 20.0
SPIN_SECONDS = 0.0005
MAX_SLEEP_SECONDS = 0.002
TIMEOUT_SECONDS = 2.0

_T = TypeVar("_T")
Request = Callable[[], bool]
"""A reduction that is under way. Calling it never waits, and returns True once the result is in place."""


class Affinity(NamedTuple):
    host: str
    cores: frozenset[int]

    @classmethod
    def here(cls) -> "Affinity":
        return cls(socket.gethostname(), frozenset(os.sched_getaffinity(0)))


class Call(Enum):
    """The kinds of collective call. Each value tells a user where a rank that makes the call is."""

    BARRIER = "job.barrier or job.ddp"
    GATHER = "ddpjobs.init, job.rebalance or the start of a job.loader"
    POLL = "job.steps, between two steps"
    EMPTY_DATASET = "job.loader, with an empty dataset"
    SUM = "job.backward"
    MEAN = "job.mean"
    SAVE = "a checkpoint save, such as job.save"
    UNSHARD = "a forward pass of FSDP in job.evaluate"
    JOIN = "the end of job.evaluate"
    EXIT = "the end of the script"


class Communicator(Protocol):
    """Blocking collectives of Python objects, as mpi4py spells them. They are called only once all ranks are there."""

    rank: int
    size: int

    def allgather(self, value: Any, /) -> list[Any]: ...
    def gather(self, value: Any, /) -> list[Any] | None: ...
    def bcast(self, value: Any, root: int, /) -> Any: ...


class ReducedVotes:
    """Carries stop votes, as reductions that take the largest of each field."""

    def __init__(self, start: Callable[["array[float]"], Request], wait: Callable[[Request], object]) -> None:
        self._start, self._wait = start, wait
        self._fields = array("d", StopVote().as_numbers())
        self._request: Request | None = None

    def post(self, vote: StopVote) -> None:
        self._fields = array("d", vote.as_numbers())
        self._request = self._start(self._fields)

    def nudge(self) -> None:
        """MPI makes progress on a nonblocking reduction only while it is being called."""
        if self._request and self._request():
            self._request = None

    def read(self) -> StopVote:
        if self._request:
            self._wait(self._request)
            self._request = None
        return StopVote.of_numbers(self._fields)

    def retire(self) -> bool:
        """A rank whose script has ended calls this until it returns True. It never blocks.

        The rank casts one last vote, marked `gone`. No rank votes again after that round, so none waits for this one.
        """
        self.nudge()
        if not self._request and not StopVote.of_numbers(self._fields).gone:
            self.post(StopVote(gone=1))
        return not self._request


class Group(ABC):
    """Ranks that fail together: a UsageError on one of them is raised on all."""

    def __init__(self, objects: Communicator) -> None:
        self.rank = objects.rank
        self.size = objects.size
        self._objects = objects

    @abstractmethod
    def all_gather(self, value: _T) -> list[_T]: ...

    def broadcast(self, compute: Callable[[], _T], root: int = 0) -> _T:
        """Only `root` calls `compute`. Every rank gets its result or its UsageError."""
        result: _T = self._objects.bcast(self.agree(compute if self.rank == root else lambda: None), root)
        return result

    def agree(self, compute: Callable[[], _T]) -> _T:
        """Every rank calls `compute`. If any raises UsageError, all raise the first, so that none is left waiting."""
        message = None
        try:
            result = compute()
        except UsageError as error:
            message = str(error)
        if first := next(filter(None, self.all_gather(message)), None):
            raise UsageError(first)
        return result


class ControlPlane(Group):
    """A transport gives a `Communicator` and a `vote_channel`, and implements the abstract methods. See planes.py.

    Every collective begins with the same all-reduce, which counts the ranks in each kind of `Call`. So ranks that make
    different calls get an error and do not hang, and only that all-reduce ever waits long.
    """

    vote_channel: ReducedVotes

    def __init__(
        self,
        objects: Communicator,
        on_progress: Callable[[], None],
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(objects)
        self.means_taken = 0
        self._on_progress = on_progress
        self._waiting = waiting
        self._background_join: threading.Thread | None = None
        self._abandoned_buffers: list[object] = []
        self._has_ended = False

    @property
    @abstractmethod
    def library(self) -> str:
        """What carries the messages, in words for the user."""

    @property
    @abstractmethod
    def user_comm(self) -> Any:
        """`job.comm`."""

    @abstractmethod
    def _start_sum(self, values: "array[float]") -> Request:
        """Starts to sum `values` over all ranks, in place."""

    @abstractmethod
    def send(self, data: memoryview, dest: int) -> None:
        """Sleeps until rank `dest` calls `recv`, and sends it less than 2 GB."""

    @abstractmethod
    def recv(self, source: int) -> bytearray: ...

    @abstractmethod
    def open_mailbox(self) -> Mailbox:
        """Every rank calls it, at most once."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Every rank calls it, after its last collective."""

    def notify_launcher(self) -> None:
        """For a process that is about to skip its C exit handlers."""

    def abort(self) -> None:
        """Ends every rank, whatever it is waiting for. Only ranks without a supervisor need it, and those have MPI."""

    def affinities(self) -> list[Affinity]:
        """Every rank's host and cores. It does not import torch."""
        return self.all_gather(Affinity.here())

    def barrier(self, call: Call = Call.BARRIER) -> None:
        self._collective(call)

    def all_reduce(self, value: float) -> float:
        """The sum over all ranks."""
        return self._collective(Call.SUM, value)[0]

    def mean(self, value: float, count: float) -> float:
        self.means_taken += 1
        # The mean over no items is often NaN, and must not spoil the other ranks' means.
        weighted, total = self._collective(Call.MEAN, value * count if count else 0.0, count)
        return weighted / total if total else math.nan

    def all_gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        self.barrier(Call.GATHER)
        return self._objects.allgather(value)

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        self.barrier(Call.GATHER)
        return self._objects.gather(value) or []

    def poll_active(self, count: float, details: object = None) -> tuple[float, list[Any]] | None:
        """The sum of the counts, and every rank's `details` if any rank has some. None if a rank's script has ended."""
        calls, (total, any_details) = self._count_calls(Call.POLL, count, details is not None)
        if calls[Call.EXIT]:
            return None
        self._check_calls_match(Call.POLL, calls)
        return total, self._objects.allgather(details) if any_details else []

    def refuse_empty_data(self) -> NoReturn:
        """Raises here, and on the other ranks too if their next collective call comes soon enough."""
        reduce = partial(self._all_reduce, timeout=EMPTY_DATASET_TIMEOUT_SECONDS)
        calls, _ = self._count_calls(Call.EMPTY_DATASET, reduce=reduce)
        raise self._empty_dataset_error(calls)

    def announce_unshard(self, number: int) -> None:
        """Has the ranks that are in `join` take part in the all-gather with this number."""
        self._collective(Call.UNSHARD, number)

    def join(self, unshard: Callable[[int], None] | None = None) -> None:
        """Like torch's Join: a rank with no more batches takes part in the others' means and barriers until all end."""
        while True:
            calls, (total, _) = self._count_calls(Call.JOIN)
            if unshard and calls[Call.UNSHARD] and calls[Call.UNSHARD] + calls[Call.JOIN] == self.size:
                unshard(round(total / calls[Call.UNSHARD]))
            elif calls[Call.EXIT] or not (calls[Call.MEAN] or calls[Call.BARRIER]):
                return

    def join_in_background(self) -> None:
        if sys.is_finalizing() or not self._is_connected():
            return
        self._await_background_join()
        self._background_join = threading.Thread(target=self.join, name="ddpjobs-join", daemon=True)
        self._background_join.start()

    def sample_clocks(self, rounds: int) -> list[tuple[float, float, float]]:
        """For each round: this rank's time before two barriers, rank 0's between them, and this rank's after them."""

        def barrier() -> None:
            values = array("d", [0.0])
            wait_until(self._start_sum(values))

        barrier()
        before, between, after = [], [], []
        for _ in range(rounds):
            before.append(time.time())
            barrier()
            between.append(time.time())
            barrier()
            after.append(time.time())
        return list(zip(before, self._objects.bcast(between, 0), after, strict=True))

    def finalize(
        self, on_long_wait: Callable[[], None] = lambda: None, before_finalize: Callable[[], None] = lambda: None
    ) -> None:
        """Waits until every rank's script has ended, and disconnects. `before_finalize` may still use collectives."""

        def reduce(values: "array[float]") -> None:
            request = self._start_sum(values)

            def is_done() -> bool:
                self.vote_channel.retire()  # The other ranks may be waiting for this rank's vote.
                return request()

            with self._waiting():
                if not wait_until(is_done, TIMEOUT_SECONDS):
                    on_long_wait()
                    wait_until(is_done)

        if self._is_connected():
            while self._count_calls(Call.EXIT, reduce=reduce)[0][Call.EXIT] < self.size:
                pass
            wait_until(self.vote_channel.retire)
            before_finalize()
            self._has_ended = True
            self._disconnect()

    def _is_connected(self) -> bool:
        return not self._has_ended

    def _all_reduce(self, values: "array[float]", timeout: float = math.inf) -> None:
        """Sums `values` over all ranks, in place. It just returns after `timeout`."""
        if not self._wait(self._start_sum(values), timeout):
            self._abandoned_buffers.append(values)  # MPI may still write to it.

    def _wait(self, request: Request, timeout: float = math.inf) -> bool:
        with self._waiting():
            return wait_until(request, timeout)

    def _collective(self, call: Call, first: float = 0.0, second: float = 0.0) -> list[float]:
        calls, sums = self._count_calls(call, first, second)
        if calls[Call.EXIT]:
            raise RuntimeError(f"{RANK_EXITED}, so this collective call can never complete.")
        self._check_calls_match(call, calls)
        return sums

    def _count_calls(
        self, call: Call, first: float = 0.0, second: float = 0.0, reduce: Callable[[Any], None] | None = None
    ) -> tuple[dict[Call, int], list[float]]:
        """How many ranks are in each call, and the sums of `first` and of `second`."""
        self._await_background_join()
        # Not numpy: its BLAS must not load before the thread count is set.
        sums = array("d", [first, second, *(other is call for other in Call)])
        (reduce or self._all_reduce)(sums)
        if call is not Call.GATHER:  # Gathers are part of every start-up, so they do not show that training has begun.
            self._on_progress()
        return dict(zip(Call, map(int, sums[2:]), strict=True)), sums[:2].tolist()

    def _check_calls_match(self, call: Call, calls: dict[Call, int]) -> None:
        if calls[Call.EMPTY_DATASET]:
            raise self._empty_dataset_error(calls)
        joined = calls[Call.JOIN] if call in (Call.MEAN, Call.BARRIER, Call.UNSHARD) else 0
        if calls[call] + joined < self.size:
            places = "; ".join(f"{counted(ranks, 'rank')} in {other.value}" for other, ranks in calls.items() if ranks)
            raise UsageError(
                f"the ranks made different collective calls ({places})."
                " Make each of these calls on every rank, in the same order."
            )

    def _empty_dataset_error(self, calls: dict[Call, int]) -> UsageError:
        if (ranks := calls[Call.EMPTY_DATASET]) == self.size:
            return UsageError("job.loader was given an empty dataset. Check the path or the filter that made it.")
        return UsageError(
            f"job.loader was given an empty dataset on {ranks} of {self.size} ranks. Give every rank the whole"
            " dataset, or give each rank its own shard and pass sharded=True."
        )

    def _await_background_join(self) -> None:
        if self._background_join and self._background_join is not threading.current_thread():
            self._background_join.join()
            self._background_join = None


def wait_until(is_done: Callable[[], bool], timeout: float = math.inf) -> bool:
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > timeout:
            return False
        if waited > SPIN_SECONDS:
            time.sleep(min(waited / 10, MAX_SLEEP_SECONDS))
    return True
