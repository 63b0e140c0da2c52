"""Weighted means over ranks, also from inside an evaluation in which the ranks have unequal numbers of batches."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A rank's child process imports this too, and must not load MPI.
    from ddpjobs.rank.world import World


class Means:
    def __init__(self, world: "World") -> None:
        self._world = world
        self.taken = 0

    def mean(self, value: float, count: float) -> float:
        self.taken += 1
        # The mean over no items is often NaN, and must not spoil the others'.
        weighted, total, _ = self._world.sum([value * count if count else 0.0, count, 1])
        return weighted / total if total else math.nan

    def stand_by(self) -> None:
        """For a rank that has run out of batches: joins the others' means with no weight, until all have run out."""
        while self._world.sum([0, 0, 0])[2]:
            pass
