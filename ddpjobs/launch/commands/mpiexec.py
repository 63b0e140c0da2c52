"""Finds the mpiexec that belongs to the MPI library which the ranks will load, and gives its options."""

import importlib.metadata
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ddpjobs.launch.commands.command import MPI_VERSION
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log


def is_open_mpi(env: Mapping[str, str]) -> bool:
    """Asks mpi4py which library it loads. That needs a process of its own, with the ranks' environment."""
    done = subprocess.run(MPI_VERSION, env=env, capture_output=True, errors="replace")
    if done.returncode:
        detail = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(
            f"mpi4py cannot load {env.get('MPI4PY_LIBMPI', 'an MPI library')} ({detail}). Load the site's MPI in"
            ' a setup line, or set mpi = "auto" to use the library of the mpich wheel.'
        )
    return "Open MPI" in done.stdout


def for_mpich(env: Mapping[str, str]) -> list[str]:
    found = shutil.which("mpiexec.hydra", path=env.get("PATH")) or shutil.which("mpiexec", path=env.get("PATH"))
    if "MPI4PY_LIBMPI" not in env:
        with suppress_and_log(importlib.metadata.PackageNotFoundError):
            own = (file for file in importlib.metadata.files("mpich") or () if file.name == "mpiexec.hydra")
            found = next((os.path.normpath(file.locate()) for file in own), found)
    if not found:
        raise UsageError("mpiexec was not found. Install it with: pip install mpich")
    # With these options, mpiexec needs neither ssh nor a host name that resolves.
    return [found, "-launcher", "fork", "-hosts", "localhost", "-localhost", "127.0.0.1"]


def for_open_mpi(env: Mapping[str, str]) -> list[str]:
    """The first mpiexec on the PATH may be the mpich wheel's, so this looks beside ompi_info."""
    if info := shutil.which("ompi_info", path=env.get("PATH")):
        for name in ("mpiexec.openmpi", "mpiexec"):
            if (found := Path(info).with_name(name)).exists():
                return [str(found), "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    raise UsageError("Open MPI's mpiexec is not on the PATH. Add a setup line such as `module load openmpi`.")
