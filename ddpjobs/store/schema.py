"""The columns of the journals and of results.h5. Writer, builder, reader and format page all follow from here."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["int32", "int64", "float64", "text", "label"]
"""`label` is text that repeats: for a column `name`, results.h5 holds an index into the table's `names`."""

Row = tuple[Any, ...]

UNIX_SECONDS = "seconds since 1970-01-01T00:00:00Z"


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    doc: str
    units: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: tuple[Column, ...]

    def __getitem__(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    def __contains__(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)

    @property
    def stored(self) -> tuple[Column, ...]:
        """The columns that a table of rows has in results.h5."""
        return (*self.columns, *(column for column in (RANK, ATTEMPT) if column.name not in self))


# Ranks record these tables. A row's attempt is that of its journal, and so is its rank, unless it has its own.
# A journal holds Unix times on its host's clock. The builder moves them to rank 0's.
ATTEMPT = Column("attempt", "int32", "the attempt, from 0")
RANK = Column("rank", "int32", "the global rank")
WORLD_SIZE = Column("world_size", "int32", "the number of ranks")
_BEGAN = Column("start", "float64", "when it began", UNIX_SECONDS)
_SAMPLED = Column("time", "float64", "when it was measured", UNIX_SECONDS)
_HOST = Column("host", "label", "the node's name")
_PID = Column("pid", "int32", "the process id on its node")
_UUID = Column("uuid", "label", "the GPU's UUID")
_LINE = Column("name", "label", "the innermost line of the user's own code, as `FILE:LINE`; else the innermost of all")
_INSIDE = Column("inside", "label", "the innermost function, as `NAME (FILE)`")
_ROLE = Column("role", "label", "`rank`, `worker` for a DataLoader's, or `child`")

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
        Column("cores", "int32", "the cores that the rank may run on", "1"),
        Column("gpu_uuid", "text", "the UUID of the rank's GPU, as in /gpus"),
    ),
)
PHASES = (
    Column("data", "float64", "waiting for batches", "s"),
    Column("forward", "float64", "in calls of modules", "s"),
    Column("backward", "float64", "computing gradients", "s"),
    Column("sync", "float64", "exchanging with other ranks, or waiting for them", "s"),
    Column("optimizer", "float64", "in the steps of optimizers", "s"),
    Column("other", "float64", "all the rest", "s"),
)
STEPS = Table(
    "steps",
    (
        Column("step", "int64", "the optimizer step, from 0"),
        Column("epoch", "int32", "the epoch, from 0; -1 outside `job.epochs`, or without a DataLoader"),
        Column("start", "float64", "when the rank asked for the step's first batch", UNIX_SECONDS),
        Column("seconds", "float64", "from there until the next step, without evaluations and saves", "s"),
        Column("samples", "int64", "the samples that the rank trained on", "1"),
        *PHASES,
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
        Column("name", "label", "the name given to `span` or `job.barrier`, or `evaluate`"),
        Column("barrier", "int32", "1 for the wait at a barrier, 0 for a span"),
        Column("step", "int64", "the step in which it began; between two steps, the later one"),
        _BEGAN,
        Column("seconds", "float64", "how long it took", "s"),
        _PID,
    ),
)
EVENTS = Table(
    "events",
    (
        Column("name", "label", "`resume`, `save`, `signal`, `halt` or `failure`"),
        Column("step", "int64", "the steps that the rank had finished"),
        _BEGAN,
        Column("seconds", "float64", "how long a save took", "s"),
        Column("detail", "text", "the checkpoint's file, the signal's name, or the reason"),
    ),
)
CLOCKS = Table(
    "clocks",
    (
        _SAMPLED,
        Column("offset", "float64", "what was added to the times of the rank's node, to give rank 0's", "s"),
        Column("error", "float64", "the most by which that can be wrong", "s"),
    ),
)
PROCESSES = Table(
    "processes",
    (
        _SAMPLED,
        Column("rank", "int32", "the rank that it is, or descends from"),
        _PID,
        Column("parent", "int32", "its parent's process id"),
        _ROLE,
        Column("name", "label", "the program's name, as `ps` shows it"),
        Column("state", "label", "the main thread's, as in `ps`: R runs, S sleeps, D is held in the kernel"),
        Column("threads", "int32", "its threads", "1"),
        Column("memory", "int64", "its resident memory, with what it shares", "B"),
        Column("cpu_seconds", "float64", "the CPU time of all its threads so far", "s"),
        Column("queued_seconds", "float64", "the time that its main thread has waited for a core so far", "s"),
        Column("voluntary_switches", "int64", "how often its main thread has given up its core so far", "1"),
        Column("involuntary_switches", "int64", "how often its main thread has been put off its core so far", "1"),
        Column("read_bytes", "int64", "what it has read from disks so far", "B"),
        Column("written_bytes", "int64", "what it has written to disks so far", "B"),
        Column("sent_bytes", "int64", "what it has sent over TCP so far", "B"),
        Column("received_bytes", "int64", "what it has received over TCP so far", "B"),
        Column("running_seconds", "float64", "the time that its main thread has had a core so far", "s"),
        Column("disk_seconds", "float64", "the time that its main thread has waited for block I/O so far", "s"),
        Column("waits_in", "label", "the kernel's function in which its main thread waits, as in `ps -o wchan`"),
    ),
)
LINES = Table(
    "lines",
    (
        _LINE,
        _INSIDE,
        _PID,
        _ROLE,
        Column("start", "float64", "when the period began that the row sums up", UNIX_SECONDS),
        Column("seconds", "float64", "the time that its samples stand for", "s"),
        Column("samples", "int64", "how often the process was seen there", "1"),
        Column("phase", "label", "for a rank, its phase as in /steps, `save`, or `startup` until a step is on record"),
    ),
)
NODES = Table(
    "nodes",
    (
        _SAMPLED,
        _HOST,
        Column("cpu_energy", "float64", "what its CPUs and their memory have used since the first row, by RAPL", "J"),
        Column("sent_bytes", "int64", "what its network cards have sent since the first row", "B"),
        Column("received_bytes", "int64", "what they have received since the first row", "B"),
    ),
)
GPUS = Table(
    "gpus",
    (
        _SAMPLED,
        Column("rank", "int32", "the lowest rank that is pinned to it; -1 for a granted GPU that has none"),
        _UUID,
        _HOST,
        Column("name", "label", "the model"),
        Column("mig", "int32", "1 if the job has a MIG slice of it. The figures are still the whole board's"),
        Column("energy", "float64", "what it has used since its first row of the attempt", "J"),
        Column("power", "float64", "its power; on most recent GPUs, the mean of the last second", "W"),
        Column("power_limit", "float64", "the limit in force", "W"),
        Column("utilization", "float64", "the share of the time in which any kernel ran, a waiting one too", "%"),
        Column("memory", "int64", "the memory in use", "B"),
        Column("memory_total", "int64", "all its memory", "B"),
        Column("sm_clock", "float64", "the clock of its multiprocessors", "MHz"),
        Column("max_sm_clock", "float64", "the highest that this can be", "MHz"),
        Column("memory_clock", "float64", "the clock of its memory", "MHz"),
        Column("temperature", "float64", "that of the chip", "degC"),
        Column("throttle", "int64", "NVML's bits: 1 idle, 4 power cap, 8 slowdown, 32 and 64 heat, 128 power brake"),
        Column("compute_mode", "int32", "0 shared, 2 prohibited, 3 one process alone"),
    ),
)
GPU_PROCESSES = Table(
    "gpu_processes",
    (
        _SAMPLED,
        Column("rank", "int32", "the rank that it is, or descends from; -1 if it is not known to be the job's"),
        _UUID,
        Column("pid", "int32", "the process id, as the driver sees it"),
        Column("memory", "int64", "what it holds on that GPU", "B"),
    ),
)
HOST_SYNCS = Table(
    "host_syncs",
    (
        _LINE,
        _INSIDE,
        Column("step", "int64", "the last step in which they were counted"),
        Column("steps", "int64", "over how many steps", "1"),
        Column("count", "int64", "how often the host waited there, in all those steps", "1"),
    ),
)
NETWORK = Table(
    "network",
    (
        Column("name", "label", "`latency`, `bandwidth`, `gradient_bytes` or `transport`"),
        Column("step", "int64", "the step from which `gradient_bytes` holds"),
        Column("value", "float64", "in seconds, bytes a second, or bytes", "by name"),
        Column("bytes", "int64", "the size of the probe's all-reduce", "B"),
        Column("detail", "text", "the probe's backend, or the transport"),
    ),
)
CHECKSUMS = Table(
    "checksums",
    (
        Column("name", "label", "`weights`, `nan weights`, `first batch`, `indices` or `first samples`"),
        Column("source", "int32", "which optimizer, or which pass over a DataLoader, counted from 0 in each attempt"),
        Column("step", "int64", "the step in which it was taken"),
        Column("value", "int64", "the checksum; for `nan weights`, how many were NaN"),
        Column("count", "int64", "the weights or samples that went into it", "1"),
        Column("total", "int64", "the optimizer's weights, or the data set's length", "1"),
    ),
)
TRAINING = Table(
    "training",
    (
        Column("name", "label", "what it tells"),
        Column("step", "int64", "the step from which it holds"),
        Column("value", "int64", "a count, bytes, or 1 for yes", "by name"),
        Column("detail", "text", "the name of DDP's comm hook"),
    ),
)
ROW_TABLES = (
    METRICS,
    SPANS,
    EVENTS,
    CLOCKS,
    PROCESSES,
    LINES,
    NODES,
    GPUS,
    GPU_PROCESSES,
    HOST_SYNCS,
    NETWORK,
    CHECKSUMS,
    TRAINING,
)
"""In results.h5, these are columns of equal length. The others are dense arrays."""
RECORDED = (RANKS, STEPS, *ROW_TABLES)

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
