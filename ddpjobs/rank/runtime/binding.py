"""Gives a rank its place: its number on its node, its threads, its GPU and its device."""

import os
import socket
from dataclasses import dataclass
from typing import NamedTuple

from ddpjobs.cluster.gpu_binding import Grant, Pin, choose_gpu, granted_gpus, whose_gpus
from ddpjobs.config.settings import Settings
from ddpjobs.rank.runtime.mpi import MpiGroup
from ddpjobs.rank.runtime.threads import choose_threads, user_threads
from ddpjobs.util.errors import UsageError
from ddpjobs.util.process import node_cpus


class _Seat(NamedTuple):
    host: str
    cores: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Placement:
    hosts: tuple[str, ...]
    """The job's nodes, in the order of their first ranks."""
    host: str
    local_rank: int
    scripts_local_rank: int
    """LOCAL_RANK. Scripts pass it to `set_device`, so under `pin = "node"` it is the number of the rank's GPU.
    That differs from `local_rank` only where ranks share GPUs."""
    local_size: int
    threads: int
    pin: Pin | None
    granted: tuple[str, ...]
    """The GPUs that are the job's, of those that the rank inherited. On a workstation that names none, its own."""
    device: str
    backend: str
    exported: tuple[str, ...]
    """The variables that were set for this rank alone."""


def place(world: MpiGroup, settings: Settings) -> Placement:
    """Sets the variables that torch's libraries read once, so it comes before any import of torch, where it can."""
    host = socket.gethostname()
    seats = world.all_gather(_Seat(host, frozenset(os.sched_getaffinity(0))))
    neighbours = [rank for rank, seat in enumerate(seats) if seat.host == host]
    local_rank = neighbours.index(world.rank)

    asked = settings.cpus_per_task or int(os.environ.get("SLURM_CPUS_PER_TASK") or 0)
    threads = user_threads(os.environ) or choose_threads(
        [seats[rank].cores for rank in neighbours], local_rank, cpus_per_task=asked, node_cpus=node_cpus()
    )
    exported = {} if user_threads(os.environ) else {"OMP_NUM_THREADS": str(threads)}
    os.environ.update(exported)

    were_named = "CUDA_VISIBLE_DEVICES" in os.environ or bool(settings.gpu_count)
    entries = granted_gpus(settings, os.environ, _installed_gpus)
    granted = world.all_gather(Grant(entries, whose_gpus(os.environ, local_rank, len(neighbours))))
    sees_all = settings.pin == "node" and len({granted[rank] for rank in neighbours}) == 1
    pin, device = world.agree(lambda: _take_gpu([granted[rank] for rank in neighbours], local_rank, settings))
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if all(world.all_gather(device != "cpu" and pin is not None and not pin.shared)) else "gloo"
    return Placement(
        hosts=tuple(dict.fromkeys(seat.host for seat in seats)),
        host=host,
        local_rank=local_rank,
        scripts_local_rank=pin.ordinal if pin and sees_all else local_rank,
        local_size=len(neighbours),
        threads=threads,
        pin=pin,
        granted=entries if were_named or not pin else (pin.gpu,),
        device=device,
        backend=backend,
        exported=tuple(exported),
    )


def _installed_gpus() -> int:
    import torch  # It counts through NVML, which does not start CUDA.

    return torch.cuda.device_count()


def _take_gpu(granted: list[Grant], local_rank: int, settings: Settings) -> tuple[Pin | None, str]:
    host = socket.gethostname()
    pin = choose_gpu(granted, local_rank, pin=settings.pin, share_gpus=settings.share_gpus)
    if pin is None and (settings.gpu_count or settings.device == "cuda"):
        raise UsageError(
            f"GPUs were asked for, but {host} shows none. Ask Slurm for some with --gpus-per-node, check"
            " CUDA_VISIBLE_DEVICES, or train without: --gpus-per-node 0 --device cpu."
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(pin.visible) if pin else ""
    if pin is None or settings.device == "cpu":
        return pin, "cpu"

    import torch

    if not torch.cuda.is_available() or torch.cuda.device_count() <= pin.ordinal:
        cause = "finds no usable CUDA device" if torch.version.cuda or torch.version.hip else "is built without CUDA"
        raise UsageError(
            f"GPU {pin.gpu} on {host} was granted, but torch {torch.__version__} {cause}. Install a torch that fits"
            ' the driver, or train on the CPU: device = "cpu" in the template, or --device cpu.'
        )
    return pin, f"cuda:{pin.ordinal}"
