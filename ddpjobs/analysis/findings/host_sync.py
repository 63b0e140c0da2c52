"""host-sync: the host waits for the GPU, which then runs out of work."""

import numpy as np

from ddpjobs.analysis.model.gpus import no_gpu, price, samples_of
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units

FEW_SYNCS, MANY_SYNCS = 3, 10
"""In a forward and backward pass. A few come with any loop: the copies of a batch, and the loss for the log."""
CLOSE_SECONDS = 0.002
"""Even a few matter where they come this close together."""
MIN_IDLING = 0.03
"""A GPU that was seen to idle less does not suffer from its syncs, unless they come close together."""


def syncs_a_step(run: RunData) -> dict[int, dict[str, float]]:
    """For each rank that counted them, by line, the most first."""
    rows = run.latest("host_syncs")
    rows = Rows(
        {name: rows[name] for name in ("rank", "attempt", "name")} | {"rate": rows["count"] / rows["steps"].clip(1)}
    )
    return {rank: own.sums("rate", "name") for (rank,), own in rows.groups("rank")}


def are_many(syncs: float, run: RunData) -> bool:
    """`syncs` are those of a step."""
    each = syncs / (run.usual("passes") or 1)
    return each >= MANY_SYNCS or (each >= FEW_SYNCS and _are_close(syncs, run))


def _are_close(syncs: float, run: RunData) -> bool:
    return bool(run.steady and run.steady.mean / syncs < CLOSE_SECONDS)


def fix_at(line: str) -> str:
    return (
        f"at {line}, keep the value on the GPU: no .item(), .cpu() or if on a tensor in the step,"
        " and .to(device, non_blocking=True) from pinned memory"
    )


def host_sync(run: RunData) -> Finding | None:
    if not (by_rank := syncs_a_step(run)):
        raise no_gpu(run, "none were counted" if run.is_on_gpus or run.is_imported else "it did not compute on a GPU")
    if not (ranks := sorted(rank for rank, lines in by_rank.items() if are_many(sum(lines.values()), run))):
        return None
    lines = max((by_rank[rank] for rank in ranks), key=lambda lines: sum(lines.values()))
    gpus = samples_of(run).measured("utilization")
    idle = {rank: 1 - float(own["utilization"].mean()) / 100 for rank in ranks if len(own := gpus.where(rank=rank))}
    if idle and max(idle.values()) < MIN_IDLING and not _are_close(sum(lines.values()), run):
        return None
    if (steps := run.steady) and steps.has_phases:  # The GPU also idles while it waits for batches.
        for rank, share in idle.items():
            unexplained = share * steps.mean - steps.data[rank].mean()
            idle[rank] = float(np.clip(unexplained / max(steps.compute[rank].mean(), 1e-12), 0, 0.95))
    lost, speedup = price(run, idle)
    where = units.listed([f"{units.figure(count)} at {line}" for line, count in lines.items()], 4)
    return Finding(
        cause="host-sync",
        ranks=ranks,
        lost_seconds=lost,
        evidence=f"The host waits for the GPU {units.figure(sum(lines.values()))} times"
        f" {'a step' if run.steady else 'in the trace'}: {where}. Each time, the GPU runs out of work.",
        fix=fix_at(next(iter(lines))),
        figures={"syncs_per_step": sum(lines.values()), "lines": dict(list(lines.items())[:20])},
        predicted_speedup=speedup,
    )
