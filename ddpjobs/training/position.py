"""A place in a script's loops, from which a run can go on."""

import msgspec


class Position(msgspec.Struct, frozen=True, kw_only=True):
    step: int = 0
    outer: int = 0
    """Counts the script's outermost loops: each `job.epochs`, and each `job.steps` that is in none."""
    epoch: int | None = None
    """None in an outermost `job.steps`."""
    loop: int | None = None
    """Counts the `job.steps` of the epoch. None is the epoch's start, or without an epoch the outermost loop's end."""
    offset: int = 0
    """How far that loop has come: global samples of a `job.loader`, or else items."""
    length: int | None = None
    """The whole loop, in the same unit."""
    ran_out: bool = False
    """Whether this rank's iterable has ended, while those of others go on."""
    parts: int | None = None
    """A checksum of the sizes of a sharded loader's parts."""
    is_end: bool = False
    """Whether `max_steps` or `break` has ended the epochs here."""
    by_break: bool = False
    yielded: int | None = None
    """The items that the loop has given the script."""

    def __str__(self) -> str:
        return f"step {self.step}" + ("" if self.epoch is None else f", epoch {self.epoch}")
