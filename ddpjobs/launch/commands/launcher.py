"""The whole command that starts a job's ranks, or one process on each node: srun or mpiexec, then the program."""

import os
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ddpjobs.config.secrets import Secrets
from ddpjobs.launch.commands import mpiexec, srun
from ddpjobs.launch.commands.python import python_module
from ddpjobs.store.manifest import Manifest
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log


class Command(NamedTuple):
    argv: list[str]
    env: dict[str, str]

    @property
    def mpi_plugin(self) -> str | None:
        """srun's MPI plugin. None for mpiexec."""
        return next((word.removeprefix("--mpi=") for word in self.argv if word.startswith("--mpi=")), None)

    def log(self, secrets: Secrets) -> None:
        """Logs at DEBUG a line that a shell would run, with the variables that differ from this process's."""
        unset = [f"--unset={name}" for name in sorted(os.environ.keys() - self.env.keys())]
        changed = [f"{name}={value}" for name, value in self.env.items() if os.environ.get(name) != value]
        argv = ["env", *unset, *changed, *self.argv] if unset or changed else self.argv
        log.debug(f"running: {shlex.join(secrets.in_arguments(argv))}")

    def start(self, secrets: Secrets, before_exec: Callable[[], None], **streams: Any) -> subprocess.Popen[bytes]:
        self.log(secrets)
        try:
            return subprocess.Popen(
                self.argv, env=self.env, stdin=subprocess.DEVNULL, preexec_fn=before_exec, **streams
            )
        except OSError as error:
            raise UsageError(
                f"cannot start {self.argv[0]}: {error.strerror}. Add its directory to PATH in a setup line."
            ) from None


def ranks_command(manifest: Manifest, env: Mapping[str, str], module: str, *args: object) -> Command:
    """Runs a module of ddpjobs in every rank of a run."""
    prefix = launcher_prefix(manifest, env)
    return Command([*prefix.argv, *python_module(module, *args)], prefix.env)


def nodes_command(nodes: int, owner_id: str, env: Mapping[str, str], program: Sequence[str]) -> Command:
    """Runs a program once on each node of the allocation. `owner_id` is the id of a run or a pack."""
    argv, step_env = srun.nodes_step(nodes, owner_id, env)
    return Command([*argv, *program], step_env)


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
    return Command(*srun.ranks_step(manifest, plugin, env))
