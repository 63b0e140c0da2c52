"""How far a node's clock is from rank 0's."""

from collections.abc import Iterable

ROUNDS = 10


def offset_from(readings: Iterable[tuple[float, float, float]]) -> tuple[float, float]:
    """What to add to this rank's times, and the most by which that can be wrong.

    In each reading, rank 0 saw the middle time after this rank saw the first, and before it saw the last. So each
    bounds the offset, however long a barrier took. Clocks that may agree are left alone: NTP does better than this.
    """
    bounds = [(main - after, main - before) for before, main, after in readings]
    low, high = max(low for low, _ in bounds), min(high for _, high in bounds)
    offset = 0.0 if low <= 0 <= high else (low + high) / 2
    return offset, max(abs(offset - low), abs(high - offset))
