"""A stretch of a rank's time, summed up by phase, with what happened in it."""

from typing import TYPE_CHECKING

from ddpjobs.observe.steps.events import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, SAVE, SYNC, Attachment

if TYPE_CHECKING:
    from ddpjobs.observe.steps.checksums import EpochChecksum


class PhaseTotals:
    __slots__ = ("attachments", "backwards", "bytes", "exchanges", "passes", "seconds", "start")

    def __init__(self, start: float) -> None:
        self.start = start
        self.seconds = [0.0] * (SAVE + 1)
        self.backwards = self.exchanges = self.bytes = 0
        self.passes: dict[EpochChecksum, list[int]] = {}
        """The size of each batch that was fetched, by its pass over a DataLoader."""
        self.attachments: list[Attachment] = []

    def phases(self) -> tuple[float, ...]:
        """In the order of the schema. Saves are left out."""
        seconds = self.seconds
        return seconds[DATA], seconds[FORWARD], seconds[BACKWARD], seconds[SYNC], seconds[OPTIMIZER], seconds[OTHER]

    def note_backward(self, exchanges: int, size: int) -> None:
        self.backwards += 1
        self.exchanges += exchanges
        self.bytes += size

    def absorb(self, later: "PhaseTotals") -> None:
        self.seconds = [mine + theirs for mine, theirs in zip(self.seconds, later.seconds, strict=True)]
        self.backwards += later.backwards
        self.exchanges += later.exchanges
        self.bytes += later.bytes
        self.attachments += later.attachments
        for source, sizes in later.passes.items():
            self.passes.setdefault(source, []).extend(sizes)
