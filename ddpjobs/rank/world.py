"""The control plane: this job's ranks, over MPI. Every wait here sleeps, where MPI's own would spin."""

import math
import os
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import mpi4py

from ddpjobs.config.environment import is_mpi_wiring, is_slurm_job
from ddpjobs.config.errors import UsageError
from ddpjobs.rank.origin import Origin

# ddpjobs starts MPI when it has checked the launcher, and must not finalise it on the way out of a failure.
mpi4py.rc.initialize = False
mpi4py.rc.finalize = False
from mpi4py import MPI  # noqa: E402

SPIN_SECONDS = 0.0005
LONGEST_NAP_SECONDS = 0.002
FAREWELL_PATIENCE_SECONDS = 2.0

_T = TypeVar("_T")


class World:
    def __init__(self, origin: Origin) -> None:
        if not MPI.Is_initialized():
            _start_mpi(origin)
        self.rank, self.size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        if self.size != origin.size:
            raise UsageError(
                f"{origin.launcher} started {origin.size} tasks, but MPI has {self.size} rank{'s' * (self.size > 1)}. "
                + (_plugin_advice() if origin.launcher == "srun" else "Use the mpiexec of the MPI that mpi4py loads.")
            )
        # Libraries such as Accelerate would take these for an invitation, and a child process would try to join.
        for name in [name for name in os.environ if is_mpi_wiring(name)]:
            del os.environ[name]
        self.users_comm = MPI.COMM_WORLD
        self._comm = MPI.COMM_WORLD.Dup()
        self._farewell = MPI.COMM_WORLD.Dup()  # Apart, so that a rank that leaves early passes no one's barrier.

    def barrier(self) -> None:
        _wait(self._comm.Ibarrier())

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        self.barrier()
        return self._comm.allgather(value)

    def sum(self, values: Sequence[float]) -> list[float]:
        sums = array("d", values)  # Not numpy: its BLAS must not load before the thread count is set.
        _wait(self._comm.Iallreduce(MPI.IN_PLACE, sums))
        return sums.tolist()

    def agree(self, work: Callable[[], _T]) -> _T:
        """Each rank does the work. If any raises UsageError, all raise the first, so that none is left waiting."""
        try:
            result, refusal = [work()], None
        except UsageError as error:
            result, refusal = [], str(error)
        if message := next(filter(None, self.gather(refusal)), None):
            raise UsageError(message)
        return result[0]

    def from_main(self, work: Callable[[], _T]) -> _T:
        """Rank 0 does the work, and every rank gets its result or its UsageError."""
        result: _T = self._comm.bcast(self.agree(work if self.rank == 0 else lambda: None))
        return result

    def leave(self, if_kept_waiting: Callable[[], None] = lambda: None) -> None:
        """Waits until every rank is leaving, and ends MPI."""
        if not MPI.Is_finalized():
            farewell = self._farewell.Ibarrier()
            if not _wait(farewell, FAREWELL_PATIENCE_SECONDS):
                if_kept_waiting()
                _wait(farewell)
            MPI.Finalize()

    def abort(self) -> None:
        """Ends every rank, whatever it is waiting for."""
        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(1)


def _wait(request: MPI.Request, patience: float = math.inf) -> bool:
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) > patience:
            return False
        if waited > SPIN_SECONDS:
            time.sleep(min(waited / 10, LONGEST_NAP_SECONDS))
    return True


def _start_mpi(origin: Origin) -> None:
    hidden = {}
    if origin.size == 1 and origin.launcher != "mpiexec":
        # MPI would look for the other tasks of a shell's step, or for a connection that an earlier program used up.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if is_mpi_wiring(name) or is_slurm_job(name)}
    elif origin.launcher == "srun":
        _check_plugin()
    try:
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    finally:
        os.environ.update(hidden)


def _is_open_mpi() -> bool:
    return "Open MPI" in MPI.Get_library_version()


def _check_plugin() -> None:
    """Refuses the two pairs with which MPI would abort the process, where no message of ours can follow."""
    has_pmix = "PMIX_RANK" in os.environ
    if _is_open_mpi():
        wrong = not has_pmix and "PMI_FD" not in os.environ
    else:  # A site's MPICH may speak PMIx. The wheel's does not.
        wrong = has_pmix and "MPI4PY_LIBMPI" not in os.environ and any(Path(sys.prefix, "lib").glob("libmpi.so*"))
    if wrong:
        raise UsageError(f"srun was started with an MPI plugin that does not fit. {_plugin_advice()}")


def _plugin_advice() -> str:
    library, plugin = ("Open MPI", "pmix") if _is_open_mpi() else ("MPICH", "pmi2")
    return f'{library} needs srun --mpi={plugin}, or mpi = "{plugin}" in a template.'
