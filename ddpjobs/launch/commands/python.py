"""The Python commands of a job's processes."""

import sys
from collections.abc import Sequence

# The scripts of queued jobs name the first two, so these modules must keep their paths and their arguments.
SUPERVISOR = "launch.supervisor"
PACK_SUPERVISOR = "launch.sweeps.head"
NODE_SCHEDULER = "launch.sweeps.node_scheduler"
RANK = "rank"

# -P keeps a user's file, such as a logging.py in the working directory, out of ddpjobs's own imports.
_RUN_MODULE = (sys.executable, "-u", "-P", "-m")
MPI_VERSION = (*_RUN_MODULE, "mpi4py", "--mpi-lib-version")


def python_module(module: str, *args: object) -> list[str]:
    return [*_RUN_MODULE, f"ddpjobs.{module}", *map(str, args)]


def is_rank_command(argv: Sequence[str]) -> bool:
    prefix = python_module(RANK)
    return list(argv[: len(prefix)]) == prefix
