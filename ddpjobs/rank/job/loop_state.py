"""Where a rank stands in its epochs and steps."""

from typing import Any

from ddpjobs.training.data.epoch_iterator import MicroBatch
from ddpjobs.training.position import Position


class LoopState:
    """Unlike `Loops`, this exists in a rank's child processes too."""

    def __init__(self, start: Position | None) -> None:
        self.step = start.step if start else 0
        self.epoch = (start and start.epoch) or 0
        self.epochs: int | None = None
        """The length of the `job.epochs` that is open."""
        self.outer = 0
        """The outermost loops that have begun."""
        self.loops = 0
        """The `job.steps` that have begun in this epoch."""
        self.current: MicroBatch | None = None
        self.expected_steps: int | None = None
        """The step at which training will end, if the loops continue as they are."""

    def open_epoch(self) -> int | None:
        return None if self.epochs is None else self.epoch

    def as_numbers(self) -> tuple[int, int, int]:
        """The numbers by which a `job.loader` seeds its shuffle."""
        if self.epochs is None:
            return 0, 0, max(0, self.outer - 1)
        return self.epoch + 1, max(0, self.loops - 1), self.outer - 1

    def position(self, **in_loop: Any) -> Position:
        return Position(step=self.step, outer=max(0, self.outer - 1), epoch=self.open_epoch(), **in_loop)
