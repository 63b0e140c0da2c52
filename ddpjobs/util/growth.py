"""Tells a leak from memory that only rises at the start, or swings with each step or epoch."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ddpjobs.util import units

WARM_UP_STEPS = 2
"""Memory always grows while a script starts, and in its first steps."""
MIN_SAMPLES = 5
PARTS = 9
"""The samples are cut into so many parts, and the lowest of each counts."""
MIN_BYTES, MIN_SHARE, ENOUGH_BYTES = 50e6, 0.1, 1e9
"""Growth counts from MIN_BYTES and this share of the size at the start, and from ENOUGH_BYTES at any size."""
FEW_SAMPLES_FACTOR = 3
"""With fewer samples than parts, the growth must be so many times larger."""
MIN_IN_EACH_THIRD = 0.15
MAX_DIP = 0.05
"""Both are shares of the whole growth. An allocator that settles gains little in the last third."""


class Growth(NamedTuple):
    """In bytes and seconds."""

    first: float
    last: float
    start: float
    end: float

    @property
    def rate(self) -> float:
        return (self.last - self.first) / (self.end - self.start)

    def __str__(self) -> str:
        return f"from {units.size(self.first)} to {units.size(self.last)} in {units.seconds(self.end - self.start)}"


def steady_growth(
    times: npt.NDArray[Any], sizes: npt.NDArray[Any], min_samples: int = MIN_SAMPLES, min_bytes: float = MIN_BYTES
) -> Growth | None:
    """Of all samples, or else of their second half, for a leak that begins late or follows a large start."""
    if len(sizes) > 1 and sizes[-1] < sizes[-2]:  # The process may have been exiting.
        times, sizes = times[:-1], sizes[:-1]
    if len(sizes) < min_samples:
        return None
    half = len(sizes) // 2
    return _rise(times, sizes, min_bytes) or (_rise(times[half:], sizes[half:], min_bytes) if half >= PARTS else None)


def _rise(times: npt.NDArray[Any], sizes: npt.NDArray[Any], min_bytes: float) -> Growth | None:
    edges = np.linspace(0, len(sizes), min(len(sizes), PARTS) + 1).astype(int)
    lowest = [start + int(sizes[start:end].argmin()) for start, end in pairwise(edges)]
    floors, moments = sizes[lowest].astype(float), times[lowest]
    grown = floors[-1] - floors[0]
    needed = min(max(min_bytes, MIN_SHARE * floors[0]), ENOUGH_BYTES)
    if grown < needed * (FEW_SAMPLES_FACTOR if len(sizes) < PARTS else 1) or moments[-1] <= moments[0]:
        return None
    thirds = np.diff(np.interp(np.linspace(moments[0], moments[-1], 4), moments, floors))
    if thirds.min() < MIN_IN_EACH_THIRD * grown or np.diff(floors).min() < -MAX_DIP * grown:
        return None
    # A leak's newest samples lie above the last part's lowest. A swing's may lie far above.
    last = min(float(sizes[-1]), floors[-1] + grown * (times[-1] - moments[-1]) / (moments[-1] - moments[0]))
    return Growth(float(floors[0]), float(last), float(moments[0]), float(times[-1]))


def min_shm_bytes(total: float) -> float:
    """In place of MIN_BYTES. A container's /dev/shm holds only 64 MB by default, and all its ranks share that."""
    return min(MIN_BYTES, total / 32) if total > 0 else MIN_BYTES


def process_name(role: str, rank: int) -> str:
    """`role` is as in /processes."""
    return {"worker": "a DataLoader worker of ", "child": "a child process of "}.get(role, "") + f"rank {rank}"
