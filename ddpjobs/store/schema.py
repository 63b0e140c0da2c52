"""Defines every table and column of the journals and results.h5. The writer, the reader and the manual follow it."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["int32", "int64", "float64", "text", "label"]
"""`label` is repetitive text: in results.h5, a label column `name` holds indices into the dataset `names`."""

Row = tuple[Any, ...]

UNIX_SECONDS = "seconds since 1970-01-01T00:00:00Z"


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    doc: str
    units: str | None = None


class Table:
    def __init__(self, name: str, *columns: Column) -> None:
        self.name = name
        self.columns = columns

    def __getitem__(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    def __contains__(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)

    @property
    def stored(self) -> tuple[Column, ...]:
        """The columns of a row table in results.h5, which adds `rank` and `attempt`."""
        return (*self.columns, *(column for column in (RANK, ATTEMPT) if column.name not in self))


# Ranks record these tables. A row gets its attempt from its journal, and its rank too if the table has no such column.
# A journal's Unix times are on its node's clock. In results.h5 they are on rank 0's clock.
ATTEMPT = Column("attempt", "int32", "attempt number, from 0")
RANK = Column("rank", "int32", "global rank")
WORLD_SIZE = Column("world_size", "int32", "number of ranks")
_START = Column("start", "float64", "start time", UNIX_SECONDS)
_TIME = Column("time", "float64", "time of the measurement", UNIX_SECONDS)
_HOST = Column("host", "label", "host name of the node")
_PID = Column("pid", "int32", "process id")
_UUID = Column("uuid", "label", "UUID of the GPU")
_LINE = Column("name", "label", "innermost line of user code, as `FILE:LINE`; a library's line if there is none")
_INSIDE = Column("inside", "label", "innermost function, as `NAME (FILE)`")
_ROLE = Column("role", "label", "`rank`, `worker` (a DataLoader worker) or `child`")

RANKS = Table(
    "ranks",
    Column("host", "text", "host name of the node"),
    _PID,
    Column("local_rank", "int32", "rank within the node"),
    Column("gpu", "text", "the rank's GPU, as an entry of the job's CUDA_VISIBLE_DEVICES"),
    Column("visible_gpus", "text", "CUDA_VISIBLE_DEVICES as the script sees it"),
    Column("device", "text", "torch device"),
    Column("threads", "int32", "number of torch compute threads", "1"),
    Column("cores", "int32", "number of CPU cores that the rank may use", "1"),
    Column("gpu_uuid", "text", "UUID of the rank's GPU, as in /gpus"),
)
# A phase that was not measured is NaN, and then so is `other`. `seconds` stays valid.
PHASES = (
    Column("data", "float64", "time waiting for batches", "s"),
    Column("forward", "float64", "time in forward passes", "s"),
    Column("backward", "float64", "time in backward passes", "s"),
    Column("sync", "float64", "time communicating with other ranks or waiting for them", "s"),
    Column("optimizer", "float64", "time in optimizer steps", "s"),
    Column("other", "float64", "the rest of the step's time; NaN if any phase was not measured", "s"),
)
STEPS = Table(
    "steps",
    Column("step", "int64", "optimizer step, from 0"),
    Column("epoch", "int32", "epoch, from 0; -1 outside `job.epochs` or without a DataLoader"),
    Column("start", "float64", "when the rank asked for the step's first batch", UNIX_SECONDS),
    Column("seconds", "float64", "duration of the step, excluding evaluations and checkpoint saves", "s"),
    Column("samples", "int64", "number of samples that the rank trained on", "1"),
    *PHASES,
)
METRICS = Table(
    "metrics",
    Column("name", "label", "metric name, as given to `job.log` or to the script's own logger"),
    Column("step", "int64", "step in which the value was logged; the next step if `count` is -1"),
    Column("value", "float64", "logged value", "unknown"),
    Column("count", "int64", "the rank's samples in the step, for weighted means; -1 if logged between steps", "1"),
)
LOSS = "loss"
"""The name of the loss that the script calls `backward` on, unless the script logs a metric of this name."""
LOSSES = Table(
    "losses",
    Column("step", "int64", "optimizer step"),
    Column("value", "float64", "loss given to `backward`, unscaled and averaged over micro-batches", "unknown"),
    Column("count", "int64", "the rank's samples in the step, for weighted means; 1 if unknown", "1"),
)
SPANS = Table(
    "spans",
    Column("name", "label", "name given to `span` or `job.barrier`, or `evaluate`"),
    Column("barrier", "int32", "1 for a wait at a barrier, 0 for a span"),
    Column("step", "int64", "step in which the span began; the next step if it began between steps"),
    _START,
    Column("seconds", "float64", "duration of the span", "s"),
    _PID,
)
EVENTS = Table(
    "events",
    Column("name", "label", "`resume`, `save`, `signal`, `halt`, `failure` or `feature_off`"),
    Column("step", "int64", "number of steps that the rank had finished"),
    _START,
    Column("seconds", "float64", "duration of a save", "s"),
    Column("detail", "text", "checkpoint file, signal name, or reason for the halt, failure or disabled feature"),
)
CLOCKS = Table(
    "clocks",
    _TIME,
    Column("offset", "float64", "offset added to this node's times to match rank 0's clock", "s"),
    Column("error", "float64", "maximum error of the offset", "s"),
)
PROCESSES = Table(
    "processes",
    _TIME,
    Column("rank", "int32", "rank that the process belongs to"),
    _PID,
    Column("parent", "int32", "parent process id"),
    _ROLE,
    Column("name", "label", "program name, as in `ps`"),
    Column("state", "label", "main thread's state, as in `ps`: R running, S sleeping, D uninterruptible wait"),
    Column("threads", "int32", "number of threads", "1"),
    Column("memory", "int64", "resident memory, shared pages included", "B"),
    Column("cpu_seconds", "float64", "total CPU time of all threads", "s"),
    Column("queued_seconds", "float64", "total time that the main thread waited for a core", "s"),
    Column("voluntary_switches", "int64", "total voluntary context switches of the main thread", "1"),
    Column("involuntary_switches", "int64", "total involuntary context switches of the main thread", "1"),
    Column("read_bytes", "int64", "total bytes read from disk", "B"),
    Column("written_bytes", "int64", "total bytes written to disk", "B"),
    Column("sent_bytes", "int64", "total bytes sent over TCP", "B"),
    Column("received_bytes", "int64", "total bytes received over TCP", "B"),
    Column("running_seconds", "float64", "total time that the main thread ran on a core", "s"),
    Column("disk_seconds", "float64", "total time that the main thread waited for block I/O", "s"),
    Column("waits_in", "label", "kernel function in which the main thread waits, as in `ps -o wchan`"),
    Column("anonymous_memory", "int64", "resident memory without mapped files and /dev/shm", "B"),
    Column("private_memory", "int64", "memory that no other process shares; read now and then, for one worker", "B"),
    Column("shm_memory", "int64", "files in /dev/shm that a rank maps, read or not; read while /dev/shm fills", "B"),
)
LINES = Table(
    "lines",
    _LINE,
    _INSIDE,
    _PID,
    _ROLE,
    Column("start", "float64", "start of the period that the row covers", UNIX_SECONDS),
    Column("seconds", "float64", "estimated time spent on the line", "s"),
    Column("samples", "int64", "number of stack samples on the line", "1"),
    Column("phase", "label", "the rank's phase as in /steps, `save`, or `startup` before the first recorded step"),
)
NODES = Table(
    "nodes",
    _TIME,
    _HOST,
    Column("cpu_energy", "float64", "energy used by CPUs and DRAM since the first sample, from RAPL", "J"),
    Column("sent_bytes", "int64", "bytes sent by the network cards since the first sample", "B"),
    Column("received_bytes", "int64", "bytes received by the network cards since the first sample", "B"),
)
NODE_MEMORY = Table(
    "node_memory",
    _TIME,
    _HOST,
    Column("limit", "int64", "the nearest limit: a cgroup's, Slurm's grant, or the node's memory", "B"),
    Column("free", "int64", "memory left below that limit", "B"),
    Column("shm_used", "int64", "bytes in /dev/shm, other jobs' included", "B"),
    Column("shm_total", "int64", "size of /dev/shm", "B"),
)
GPUS = Table(
    "gpus",
    _TIME,
    Column("rank", "int32", "lowest rank assigned to the GPU; -1 for an allocated GPU with no rank"),
    _UUID,
    _HOST,
    Column("name", "label", "GPU model"),
    Column("mig", "int32", "1 if the job has a MIG slice; the other columns still describe the whole GPU"),
    Column("energy", "float64", "energy used since the attempt's first sample", "J"),
    Column("power", "float64", "power draw; most newer GPUs average it over one second", "W"),
    Column("power_limit", "float64", "enforced power limit", "W"),
    Column("utilization", "float64", "share of time with a kernel running, even one that only waits", "%"),
    Column("memory", "int64", "GPU memory in use", "B"),
    Column("memory_total", "int64", "total GPU memory", "B"),
    Column("sm_clock", "float64", "SM clock", "MHz"),
    Column("max_sm_clock", "float64", "maximum SM clock", "MHz"),
    Column("memory_clock", "float64", "memory clock", "MHz"),
    Column("temperature", "float64", "GPU temperature", "degC"),
    Column("throttle", "int64", "NVML bit mask: 1 idle, 4 power cap, 8 slowdown, 32/64 thermal, 128 power brake"),
    Column("compute_mode", "int32", "0 shared, 2 prohibited, 3 exclusive to one process"),
)
GPU_PROCESSES = Table(
    "gpu_processes",
    _TIME,
    Column("rank", "int32", "rank that the process belongs to; -1 if not known to be part of the job"),
    _UUID,
    Column("pid", "int32", "process id, as the GPU driver reports it"),
    Column("memory", "int64", "GPU memory used by the process", "B"),
)
HOST_SYNCS = Table(
    "host_syncs",
    _LINE,
    _INSIDE,
    Column("step", "int64", "last step in which syncs were counted"),
    Column("steps", "int64", "number of steps in which syncs were counted", "1"),
    Column("count", "int64", "number of times that the CPU waited for the GPU on the line", "1"),
)
NETWORK = Table(
    "network",
    Column("name", "label", "`latency`, `bandwidth`, `gradient_bytes` or `transport`"),
    Column("step", "int64", "first step to which `gradient_bytes` applies"),
    Column("value", "float64", "latency in s, bandwidth in B/s, or gradient size in B", "by name"),
    Column("bytes", "int64", "size of the all-reduce that was timed", "B"),
    Column("detail", "text", "for `transport`, its name; for a timing, the backend used"),
)
# The names in /checksums:
#   weights        a sample of an optimizer's weights. Equal on two ranks if their replicas agree. Shards get none.
#   nan weights    recorded beside `weights` if most sampled values of one tensor were NaN.
#   nan gradients  the first step since the last checksum in which the rank's own gradients were not finite.
#   indices        all dataset indices of an epoch, in any order. Equal if two ranks drew the same indices.
#   first batch    the contents of an epoch's first batch. Equal if two ranks began with the same batch.
#   first samples  the contents of samples 0 to 3. Equal if the indices mean the same data on two ranks.
CHECKSUMS = Table(
    "checksums",
    Column("name", "label", "`weights`, `nan weights`, `nan gradients`, `first batch`, `indices`, `first samples`"),
    Column("source", "int32", "index of the optimizer or of the DataLoader iterator, from 0 in each attempt"),
    Column("step", "int64", "step in which the checksum was taken"),
    Column("value", "int64", "checksum; for `nan weights`, the number of NaN values"),
    Column("count", "int64", "number of weights or samples in the checksum", "1"),
    Column("total", "int64", "number of weights in the optimizer, or length of the dataset", "1"),
)
# /training says how each rank trains, with a row for each change. Its names:
#   job          whether the script uses `Job`.
#   workers      the number of DataLoader workers.
#   persistent   whether those workers outlast an epoch.
#   stream       whether the dataset is an IterableDataset.
#   passes       backward passes per step.
#   exchanges    backward passes per step that all-reduce gradients.
#   last_exchanges  how many DDP models exchange in the last of a step's several backward passes.
#   threads      the number of torch compute threads.
#   last_bucket  the gradient bytes that DDP can send only after the backward pass.
#   hook         the DDP communication hook, named in `detail`.
#   strategy     DDP, FSDP1, FSDP2, ZeRO or other, in `detail`.
#   forward_gathers, forward_gathered, backward_gathered
#                FSDP's all-gathers in one forward pass, their bytes, and the bytes of those in one backward pass.
#   gradient_width  the bytes of each gradient element that FSDP sends.
TRAINING = Table(
    "training",
    Column("name", "label", "name of the property, such as `workers` or `threads`"),
    Column("step", "int64", "first step to which the value applies"),
    Column("value", "int64", "a count, a size in bytes, or 1 for true", "by name"),
    Column("detail", "text", "name of the DDP communication hook or the strategy, or the framework and its version"),
)
OVERLAP = Table(
    "overlap",
    Column("step", "int64", "optimizer step"),
    Column("gpu_idle", "float64", "upper bound of the time outside `sync` in which the GPU had no work", "s"),
    Column("hidden_data", "float64", "time waiting for batches beyond `data`, while the GPU still had work", "s"),
    Column("forward_sync", "float64", "part of `sync` inside forward passes", "s"),
    Column("gradient_sync", "float64", "part of `sync` in backward passes; in a trace, in gradient collectives", "s"),
    Column("optimizer_sync", "float64", "part of `sync` inside optimizer steps", "s"),
)
# An attempt that died has a row for each rank whose end is known. The names in /failures:
#   failed, refused  the rank raised an error or was killed, or ddpjobs refused to go on.
#   disconnected     it lost another rank.
#   told             its launcher ended it.
#   finished         its script had ended well.
#   silent, stuck    in a hang: it gave no stack, or it waited for no other rank.
#   waiting          it waited for other ranks. `mismatched` if the ranks waited in different collectives.
FAILURES = Table(
    "failures",
    Column("name", "label", "how the rank ended, such as `failed`, `stuck` or `waiting`"),
    Column("step", "int64", "step that the rank was in"),
    Column("time", "float64", "when the rank failed, on its own node's clock", UNIX_SECONDS),
    Column("line", "label", "innermost line of user code, as `FILE:LINE (SOURCE)`"),
    Column("operation", "label", "what that line called, such as `backward` or `all_reduce`"),
    Column("loop", "label", "innermost loop around that line, as `FILE:LINE`"),
    Column("condition", "label", "innermost `if` around that line that seems to test the rank"),
    Column("detail", "text", "exit code or signal, and the first line of the error"),
    Column("error", "text", "the exception; without one, the last error in the rank's log"),
    Column("batches", "int64", "training batches fetched in the current epoch", "1"),
    Column("epoch_batches", "int64", "batches in the last epoch whose DataLoader ran out", "1"),
    Column("ran_out", "int32", "1 if the current epoch's DataLoader has run out"),
    Column("backward_passes", "int64", "backward passes begun in the attempt", "1"),
    Column("skipped", "int64", "training batches without a backward pass", "1"),
    Column("last_skip", "int64", "step of the last such batch"),
    Column("evaluated", "int64", "forward passes in eval mode or without gradients since the last training pass", "1"),
)
# The names in /symptoms:
#   watched        the rank looks for all of these.
#   gc             a garbage collection of 2 ms or more. `detail` is `gc.collect` if the script asked for it.
#   recompile, compile limit
#                  torch.compile compiled the function in `subject` again, or refused to. `detail` is its reason.
#   debug          the switch in `subject` was on in `count` of the `total` samples so far.
#   own generator  the dataset draws from a generator that workers would each get a copy of.
#   zero eps       the optimizer in `subject` has float16 weights, in which its eps, the `detail`, is 0.
# The others are in repeats.py. Each was seen in `count` of the `total` epochs that were checked so far.
SYMPTOMS = Table(
    "symptoms",
    Column("name", "label", "what was seen, such as `gc`, `recompile`, `debug` or `same order`"),
    _START,
    Column("seconds", "float64", "duration of a garbage collection or a compilation", "s"),
    Column("count", "int64", "number of times that it was seen so far", "1"),
    Column("total", "int64", "number of times that it was looked for so far", "1"),
    Column("subject", "label", "the function, switch, sampler, dataset or random generator"),
    Column("detail", "label", "further evidence, such as the reason for a recompilation"),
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
    OVERLAP,
    NODE_MEMORY,
    FAILURES,
    LOSSES,
    SYMPTOMS,
)
"""In results.h5, each of these is a set of equally long columns. /ranks and /steps are dense arrays."""
RECORDED = (RANKS, STEPS, *ROW_TABLES)

# This table comes from run.json, not from the journals.
ATTEMPTS = Table(
    "attempts",
    ATTEMPT,
    Column("job_id", "text", "Slurm job id"),
    WORLD_SIZE,
    _START,
    Column("end", "float64", "end time; NaN if still running, or if the end was not recorded", UNIX_SECONDS),
    Column("limit", "float64", "requested time limit", "s"),
    Column("first_step", "int64", "first recorded step"),
    Column("last_step", "int64", "last recorded step"),
    Column("state", "text", "final state, or `running`"),
    Column("reason", "text", "reason for the state"),
    Column("fault_kind", "text", "what ended the attempt, if a restart could get past it, such as `killed` or `hang`"),
    Column("started_by", "text", "`restart` if it began inside the allocation of the attempt before it, or else empty"),
)
