"""The seconds in each phase of a step or an evaluation, with its batches and backward passes."""

from operator import itemgetter

from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import (
    BACKWARD,
    DATA,
    FORWARD,
    OPTIMIZER,
    OTHER,
    SAVE,
    SYNC,
    Attachment,
    Note,
    ShardedPass,
)
from ddpjobs.observe.steps.losses import PassLoss

OVERLAP_PARTS = GPU_IDLE, HIDDEN_DATA, FORWARD_SYNC, GRADIENT_SYNC, OPTIMIZER_SYNC = range(SAVE + 1, SAVE + 6)
"""The columns of /overlap. They follow the phases in `PhaseTotals.seconds`."""
_MAX_LOSSES = 10_000
"""A script that never takes a step must not fill the memory."""
_SYNC_IN = {FORWARD: FORWARD_SYNC, BACKWARD: GRADIENT_SYNC, OPTIMIZER: OPTIMIZER_SYNC}
IN_SCHEMA_ORDER = itemgetter(DATA, FORWARD, BACKWARD, SYNC, OPTIMIZER, OTHER)
"""Saves are left out."""


def sync_part(interrupted: int, note: Note | None) -> int | None:
    """What a `sync` also counts as, which follows from the phase that it interrupts."""
    return GRADIENT_SYNC if note == ("join",) else _SYNC_IN.get(interrupted)


class PhaseTotals:
    __slots__ = (
        "attachments",
        "backwards",
        "batches",
        "bytes",
        "exchanges",
        "last_exchanges",
        "losses",
        "seconds",
        "sharded",
        "start",
    )

    def __init__(self, start: float) -> None:
        self.start = start
        self.seconds = [0.0] * OVERLAP_PARTS.stop
        self.backwards = self.exchanges = self.last_exchanges = self.bytes = 0
        self.batches: dict[EpochChecksum, list[int]] = {}
        """The size of each batch that was fetched, by DataLoader epoch."""
        self.attachments: list[Attachment] = []
        self.losses: list[PassLoss] = []
        self.sharded: ShardedPass | None = None
        """Of its last backward pass."""

    def phases(self) -> tuple[float, ...]:
        return tuple(IN_SCHEMA_ORDER(self.seconds))

    def note_backward(self, exchanges: int, size: int, loss: PassLoss | None = None) -> None:
        if loss and len(self.losses) < _MAX_LOSSES:
            self.losses.append(loss)
        self.backwards += 1
        self.exchanges += exchanges
        self.last_exchanges = exchanges
        self.bytes += size

    def absorb(self, later: "PhaseTotals") -> None:
        self.seconds = [mine + theirs for mine, theirs in zip(self.seconds, later.seconds, strict=True)]
        self.backwards += later.backwards
        self.exchanges += later.exchanges
        self.last_exchanges = later.last_exchanges if later.backwards else self.last_exchanges
        self.bytes += later.bytes
        self.sharded = later.sharded or self.sharded
        self.attachments += later.attachments
        self.losses += later.losses[: _MAX_LOSSES - len(self.losses)]
        for source, sizes in later.batches.items():
            self.batches.setdefault(source, []).extend(sizes)
