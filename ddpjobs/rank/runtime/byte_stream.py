"""A stream of bytes from one rank to another, of any length. No message comes near MPI's limit of 2 GB."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpi4py import MPI

CHUNK_BYTES = 2**23


class _End(io.RawIOBase):
    """The reader asks for each chunk. Both ends sleep until the other is ready, and then let MPI run at full speed."""

    def __init__(self, comm: "MPI.Intracomm", peer: int, wait_until: Callable[[Callable[[], bool]], None]) -> None:
        self._comm, self._peer, self._wait_until = comm, peer, wait_until


class ByteSender(_End):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        chunk = memoryview(data).cast("B")[:CHUNK_BYTES]
        if chunk:
            self._send(chunk)
        return len(chunk)

    def end(self) -> None:
        self._send(memoryview(b""))

    def _send(self, chunk: memoryview) -> None:
        self._wait_until(self._comm.Irecv(bytearray(), self._peer).Test)
        self._comm.Send(chunk, self._peer)


class ByteReceiver(_End):
    _unread = memoryview(b"")
    _has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._receive()
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def drain(self) -> None:
        while not self._has_ended:
            self._receive()

    def _receive(self) -> None:
        from mpi4py import MPI

        if not self._has_ended:
            self._comm.Send(b"", self._peer)
            status = MPI.Status()
            self._wait_until(lambda: self._comm.Iprobe(self._peer, status=status))
            self._comm.Recv(chunk := bytearray(status.Get_count()), self._peer)
            self._unread, self._has_ended = memoryview(chunk), not chunk
