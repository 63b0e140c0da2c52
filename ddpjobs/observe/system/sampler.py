"""A process that samples a node's processes, counters and GPUs, and sends the rows to a rank.

As a separate process it never holds a rank's GIL, and a driver that hangs or crashes cannot take a rank with it.
"""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ddpjobs.cluster.gpu_vendors import gpu_vendor
from ddpjobs.cluster.gpu_vendors.interface import GpuError, GpuLibrary, PhysicalGpu
from ddpjobs.observe.gpu.sensors import GpuSensor, OtherGpus
from ddpjobs.observe.record_pipe import RecordSender
from ddpjobs.observe.system.node_counters import NodeCounters
from ddpjobs.observe.system.node_memory import NodeMemory
from ddpjobs.observe.system.processes import ProcessTree
from ddpjobs.store.schema import Row, Table
from ddpjobs.util.files import read_bytes
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import is_readable

STOP_TIMEOUT_SECONDS = 3.0
POWER_PERIOD_SECONDS = 0.1
"""For a GPU without an energy counter, whose power is integrated. The driver updates it about so often."""

# The shell orphans the sampler, so that a script that waits for its children, or kills them, does not find it.
_DETACHED = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; \"$@\" &", "sh"]
_PROGRAM = (
    "import sys, time; time.sleep(float(sys.argv[4])); sys.path.append(sys.argv[1]);"
    " from ddpjobs.observe.system.sampler import main; main()"
)


@dataclass(frozen=True, kw_only=True)
class Task:
    receiver: str
    period: float
    host: str
    ranks: list[tuple[int, int, int]]
    """For each rank of the node that this one can see: its number, its process id, and its monitor's or 0."""
    gpus: list[tuple[str, bool, int]]
    """For each GPU to sample: its UUID, whether the job has a MIG slice of it, and its rank."""
    granted: Sequence[str] = ()
    """The UUIDs of all the job's GPUs on the node."""
    whole_node: bool
    """Whether to record the node's counters too."""
    is_apart: bool = False
    """Whether to record the processes all the same, since a container hides them from the node's first rank."""
    pins: Sequence[tuple[int, str, str]] = ()
    """For each rank to follow: its number, its GPU's UUID, and the file in which it notes a move to another GPU."""
    is_allocated: bool = False
    """Whether a GPU stays the job's when its rank has moved to another."""

    def gpus_after(self, moves: Mapping[int, PhysicalGpu]) -> list[tuple[str, bool, int]]:
        """`gpus`, once these ranks have moved."""
        is_mig = {uuid: mig for uuid, mig, _ in self.gpus} | {gpu.uuid: gpu.is_mig for gpu in moves.values()}
        ranks = {uuid: -1 for uuid, _, rank in self.gpus if self.is_allocated or rank < 0}
        others = set(self.granted) - {uuid for uuid, _, _ in self.gpus}  # Another sampler reads these.
        for rank, given, _ in sorted(self.pins, reverse=True):
            if (uuid := moves[rank].uuid if rank in moves else given) in is_mig and uuid not in others:
                ranks[uuid] = rank
        return [(uuid, is_mig[uuid], rank) for uuid, rank in ranks.items()]


class Sampler:
    """Starts and stops the sampling process, which also exits by itself when the rank does."""

    def __init__(self, task: Task, delay: float = 0.0) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            words = [str(Path(__file__).parents[3]), str(theirs.fileno()), json.dumps(asdict(task)), str(delay)]
            command = [*_DETACHED, sys.executable, "-P", "-c", _PROGRAM, *words]
            subprocess.run(command, pass_fds=[theirs.fileno()], stdout=subprocess.DEVNULL, check=True)

    @property
    def has_died(self) -> bool:
        return (descriptor := self._socket.fileno()) >= 0 and is_readable(descriptor, 0)

    def stop(self) -> None:
        """Returns when the last sample has been sent."""
        with suppress_and_log(OSError), self._socket:
            self._socket.settimeout(STOP_TIMEOUT_SECONDS)
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)


class _Sampling:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._sender = RecordSender(task.receiver)
        self._warned: set[str] = set()
        self._tree = ProcessTree(
            {pid: rank for rank, pid, _ in task.ranks}, {monitor: rank for rank, _, monitor in task.ranks if monitor}
        )
        self._gpus: list[GpuSensor] = []
        self._opened: dict[str, GpuSensor] = {}
        self._moves: dict[int, PhysicalGpu] = {}
        self._sensors: dict[str, Callable[[], Iterable[tuple[Table, Row]]]] = {}
        if task.whole_node or task.is_apart:
            self._sensors["the processes"] = self._tree.sample
        if task.whole_node:
            self._sensors["the CPU energy and network counters"] = NodeCounters(task.host).sample
            self._sensors["the free memory"] = NodeMemory(task.host, lambda: self._tree.resident_bytes).sample
        if task.gpus:
            self._try("the GPUs", self._open_gpus, task.gpus)

    def run(self, rank_socket: int) -> None:
        due, is_last = time.monotonic(), False
        while os.path.exists(self._task.receiver.partition(" ")[0]):
            self._try("the processes", self._tree.find_new_processes)
            self._try("the GPUs", self._follow_ranks)
            for name, sensor in self._sensors.items():
                self._try(name, self._send, sensor)
            if is_last:
                return
            due = max(due + self._task.period, time.monotonic() + self._task.period / 2)
            is_last = self._wait(rank_socket, due)

    def _wait(self, rank_socket: int, due: float) -> bool:
        """Returns whether the rank has asked for the last sample."""
        from_power = [gpu for gpu in self._gpus if gpu.device.needs_power_readings()]
        while (left := due - time.monotonic()) > 0:
            if is_readable(rank_socket, min(left, POWER_PERIOD_SECONDS) if from_power else left):
                return True
            for gpu in from_power:
                self._try("the GPUs", gpu.read_power)
        return False

    def _send(self, sensor: Callable[[], Iterable[tuple[Table, Row]]]) -> None:
        for table, row in sensor():
            self._sender.add(table, row)

    @functools.cached_property
    def _library(self) -> GpuLibrary:
        return gpu_vendor().open_library()

    def _follow_ranks(self) -> None:
        before = dict(self._moves)
        for rank, _, note in self._task.pins:
            with suppress_and_log(OSError, ValueError):  # The rank has exited, or is just writing.
                if os.path.isfile(note) and (text := read_bytes(Path(note), 1)):
                    self._moves[rank] = PhysicalGpu(*json.loads(text))
        if self._moves != before:
            self._open_gpus(self._task.gpus_after(self._moves))

    def _open_gpus(self, gpus: list[tuple[str, bool, int]]) -> None:
        library, rank_of = self._library, self._tree.rank_of
        self._gpus = []
        for uuid, is_mig, rank in gpus:
            gpu, warn = PhysicalGpu(uuid, is_mig), functools.partial(self._warn, "the GPUs", uuid)
            try:
                if uuid not in self._opened:  # A GPU that is taken up again keeps its energy count.
                    self._opened[uuid] = GpuSensor(library.open(gpu, warn), gpu, rank, self._task.host)
            except GpuError as error:
                warn(error)
            else:
                self._opened[uuid].rank = rank
                self._gpus.append(self._opened[uuid])
        self._sensors["the GPUs"] = lambda: (row for gpu in self._gpus for row in gpu.sample(rank_of))
        if self._task.whole_node:
            others = OtherGpus(library, {*self._task.granted, *(uuid for uuid, _, _ in gpus)})
            self._sensors["other jobs' GPUs"] = lambda: others.sample(rank_of)

    def _try(self, name: str, work: Callable[..., object], *args: object) -> None:
        try:
            work(*args)
        except Exception as error:
            self._warn(name, name, error)

    def _warn(self, sensor: str, subject: str, error: Exception) -> None:
        if sensor not in self._warned:
            self._warned.add(sensor)
            log.warning(
                f"Cannot read {subject} on {self._task.host} ({error}), so some samples are missing. The job continues."
            )


def main() -> None:
    _Sampling(Task(**json.loads(sys.argv[3]))).run(int(sys.argv[2]))
    os._exit(0)
