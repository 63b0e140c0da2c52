"""The ranks and the transports in a log of NCCL_DEBUG=INFO, whatever else was printed among its lines."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ddpjobs.analysis.importers.sources import MAX_IMPORTED_RANKS
from ddpjobs.config.states import Outcome, State
from ddpjobs.util.nccl_log import INFO, messages_in, transport_of
from ddpjobs.util.text import counted

_SPEAKER = re.compile(r"(?<![\w.-])([\w.-]+):(\d{1,9}):\d+ \[(\d{1,4})\] $")
_SPEAKER_LENGTH = 150
_POWER_HEADER = "power.draw [W]"
_MEMBERSHIP = re.compile(r" rank (\d{1,9}) nranks (\d{1,9}) ", re.IGNORECASE)
_DEATHS = {
    "DUE TO TIME LIMIT ***": Outcome(State.TIMEOUT, "it reached Slurm's time limit"),
    "Watchdog caught collective operation timeout": Outcome(State.FAILED, "a collective of NCCL timed out"),
    "ChildFailedError": Outcome(State.FAILED, "torchrun reported a failed rank"),
    "ProcessRaisedException": Outcome(State.FAILED, "a process of mp.spawn raised an exception"),
    "ProcessExitedException": Outcome(State.FAILED, "a process of mp.spawn died"),
    "DUE TO NODE FAILURE": Outcome(State.FAILED, "one of its nodes failed"),
}
_FAILED_TASK = re.compile(
    r"srun: error: \S+ tasks? [\d,-]+: (Exited with exit code \d+|Killed|Aborted|Segmentation fault|Out Of Memory)"
)


class Speaker(NamedTuple):
    """What each line begins with. One process may drive several devices."""

    host: str
    pid: int
    device: int


@dataclass
class NcclLog:
    path: Path
    world_size: int
    """The size of its largest communicator, or 0."""
    ranks: dict[Speaker, int]
    """In that communicator."""
    transports: list[tuple[Speaker | None, str]]
    remarks: list[str]
    ending: Outcome | None
    """If it shows that the job died."""


def read_nccl_log(path: Path, text: str) -> NcclLog | None:
    """None if it is no such log."""
    if INFO not in text:
        return None
    members: dict[int, dict[Speaker, int]] = {}
    transports: dict[tuple[Speaker | None, str], None] = {}
    for at, message in messages_in(text):
        if transport := transport_of(message):
            if at + len(message) < len(text) or not _may_be_cut(message, transport, [name for _, name in transports]):
                transports[_speaker(text, at), transport] = None
        elif (member := _MEMBERSHIP.search(message)) and (speaker := _speaker(text, at)):
            rank, size = int(member[1]), int(member[2])
            if rank < size <= MAX_IMPORTED_RANKS:
                members.setdefault(size, {}).setdefault(speaker, rank)
    world_size = max(members, default=0)
    ranks = members.get(world_size, {})
    whose = f" of {len(set(ranks.values()))} of {counted(world_size, 'rank')}" if ranks else ""
    remarks = [f"an NCCL log{whose}", _described(sorted({name for _, name in transports}))]
    if _POWER_HEADER in text:
        remarks.append("the lines of nvidia-smi in it were not read, and need a file of their own")
    return NcclLog(path, world_size, ranks, list(transports), remarks, _ending(text))


def _ending(text: str) -> Outcome | None:
    """Only what no job survives. A traceback alone may be of an error that the script caught."""
    for phrase, ending in _DEATHS.items():
        if phrase in text:
            return ending
    task = _FAILED_TASK.search(text)
    return Outcome(State.FAILED, f"srun reported a failed task: {task[1]}") if task else None


def _speaker(text: str, at: int) -> Speaker | None:
    match = _SPEAKER.search(text[max(at - _SPEAKER_LENGTH, 0) : at])
    return Speaker(match[1], int(match[2]), int(match[3])) if match else None


def _may_be_cut(last_line: str, transport: str, earlier: list[str]) -> bool:
    """A network's name is always followed by its device, and perhaps by GDRDMA."""
    return bool(re.search(r"NET/[^/]*$", last_line)) or f"{transport}/GDRDMA" in earlier


def _described(transports: list[str]) -> str:
    places = {
        "between nodes": [name for name in transports if "NET/" in name],
        "inside a node": [name for name in transports if "NET/" not in name],
    }
    found = ", ".join(f"{' and '.join(names)} {place}" for place, names in places.items() if names)
    return found or "no transport, since no line says `via`"
