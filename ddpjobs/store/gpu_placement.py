"""Compares the GPU that each rank was assigned with the GPUs on which NVML saw the rank's processes."""

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from ddpjobs.store.results import Results


class Placed(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    host: str
    gpu: str
    """Its entry of CUDA_VISIBLE_DEVICES."""
    gpu_uuid: str | None
    """None if NVML could not be asked."""
    seen_on: list[str]
    ok: bool | None
    """Whether the rank was seen on its own GPU and on no other. None if that is unknown."""


def placement_of(results: "Results") -> list[Placed]:
    """For each rank that had a GPU, in the last attempt in which any had."""
    ranks = results.arrays("ranks")
    sightings = results.arrays("gpu_processes")
    attempts, _ = (ranks["gpu"] != "").nonzero()
    if not len(attempts):
        return []
    attempt = attempts.max()
    placed = []
    for rank in (ranks["gpu"][attempt] != "").nonzero()[0].tolist():
        host, gpu, uuid = (ranks[column][attempt, rank] for column in ("host", "gpu", "gpu_uuid"))
        seen_on = sorted(set(sightings["uuid"][(sightings["attempt"] == attempt) & (sightings["rank"] == rank)]))
        ok = seen_on == [uuid] if seen_on and uuid else None
        placed.append(Placed(rank=rank, host=host, gpu=gpu, gpu_uuid=uuid or None, seen_on=seen_on, ok=ok))
    return placed
