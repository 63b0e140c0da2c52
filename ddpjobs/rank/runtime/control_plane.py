"""The collective calls by which a job's ranks coordinate, on any transport. Tensors travel by torch.distributed."""

import math
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from ddpjobs.rank.runtime.errors import RANK_EXITED
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import counted

EMPTY_DATASET_TIMEOUT_SECONDS = 20.0

_T = TypeVar("_T")


class Call(Enum):
    """The kinds of collective call. Each value tells a user where a rank that makes the call is."""

    BARRIER = "job.barrier or job.ddp"
    GATHER = "ddpjobs.init, job.rebalance or the start of a job.loader"
    POLL = "job.steps, between two steps"
    EMPTY_DATASET = "job.loader, with an empty dataset"
    SUM = "job.backward"
    MEAN = "job.mean"
    SAVE = "a checkpoint save, such as job.save"
    JOIN = "the end of job.evaluate"
    EXIT = "the end of the script"


class Communicator(Protocol):
    """Blocking collectives of Python objects, as mpi4py spells them. They are called only once all ranks are there."""

    rank: int
    size: int

    def allgather(self, value: Any, /) -> list[Any]: ...
    def gather(self, value: Any, /) -> list[Any] | None: ...
    def bcast(self, value: Any, root: int, /) -> Any: ...


class ControlPlane(ABC):
    """A transport gives a `Communicator` and implements the three abstract methods. `MpiGroup` is the one for MPI.

    Every collective begins with the same all-reduce, which counts the ranks in each kind of `Call`. So ranks that make
    different calls get an error and do not hang, and only that all-reduce ever waits long.
    """

    def __init__(self, objects: Communicator, on_progress: Callable[[], None]) -> None:
        self.rank = objects.rank
        self.size = objects.size
        self._objects = objects
        self.means_taken = 0
        self._on_progress = on_progress
        self._background_join: threading.Thread | None = None

    @abstractmethod
    def _all_reduce(self, values: "array[float]", timeout: float = math.inf) -> None:
        """Sums `values` over all ranks, in place. It sleeps while it waits, and just returns after `timeout`."""

    @abstractmethod
    def send(self, data: memoryview, dest: int) -> None:
        """Sleeps until rank `dest` calls `recv`, and sends it less than 2 GB."""

    @abstractmethod
    def recv(self, source: int) -> bytearray: ...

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

    def join(self) -> None:
        """Like torch's Join: a rank with no more batches takes part in the others' means and barriers until all end."""
        while True:
            calls, _ = self._count_calls(Call.JOIN)
            if calls[Call.EXIT] or not (calls[Call.MEAN] or calls[Call.BARRIER]):
                return

    def join_in_background(self) -> None:
        self._await_background_join()
        self._background_join = threading.Thread(target=self.join, name="ddpjobs-join", daemon=True)
        self._background_join.start()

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
        joined = calls[Call.JOIN] if call in (Call.MEAN, Call.BARRIER) else 0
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
