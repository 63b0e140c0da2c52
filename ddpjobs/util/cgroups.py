"""Reads a process's cgroup: the CPU quota, which the affinity mask does not show, and the count of OOM kills."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ddpjobs.util.log import suppress_and_log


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
    mounts = re.findall(r"^\d+ \d+ \S+ ([^ ]+) ([^ ]+) .* - (cgroup2?) ", _text(process / "mountinfo"), re.MULTILINE)
    for root, mount, kind in mounts:
        if kind in groups and groups[kind].is_relative_to(_unescaped(root)):
            inside = groups[kind].relative_to(_unescaped(root))
            if ".." not in inside.parts:  # The process has been moved out of its namespace's group.
                yield from (Path(_unescaped(mount), group) for group in (inside, *inside.parents))


def _text(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def _unescaped(field: str) -> str:
    """mountinfo spells a space, a tab, a newline and a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
