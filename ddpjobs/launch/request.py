"""A request to run a script. It is checked in full before anything is written, and then becomes a run folder."""

import dataclasses
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ddpjobs.cluster import slurm
from ddpjobs.cluster.gpu_vendors import gpu_vendor
from ddpjobs.config import validators
from ddpjobs.config.settings import Settings
from ddpjobs.config.templates import read_template
from ddpjobs.launch import resources
from ddpjobs.launch.entrypoint import default_name, find_script
from ddpjobs.launch.snapshot.copy import Snapshot
from ddpjobs.store import provenance
from ddpjobs.store.manifest import Launcher, Manifest, write_manifest
from ddpjobs.store.owner import Owner
from ddpjobs.store.run_dir import RunFolder, new_folder, propose_folder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import mode_of

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    manifest: Manifest
    wanted_dir: PathLike | None
    code: Snapshot

    @contextmanager
    def opened(self) -> Iterator[RunFolder]:
        """Makes the run's folder, with this process as its owner. If the block fails, nothing is left."""
        manifest = self.manifest
        with new_folder(self.wanted_dir, manifest.name) as folder:
            source = Path(manifest.script.source or manifest.cwd)
            self.code.take(folder)
            manifest.git_commit, manifest.versions = provenance.git_commit(source), provenance.versions()
            manifest.holder = Owner.of(os.getpid())
            write_manifest(folder, manifest)
            yield folder


def make_request(
    script: PathLike,
    args: Iterable[object],
    *,
    queue: bool,
    ranks: int | str | None,
    template: PathLike | None,
    dir: PathLike | None,
    keys: Mapping[str, object],
    packed: bool = False,
) -> Request:
    """`queue` asks for sbatch. Otherwise the run is for this allocation, or for this machine if there is none."""
    arguments = checked_arguments(args)
    checked_arguments([os.fspath(script), os.getcwd(), os.fspath(dir or "")])
    settings, template, mode = settings_from(template, keys, Settings())
    found = find_script(os.fspath(script), path_may_change=bool(settings.setup or "PYTHONPATH" in settings.env))
    manifest = Manifest(
        name=settings.name or default_name(found),
        launcher="none",
        script=found,
        args=arguments,
        cwd=os.getcwd(),
        nodes=0,
        ranks=0,
        template=None if template is None else os.fspath(template),
        settings=settings,
        mode=mode,
    )
    place_run(manifest, ranks, queue=queue, packed=packed)
    propose_folder(dir, manifest.name)
    return Request(manifest, dir, Snapshot.plan(manifest))


def checked_arguments(args: Iterable[object]) -> list[str]:
    if isinstance(args, str | bytes):
        raise UsageError(f"the script's arguments must be a list, as in ['--epochs', '3'], not {args!r}.")
    arguments = [str(arg) for arg in args]
    for text in arguments:
        if re.search("[\0\ud800-\udfff]", text):
            raise UsageError(f"{text!r} is not UTF-8 text, so run.json cannot store it. Change that argument or path.")
    return arguments


def settings_from(
    template: PathLike | None, keys: Mapping[str, object], base: Settings
) -> tuple[Settings, PathLike | None, int]:
    """Applies the template and then the keys to `base`. Returns the settings, the template and its permissions."""
    keys = dict(keys)
    if (extends := keys.pop("extends", None)) is not None:
        if template is not None:
            raise UsageError("both template and extends were given. Give only one; a template file can extend another.")
        template = validators.text(extends)
    base, files = (base, ()) if template is None else read_template(template, base)
    settings = base.overridden(keys)
    settings.check_together()
    return settings, template, mode_of(*files)


def place_run(manifest: Manifest, ranks: int | str | None, *, queue: bool, packed: bool = False) -> None:
    """Fills in the launcher, the nodes and the ranks. A `packed` run's settings describe its pack."""
    try:
        count = None if ranks is None else validators.count(ranks)
    except UsageError as error:
        raise UsageError(f"ranks (-n): {error}") from None
    # A container in a job has its variables, and no srun.
    manifest.launcher = "sbatch" if queue else "srun" if slurm.in_allocation() and shutil.which("srun") else "mpiexec"
    shape = resources.Layout(1, count or 1) if packed else _layout(manifest.settings, count, manifest.launcher)
    manifest.nodes, manifest.ranks = shape
    if manifest.launcher == "srun":
        manifest.job_id, manifest.cluster = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_CLUSTER_NAME")
        if not (manifest.settings.cpus_per_task or packed):
            manifest.settings = _with_inherited_cpus(manifest.settings, shape)


def _layout(settings: Settings, ranks: int | None, launcher: Launcher) -> resources.Layout:
    if launcher == "sbatch":
        return resources.for_queue(settings, ranks)
    if launcher == "srun":
        return resources.for_allocation(settings, ranks, _allocation())
    return resources.for_this_machine(settings, ranks, {**os.environ, **settings.env}, gpu_vendor().count_installed())


def nodes_and_gpus(settings: Settings, launcher: Launcher) -> tuple[int, int]:
    """The nodes that a pack may fill, and the GPUs of each."""
    if launcher == "sbatch":
        return settings.nodes or 1, settings.gpu_count or 0
    if launcher == "srun":
        held = resources.nodes_held(settings, env := _allocation())
        return settings.nodes or held, resources.gpus_of_allocation(settings, env)
    return 1, resources.gpus_of_this_machine(settings, {**os.environ, **settings.env}, gpu_vendor().count_installed())


def _allocation() -> dict[str, str]:
    env = dict(os.environ)
    if "SLURM_GPUS_PER_NODE" not in env:  # Only --gpus-per-node sets it, and the shell may be on the login node.
        env["SLURM_GPUS_PER_NODE"] = str(slurm.gpus_per_node(env["SLURM_JOB_ID"]) or "")
    return env


def _with_inherited_cpus(settings: Settings, shape: resources.Layout) -> Settings:
    """srun does not take over the allocation's --cpus-per-task in Slurm 22.05 and 23.02."""
    cpus = resources.allocated_cpus(os.environ, shape.nodes)
    each = min(int(os.environ.get("SLURM_CPUS_PER_TASK") or 0), cpus // shape.ranks)
    return dataclasses.replace(settings, cpus_per_task=each or None)
