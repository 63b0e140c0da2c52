"""Finds the git commit and the package versions that a run's manifest records."""

import importlib.metadata
import platform
import subprocess
from pathlib import Path

from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.version import __version__


def versions() -> dict[str, str]:
    found = {"ddpjobs": __version__, "python": platform.python_version()}
    for package in ("torch", "mpi4py", "numpy"):
        with suppress_and_log(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def git_commit(folder: Path) -> str | None:
    command = ["git", "-C", str(folder), "rev-parse", "--verify", "HEAD"]
    with suppress_and_log(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    return None
