"""What the doctor was asked to check. A wrong request is refused here, before anything is written."""

import dataclasses
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from ddpjobs.config.settings import Settings
from ddpjobs.launch.commands import shell
from ddpjobs.launch.request import PathLike, checked_arguments, place_run, settings_from
from ddpjobs.store.manifest import Manifest, Script
from ddpjobs.store.run_dir import DEFAULT_PARENT, RunFolder
from ddpjobs.util.errors import UsageError

TIME_LIMIT = "10m"
"""Short enough to be backfilled, and long enough to import torch from a cold file server."""
_KEYS_FOR_HERE = {"mpi", "env", "device"}


class SharedFolder(NamedTuple):
    """A folder that every node must see."""

    path: str
    marker: str
    """An entry of it, which a node's own folder of that name would lack."""
    must_write: bool


class JobSpec(msgspec.Struct, frozen=True):
    """All that the job knows, since it may not see any folder of ours."""

    manifest: Manifest
    places: dict[str, SharedFolder]


class Plan(NamedTuple):
    folder: Path
    here: Settings
    job: Manifest | None


def make_plan(
    *, ranks: int | str | None, template: PathLike | None, dir: PathLike | None, keys: Mapping[str, object]
) -> Plan:
    checked_arguments([os.getcwd(), os.fspath(dir or "")])
    settings, template, _ = settings_from(template, keys, Settings())
    folder = RunFolder.at(dir or DEFAULT_PARENT).path
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(
            f"{dir or DEFAULT_PARENT} is not a folder. Name the one that your runs will go in, with --dir."
        )
    if template is None and ranks is None and keys.keys() <= _KEYS_FOR_HERE:
        return Plan(folder, settings, None)

    shell.preamble(settings, os.getcwd())
    limit = Settings(time=TIME_LIMIT).limit_seconds
    keeps_its_time = settings.limit_seconds < (math.inf if "time" in keys else limit)
    job = manifest_for(
        dataclasses.replace(
            settings,
            time=settings.time if keeps_its_time else TIME_LIMIT,
            dependency=None,
            sbatch=settings.sbatch | {"requeue": False, "no-requeue": True, "signal": False},
        )
    )
    place_run(job, ranks, queue=True)
    if not shutil.which("sbatch"):
        if job.nodes > 1:
            raise UsageError(f"there is no sbatch here to check {job.nodes} nodes. Use a Slurm login node, or -N 1.")
        job.launcher = "mpiexec"
    # The template is for the nodes: its set-up lines may copy data, or load what a login node lacks.
    return Plan(folder, Settings(device="cpu" if settings.device == "cpu" else "auto"), job)


def manifest_for(settings: Settings) -> Manifest:
    """Two ranks on this machine, until it is placed."""
    return Manifest(
        name=settings.name or "ddpjobs-doctor",
        launcher="mpiexec",
        script=Script(given="doctor"),
        args=[],
        cwd=os.getcwd(),
        nodes=1,
        ranks=2,
        settings=settings,
    )
