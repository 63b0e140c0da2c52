"""The Python commands of a job's processes."""

import sys
from collections.abc import Sequence

# The scripts of queued jobs name the first two, so these modules must keep their paths and their arguments.
SUPERVISOR = "launch.supervisor"
PACK_SUPERVISOR = "launch.sweeps.head"
NODE_SCHEDULER = "launch.sweeps.node_scheduler"
RANK = "rank"


def python_module(module: str, *args: object) -> list[str]:
    """The command that runs a module of ddpjobs."""
    return _run_module(f"ddpjobs.{module}", *args)


def mpi_version_command() -> list[str]:
    return _run_module("mpi4py", "--mpi-lib-version")


def is_rank_command(argv: Sequence[str]) -> bool:
    prefix = python_module(RANK)
    return list(argv[: len(prefix)]) == prefix


def _run_module(module: str, *args: object) -> list[str]:
    # -P keeps a user's file, such as a logging.py in the working directory, out of ddpjobs's own imports.
    return [sys.executable, "-u", "-P", "-m", module, *map(str, args)]
