"""Which GPU is which, and which rank's sampler reads each."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ddpjobs.rank.runtime.binding import Placement

NVML_TIMEOUT_SECONDS = 10.0


class GpuAssignment(NamedTuple):
    """What the other ranks of its node need to know of a rank."""

    rank: int
    host: str
    pid: int
    monitor: int
    boards: tuple[tuple[str, bool], ...]
    """The granted GPUs that it can see: the UUID, and whether the grant is a MIG slice."""
    own: str
    """The UUID of the one that it is pinned to."""


def identify_gpus(placement: Placement, warn: Callable[[str], None]) -> tuple[tuple[tuple[str, bool], ...], str]:
    """`GpuAssignment.boards` and `GpuAssignment.own`. It gives up on a driver that does not answer."""
    if not (pin := placement.pin):
        return (), ""
    from ddpjobs.observe.gpu.nvml import PhysicalGpu, find_boards

    found: dict[str, PhysicalGpu] = {}
    faults = ["NVML does not answer"]

    def ask() -> None:
        try:
            found.update(find_boards(placement.granted, pin.visible if placement.device != "cpu" else ()))
            faults[0] = f"NVML does not know GPU {pin.gpu}"
        except Exception as error:
            faults[0] = str(error)

    (asking := threading.Thread(target=ask, name="ddpjobs-nvml", daemon=True)).start()
    asking.join(NVML_TIMEOUT_SECONDS)
    if pin.gpu not in found and placement.device != "cpu" and not placement.local_rank:
        warn(f"the GPUs of {placement.host} cannot be read ({faults[0]}), so their energy is absent. The job goes on.")
    return tuple(dict.fromkeys((board.uuid, board.is_mig) for board in found.values())), (
        found[pin.gpu].uuid if pin.gpu in found else ""
    )


def gpus_to_sample(neighbours: Sequence[GpuAssignment], rank: int) -> list[tuple[str, bool, int]]:
    """Those that no lower rank can see, each with the lowest rank that is pinned to it, or -1.

    That leaves all of them to the node's first rank, unless Slurm hides each task's GPU from the others.
    """
    duties: dict[str, tuple[int, bool]] = {}
    for post in neighbours:
        for uuid, is_mig in post.boards:
            duties.setdefault(uuid, (post.rank, is_mig))
    return [
        (uuid, is_mig, next((post.rank for post in neighbours if post.own == uuid), -1))
        for uuid, (sampler, is_mig) in duties.items()
        if sampler == rank
    ]
