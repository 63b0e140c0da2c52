"""The command that starts a run's ranks: srun or mpiexec, with what the MPI library at hand needs."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ddpjobs.config.errors import UsageError
from ddpjobs.store.manifest import Manifest

# A step inherits these from the shell's own step, or from a request for another number of tasks.
_STALE_IN_A_STEP = re.compile(
    r"SLURM_(CPU_BIND|NTASKS|NPROCS|TASKS_PER_NODE|TRES_PER_TASK|CPUS_PER_TASK|PTY_|MPI_TYPE)"
)


def step_name(manifest: Manifest) -> str:
    return f"ddpjobs-{manifest.id}"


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
    return _srun(manifest, plugin), for_a_new_step(env)


def for_a_new_step(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not _STALE_IN_A_STEP.match(name)}


def _srun(manifest: Manifest, plugin: str) -> list[str]:
    words = ["srun", f"--mpi={plugin}", f"--job-name={step_name(manifest)}", "--kill-on-bad-exit", "--export=ALL"]
    words += [f"--nodes={manifest.nodes}", f"--ntasks={manifest.ranks}"]
    if manifest.ranks % manifest.nodes == 0:  # Left to itself, srun may place four tasks as three and one.
        words.append(f"--ntasks-per-node={manifest.ranks // manifest.nodes}")
    if manifest.settings.cpus_per_task:
        words.append(f"--cpus-per-task={manifest.settings.cpus_per_task}")
    if manifest.launcher == "srun":  # The user's shell may itself be a step that holds the allocation.
        words.append("--overlap")
    return words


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
        with suppress(importlib.metadata.PackageNotFoundError):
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
