"""The command that starts a run's ranks: srun or mpiexec, with what the MPI library at hand needs."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ddpjobs.launch.commands.srun import ranks_step
from ddpjobs.store.manifest import Manifest
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log


def launch_command(manifest: Manifest, inherited: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The launcher's words, which the ranks' command follows, and its environment."""
    env = dict(inherited)
    if manifest.settings.mpi == "openmpi":
        env.setdefault("MPI4PY_LIBMPI", "libmpi.so.40")
    open_mpi = _is_open_mpi(env)
    if manifest.uses_mpiexec:
        return [*(_open_mpiexec(env) if open_mpi else _hydra(env)), "-n", str(manifest.ranks)], env
    plugin = manifest.settings.mpi
    if plugin in ("auto", "openmpi"):
        plugin = "pmix" if open_mpi else "pmi2"
    return ranks_step(manifest, plugin, env)


def _is_open_mpi(env: Mapping[str, str]) -> bool:
    """Asks mpi4py which library it loads. That needs a process of its own, with the ranks' environment."""
    command = [sys.executable, "-P", "-m", "mpi4py", "--mpi-lib-version"]
    done = subprocess.run(command, env=env, capture_output=True, errors="replace")
    if done.returncode:
        detail = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(
            f"mpi4py cannot load {env.get('MPI4PY_LIBMPI', 'an MPI library')} ({detail}). Load the site's MPI in"
            ' the template\'s setup, or use the library of the mpich wheel, with mpi = "auto".'
        )
    return "Open MPI" in done.stdout


def _hydra(env: Mapping[str, str]) -> list[str]:
    found = shutil.which("mpiexec.hydra", path=env.get("PATH")) or shutil.which("mpiexec", path=env.get("PATH"))
    if "MPI4PY_LIBMPI" not in env:
        with suppress_and_log(importlib.metadata.PackageNotFoundError):
            own = (file for file in importlib.metadata.files("mpich") or () if file.name == "mpiexec.hydra")
            found = next((os.path.normpath(file.locate()) for file in own), found)
    if not found:
        raise UsageError("there is no mpiexec here. Run: pip install mpich")
    # Named outright, this machine needs neither ssh nor a host name that resolves.
    return [found, "-launcher", "fork", "-hosts", "localhost", "-localhost", "127.0.0.1"]


def _open_mpiexec(env: Mapping[str, str]) -> list[str]:
    """The first mpiexec on the PATH may be the mpich wheel's, so this looks beside ompi_info."""
    if info := shutil.which("ompi_info", path=env.get("PATH")):
        for name in ("mpiexec.openmpi", "mpiexec"):
            if (found := Path(info).with_name(name)).exists():
                return [str(found), "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    raise UsageError(
        "Open MPI's mpiexec is not on the PATH. Load it in the template's setup, as `module load openmpi`."
    )
