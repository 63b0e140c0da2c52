"""The control plane: this job's ranks, over MPI. Every wait here sleeps, where MPI's own would spin."""

import math
import os
import re
import socket
import sys
import threading
import time
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import mpi4py

from ddpjobs.cluster.env import is_mpi_wiring, is_slurm_job
from ddpjobs.rank.runtime.byte_stream import ByteReceiver, ByteSender
from ddpjobs.rank.runtime.errors import RANK_LEFT
from ddpjobs.rank.runtime.launcher_env import LauncherEnv
from ddpjobs.rank.runtime.vote_channel import MpiVoteChannel
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

# ddpjobs starts MPI when it has checked the launcher, and must not finalise it on the way out of a failure.
mpi4py.rc.initialize = False
mpi4py.rc.finalize = False
from mpi4py import MPI  # noqa: E402

SPIN_SECONDS = 0.0005
MAX_NAP_SECONDS = 0.002
TIMEOUT_SECONDS = 2.0
REFUSAL_TIMEOUT_SECONDS = 20.0

_T = TypeVar("_T")
_End = TypeVar("_End", ByteReceiver, ByteSender)


class _Call(Enum):
    BARRIER = "job.barrier or job.ddp"
    GATHER = "ddpjobs.init, job.rebalance or the start of a job.loader"
    ROLL = "job.steps, between two steps"
    EMPTY = "job.loader, with an empty data set"
    SUM = "job.backward"
    MEAN = "job.mean"
    SAVE = "a save, such as job.save"
    STAND_BY = "the end of job.evaluate"
    LEAVE = "the end of the script"


class MpiGroup:
    def __init__(self, launcher_env: LauncherEnv, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        if not MPI.Is_initialized():
            _start_mpi(launcher_env)
        self.rank, self.size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        if self.size != launcher_env.size:
            raise UsageError(
                f"{launcher_env.launcher} started {launcher_env.size} tasks, but MPI has {counted(self.size, 'rank')}. "
                + _advice(launcher_env)
            )
        is_hydra = launcher_env.launcher == "mpiexec" and "PMI_FD" in os.environ
        self._hydra = os.dup(int(os.environ["PMI_FD"])) if is_hydra else None
        # Libraries such as Accelerate would take these for an invitation, and a child process would try to join.
        for name in [name for name in os.environ if is_mpi_wiring(name)]:
            del os.environ[name]
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        """What is put around each wait for other ranks."""
        self.users_comm = _watched(MPI.COMM_WORLD, on_progress, lambda: self.waiting())
        self._comm = MPI.COMM_WORLD.Dup()
        self.vote_channel = MpiVoteChannel(MPI.COMM_WORLD.Dup(), self._wait)
        self._background: threading.Thread | None = None
        self._given_up: list[object] = []
        self.means_taken = 0

    def barrier(self) -> None:
        self._together(_Call.BARRIER)

    def all_gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        self._together(_Call.GATHER)
        return self._comm.allgather(value)

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on rank 0 alone."""
        self._together(_Call.GATHER)
        return self._comm.gather(value) or []

    def before_save(self) -> None:
        self._together(_Call.SAVE)

    def sum(self, value: float) -> float:
        return self._together(_Call.SUM, value)[0]

    def mean(self, value: float, count: float) -> float:
        self.means_taken += 1
        # The mean over no items is often NaN, and must not spoil the others'.
        weighted, total = self._together(_Call.MEAN, value * count if count else 0.0, count)
        return weighted / total if total else math.nan

    def poll_active(self, count: float, remark: object = None) -> tuple[float, list[Any]] | None:
        """The sum of the counts, and every rank's remark if any has one. None if a rank has left its script."""
        calls, (total, remarks) = self._meet(_Call.ROLL, count, remark is not None)
        if calls[_Call.LEAVE]:
            return None
        self._check_in_step(_Call.ROLL, calls)
        return total, self._comm.allgather(remark) if remarks else []

    def refuse_empty_data(self) -> NoReturn:
        """Raises here, and on the other ranks at their next call, unless that is long in coming."""
        start = time.monotonic()

        def is_done(request: MPI.Request) -> bool:
            return request.Test() or time.monotonic() - start > REFUSAL_TIMEOUT_SECONDS

        calls, _ = self._meet(_Call.EMPTY, is_done=is_done)
        raise _empty_data(calls[_Call.EMPTY], self.size)

    def stream(self, end: type[_End], peer: int) -> _End:
        def wait_until(is_ready: Callable[[], bool]) -> None:
            _wait_until(is_ready)
            self._on_progress()

        return end(self._comm, peer, wait_until)

    def join(self) -> None:
        """For a rank that has run out of batches: joins the others' means with no weight, until all have run out."""
        while (calls := self._meet(_Call.STAND_BY)[0])[_Call.MEAN] or calls[_Call.BARRIER]:
            if calls[_Call.LEAVE]:
                break

    def join_in_background(self) -> None:
        if sys.is_finalizing() or MPI.Is_finalized():
            return
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            self.join()
            return
        self._await_background()
        self._background = threading.Thread(target=self.join, name="ddpjobs-join", daemon=True)
        self._background.start()

    def agree(self, work: Callable[[], _T]) -> _T:
        """Each rank does the work. If any raises UsageError, all raise the first, so that none is left waiting."""
        try:
            result, refusal = [work()], None
        except UsageError as error:
            result, refusal = [], str(error)
        if message := next(filter(None, self.all_gather(refusal)), None):
            raise UsageError(message)
        return result[0]

    def from_main(self, work: Callable[[], _T]) -> _T:
        return self.from_rank(0, work)

    def from_rank(self, root: int, work: Callable[[], _T]) -> _T:
        """One rank does the work, and every rank gets its result or its UsageError."""
        result: _T = self._comm.bcast(self.agree(work if self.rank == root else lambda: None), root)
        return result

    def read_main_clock(self, rounds: int) -> list[tuple[float, float, float]]:
        """In each round, rank 0's time between two barriers, and this rank's own before and after them."""
        _wait_until(self._comm.Ibarrier().Test)
        brackets, between = [], []
        for _ in range(rounds):
            before = time.time()
            _wait_until(self._comm.Ibarrier().Test)
            between.append(time.time())
            _wait_until(self._comm.Ibarrier().Test)
            brackets.append((before, time.time()))
        mains = self._comm.bcast(between)
        return [(before, main, after) for (before, after), main in zip(brackets, mains, strict=True)]

    def leave(
        self, if_kept_waiting: Callable[[], None] = lambda: None, last_act: Callable[[], None] = lambda: None
    ) -> None:
        """Waits until every rank is leaving, and ends MPI. In between, the ranks do their `last_act` together."""

        def is_done(request: MPI.Request) -> bool:
            self.vote_channel.retire()  # The others may be waiting for this rank's vote.
            return request.Test()

        if not MPI.Is_finalized():
            while self._meet(_Call.LEAVE, is_done=is_done, if_kept_waiting=if_kept_waiting)[0][_Call.LEAVE] < self.size:
                pass
            _wait_until(self.vote_channel.retire)
            last_act()
            MPI.Finalize()

    def sign_off(self) -> None:
        """For a process that will skip C's exit handlers, in one of which MPICH tells its mpiexec that it is done.

        Without that, mpiexec kills the other ranks. The line is that of the PMI-1 protocol.
        """
        if self._hydra is not None:
            with suppress_and_log(OSError), socket.socket(fileno=self._hydra) as launcher:
                launcher.settimeout(TIMEOUT_SECONDS)
                launcher.sendall(b"cmd=finalize\n")
                launcher.recv(64)

    def abort(self) -> None:
        """Ends every rank, whatever it is waiting for."""
        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(1)

    def _together(self, call: _Call, first: float = 0.0, second: float = 0.0) -> list[float]:
        calls, sums = self._meet(call, first, second)
        if calls[_Call.LEAVE]:
            raise RuntimeError(f"{RANK_LEFT}, so this call can never finish.")
        self._check_in_step(call, calls)
        return sums

    def _check_in_step(self, call: _Call, calls: dict[_Call, float]) -> None:
        if calls[_Call.EMPTY]:
            raise _empty_data(calls[_Call.EMPTY], self.size)
        may_stand_by = call in (_Call.MEAN, _Call.BARRIER)
        if calls[call] + may_stand_by * calls[_Call.STAND_BY] < self.size:
            places = " and ".join(f"{calls[other]:.0f} in {other.value}" for other in _Call if calls[other])
            raise UsageError(f"the ranks are out of step: {places}. Make each such call on every rank, in one order.")

    def _meet(
        self,
        call: _Call,
        first: float = 0.0,
        second: float = 0.0,
        *,
        is_done: Callable[[MPI.Request], bool] = MPI.Request.Test,
        if_kept_waiting: Callable[[], None] = lambda: None,
    ) -> tuple[dict[_Call, float], list[float]]:
        """How many ranks came with each call, and the sums of their two numbers.

        Every call is this one reduction, so ranks that make different ones learn of it, and do not hang.
        """
        self._await_background()
        # Not numpy: its BLAS must not load before the thread count is set.
        sums = array("d", [first, second, *(other is call for other in _Call)])
        request = self._comm.Iallreduce(MPI.IN_PLACE, sums)
        with self.waiting():
            if not _wait_until(partial(is_done, request), TIMEOUT_SECONDS):
                if_kept_waiting()
                _wait_until(partial(is_done, request))
        if request:  # It was given up, and MPI may yet write the sums.
            self._given_up.append(sums)
        if call is not _Call.GATHER:  # Those are part of every start.
            self._on_progress()
        return dict(zip(_Call, sums[2:], strict=True)), sums[:2].tolist()

    def _wait(self, request: MPI.Request) -> None:
        with self.waiting():
            _wait_until(request.Test)

    def _await_background(self) -> None:
        if self._background and self._background is not threading.current_thread():
            self._background.join()
            self._background = None


def _empty_data(ranks: float, size: int) -> UsageError:
    if ranks == size:
        return UsageError("job.loader was given an empty data set. Check the path or the filter that made it.")
    return UsageError(
        f"job.loader was given an empty data set on {ranks:.0f} of {size} ranks. Give every rank the whole data set,"
        " or its own part with sharded=True."
    )


def _watched(
    comm: MPI.Intracomm, on_progress: Callable[[], None], waiting: Callable[[], AbstractContextManager[None]]
) -> MPI.Intracomm:
    """The same communicator, whose blocking calls count as progress and as `sync`."""

    def watch(name: str) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            with waiting():
                result = getattr(MPI.Intracomm, name)(*args, **kwargs)
            on_progress()
            return result

        return call

    names: tuple[str, ...] = ("barrier", "bcast", "reduce", "allreduce", "gather", "allgather", "scatter", "alltoall")
    names += ("gatherv", "allgatherv", "scatterv", "alltoallv", "reduce_scatter", "scan", "send", "recv", "sendrecv")
    methods = {name: watch(name) for name in dir(MPI.Intracomm) if name.lower() in names}
    watched: MPI.Intracomm = type("Intracomm", (MPI.Intracomm,), methods)(comm)
    return watched


def _wait_until(is_done: Callable[[], bool], timeout: float = math.inf) -> bool:
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > timeout:
            return False
        if waited > SPIN_SECONDS:
            time.sleep(min(waited / 10, MAX_NAP_SECONDS))
    return True


def _start_mpi(launcher_env: LauncherEnv) -> None:
    hidden = {}
    if launcher_env.size == 1 and launcher_env.launcher != "mpiexec":
        # MPI would look for the other tasks of a shell's step, or for a connection that an earlier program used up.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if is_mpi_wiring(name) or is_slurm_job(name)}
    elif _would_abort(launcher_env):
        what = "srun was started with an MPI plugin that" if launcher_env.launcher == "srun" else "this mpiexec"
        raise UsageError(f"{what} does not fit. {_advice(launcher_env)}")
    try:
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    finally:
        os.environ.update(hidden)


def _would_abort(launcher_env: LauncherEnv) -> bool:
    """Whether MPI would end the process for its launcher's protocol, where no message of ours can follow."""
    has_pmix = "PMIX_RANK" in os.environ
    if release := _open_mpis_release():  # Until 5, it could be built for PMI-2 as well.
        return launcher_env.launcher == "srun" and not has_pmix and (release >= 5 or "PMI_FD" not in os.environ)
    # A site's MPICH may speak PMIx. The wheel's does not.
    return has_pmix and "MPI4PY_LIBMPI" not in os.environ and any(Path(sys.prefix, "lib").glob("libmpi.so*"))


def _open_mpis_release() -> int | None:
    match = re.search(r"Open MPI v?(\d+)", MPI.Get_library_version())
    return int(match[1]) if match else None


def _advice(launcher_env: LauncherEnv) -> str:
    library, plugin = ("Open MPI", "pmix") if _open_mpis_release() else ("MPICH", "pmi2")
    if launcher_env.launcher == "srun":
        return f'{library} needs srun --mpi={plugin}, or mpi = "{plugin}" in a template.'
    return f"mpi4py loads {library}, so use the mpiexec of {library}, or ddpjobs run."
