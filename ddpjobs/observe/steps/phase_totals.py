"""The seconds in each phase of a step or an evaluation, with its batches and backward passes."""

from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, SAVE, SYNC, Attachment


class PhaseTotals:
    __slots__ = ("attachments", "backwards", "batches", "bytes", "exchanges", "seconds", "start")

    def __init__(self, start: float) -> None:
        self.start = start
        self.seconds = [0.0] * (SAVE + 1)
        self.backwards = self.exchanges = self.bytes = 0
        self.batches: dict[EpochChecksum, list[int]] = {}
        """The size of each batch that was fetched, by DataLoader epoch."""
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
        for source, sizes in later.batches.items():
            self.batches.setdefault(source, []).extend(sizes)
