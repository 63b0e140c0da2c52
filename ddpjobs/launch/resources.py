"""Works out a request's nodes and ranks from its settings and the environment."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ddpjobs.cluster.gpu_binding import check_enough_gpus
from ddpjobs.cluster.gpu_vendors import gpu_vendor
from ddpjobs.config.gres import count_gpus
from ddpjobs.config.settings import Settings
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log
from ddpjobs.util.text import counted


class Layout(NamedTuple):
    nodes: int
    ranks: int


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
