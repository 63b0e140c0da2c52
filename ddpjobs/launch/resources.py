"""How many nodes and ranks a request comes to. Functions of the settings and the environment."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ddpjobs.cluster.gpu_binding import check_enough_gpus, parse_visible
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
        raise UsageError(f"{ranks} ranks do not divide over {nodes} nodes. Give --ntasks-per-node in place of -n.")
    if settings.gpus_by_gres and settings.gpu_count == 0:
        log.warning("gres asks for GPUs, and with gpus_per_node = 0 no rank will use them. Remove one of the two.")
    return _fill(settings, nodes, ranks, settings.gpu_count or 0)


def for_this_machine(settings: Settings, ranks: int | None, env: Mapping[str, str], installed_gpus: int) -> Layout:
    return _fill(settings, 1, ranks, gpus_of_this_machine(settings, env, installed_gpus))


def gpus_of_this_machine(settings: Settings, env: Mapping[str, str], installed_gpus: int) -> int:
    if (settings.nodes or 1) > 1:
        raise UsageError(
            f"{settings.nodes} nodes were asked for, and outside a Slurm allocation `run` has only this machine."
            " Use ddpjobs submit, or add -N 1."
        )
    if "CUDA_VISIBLE_DEVICES" in env:
        gpus = len(parse_visible(env["CUDA_VISIBLE_DEVICES"]))
    else:
        gpus = 0 if settings.device == "cpu" and not settings.gpu_count else installed_gpus
    return _gpus_to_use(settings, gpus, "this machine shows")


def for_allocation(settings: Settings, ranks: int | None, env: Mapping[str, str]) -> Layout:
    held = nodes_held(settings, env)
    nodes = settings.nodes or min(held, ranks or held)
    if ranks and ranks < nodes:
        raise UsageError(f"{ranks} ranks cannot fill {nodes} nodes. Lower -N, or raise -n.")
    gpus = gpus_of_allocation(settings, env)
    if not ranks and not settings.ntasks_per_node:
        tasks = int(env.get("SLURM_NTASKS_PER_NODE") or 0) * held or int(env.get("SLURM_NTASKS") or 0)
        if tasks > held:  # One task on a node is usually the shell, or a default.
            ranks = max(nodes, tasks * nodes // held)
    layout = _fill(settings, nodes, ranks, gpus)
    cpus, each = allocated_cpus(env, nodes), settings.cpus_per_task or 1
    if cpus and layout.ranks * each > cpus:
        raise UsageError(
            f"{layout.ranks} ranks need {layout.ranks * each} CPUs, and this allocation has {cpus}"
            f" on {counted(nodes, 'node')}."
            " Lower -n or -c, or ask Slurm for a larger one."
        )
    return layout


def nodes_held(settings: Settings, env: Mapping[str, str]) -> int:
    held = int(env.get("SLURM_JOB_NUM_NODES") or 1)
    if (nodes := settings.nodes or 1) > held:
        raise UsageError(f"{nodes} nodes were asked for, and this allocation has {held}. Lower -N, or use submit.")
    return held


def gpus_of_allocation(settings: Settings, env: Mapping[str, str]) -> int:
    """On each node. A step gets what the job asked for by the node, as `a100:2,v100:1`, even if it holds more."""
    known = env.get("SLURM_GPUS_PER_NODE") or env.get("SLURM_GPUS_ON_NODE", "")
    counts = [int(count) for count in re.findall(r"(?:^|[:,])(\d+)(?=,|$)", known)]
    return _gpus_to_use(settings, sum(counts), "this allocation has") if counts else settings.gpu_count or 0


def allocated_cpus(env: Mapping[str, str], nodes: int) -> int:
    """The most that so many nodes have, from Slurm's list, such as `2(x3),1`. Zero if it is not known."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return sum(sorted(int(cpus) for cpus, times in groups for _ in range(int(times or 1)))[-nodes:])


def _gpus_to_use(settings: Settings, available: int, where: str) -> int:
    asked = settings.gpu_count
    if asked and asked > available:
        raise UsageError(f"gpus_per_node is {asked}, and {where} {available}. Lower --gpus-per-node, or use submit.")
    return available if asked is None else asked


def _fill(settings: Settings, nodes: int, ranks: int | None, gpus: int) -> Layout:
    ranks = ranks or nodes * (settings.ntasks_per_node or gpus or 1)
    check_enough_gpus(-(-ranks // nodes), gpus, settings.share_gpus)
    return Layout(nodes, ranks)
