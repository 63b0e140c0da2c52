"""The whole command that starts a job's ranks: srun or mpiexec, then the program."""

from collections.abc import Mapping

from ddpjobs.launch.commands import mpiexec, srun
from ddpjobs.launch.commands.command import Command, python_module
from ddpjobs.store.manifest import Manifest


def ranks_command(manifest: Manifest, env: Mapping[str, str], module: str, *args: object) -> Command:
    """Runs a module of ddpjobs in every rank of a run."""
    return launcher_prefix(manifest, env).running(python_module(module, *args))


def launcher_prefix(manifest: Manifest, inherited: Mapping[str, str]) -> Command:
    """srun or mpiexec, with the options that the run's MPI library needs."""
    env = dict(inherited)
    if manifest.settings.mpi == "openmpi":
        env.setdefault("MPI4PY_LIBMPI", "libmpi.so.40")
    open_mpi = mpiexec.is_open_mpi(env)
    if manifest.uses_mpiexec:
        argv = mpiexec.for_open_mpi(env) if open_mpi else mpiexec.for_mpich(env)
        return Command([*argv, "-n", str(manifest.ranks)], env)
    plugin = manifest.settings.mpi
    if plugin in ("auto", "openmpi"):
        plugin = "pmix" if open_mpi else "pmi2"
    return srun.ranks_step(manifest, plugin, env)
