"""gpu-throttled, shared-gpu and host-sync: what company does to a run's GPU, or to its waits for it."""

import math

import numpy as np

from ddpjobs.analysis.compare.interference.pair import PACK, PairedRun, RunPair, StepCost
from ddpjobs.analysis.model.processes import GPU_DRIVER
from ddpjobs.analysis.model.gpus import no_gpu, samples_of, short_name
from ddpjobs.analysis.findings.gpu_throttled import POWER_CAP, REASONS, reasons_in
from ddpjobs.analysis.findings.host_sync import MIN_IDLING, are_many, fix_at, syncs_a_step
from ddpjobs.analysis.findings.shared_gpu import users_of_gpus
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import units
from ddpjobs.util.text import counted

MIN_LEFT_FOR_SYNCS = 0.5
"""Of the slow-down. Syncs are there alone too, so they are blamed only where no more direct cause has most of it."""
BUSIER = 0.05
"""A GPU whose utilisation rose by this has more to do. Dearer syncs would leave it idler."""
SAME_SYNCS = 0.2


def _gpu_of(side: PairedRun, rank: int) -> Rows:
    """Its samples."""
    return side.run.once(samples_of).where(uuid=side.run.per_rank("gpu_uuid")[rank])


def gpu_throttled(pair: RunPair) -> StepCost | None:
    return pair.worst(_throttling)


def _throttling(pair: RunPair, rank: int) -> StepCost | None:
    old, new = (_gpu_of(side, rank).measured("throttle").measured("sm_clock") for side in (pair.baseline, pair.slower))
    if not (len(old) and len(new)):
        raise no_gpu(pair.slower.run, "the GPUs' clocks and the reasons for them are not on record")
    is_cut, usual = new["throttle"] & sum(REASONS) > 0, float(old["sm_clock"].mean())
    # Two models' clocks compare only as shares of their highest.
    scale = float(np.nan_to_num(np.fmax.reduce(old["max_sm_clock"] / new["max_sm_clock"][0]), nan=1.0))
    cut = float(((1 - new["sm_clock"] * scale / max(usual, 1)).clip(0) * is_cut).mean())
    if not cut:
        return None
    reasons, clock, host = reasons_in(new), float(new["sm_clock"].mean()), new["host"][0]
    evidence = f"{short_name(new['uuid'][0])} runs at {clock:,.0f} MHz, against {usual:,.0f}."
    evidence += f" It is held back by {units.listed(reasons)} in {units.share(float(is_cut.mean()))} of its samples."
    for name, unit in (("temperature", "degrees C"), ("power_limit", "W at most")):
        if (now := np.fmax.reduce(new[name])) != (then := np.fmax.reduce(old[name])) and math.isfinite(now + then):
            evidence += f" It is at {now:.0f} {unit}, against {then:.0f}."
    ask = "about its power limit" if reasons == [REASONS[POWER_CAP]] else "to check its cooling and power supply"
    return StepCost(
        seconds=cut * pair.slower.phase("compute", "other", rank=rank),
        ranks=[rank],
        evidence=evidence,
        fix=f"fewer runs at a time on {host or 'the node'}, with --slots under --pack; and ask the site {ask}",
        figures={"sm_clock": clock, "baseline_sm_clock": usual, "cut": cut, "reasons": reasons},
    )


def _others(side: PairedRun) -> dict[int, tuple[str, int]]:
    """For each rank, its GPU and how many other processes are on it."""
    run = side.run
    if not len(gpus := run.once(samples_of)):
        raise no_gpu(run, "the GPUs' processes are not on record")
    users, strangers = users_of_gpus(run, gpus, samples_of(run, "gpu_processes"))
    return {rank: (gpu, len(ranks) - 1 + strangers.get(gpu, 0)) for gpu, ranks in users.items() for rank in ranks}


def shared_gpu(pair: RunPair, left: float) -> StepCost | None:
    after, before = _others(pair.slower), _others(pair.baseline)
    had = {rank: before.get(rank, ("", 0))[1] for rank in after}
    if not (ranks := sorted(rank for rank, (_, others) in after.items() if others > had[rank])):
        if pair.slower.run.is_on_gpus and not len(pair.slower.run.latest("gpu_processes")):
            raise NotCheckable("NVML lists no process on the GPU, not even the run's own")
        return None
    gpu, others = after[rank := max(ranks, key=lambda rank: after[rank][1])]
    return StepCost(
        seconds=left,
        ranks=ranks,
        evidence=f"{units.sentence(pair.who(rank))} shares {short_name(gpu)} with {others} other"
        f" process{'es' * (others > 1)}, against {had[rank] or 'none'}.",
        fix=f"{PACK} gives each run a GPU of its own; under Slurm, ask for it with --gpus-per-node",
        figures={"gpu": gpu, "other_processes": others, "baseline_other_processes": had[rank]},
    )


def host_sync(pair: RunPair, left: float) -> StepCost | None:
    before, after = syncs_a_step(pair.baseline.run), syncs_a_step(pair.slower.run)
    if not after:
        raise no_gpu(pair.slower.run, "no syncs were counted")
    counts = {rank: sum(lines.values()) for rank, lines in after.items()}
    records = pair.baseline.run, pair.slower.run
    ranks = sorted(rank for rank, count in counts.items() if any(are_many(count, run) for run in records))
    if not ranks or left < MIN_LEFT_FOR_SYNCS * pair.lost:
        return None
    count = counts[rank := max(ranks, key=counts.__getitem__)]
    had = sum(before[rank].values()) if rank in before else None
    old, new = (_utilisation(side, rank) for side in (pair.baseline, pair.slower))
    if new > min(old + BUSIER, 1 - MIN_IDLING):
        return None
    is_as_many = had is None or abs(had / count - 1) <= SAME_SYNCS
    if pair.differs_in and is_as_many and math.isnan(old + new):
        raise NotCheckable("without the GPU's utilisation, dearer syncs look like more work")

    line = next(iter(after[rank]))
    evidence = f"The host waits for the GPU {units.figure(count)} times a step, most often at {line}"
    if is_as_many:
        evidence += f"{', as in the faster run' * (had is not None)}. Now each sync costs"
        evidence += f" {units.seconds(left / count)} more, and no more direct cause accounts for that."
    else:
        evidence += f", against {counted(round(had or 0), 'time')}."
    if new < old - BUSIER:
        evidence += f" The GPU's utilisation fell from {old:.0%} to {new:.0%}."
    return StepCost(
        seconds=left,
        ranks=ranks,
        evidence=evidence + _in_the_driver(pair, rank),
        fix=fix_at(line),
        figures={
            "syncs_per_step": count,
            "baseline_syncs_per_step": had,
            "added_seconds_per_sync": left / count,
            "utilization": None if math.isnan(new) else new,
            "baseline_utilization": None if math.isnan(old) else old,
        },
    )


def _utilisation(side: PairedRun, rank: int) -> float:
    samples = _gpu_of(side, rank).measured("utilization")
    return float(samples["utilization"].mean()) / 100 if len(samples) else math.nan


def _in_the_driver(pair: RunPair, rank: int) -> str:
    try:
        main = pair.slower.main(rank)
    except NotCheckable:
        return ""
    if not (seen := main.held & main.seen_in(GPU_DRIVER)).any():
        return ""
    return (
        f" In {units.share(float(seen.mean()))} of its samples it is in state D inside the GPU driver, in"
        f" {main.commonest(seen)}. Some of its locks are shared by all GPUs of a node."
    )
