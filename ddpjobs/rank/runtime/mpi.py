"""The control plane over MPI. Every wait here sleeps, where MPI's own would spin. Importing this loads MPI."""

import os
import re
import socket
import sys
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ddpjobs.cluster.env import is_mpi_wiring, is_slurm_job
from ddpjobs.cluster.mpi_library import is_named, wheel_file
from ddpjobs.cluster.mpich_memory import unlink_mapped
from ddpjobs.rank.runtime.control_plane import TIMEOUT_SECONDS, ControlPlane, ReducedVotes, Request, wait_until
from ddpjobs.rank.runtime.launcher_env import LauncherEnv
from ddpjobs.rank.runtime.mpi_loading import MpiLibrary
from ddpjobs.rank.runtime.pmi_relay import shorter_pmi_values
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.text import counted

_LIBRARY = MpiLibrary()
from mpi4py import MPI  # noqa: E402

_BLOCKING_METHOD = re.compile(
    r"(?i)barrier|bcast|(all)?reduce|(all)?gatherv?|scatterv?|alltoallv?|reduce_scatter|scan|send|recv|sendrecv"
)


class MpiGroup(ControlPlane):
    def __init__(
        self,
        launcher_env: LauncherEnv,
        on_progress: Callable[[], None],
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        with _LIBRARY.environment():
            if not MPI.Is_initialized():
                _start_mpi(launcher_env)
            self._comm = MPI.COMM_WORLD.Dup()
        unlink_mapped()
        super().__init__(self._comm, on_progress, waiting)
        if self.size != launcher_env.size:
            raise UsageError(
                f"{launcher_env.launcher} started {counted(launcher_env.size, 'task')}, but MPI sees"
                f" {counted(self.size, 'rank')}. {_launcher_advice(launcher_env)}"
            )
        is_hydra = launcher_env.launcher == "mpiexec" and "PMI_FD" in os.environ
        self._hydra_fd = os.dup(int(os.environ["PMI_FD"])) if is_hydra else None
        self._user_comm = self._instrumented_world()
        own = MPI.COMM_WORLD.Dup()  # A vote may be in flight during any other call.
        self.vote_channel = ReducedVotes(lambda fields: own.Iallreduce(MPI.IN_PLACE, fields, MPI.MAX).Test, self._wait)
        self._mailbox: MpiMailbox | None = None

    @property
    def user_comm(self) -> MPI.Intracomm:
        return self._user_comm

    @property
    def library(self) -> str:
        version = MPI.Get_library_version().replace("Version:", "").partition("\n")[0].partition(",")[0]
        return " ".join(version.strip("\0").split())

    def check_library(self, *, is_optional: bool) -> None:
        """Names an MPI that nobody chose. Raises if it would cost NCCL its network, and the job can do without it."""
        if _LIBRARY.is_bundled:
            return
        if path := next(filter(None, self.all_gather(_LIBRARY.displacing_library())), None):
            problem = f"the MPI library ({self.library}) loads {path}, which NCCL would use in place of the site's"
            if is_optional:
                raise UsageError(problem)
            if self.rank == 0:
                log.warning(f'{problem}. If training is slow, run with ddpjobs run or submit and mpi = "none".')
        elif self.rank == 0 and not is_named(os.environ):
            log.info(f"the ranks use the MPI library that mpi4py found: {self.library}")

    def open_mailbox(self) -> "MpiMailbox":
        self._mailbox = MpiMailbox(self._comm)
        return self._mailbox

    def _start_sum(self, values: "array[float]") -> Request:
        return self._comm.Iallreduce(MPI.IN_PLACE, values).Test

    def send(self, data: memoryview, dest: int) -> None:
        wait_until(self._comm.Irecv(bytearray(), dest).Test)
        self._on_progress()
        self._comm.Send(data, dest)

    def recv(self, source: int) -> bytearray:
        self._comm.Send(b"", source)  # Both ranks sleep until the other is ready, and then let MPI run at full speed.
        status = MPI.Status()
        wait_until(lambda: self._comm.Iprobe(source, status=status))
        self._on_progress()
        self._comm.Recv(data := bytearray(status.Get_count()), source)
        return data

    def join_in_background(self) -> None:
        if not sys.is_finalizing() and self._is_connected() and MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            self.join()
        else:
            super().join_in_background()

    def _is_connected(self) -> bool:
        return super()._is_connected() and not MPI.Is_finalized()  # The script may have done that.

    def _disconnect(self) -> None:
        if self._mailbox:
            self._mailbox.close()
        MPI.Finalize()

    def notify_launcher(self) -> None:
        """Tells MPICH's mpiexec that this rank is done, in the PMI-1 protocol. Otherwise it kills the other ranks.

        MPICH does this in a C exit handler, so only a process that is about to skip those needs to call it.
        """
        if self._hydra_fd is not None:
            with suppress_and_log(OSError), socket.socket(fileno=self._hydra_fd) as launcher:
                launcher.settimeout(TIMEOUT_SECONDS)
                launcher.sendall(b"cmd=finalize\n")
                launcher.recv(64)

    def abort(self) -> None:
        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(1)

    def _instrumented_world(self) -> MPI.Intracomm:
        """COMM_WORLD, whose blocking calls count as progress and as `sync` time."""

        def wrap(name: str) -> Callable[..., object]:
            def call(*args: object, **kwargs: object) -> object:
                with self._waiting():
                    result = getattr(MPI.Intracomm, name)(*args, **kwargs)
                self._on_progress()
                return result

            return call

        methods = {name: wrap(name) for name in dir(MPI.Intracomm) if _BLOCKING_METHOD.fullmatch(name)}
        return type("Intracomm", (MPI.Intracomm,), methods)(MPI.COMM_WORLD)  # type: ignore[no-any-return]


class MpiMailbox:
    """Carries small messages between rank 0 and each other rank, without ever waiting."""

    def __init__(self, world: MPI.Intracomm) -> None:
        self.rank, self.size = world.rank, world.size
        self._comm = world.Dup()
        self._sent = array("q", [0] * self.size)
        self._received = 0
        self._sending: list[MPI.Request] = []
        peers = range(1, self.size) if self.rank == 0 else [0]
        for peer in peers:  # MPI connects two ranks at their first message, which needs calls from both.
            self.send(True, peer)
        self._receive_until(len(peers))
        wait_until(self._comm.Ibarrier().Test)

    def send(self, message: object, dest: int) -> None:
        if not MPI.Is_finalized():
            if MPI.Request.Testall(self._sending):
                self._sending.clear()
            self._sending.append(self._comm.isend(message, dest))
            self._sent[dest] += 1

    def receive(self) -> Any:
        """MPICH's probe looks first and then reads the network, so it takes two.

        An `irecv` from any source never ends in MPICH 5.0 if the message is from another node and has already come.
        """
        if MPI.Is_finalized() or not (message := self._comm.improbe() or self._comm.improbe()):
            return None
        self._received += 1
        return message.recv()

    def close(self) -> None:
        """Every rank calls it. MPI must not end with a message on its way."""
        self._comm.Allreduce(MPI.IN_PLACE, self._sent)
        self._receive_until(self._sent[self.rank])

    def _receive_until(self, total: int) -> None:
        def has_all() -> bool:
            while self._received < total and self.receive() is not None:
                pass
            return self._received == total and MPI.Request.Testall(self._sending)

        wait_until(has_all)


def _start_mpi(launcher_env: LauncherEnv) -> None:
    hidden = {}
    if launcher_env.size == 1 and launcher_env.launcher != "mpiexec":
        # MPI would look for the other tasks of a shell's step, or for a connection that an earlier program used up.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if is_mpi_wiring(name) or is_slurm_job(name)}
    elif (descriptor := os.environ.get("PMI_FD")) and not Path("/dev/fd", descriptor).is_socket():
        raise UsageError(
            f"the PMI connection from {launcher_env.launcher} does not reach the ranks, as in some containers."
            ' Launch the script with ddpjobs run or submit, and mpi = "none".'
        )
    elif _would_abort(launcher_env):
        launcher = "srun's MPI plugin" if launcher_env.launcher == "srun" else "this mpiexec"
        raise UsageError(f"{launcher} does not match the MPI library. {_launcher_advice(launcher_env)}")
    needs_relay = launcher_env.launcher == "srun" and "PMI_FD" in os.environ and MPI.get_vendor()[0] == "MPICH"
    try:
        with shorter_pmi_values(int(os.environ["PMI_FD"])) if needs_relay else nullcontext():
            MPI.Init_thread(MPI.THREAD_MULTIPLE)
    finally:
        os.environ.update(hidden)


def _would_abort(launcher_env: LauncherEnv) -> bool:
    """Whether MPI_Init would abort over the launcher's protocol, which leaves no chance to print advice."""
    has_pmix = "PMIX_RANK" in os.environ
    if version := _open_mpi_version():  # Before version 5, it could be built for PMI-2 as well.
        return launcher_env.launcher == "srun" and not has_pmix and (version >= 5 or "PMI_FD" not in os.environ)
    # A site's MPICH may speak PMIx. The wheel's does not.
    return has_pmix and (_LIBRARY.is_bundled or _is_the_wheels())


def _is_the_wheels() -> bool:
    """For a script that has imported mpi4py by itself."""
    return bool(wheel_file("libmpi.so.12")) and not is_named(os.environ) and MPI.get_vendor()[0] == "MPICH"


def _open_mpi_version() -> int | None:
    match = re.search(r"Open MPI v?(\d+)", MPI.Get_library_version())
    return int(match[1]) if match else None


def _launcher_advice(launcher_env: LauncherEnv) -> str:
    library, plugin = ("Open MPI", "pmix") if _open_mpi_version() else ("MPICH", "pmi2")
    if launcher_env.launcher == "srun":
        return f'{library} needs srun --mpi={plugin}, or mpi = "{plugin}" in a template.'
    return f"mpi4py loads {library}, so start the script with {library}'s mpiexec, or with ddpjobs run."
