"""The columns of the journals and of results.h5. Writer, builder, reader and format page all follow from here."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["int32", "int64", "float64", "text", "label"]
"""`label` is text that repeats: results.h5 holds an index into the table's `names`."""

UNIX_SECONDS = "seconds since 1970-01-01T00:00:00Z"


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    doc: str
    units: str | None = None


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[Column, ...]

    def __getitem__(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)


# Ranks record these tables. A row's attempt and rank are those of its journal.
ATTEMPT = Column("attempt", "int32", "the attempt, from 0")
RANK = Column("rank", "int32", "the global rank")
WORLD_SIZE = Column("world_size", "int32", "the number of ranks")
_BEGAN = Column("start", "float64", "when it began, on the rank's own clock", UNIX_SECONDS)

RANKS = Table(
    "ranks",
    (
        Column("host", "text", "the node's name"),
        Column("pid", "int32", "the process id on that node"),
        Column("local_rank", "int32", "the rank within its node"),
        Column("gpu", "text", "the entry of the inherited CUDA_VISIBLE_DEVICES that the rank was pinned to"),
        Column("visible_gpus", "text", "CUDA_VISIBLE_DEVICES after pinning"),
        Column("device", "text", "the torch device"),
        Column("threads", "int32", "the threads for computing", "1"),
    ),
)
STEPS = Table(
    "steps",
    (
        Column("step", "int64", "the optimizer step, from 0"),
        Column("epoch", "int32", "the epoch, from 0; -1 outside `job.epochs`"),
        Column("start", "float64", "when the rank asked for the step's batch, on its own clock", UNIX_SECONDS),
        Column("seconds", "float64", "from there until it asked for the next", "s"),
        Column("samples", "int64", "the samples that the rank trained on", "1"),
    ),
)
METRICS = Table(
    "metrics",
    (
        Column("name", "label", "the keyword given to `job.log`"),
        Column("step", "int64", "`job.step` when it was logged"),
        Column("value", "float64", "the value, in the script's own unit", "unknown"),
        Column("count", "int64", "the rank's samples in that step, to weight a mean over ranks; -1 between steps", "1"),
    ),
)
SPANS = Table(
    "spans",
    (
        Column("name", "label", "the name given to `job.span` or `job.barrier`"),
        Column("barrier", "int32", "1 for the wait at a barrier, 0 for a span"),
        Column("step", "int64", "`job.step` when it began"),
        _BEGAN,
        Column("seconds", "float64", "how long it took", "s"),
    ),
)
EVENTS = Table(
    "events",
    (
        Column("name", "label", "`resume`, `save`, `signal`, `halt` or `failure`"),
        Column("step", "int64", "`job.step` when it happened"),
        _BEGAN,
        Column("seconds", "float64", "how long a save took", "s"),
        Column("detail", "text", "the checkpoint's file, the signal's name, or the reason"),
    ),
)
RECORDED = (RANKS, STEPS, METRICS, SPANS, EVENTS)

# This one comes from run.json.
ATTEMPTS = Table(
    "attempts",
    (
        ATTEMPT,
        Column("job_id", "text", "Slurm's job id"),
        WORLD_SIZE,
        Column("start", "float64", "when the attempt began", UNIX_SECONDS),
        Column("end", "float64", "when it ended; NaN while it runs, or if nothing saw it end", UNIX_SECONDS),
        Column("limit", "float64", "the `time` that was asked for", "s"),
        Column("first_step", "int64", "the first step that it recorded"),
        Column("last_step", "int64", "the last step that it recorded"),
        Column("state", "text", "how it ended, or `running`"),
        Column("reason", "text", "why"),
    ),
)
