"""A few bytes that a rank shares with its keeper, by which it shows that it makes progress."""

import mmap
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from ddpjobs.observe.frames import main_frame

BEAT, STARTED, OWN_SAVE, SCRIPTS_SAVE, BUSY, BEATS_TAKEN = range(6)
"""The bytes. The rank sets BEAT at any progress, and STARTED at a forward pass or a step. The next three say that
its main thread is in a save, or keeps moving from call to call. The keeper takes each beat, and counts them."""

_SAVERS = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")
_OWN_WAITS = "/ddpjobs/rank/world.py"
_LOOKS, _BUSY_MOVES = 20, 3
"""The main thread is busy if it has moved so often between the last looks. One that polls or spins stays put."""


class Pulse:
    """Make it before the fork. Setting a byte needs no call, no lock and no thread."""

    def __init__(self) -> None:
        self.bytes = mmap.mmap(-1, mmap.PAGESIZE)
        self._places: deque[tuple[str, int]] = deque(maxlen=_LOOKS)
        self._beats_taken = 0

    def beat(self) -> None:
        self.bytes[BEAT] = 1

    def set_ending(self, ending: bool) -> None:
        """A script's exit handlers, such as one that uploads its logs, get as much time as its start."""
        self.bytes[STARTED] = not ending

    def take_beat(self) -> bool:
        """For the keeper. What `look` saw before the beat is over, even if the GIL never lets it look again."""
        if beaten := bool(self.bytes[BEAT]):
            self.bytes[BEAT] = self.bytes[SCRIPTS_SAVE] = self.bytes[BUSY] = 0
            self.bytes[BEATS_TAKEN] = (self.bytes[BEATS_TAKEN] + 1) % 256
        return beaten

    def phases(self) -> dict[str, bool]:
        saving = self.bytes[OWN_SAVE] or self.bytes[SCRIPTS_SAVE]
        return {"started": bool(self.bytes[STARTED]), "saving": bool(saving), "busy": bool(self.bytes[BUSY])}

    @contextmanager
    def saving(self) -> Iterator[None]:
        self.bytes[OWN_SAVE] = 1
        try:
            yield
        finally:
            self.bytes[BEAT] |= self.bytes[STARTED]  # A restore is part of the start.
            self.bytes[OWN_SAVE] = 0

    def look(self) -> None:
        """A chore for another thread. It tells slow work from a hang, by where the main thread is."""
        last, self._beats_taken = self._beats_taken, self.bytes[BEATS_TAKEN]
        if self.bytes[BEAT] or last != self._beats_taken or not (frame := main_frame()):
            self._places.clear()
            return
        file = frame.f_code.co_filename
        self._places.append((file, 0 if file.endswith(_OWN_WAITS) else frame.f_lasti))
        files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
        saving = any(part in file for file in files for part in _SAVERS)
        self.bytes[SCRIPTS_SAVE], self.bytes[BUSY] = (
            saving,
            sum(a != b for a, b in pairwise(self._places)) >= _BUSY_MOVES,
        )
