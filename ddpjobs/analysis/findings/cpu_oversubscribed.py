"""cpu-oversubscribed: more busy threads than cores."""

import math

import numpy as np

from ddpjobs.analysis.model.cpu_usage import cores_of_rank, usage
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.util import units

MIN_QUEUED = 0.25
"""The share of the time for which a rank is ready, and has no core."""
GREEDY = 1.4
"""A rank with so many busy threads for each of its cores is a culprit."""


def cpu_oversubscribed(run: RunData) -> Finding | None:
    steps = run.steps
    used = {rank: own for rank, own in usage(run).items() if math.isfinite(own.queued) and rank < steps.ranks}
    if not used:
        raise NotCheckable(
            "the processes are not on record"
            if not len(run.latest("processes"))
            else "the processes were not sampled twice during the steps; try --sample-every 200ms"
        )
    if not (starved := [rank for rank, own in used.items() if own.queued >= MIN_QUEUED]):
        return None
    worst = max(starved, key=lambda rank: used[rank].queued)
    near = [rank for ranks in run.hosts.values() if set(ranks) & set(starved) for rank in ranks if rank in used]
    threads = {rank: int(run.usual("threads", rank) or run.per_rank("threads")[rank]) for rank in near}
    helpers = {rank: used[rank].children + used[rank].children_queued for rank in near}
    cores = {rank: cores_of_rank(run, rank) or 1.0 for rank in near}
    greedy = [rank for rank in near if threads[rank] + helpers[rank] >= GREEDY * cores[rank]]

    queued = min(used[worst].queued, 0.95)
    evidence = f"Rank {worst} is ready to run and has no core for {units.share(queued)} of the time."
    rank = max(greedy or [worst], key=lambda rank: (threads[rank] + helpers[rank]) / cores[rank])
    has = f"{cores[rank]:.3g} core{'s' * (cores[rank] != 1)}"
    evidence += f" Rank {rank} computes with {threads[rank]} thread{'s' * (threads[rank] > 1)}"
    evidence += f", and its child processes want {helpers[rank]:.1f} cores more" * (helpers[rank] >= 0.2)
    evidence += f"; its share of {run.per_rank('host')[rank]} is {has}."
    needed = math.ceil(threads[rank] + helpers[rank] - 0.1)
    if not greedy:
        evidence += " That should do, so other processes take the rest."
        fix = "ask for cores of its own with --cpus-per-task, or for the whole node: exclusive = true under [sbatch]"
    elif threads[rank] > max(cores[rank], 1):
        fits = max(1, int(cores[rank] - helpers[rank]))
        fix = f"torch.set_num_threads({fits}), and no larger OMP_NUM_THREADS; or --cpus-per-task {needed}"
    else:
        fix = f"--cpus-per-task {needed}, or fewer {'workers' if helpers[rank] >= 0.2 else 'ranks on a node'}"
    # Part of a rank's time in the queue is time in which it would have waited for another anyway.
    lost = float(np.mean([used[rank].queued for rank in starved]).clip(0, 0.95)) * steps.mean
    return Finding(
        cause="cpu-oversubscribed",
        ranks=sorted(greedy or starved),
        lost_seconds=steps.run_total(lost),
        evidence=evidence,
        fix=fix,
        figures={"queued_share": queued, "threads": threads[rank], "child_cores": helpers[rank], "cores": cores[rank]},
        predicted_speedup=steps.speedup(lost),
    )
