"""Counts the bytes that each process sends and receives over TCP, from the socket statistics that `ss` reads."""

import os
import socket
import struct
from collections.abc import Iterable, Iterator

from ddpjobs.util.log import suppress_and_log

# From linux/netlink.h, inet_diag.h and tcp.h.
_SOCK_DIAG, _BY_FAMILY, _DUMP, _ERROR, _DONE, _TCP_INFO = 4, 20, 0x301, 2, 3, 2
_CONNECTED = 0xFFF & ~(1 << 6 | 1 << 10)
_REQUEST = struct.Struct("=IHHIIBBBxI48x")
_HEAD, _ATTRIBUTE, _INODE, _BYTES = map(struct.Struct, ("=IH", "=HH", "=84xI", "=120xQQ"))
_FAMILIES = {b"TCP\0": socket.AF_INET, b"TCPv6\0": socket.AF_INET6}


class TcpCounters:
    """A socket belongs to the process in which it was first seen. What a closed one last showed is kept."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[int, int | None]] = {}
        """Each socket's process and TCP family, by inode."""
        self._seen: dict[int, tuple[int, int]] = {}
        self._totals: dict[int, tuple[int, int]] = {}
        self._families: set[int] = set()
        self._outline: object = None
        """The processes' descriptors and the node's connections. While neither changes, the owners are as they were."""

    def update(self, pids: Iterable[int]) -> dict[int, tuple[int, int]]:
        """The bytes sent and received so far. Parents must come before their children. May raise OSError."""
        self._totals = {pid: self._totals.get(pid, (0, 0)) for pid in pids}
        files, counters = {pid: _descriptors_of(pid) for pid in self._totals}, self._read_counters()
        if (outline := (files, counters.keys())) != self._outline:
            self._outline, families = outline, self._families
            self._find_sockets(files)
            if self._families != families:
                counters = self._read_counters()
        for inode, (pid, _) in self._open.items():
            if now := counters.get(inode):
                seen, total = self._seen.get(inode, (0, 0)), self._totals[pid]
                self._totals[pid] = total[0] + now[0] - seen[0], total[1] + now[1] - seen[1]
                self._seen[inode] = now
        return self._totals

    def _read_counters(self) -> dict[int, tuple[int, int]]:
        return {inode: (sent, received) for family in self._families for inode, sent, received in _counters(family)}

    def _find_sockets(self, files: dict[int, list[str]]) -> None:
        earlier, self._open = self._open, {}
        for pid, names in files.items():
            for path in (f"/proc/{pid}/fd/{name}" for name in names):
                if (inode := _socket_at(path)) is not None and inode not in self._open:
                    known = earlier.get(inode)
                    self._open[inode] = known if known and known[0] in files else (pid, _family_of(inode, path))
        self._seen = {inode: seen for inode, seen in self._seen.items() if inode in self._open}
        self._families = {family for _, family in self._open.values() if family}


def _descriptors_of(pid: int) -> list[str]:
    with suppress_and_log(OSError):
        return os.listdir(f"/proc/{pid}/fd")
    return []


def _socket_at(path: str) -> int | None:
    try:
        target = os.readlink(path)
    except OSError:  # Descriptors close all the time.
        return None
    return int(target[8:-1]) if target.startswith("socket:[") else None


def _family_of(inode: int, path: str) -> int | None:
    """A DataLoader worker may have closed the descriptor meanwhile, and reused its number for a file."""
    try:
        return _FAMILIES.get(os.getxattr(path, "system.sockprotoname"))
    except OSError:
        if _socket_at(path) == inode:
            raise
        return None


def _counters(family: int) -> Iterator[tuple[int, int, int]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        wanted = 1 << (_TCP_INFO - 1)
        kernel.send(
            _REQUEST.pack(_REQUEST.size, _BY_FAMILY, _DUMP, 0, 0, family, socket.IPPROTO_TCP, wanted, _CONNECTED)
        )
        while data := kernel.recv(1 << 16):
            while data:
                length, kind = _HEAD.unpack_from(data)
                if kind == _DONE:
                    return
                if kind == _ERROR:
                    raise OSError("the kernel does not report on sockets")
                yield from _counters_in(data[:length])
                data = data[(length + 3) & ~3 :]


def _counters_in(message: bytes) -> Iterator[tuple[int, int, int]]:
    at = _INODE.size
    while at + _ATTRIBUTE.size <= len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind == _TCP_INFO and _ATTRIBUTE.size + _BYTES.size <= length <= len(message) - at:
            yield *_INODE.unpack_from(message), *_BYTES.unpack_from(message, at + _ATTRIBUTE.size)
        at += max((length + 3) & ~3, _ATTRIBUTE.size)
