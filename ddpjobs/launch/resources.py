"""Works out a request's nodes and ranks from its settings and the environment."""

import dataclasses
import os
import re
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from ddpjobs.cluster import slurm
from ddpjobs.cluster.gpu_binding import check_enough_gpus
from ddpjobs.cluster.gpu_vendors import gpu_vendor
from ddpjobs.config import validators
from ddpjobs.config.gres import count_gpus
from ddpjobs.config.settings import Settings
from ddpjobs.store.manifest import Launcher, Manifest
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log
from ddpjobs.util.text import counted


class Layout(NamedTuple):
    nodes: int
    ranks: int


def place_run(manifest: Manifest, ranks: int | str | None, *, queue: bool, packed: bool = False) -> None:
    """Fills in the launcher, the nodes and the ranks. A `packed` run's settings describe its pack."""
    try:
        count = None if ranks is None else validators.count(ranks)
    except UsageError as error:
        raise UsageError(f"ranks (-n): {error}") from None
    # A container in a job has its variables, and no srun.
    manifest.launcher = "sbatch" if queue else "srun" if slurm.in_allocation() and shutil.which("srun") else "mpiexec"
    shape = Layout(1, count or 1) if packed else _layout(manifest.settings, count, manifest.launcher)
    manifest.nodes, manifest.ranks = shape
    if manifest.launcher == "srun":
        manifest.job_id, manifest.cluster = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_CLUSTER_NAME")
        if not (manifest.settings.cpus_per_task or packed):
            manifest.settings = _with_inherited_cpus(manifest.settings, shape)


def _layout(settings: Settings, ranks: int | None, launcher: Launcher) -> Layout:
    if launcher == "sbatch":
        return for_queue(settings, ranks)
    if launcher == "srun":
        return for_allocation(settings, ranks, _allocation())
    return for_this_machine(settings, ranks, {**os.environ, **settings.env}, gpu_vendor().count_installed())


def nodes_and_gpus(settings: Settings, launcher: Launcher) -> tuple[int, int]:
    """The nodes that a pack may fill, and the GPUs of each."""
    if launcher == "sbatch":
        return settings.nodes or 1, settings.gpu_count or 0
    if launcher == "srun":
        held = nodes_held(settings, env := _allocation())
        return settings.nodes or held, gpus_of_allocation(settings, env)
    return 1, gpus_of_this_machine(settings, {**os.environ, **settings.env}, gpu_vendor().count_installed())


def _allocation() -> dict[str, str]:
    env = dict(os.environ)
    if "SLURM_GPUS_PER_NODE" not in env:  # Only --gpus-per-node sets it, and the shell may be on the login node.
        env["SLURM_GPUS_PER_NODE"] = str(slurm.gpus_per_node(env["SLURM_JOB_ID"]) or "")
    return env


def _with_inherited_cpus(settings: Settings, shape: Layout) -> Settings:
    """srun does not take over the allocation's --cpus-per-task in Slurm 22.05 and 23.02."""
    cpus = allocated_cpus(os.environ, shape.nodes)
    each = min(int(os.environ.get("SLURM_CPUS_PER_TASK") or 0), cpus // shape.ranks)
    return dataclasses.replace(settings, cpus_per_task=each or None)


def for_queue(settings: Settings, ranks: int | None) -> Layout:
    nodes = settings.nodes or 1
    if ranks and ranks % nodes:
        raise UsageError(f"{ranks} ranks do not divide over {nodes} nodes evenly. Use --ntasks-per-node instead of -n.")
    if settings.gpus_by_gres and settings.gpu_count == 0:
        log.warning("gres asks for GPUs, but gpus_per_node is 0, so no rank will use them. Remove one of the two.")
    return _fill(settings, nodes, ranks, settings.gpu_count or 0)


def for_this_machine(settings: Settings, ranks: int | None, env: Mapping[str, str], installed_gpus: int) -> Layout:
    return _fill(settings, 1, ranks, gpus_of_this_machine(settings, env, installed_gpus))


def gpus_of_this_machine(settings: Settings, env: Mapping[str, str], installed_gpus: int) -> int:
    if (settings.nodes or 1) > 1:
        raise UsageError(
            f"{settings.nodes} nodes were requested, but outside a Slurm allocation there is only this machine."
            " Submit the job to Slurm instead, or use -N 1."
        )
    if (visible := gpu_vendor().visible(env)) is not None:
        gpus = len(visible)
    else:
        gpus = 0 if settings.device == "cpu" and not settings.gpu_count else installed_gpus
    return _gpus_to_use(settings, gpus, "this machine shows")


def for_allocation(settings: Settings, ranks: int | None, env: Mapping[str, str]) -> Layout:
    held = nodes_held(settings, env)
    nodes = settings.nodes or min(held, ranks or held)
    if ranks and ranks < nodes:
        raise UsageError(f"{counted(ranks, 'rank')} cannot fill {nodes} nodes. Lower -N, or raise -n.")
    gpus = gpus_of_allocation(settings, env)
    if not ranks and not settings.ntasks_per_node:
        tasks = int(env.get("SLURM_NTASKS_PER_NODE") or 0) * held or int(env.get("SLURM_NTASKS") or 0)
        if tasks > held:  # One task on a node is usually the shell, or a default.
            ranks = max(nodes, tasks * nodes // held)
    layout = _fill(settings, nodes, ranks, gpus)
    cpus, each = allocated_cpus(env, nodes), settings.cpus_per_task or 1
    if cpus and layout.ranks * each > cpus:
        raise UsageError(
            f"the run needs {layout.ranks * each} CPUs for {counted(layout.ranks, 'rank')}, but this allocation has"
            f" {cpus} on {counted(nodes, 'node')}. Lower -n or -c, or ask Slurm for a larger allocation."
        )
    return layout


def nodes_held(settings: Settings, env: Mapping[str, str]) -> int:
    held = int(env.get("SLURM_JOB_NUM_NODES") or 1)
    if (nodes := settings.nodes or 1) > held:
        raise UsageError(f"{nodes} nodes were requested, but this allocation has {held}. Lower -N, or submit a job.")
    return held


def gpus_of_allocation(settings: Settings, env: Mapping[str, str]) -> int:
    """The GPUs per node. A step gets what the job asked for, such as `a100:2,v100:1`, even if the job has more."""
    known = env.get("SLURM_GPUS_PER_NODE") or env.get("SLURM_GPUS_ON_NODE", "")
    count = count_gpus(",".join(f"gpu:{entry}" for entry in known.split(",") if entry))
    if count is None:
        return settings.gpu_count or 0
    return _gpus_to_use(settings, count, "this allocation has")


def allocated_cpus(env: Mapping[str, str], nodes: int) -> int:
    """The CPUs of the largest `nodes` nodes, from a list such as `2(x3),1`. Zero if unknown."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return sum(sorted(int(cpus) for cpus, times in groups for _ in range(int(times or 1)))[-nodes:])


def _gpus_to_use(settings: Settings, available: int, where: str) -> int:
    asked = settings.gpu_count
    if asked and asked > available:
        raise UsageError(f"gpus_per_node is {asked}, but {where} {available}. Lower --gpus-per-node, or submit a job.")
    return available if asked is None else asked


def _fill(settings: Settings, nodes: int, ranks: int | None, gpus: int) -> Layout:
    ranks = ranks or nodes * (settings.ntasks_per_node or gpus or 1)
    check_enough_gpus(-(-ranks // nodes), gpus, settings.share_gpus)
    return Layout(nodes, ranks)
