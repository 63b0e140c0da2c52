"""A process that samples a node's processes, counters and GPUs, and sends the rows to a rank.

It is apart from the ranks, so it costs them no time with the GIL, and a driver that hangs or crashes takes only it.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ddpjobs.observe.record_pipe import RecordSender
from ddpjobs.observe.system.node_counters import NodeCounters
from ddpjobs.observe.system.processes import ProcessTree
from ddpjobs.store.schema import Row, Table
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import is_readable

if TYPE_CHECKING:
    from ddpjobs.observe.gpu.nvml import Gpu

STOP_TIMEOUT_SECONDS = 3.0
POWER_PERIOD_SECONDS = 0.1
"""For a GPU without an energy counter, whose power is integrated. The driver updates it about so often."""

# The shell leaves it an orphan, so that a script that waits for its children, or ends them, does not meet it.
_DETACHED = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; \"$@\" &", "sh"]
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from ddpjobs.observe.system.sampler import main; main()"


@dataclass(frozen=True, kw_only=True)
class Task:
    receiver: str
    period: float
    host: str
    ranks: list[tuple[int, int, int]]
    """For each rank of the node: its number, its process id, and its monitor's or 0."""
    gpus: list[tuple[str, bool, int]]
    """For each GPU to sample: its UUID, whether the job has a MIG slice of it, and its rank."""
    granted: Sequence[str] = ()
    """The UUIDs of all the job's GPUs on the node."""
    whole_node: bool
    """Whether to record the processes and the node's counters too."""


class Sampler:
    """A rank's hold on the process, which ends by itself when the rank does."""

    def __init__(self, task: Task) -> None:
        self._line, theirs = socket.socketpair()
        with theirs:
            words = [str(Path(__file__).parents[3]), str(theirs.fileno()), json.dumps(asdict(task))]
            command = [*_DETACHED, sys.executable, "-P", "-c", _PROGRAM, *words]
            subprocess.run(command, pass_fds=[theirs.fileno()], stdout=subprocess.DEVNULL, check=True)

    @property
    def has_died(self) -> bool:
        return (line := self._line.fileno()) >= 0 and is_readable(line, 0)

    def stop(self) -> None:
        """Returns when the last sample has been sent."""
        with suppress_and_log(OSError), self._line:
            self._line.settimeout(STOP_TIMEOUT_SECONDS)
            self._line.shutdown(socket.SHUT_WR)
            self._line.recv(1)


class _Sampling:
    def __init__(self, task: Task) -> None:
        self._task, self._sender, self._warned = task, RecordSender(task.receiver), set[str]()
        self._family = family = ProcessTree(
            {pid: rank for rank, pid, _ in task.ranks}, {monitor: rank for rank, _, monitor in task.ranks if monitor}
        )
        self._gpus: list[Gpu] = []
        self._sensors: dict[str, Callable[[], Iterable[tuple[Table, Row]]]] = {}
        if task.whole_node:
            self._sensors |= {"the processes": family.sample, "the counters": NodeCounters(task.host).sample}
        if task.gpus:
            self._try("the GPUs", self._open_gpus)
            self._sensors["the GPUs"] = lambda: (row for gpu in self._gpus for row in gpu.sample(family.rank_of))

    def run(self, line: int) -> None:
        due, is_last = time.monotonic(), False
        while os.path.exists(self._task.receiver.partition(" ")[0]):
            self._try("the processes", self._family.look_for_newcomers)
            for name, sensor in self._sensors.items():
                self._try(name, self._send, sensor)
            if is_last:
                return
            due = max(due + self._task.period, time.monotonic() + self._task.period / 2)
            is_last = self._wait(line, due)

    def _wait(self, line: int, due: float) -> bool:
        """Whether the rank has asked for the last sample."""
        from_power = [gpu for gpu in self._gpus if gpu.needs_power_readings]
        while (left := due - time.monotonic()) > 0:
            if is_readable(line, min(left, POWER_PERIOD_SECONDS) if from_power else left):
                return True
            for gpu in from_power:
                self._try("the GPUs", gpu.read_power)
        return False

    def _send(self, sensor: Callable[[], Iterable[tuple[Table, Row]]]) -> None:
        for table, row in sensor():
            self._sender.add(table, row)

    def _open_gpus(self) -> None:
        import pynvml

        from ddpjobs.observe.gpu.nvml import Gpu, OtherGpus, PhysicalGpu

        pynvml.nvmlInit()
        for uuid, is_mig, rank in self._task.gpus:
            board = PhysicalGpu(uuid, is_mig)
            try:
                self._gpus.append(Gpu(board, rank, self._task.host, lambda what: self._warn("the GPUs", what)))
            except pynvml.NVMLError as error:
                self._warn("the GPUs", f"{uuid} on {self._task.host} cannot be read ({error})")
        if self._task.whole_node:
            others = OtherGpus(self._task.granted)
            self._sensors["the other GPUs"] = lambda: others.sample(self._family.rank_of)

    def _try(self, name: str, work: Callable[..., object], *args: object) -> None:
        try:
            work(*args)
        except Exception as error:
            self._warn(name, f"{name} of {self._task.host} cannot be read ({error})")

    def _warn(self, name: str, what: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning(f"{what}, so some samples are missing. The job goes on.")


def main() -> None:
    _Sampling(Task(**json.loads(sys.argv[3]))).run(int(sys.argv[2]))
    os._exit(0)
