"""Reads a process's cgroup: the CPU quota, which the affinity mask does not show, the free memory and OOM kills."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from ddpjobs.util.log import suppress_and_log

_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
"""For cgroup v2 and v1: the files of a limit and of the usage, and the prefix of the totals in memory.stat."""
_UNLIMITED_BYTES = 1 << 62
"""cgroup v1 shows a larger number where there is no limit."""
_MOUNT = re.compile(r"^\d+ \d+ \S+ ([^ ]+) ([^ ]+) .* - (cgroup2?) \S* (\S*)", re.MULTILINE)


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The lowest quota of the process's cgroup (v1 or v2) and its ancestors, rounded up to whole CPUs."""
    quotas = []
    with suppress_and_log(OSError):
        for folder in _folders(process, "cpu"):
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress(OSError, ValueError):  # Most groups lack the files, or say `max` (v2) or -1 (v1).
                    quota, period = (int(word) for file in files for word in (folder / file).read_bytes().split())
                    if quota > 0 and period > 0:
                        quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


class MemoryLimit(NamedTuple):
    size: int
    usage_file: Path
    prefix: str

    def free(self) -> int:
        """Cached files count as free."""
        stat = _text(self.usage_file.with_name("memory.stat"))
        cached = re.findall(rf"^{self.prefix}(?:in)?active_file (\d+)", stat, re.MULTILINE)
        return self.size - int(_text(self.usage_file)) + sum(map(int, cached))


def memory_limits(process: Path = Path("/proc/self")) -> list[MemoryLimit]:
    """Those of the process's cgroups and their ancestors."""
    limits = []
    with suppress_and_log(OSError):
        for folder in _folders(process, "memory"):
            for limit, usage, prefix in _MEMORY_FILES:
                with suppress(OSError, ValueError):  # Most groups lack the files, or say `max`.
                    found = MemoryLimit(int(_text(folder / limit)), folder / usage, prefix)
                    if found.size < _UNLIMITED_BYTES:
                        found.free()
                        limits.append(found)
    return limits


def available_memory(process: Path = Path("/proc/self")) -> int:
    """The bytes that the process can still take from its node and within its cgroups."""
    available = [psutil.virtual_memory().available]
    with suppress_and_log(OSError):
        available += [limit.free() for limit in memory_limits(process)]
    return max(0, int(min(available)))


def oom_counter(process: Path = Path("/proc/self")) -> Path:
    """The file that counts `oom_kill`. Without a cgroup it is the node's, which counts other jobs' kills too."""
    with suppress_and_log(OSError):
        for folder in _folders(process, "memory"):
            for name in "memory.events", "memory.oom_control":
                if (folder / name).exists():
                    return folder / name
    return Path("/proc/vmstat")


def oom_kills(counter: Path) -> int:
    with suppress_and_log(OSError):
        if count := re.search(r"^oom_kill (\d+)", _text(counter), re.MULTILINE):
            return int(count[1])
    return 0


def _folders(process: Path, controller: str) -> Iterator[Path]:
    """The directories of the process's cgroups and their ancestors, as far up as they are mounted."""
    groups = {}
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(/.*)", _text(process / "cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for root, mount, kind, options in _MOUNT.findall(_text(process / "mountinfo")):
        if kind == "cgroup" and controller not in options.split(","):
            continue
        if kind in groups and groups[kind].is_relative_to(_unescaped(root)):
            inside = groups[kind].relative_to(_unescaped(root))
            if ".." not in inside.parts:  # The process has been moved out of its namespace's group.
                yield from (Path(_unescaped(mount), group) for group in (inside, *inside.parents))


def _text(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def _unescaped(field: str) -> str:
    """mountinfo spells a space, a tab, a newline and a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
