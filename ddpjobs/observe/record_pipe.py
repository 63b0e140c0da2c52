"""A pipe through which a rank's child processes, and its node's sampler, send rows to the rank.

So a worker needs no file and no thread for its spans, and loses none when it is killed. A row is one line of JSON,
written in one piece. A child that finds the pipe full drops the row: it never waits.
"""

import fcntl
import json
import os
import select
from collections.abc import Callable

from ddpjobs.cluster.env import RECORD_PIPE
from ddpjobs.store.schema import RECORDED, Row, Table
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import is_readable

_BYTES = 1 << 20
_MAX_TEXT = 150
"""For a row that would not go in one piece. JSON may spell a character in 12 bytes."""
_TABLES = {table.name: table for table in RECORDED}


class RecordReceiver:
    def __init__(self, deliver: Callable[[Table, Row], None]) -> None:
        self._deliver, self._unfinished = deliver, b""
        self._pipe, self._kept_open = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress_and_log(OSError):
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _BYTES)
        self.address = f"/proc/{os.getpid()}/fd/{self._pipe} {os.fstat(self._pipe).st_ino}"

    def collect(self, *, wait: bool, last: bool) -> None:
        if is_readable(self._pipe, 0):
            lines, _, self._unfinished = (self._unfinished + os.read(self._pipe, _BYTES)).rpartition(b"\n")
            for name, *row in json.loads(b"[" + lines.replace(b"\n", b",") + b"]"):
                self._deliver(_TABLES[name], tuple(row))


class RecordSender:
    """The writing end of a rank's pipe. Outside a job, or if the rank has exited, rows are dropped."""

    def __init__(self, address: str | None = None) -> None:
        path, _, inode = (address or os.environ.get(RECORD_PIPE, "")).partition(" ")
        self._pipe: int | None = None
        self._has_warned = False
        with suppress_and_log(OSError):
            if str(os.stat(path).st_ino) == inode:  # Open for reading too, a pipe never raises SIGPIPE.
                self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)

    @property
    def is_open(self) -> bool:
        return self._pipe is not None

    def add(self, table: Table, row: Row) -> None:
        if self._pipe is None:
            return
        if len(line := json.dumps((table.name, *row))) >= select.PIPE_BUF:
            line = json.dumps((table.name, *(v[:_MAX_TEXT] if isinstance(v, str) else v for v in row)))
        try:
            os.write(self._pipe, line.encode() + b"\n")
        except BlockingIOError:
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"Process {os.getpid()} sends measurements faster than its rank reads them. Some are lost.")
        except OSError:
            self._pipe = None
