"""What a process's control group says of it: its CPU quota, which the affinity does not show, and kills for memory."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ddpjobs.util.log import suppress_and_log


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """In whole CPUs, rounded up. It is the least of the group's own and its ancestors', under cgroup v1 or v2."""
    quotas = []
    with suppress_and_log(OSError):
        for folder in _folders(process, "cpu"):
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress_and_log(OSError, ValueError):  # No quota is `max` in v2, and -1 in v1.
                    quota, period = (int(word) for file in files for word in (folder / file).read_bytes().split())
                    quotas += [math.ceil(quota / period)] if quota > 0 < period else []
    return min(quotas, default=None)


def oom_counter(process: Path = Path("/proc/self")) -> Path:
    """The file with the line `oom_kill`. The node's count, for want of a group's, has the kills of other jobs too."""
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
    """Those of the process's groups and of their ancestors, as far up as they are mounted."""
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
