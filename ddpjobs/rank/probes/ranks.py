"""A rank that goes through a job's start-up, and tells of each stage. Given no settings, it only starts MPI."""

import dataclasses
import os
import sys
import traceback
from typing import Any

import msgspec

from ddpjobs.config.settings import Settings
from ddpjobs.rank.probes.local import compute_fault
from ddpjobs.rank.probes.records import gist, tell
from ddpjobs.rank.profiling import clock_sync
from ddpjobs.rank.profiling.gpu_assignment import identify_gpus
from ddpjobs.rank.runtime.binding import Placement, place
from ddpjobs.rank.runtime.launcher_env import read_launcher_env
from ddpjobs.rank.runtime.mpi import MPI, MpiGroup  # type: ignore[attr-defined]
from ddpjobs.util.errors import UsageError

_WAYS_OUT: tuple[dict[str, Any], ...] = (
    {"share_gpus": True},
    {"device": "cpu"},
    {"device": "cpu", "share_gpus": True},
    {"device": "cpu", "gpus_per_node": "0"},
)
"""What to try when the ranks cannot take their GPUs. The first that works is the fix, and lets the trial go on."""


def main() -> None:
    world = MpiGroup(read_launcher_env(os.environ), lambda: None)
    world.barrier()
    if not world.rank:
        library = MPI.Get_library_version().replace("Version:", "").partition("\n")[0].partition(",")[0]
        tell("Mpi", library=" ".join(library.strip("\0").split()), ranks=world.size)
    if sys.argv[1:]:
        offset, error = clock_sync.offset_from(world.sample_clocks(clock_sync.ROUNDS))
        tell("Clock", offset=offset, error=error if world.rank else 0.0)
        placement = _take_a_seat(world, msgspec.json.decode(sys.argv[1], type=Settings))
        if world.size > 1:
            from ddpjobs.rank.probes.all_reduce import exchange  # torch must not come before the placement.

            exchange(world, placement)
    world.finalize()


def _take_a_seat(world: MpiGroup, settings: Settings) -> Placement:
    placement = _place_somehow(world, settings)
    nvml_faults: list[str] = []
    _, uuid = identify_gpus(placement, nvml_faults.append)
    fault = compute_fault(placement.device)
    tell(
        "Seat",
        rank=world.rank,
        cores=f"{sum(1 << core for core in os.sched_getaffinity(0)):x}",
        threads=placement.threads,
        gpu=placement.pin.gpu if placement.pin else None,
        uuid=uuid or None,
        device=placement.device,
        fault=fault,
    )
    return dataclasses.replace(placement, device="cpu", backend="gloo") if any(world.all_gather(fault)) else placement


def _place_somehow(world: MpiGroup, settings: Settings) -> Placement:
    inherited, refusal = dict(os.environ), None
    for changes in ({}, *_WAYS_OUT):
        try:
            placement = place(world, dataclasses.replace(settings, **changes))
        except UsageError as error:
            refusal = refusal or error
            os.environ.clear()
            os.environ.update(inherited)
        else:
            if refusal and not world.rank:
                tell("Refusal", text=gist(refusal), way_out=changes)
            return placement
    assert refusal
    raise refusal


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        traceback.print_exc()
        tell("Fault", text=gist(error))
        os._exit(1)  # The other ranks may be in a collective, which a tidy exit would wait for.
