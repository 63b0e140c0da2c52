"""Identifies the process that owns a run, and checks whether it is alive."""

import os
import socket
import time
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from ddpjobs.util.log import suppress_and_log

HEARTBEAT_SECONDS = 10.0
# Covers a minute of NFS attribute caching, and as much again of clock skew.
SILENCE_SECONDS = 150.0


class OwnedFolder(Protocol):
    """A run's folder or a pack's."""

    @property
    def manifest(self) -> Path: ...


class Owner(msgspec.Struct, frozen=True):
    host: str
    pid: int
    started: float
    """The start time in seconds after boot, which guards against a reused pid."""

    @classmethod
    def of(cls, pid: int) -> "Owner":
        return cls(socket.gethostname(), pid, _started(psutil.Process(pid)))

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def is_alive(self, folder: OwnedFolder) -> bool:
        """Checks the process table on the owner's host, and the owner's heartbeat from any other host."""
        if not self.is_here:
            return time.time() - folder.manifest.stat().st_mtime < SILENCE_SECONDS
        try:
            process = psutil.Process(self.pid)
            return abs(_started(process) - self.started) < 1.5 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def _started(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)


class OwnerHeartbeat:
    """Touches the manifest now and then. Call `beat` as often as is convenient."""

    def __init__(self, folder: OwnedFolder) -> None:
        self._folder = folder
        self._last = time.monotonic()

    def beat(self) -> None:
        if time.monotonic() - self._last >= HEARTBEAT_SECONDS:
            self._last = time.monotonic()
            with suppress_and_log(OSError):
                os.utime(self._folder.manifest)
