"""Memory that a rank and its child processes share with its monitor, to show that they make progress, or wait."""

import mmap
import os
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType

from ddpjobs.observe.stack_frames import place_of, training_frames
from ddpjobs.observe.waits import WaitDetector
from ddpjobs.util.process import memory_file

BEAT, STARTED, OWN_SAVE, SCRIPTS_SAVE, BUSY, FINISHED, BEATS_TAKEN = range(7)
"""The bytes. The rank sets BEAT at any progress, and STARTED at a forward pass or a step. The next three say that
its main thread is in a save, or keeps moving from call to call. FINISHED is set when only torch and Python have yet
to shut down. The monitor takes each beat, and counts them."""

_SAVERS = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")
_OWN_WAITS = tuple(f"/ddpjobs/rank/runtime/{name}.py" for name in ("mpi", "store_group", "control_plane"))
_CHECKS, _BUSY_MOVES = 20, 3
"""The main thread is busy if it has moved so often between the last checks. One that polls or spins stays put."""

_LAST_SEEN, _LAST_SEEN_AT = struct.Struct("d255p"), 64
"""When the rank's main thread was last seen without progress, and at which line."""
_MAX_TIMEOUTS = 8
_TIMEOUTS, _TIMEOUTS_AT = struct.Struct(f"{_MAX_TIMEOUTS}d"), 512
"""The different timeouts of the process groups, in seconds, and then zeros."""
_SLOT, _SLOTS, _SLOTS_AT = struct.Struct("?id"), 1021, mmap.PAGESIZE
"""For a process that may wait for others: whether it was seen at anything else, its id, and when it last waited."""
_BYTES = _SLOTS_AT + _SLOTS * _SLOT.size
STALE_SECONDS = 3.0
"""A check comes twice a second, unless a call holds the GIL. No wait for a rank or the GPU does that."""


class Heartbeat:
    """Make it before the fork. Setting a byte needs no call, no lock and no thread."""

    def __init__(self, address: str | None = None) -> None:
        """`address` is that of a rank's heartbeat, for a process that the rank has spawned."""
        file = os.open(address, os.O_RDWR) if address else memory_file(_BYTES)
        self.bytes = mmap.mmap(file, _BYTES)
        self.address = f"/proc/{os.getpid()}/fd/{file}"
        self.reads = bytearray(1)
        """This process's own. It is set when a module is called, copied or saved."""
        self._places: deque[tuple[str, int]] = deque(maxlen=_CHECKS)
        self._waits = WaitDetector()
        self._beats_taken = 0

    def beat(self) -> None:
        self.bytes[BEAT] = 1

    def note_module_call(self) -> None:
        self.bytes[BEAT] = self.bytes[STARTED] = self.reads[0] = 1

    def set_ending(self, ending: bool) -> None:
        """A script's exit handlers, such as one that uploads its logs, get as much time as its start."""
        self.bytes[STARTED] = not ending

    def set_finished(self) -> None:
        self.bytes[FINISHED] = 1

    def may_compute(self, rank: int) -> bool:
        """For the monitor: False while MPI starts and while torch shuts down. Both spin if they wait."""
        return self.knows(rank) and not self.bytes[FINISHED]

    def add_timeout(self, seconds: float) -> None:
        timeouts = [*sorted({*self.timeouts(), seconds}), *[0.0] * _MAX_TIMEOUTS]
        _TIMEOUTS.pack_into(self.bytes, _TIMEOUTS_AT, *timeouts[:_MAX_TIMEOUTS])

    def timeouts(self) -> list[float]:
        return [seconds for seconds in _TIMEOUTS.unpack_from(self.bytes, _TIMEOUTS_AT) if seconds]

    def take_beat(self, rank: int) -> bool:
        """For the monitor of that process. Clears the last check's result, since the GIL may hold up the next."""
        if has_beat := bool(self.bytes[BEAT]):
            self.bytes[BEAT] = self.bytes[SCRIPTS_SAVE] = self.bytes[BUSY] = 0
            _SLOT.pack_into(self.bytes, _slot(rank), False, rank, 0.0)
            self.bytes[BEATS_TAKEN] = (self.bytes[BEATS_TAKEN] + 1) % 256
        return has_beat

    def take_wait(self, pid: int) -> bool:
        """For the monitor: whether that process has done nothing but wait since the last call."""
        has_moved, owner, waited = _SLOT.unpack_from(self.bytes, _slot(pid))
        if owner != pid:
            return False
        self.bytes[_slot(pid)] = False
        return not has_moved and time.monotonic() - waited < STALE_SECONDS

    def knows(self, pid: int) -> bool:
        return bool(_SLOT.unpack_from(self.bytes, _slot(pid))[1] == pid)

    def last_seen(self) -> tuple[float, str]:
        when, line = _LAST_SEEN.unpack_from(self.bytes, _LAST_SEEN_AT)
        return when, line.decode(errors="replace")

    def phases(self) -> dict[str, bool]:
        phases = {"started": STARTED, "busy": BUSY, "finished": FINISHED}
        saving = self.bytes[OWN_SAVE] or self.bytes[SCRIPTS_SAVE]
        return {name: bool(self.bytes[byte]) for name, byte in phases.items()} | {"saving": bool(saving)}

    @contextmanager
    def saving(self) -> Iterator[None]:
        self.bytes[OWN_SAVE] = 1
        try:
            yield
        finally:
            self.bytes[BEAT] |= self.bytes[STARTED]  # A restore is part of the start.
            self.bytes[OWN_SAVE] = 0

    def check_main_thread(self) -> None:
        """Runs on another thread, and tells slow work from a hang by where the main thread is."""
        last, self._beats_taken = self._beats_taken, self.bytes[BEATS_TAKEN]
        if self.bytes[BEAT] or last != self._beats_taken or not (frames := training_frames()):
            self._places.clear()
            self._waits.last_place = None
            return
        self._note_wait(frames)
        frame = frames[0]
        _LAST_SEEN.pack_into(self.bytes, _LAST_SEEN_AT, time.monotonic(), os.fsencode(place_of(frame).line)[-254:])
        file = frame.f_code.co_filename
        self._places.append(("", 0) if file.endswith(_OWN_WAITS) else (file, frame.f_lasti))
        files = [caller.f_code.co_filename for caller in frames]
        self.bytes[SCRIPTS_SAVE] = any(part in file for file in files for part in _SAVERS)
        self.bytes[BUSY] = sum(a != b for a, b in pairwise(self._places)) >= _BUSY_MOVES

    def check_for_wait(self) -> None:
        """For a rank's child process that has a process group."""
        self._note_wait(training_frames())

    def _note_wait(self, frames: list[FrameType]) -> None:
        slot, waits = _slot(os.getpid()), bool(frames) and self._waits.is_waiting(frames[0])
        waited = time.monotonic() if waits else 0.0
        _SLOT.pack_into(self.bytes, slot, self.bytes[slot] or not waits, os.getpid(), waited)


def _slot(pid: int) -> int:
    return _SLOTS_AT + pid % _SLOTS * _SLOT.size
