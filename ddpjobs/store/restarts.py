"""What the supervisor and the monitors tell each other to restart a run inside its allocation.

A monitor whose rank has a fault prints `RANK_ENDED`, and stays. The supervisor then sends `WAKE_UP` to all monitors,
which kill their ranks and print the same. Only then does it decide: it writes a `RestartOrder`, or kills the monitors.
"""

import os
import re

import msgspec

from ddpjobs.cluster.known_errors import BY_NAME, recognize
from ddpjobs.store.control_files import Failure, read_record, write_record
from ddpjobs.store.hang_records import timed_out
from ddpjobs.store.manifest import FaultKind
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.log import suppress_and_log

RANK_ENDED = b"ddpjobs-rank-ended"
OUT_OF_MEMORY = "ran out of memory"
"""In a failure's summary, if the kernel has killed the rank or its child for lack of host memory."""

_FAULTS: dict[FaultKind, re.Pattern[str]] = {
    "loader-worker": re.compile(r"RuntimeError: DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)"),
    "killed": re.compile(
        rf"^({OUT_OF_MEMORY}, and )?was killed (by SIG(KILL|SEGV|BUS|ABRT|ILL)|because)"
        r"|ProcessExitedException: process \d+ terminated with signal"
    ),
}
_BY_KNOWN_ERROR: dict[str, FaultKind] = {
    **dict.fromkeys(("ecc", "xid", "cuda", "device-assert"), "gpu-error"),
    **dict.fromkeys(("nccl", "infiniband"), "network"),
}


class RestartOrder(msgspec.Struct, kw_only=True):
    attempt: int
    time_left: str
    """The new value of the variable `TIME_LEFT`."""


def fault_kind(failure: Failure | None) -> FaultKind | None:
    """None for a failure that another start would only repeat, such as an ordinary exception."""
    if failure is None or failure.kind == "refusal":
        return None
    if timed_out(failure):
        return "hang"
    if _lost_a_batch(failure):
        return "loader-worker"
    if failure.kind == "disconnected":
        return "network"
    if kind := next((kind for kind, pattern in _FAULTS.items() if pattern.search(failure.summary)), None):
        return kind
    text = f"{failure.summary}\n{failure.error}"
    known = None if "in DataLoader worker" in failure.summary else recognize(text)
    if known is BY_NAME["peer-lost"] and re.search(BY_NAME["nccl"].pattern, text):  # And not, say, a download's peer.
        return "network"
    return _BY_KNOWN_ERROR.get(known.name) if known else None


def _lost_a_batch(failure: Failure) -> bool:
    """A worker hands a batch over through a socket. If it dies just then, torch raises the socket's own error."""
    is_receiving = {"_try_get_data", "rebuild_storage_fd"} <= {frame.function for frame in failure.stack}
    return is_receiving and failure.error.startswith(("EOFError", "Connection", "BrokenPipe", "FileNotFound"))


def write_order(folder: RunFolder, order: RestartOrder) -> None:
    write_record(folder.restart_order, order)


def read_order(folder: RunFolder, attempt: int) -> RestartOrder | None:
    with suppress_and_log(OSError):
        os.listdir(folder.logs)  # NFS would remember for a minute that the name was missing.
    order = read_record(folder.restart_order, RestartOrder)
    return order if order and order.attempt == attempt else None


def write_last_step(folder: RunFolder, attempt: int, rank: int, step: int) -> None:
    with suppress_and_log(OSError):
        write_record(folder.last_step(attempt, rank), step)


def read_last_step(folder: RunFolder, attempt: int, rank: int) -> int | None:
    """The step of a failed rank's last update. None if it made none in that attempt."""
    return read_record(folder.last_step(attempt, rank), int)
