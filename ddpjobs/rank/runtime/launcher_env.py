"""Detects from the environment which launcher started this process, before MPI starts."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import psutil

from ddpjobs.util.log import suppress_and_log

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps have ids from here up.


class LauncherEnv(NamedTuple):
    launcher: Literal["mpiexec", "srun", "none"]
    rank: int
    size: int
    """The number of processes that the launcher says it started."""


def read_launcher_env(env: Mapping[str, str]) -> LauncherEnv:
    if "OMPI_COMM_WORLD_SIZE" in env:
        return LauncherEnv("mpiexec", int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"]))
    if "MPI_LOCALNRANKS" in env and "PMI_SIZE" in env:
        return LauncherEnv("mpiexec", int(env["PMI_RANK"]), int(env["PMI_SIZE"]))
    step = env.get("SLURM_STEP_ID", "")
    is_task = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_STEP_NUM_TASKS" in env
    if is_task and not _typed_in_a_shell(env):
        return LauncherEnv("srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]))
    if not step and env.keys() >= {"PMI_RANK", "PMI_SIZE"}:  # Another launcher for MPICH, such as its gforker.
        return LauncherEnv("mpiexec", int(env["PMI_RANK"]), int(env["PMI_SIZE"]))
    return LauncherEnv("none", 0, 1)


def _typed_in_a_shell(env: Mapping[str, str]) -> bool:
    """Whether this is a command typed in `srun --pty bash`, whose other tasks are idle shells that never join.

    A further srun from that shell inherits SLURM_PTY_PORT, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in env:
        return False
    with suppress_and_log(psutil.Error, KeyError, ValueError):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.terminal() is not None and task != psutil.Process()
    return True
