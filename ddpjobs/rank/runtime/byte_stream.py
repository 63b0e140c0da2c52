"""A file-like stream of any length from one rank to another, sent in chunks far below MPI's limit of 2 GB."""

import io
from typing import Any

from ddpjobs.rank.runtime.control_plane import ControlPlane

CHUNK_BYTES = 2**23


class ByteSender(io.RawIOBase):
    def __init__(self, group: ControlPlane, dest: int) -> None:
        self._group = group
        self._dest = dest

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if chunk := memoryview(data).cast("B")[:CHUNK_BYTES]:
            self._group.send(chunk, self._dest)
        return len(chunk)

    def end(self) -> None:
        self._group.send(memoryview(b""), self._dest)


class ByteReceiver(io.RawIOBase):
    def __init__(self, group: ControlPlane, source: int) -> None:
        self._chunks = iter(lambda: group.recv(source), b"")
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count

    def drain(self) -> None:
        """Discards the rest of the stream, so that the sender can finish."""
        for _ in self._chunks:
            pass
