"""host-sync: the CPU keeps waiting for the GPU, which then runs out of queued work."""

import math

import numpy as np

from ddpjobs.analysis.model import gpus
from ddpjobs.analysis.model.host_syncs import MAX_UTILIZATION, host_syncs
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding


def host_sync(run: RunData) -> Finding | None:
    """The thresholds are in model/host_syncs.py, because `compare` uses them too."""
    if not (by_rank := host_syncs(run)):
        used_gpu = run.is_on_gpus or run.is_imported
        raise gpus.no_gpu_data(run, "syncs were not counted" if used_gpu else "the model was not on a GPU")
    if not (ranks := sorted(rank for rank, syncs in by_rank.items() if syncs.are_many(run))):
        return None
    worst = max((by_rank[rank] for rank in ranks), key=lambda syncs: syncs.total)
    busy = {rank: share for rank in ranks if math.isfinite(share := gpus.utilization(run, rank))}
    if busy and min(busy.values()) > MAX_UTILIZATION and not worst.are_close(run):
        return None
    lost_shares = {}
    if (steps := run.steady) and not steps.unmeasured:
        for rank, share in busy.items():
            idle = (1 - share) * steps.mean - steps["data"][rank].mean()  # Idling for batches is not the syncs' fault.
            lost_shares[rank] = float(np.clip(idle / max(steps.compute[rank].mean(), 1e-12), 0, 0.95))
    lost, speedup = gpus.cost_of_lost_compute(run, lost_shares)
    return Finding(
        cause="host-sync",
        ranks=ranks,
        lost_seconds=lost,
        evidence=f"{worst.describe(run)} After each wait, the GPU idles until the CPU queues more work.",
        fix=worst.fix,
        figures={"syncs_per_step": worst.total, "lines": dict(list(worst.by_line.items())[:20])},
        predicted_speedup=speedup,
    )
