"""What the checking processes found. They print it a line at a time, since a node may not see any folder of ours."""

import re
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from ddpjobs.util.log import suppress_and_log

# slurmstepd's lines begin with its name, perhaps with its node's, and in later releases with the time alone.
_FROM_SLURM = re.compile(r"srun:|slurmstepd[\w.-]*:|\[\d{4}-\S+\] error:")
MARK = "ddpjobs-doctor "


class Record(msgspec.Struct, tag=True, kw_only=True):
    node: str = ""


class Torch(Record):
    version: str
    cuda: str | None
    backends: list[str]


class Gpus(Record):
    names: list[str]
    """By the driver."""
    driver: str | None
    hidden: bool
    """Whether CUDA_VISIBLE_DEVICES names none."""
    usable: int
    """By torch."""
    nvml_fault: str
    cuda_fault: str


class Node(Record):
    """The last record of a node's survey."""

    host: str
    address: str | None
    """What the host's name resolves to there."""
    interface: str | None
    """The one that a job takes, unless a variable names another."""
    locked_bytes: int | None
    """The limit on locked memory, if there is one."""


class Lost(Record):
    """A node on which the survey could not run."""

    text: str


class Folder(Record):
    role: str
    fault: str
    """Words to stand between the node and the folder, as `cannot see`. Empty if all is well."""


class Interface(Record):
    """One that is up, and that other nodes may reach."""

    name: str
    address: str
    bits_per_second: float | None


class RdmaPort(Record):
    name: str
    bits_per_second: float


class Surveyed(Record):
    variables: dict[str, str]
    """Those that choose the network, as they stood after the set-up lines."""
    plugins: list[str]
    """What `srun --mpi=list` offers."""


class Mpi(Record):
    library: str
    ranks: int


class Clock(Record):
    offset: float
    error: float


class Refusal(Record):
    """The ranks could not take their GPUs as asked."""

    text: str
    way_out: dict[str, str | bool]


class Seat(Record):
    rank: int
    cores: str
    """A mask, in hexadecimal."""
    threads: int
    gpu: str | None
    uuid: str | None
    device: str
    fault: str


class Transport(Record):
    backend: str
    names: list[str]


class Link(Record):
    bits_per_second: float
    latency: float
    starved_share: float
    """The time that the ranks' threads waited for cores, all added up, as a share of the time measured."""


class Fault(Record):
    """The exception that ended a rank."""

    text: str


class Trial(Record):
    """One start of the ranks."""

    mpi: str
    """The value of the template's key."""
    plugin: str | None
    started: bool
    """Whether MPI did."""
    trouble: str


class Done(Record):
    pass


_Kind = TypeVar("_Kind", bound=Record)
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(
    Torch | Gpus | Node | Lost | Folder | Interface | RdmaPort | Surveyed
    | Mpi | Clock | Refusal | Seat | Transport | Link | Fault | Trial | Done
)  # fmt: skip


def as_line(record: Record) -> str:
    return MARK + msgspec.json.encode(record).decode()


class Records:
    def __init__(self, lines: Iterable[str]) -> None:
        self._records: list[Record] = []
        self.other_lines: list[str] = []
        for line in lines:
            if MARK in line:
                with suppress_and_log(msgspec.DecodeError):  # It is still being written, or its writer was killed.
                    self._records.append(_DECODER.decode(line.partition(MARK)[2]))
            elif line.strip("=- \t"):
                self.other_lines.append(line.strip())

    def all(self, kind: type[_Kind], node: str | None = None) -> list[_Kind]:
        found = [record for record in self._records if isinstance(record, kind) and node in (None, record.node)]
        return sorted(found, key=lambda record: record.node)

    def first(self, kind: type[_Kind]) -> _Kind | None:
        return next((record for record in self._records if isinstance(record, kind)), None)

    def last_words(self) -> str:
        """The likeliest cause of a bad end. srun's own last lines only say that tasks have ended."""
        if fault := self.first(Fault):
            return fault.text
        telling = [line for line in self.other_lines if not _FROM_SLURM.match(line)]
        return (telling or self.other_lines or [""])[-1][:300]
