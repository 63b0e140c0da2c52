"""The template keys. Flags, keyword arguments and the checks on all three follow from this one table."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ddpjobs.config import validators
from ddpjobs.util.durations import parse_duration, parse_interval, parse_limit, parse_period, parse_timeout
from ddpjobs.util.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Key:
    read: Callable[[object], object]
    help: str
    metavar: str
    short_flag: str | None


def _key(
    read: Callable[[object], object], help: str, metavar: str, short: str | None = None, default: Any = None
) -> Any:
    metadata = {"key": Key(read, help, metavar, short)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a template and the flags asked for. None leaves the choice to ddpjobs or to Slurm."""

    name: str | None = _key(validators.text, "The run's name. Default: the script's.", "NAME", "-J")
    nodes: int | None = _key(validators.count, "Nodes. Default: 1, or all of an allocation.", "N", "-N")
    ntasks_per_node: int | None = _key(validators.count, "Ranks on each node. Default: one per GPU, else 1.", "N")
    gpus_per_node: str | None = _key(validators.gpus, "GPUs on each node, as 4 or a100:4.", "[TYPE:]N")
    cpus_per_task: int | None = _key(validators.count, "Cores for each rank.", "N", "-c")
    mem: str | None = _key(validators.memory, "Memory on each node, as 64G.", "SIZE")
    time: str | None = _key(
        validators.duration(parse_limit), "Time limit: 90s, 1h30m, or any Slurm form.", "LIMIT", "-t"
    )
    partition: str | None = _key(validators.text, "Slurm partition.", "NAME", "-p")
    account: str | None = _key(validators.text, "Slurm account.", "NAME", "-A")
    qos: str | None = _key(validators.text, "Slurm quality of service.", "NAME", "-q")
    constraint: str | None = _key(validators.text, "Features that the nodes must have.", "LIST", "-C")
    dependency: str | None = _key(validators.text, "Jobs to wait for, as afterok:123.", "LIST", "-d")
    setup: tuple[str, ...] = _key(validators.shell_lines, "A shell line to run before the ranks.", "LINE", default=())
    pin: str = _key(
        validators.choice("node", "rank"),
        "Which GPUs a rank sees: its node's, or its own.",
        "node|rank",
        default="node",
    )
    mpi: str = _key(validators.mpi, "auto, openmpi (the site's), or srun's MPI plugin.", "NAME", default="auto")
    device: str = _key(
        validators.choice("auto", "cuda", "cpu"),
        "Where to train. auto: on GPUs if any.",
        "auto|cuda|cpu",
        default="auto",
    )
    share_gpus: bool = _key(validators.switch, "Allow more ranks or slots than GPUs.", "", default=False)
    slots: int | None = _key(validators.count, "Packed runs at once on a node. Default: one per GPU, else core.", "N")
    on_limit: str | None = _key(
        validators.choice("requeue", "stop"),
        "At the time limit. Default: requeue, if the script tracks.",
        "requeue|stop",
    )
    reserve: str | None = _key(
        validators.duration(parse_duration), "Time to keep for the code after the loops.", "TIME"
    )
    max_attempts: int = _key(validators.count, "The most starts without a resume. Default: 100.", "N", default=100)
    checkpoint_every: str | None = _key(
        validators.duration(parse_interval), "As 30m or 500steps, or never. Default: 10m.", "INTERVAL"
    )
    keep_checkpoints: int = _key(
        validators.count, "Checkpoints to keep, beside named ones. Default: 2.", "N", default=2
    )
    hang_timeout: str = _key(
        validators.duration(parse_timeout),
        "Time without progress that is a hang. Default: 5m.",
        "TIME|never",
        default="5m",
    )
    watch: bool = _key(
        validators.switch, "Record phases, processes, GPUs and the network. Default: on.", "", default=True
    )
    sample_every: str = _key(
        validators.duration(parse_period), "How often to sample processes and GPUs. Default: 1s.", "TIME", default="1s"
    )
    env: dict[str, str] = _key(
        validators.variables, "An environment variable for the ranks.", "NAME=VALUE", default=dict
    )
    sbatch: dict[str, str | bool] = _key(
        validators.sbatch_options, "Any other sbatch option.", "NAME[=VALUE]", default=dict
    )

    @property
    def limit_seconds(self) -> float:
        return parse_limit(self.time) if self.time else math.inf

    @property
    def hang_seconds(self) -> float:
        return parse_timeout(self.hang_timeout)

    def check_together(self) -> None:
        """Refuses keys that are each valid, and cannot all hold."""
        if self.reserve and parse_duration(self.reserve) >= self.limit_seconds:
            raise UsageError(f"a reserve of {self.reserve} leaves nothing of the time {self.time}. Lower the reserve.")

    @property
    def gpu_count(self) -> int | None:
        """The GPUs asked for on each node, by the key or, as some sites require, by sbatch's `gres` or `gpus`."""
        if self.gpus_per_node:
            return int(self.gpus_per_node.rpartition(":")[2])
        if (self.nodes or 1) == 1 and (total := str(self.sbatch.get("gpus", "")).rpartition(":")[2]).isdecimal():
            return int(total)
        return self.gpus_by_gres

    @property
    def gpus_by_gres(self) -> int | None:
        counts = re.findall(r"(?:^|,)gpu(?::[^:,]+?)??(?::(\d+))?(?=,|$)", str(self.sbatch.get("gres", "")))
        return sum(int(count or 1) for count in counts) if counts else None

    def overridden(self, keys: Mapping[str, object], source: str = "") -> "Settings":
        """These settings with `keys` on top. Tables merge by entry; any other value replaces the old one."""
        changes: dict[str, Any] = {}
        where = f"{source}: " if source else ""
        for spelling, value in keys.items():
            name = key_name(spelling)
            if name not in KEYS:
                raise UsageError(f"{where}unknown key {spelling!r}.{_advice(name, value)}")
            if name in changes:
                raise UsageError(f"{where}the key {name} is given twice. Keep one.")
            if value is None:
                continue
            try:
                read = KEYS[name].read(value)
            except UsageError as error:
                raise UsageError(f"{where}{name}: {error}") from None
            changes[name] = getattr(self, name) | read if isinstance(read, dict) else read
        new = dataclasses.replace(self, **changes)
        if new.gpus_by_gres != self.gpus_by_gres and "gpus_per_node" not in changes:  # Slurm must not get both.
            return dataclasses.replace(new, gpus_per_node=None) if new.gpus_by_gres else new
        return new


KEYS: dict[str, Key] = {field.name: field.metadata["key"] for field in dataclasses.fields(Settings)}


def key_name(spelling: str) -> str:
    return spelling.strip().lower().removeprefix("--").replace("-", "_")


def _advice(unknown: str, value: object) -> str:
    hint = did_you_mean(unknown, [*KEYS, "extends"])
    if isinstance(value, Mapping):
        return f"{hint} The only tables are [env] and [sbatch], and the other keys stand above them."
    return f"{hint} Other sbatch options go in the [sbatch] table."
