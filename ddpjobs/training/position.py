"""A position in a script's loops, from which a run can resume. The field names are checkpoint format."""

import msgspec


class Position(msgspec.Struct, frozen=True, kw_only=True):
    step: int = 0
    outer: int = 0
    """The index of the outermost loop: each `job.epochs` is one, and so is each `job.steps` outside any."""
    epoch: int | None = None
    """None in an outermost `job.steps`."""
    loop: int | None = None
    """The index of the `job.steps` in the epoch. None: the epoch's start or, with no epoch, the loop's end."""
    offset: int = 0
    """The progress of that loop, in global samples for a `job.loader` and in items for anything else."""
    length: int | None = None
    """The length of that loop, in the same unit."""
    ran_out: bool = False
    """Whether this rank's iterable has ended while other ranks' have not."""
    parts: int | None = None
    """A checksum of a sharded loader's shard sizes."""
    is_end: bool = False
    """Whether `max_steps` or `break` has ended the epochs here."""
    by_break: bool = False
    yielded: int | None = None
    """The number of items that the loop has yielded to the script."""

    def __str__(self) -> str:
        return f"step {self.step}" + ("" if self.epoch is None else f", epoch {self.epoch}")
