"""host-sync, shared-gpu and gpu-throttled: the causes that cost a rank some of its GPU's time."""

import math

import numpy as np

from ddpjobs.analysis.findings.fixes import how_to
from ddpjobs.analysis.model import gpus
from ddpjobs.analysis.model.energy import gpu_meters
from ddpjobs.analysis.model.host_syncs import host_syncs
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

MIN_CUT = 0.1
"""Of the clock."""
MIN_CUT_BY_POWER = 0.2
"""A GPU at full load reaches its power limit by design, and gives up some of its boost clock."""


def gpu_throttled(run: RunData) -> Finding | None:
    if not len(samples := gpus.with_clocks(run.once(gpus.gpu_samples))):
        raise gpus.no_gpu_data(run, gpus.NO_CLOCKS)
    throttled = {}
    for (uuid,), own in samples.groups("uuid") if _may_be_throttled(samples) else ():
        gpu = gpus.Throttling(own, float(np.fmax(own["max_sm_clock"], own["sm_clock"]).max()))
        is_used = own.first("rank") >= 0 or run.is_imported
        if is_used and (gpu.cut >= MIN_CUT_BY_POWER or gpu.cut_by_faults >= MIN_CUT):
            throttled[uuid] = gpu
    if not throttled:
        return None

    pinned, worst = run.per_rank("gpu_uuid"), max(throttled.values(), key=lambda gpu: gpu.cut)
    shares = {rank: throttled[uuid].cut for rank, uuid in enumerate(pinned) if uuid in throttled}
    lost, speedup = _cost_of_lost_compute(run, shares)
    evidence, fix = worst.describe(), units.sentence(worst.request)
    if len(throttled) > 1:
        evidence += f" Throttling also slowed {counted(len(throttled) - 1, 'other GPU')}."
    if worst.is_power_limit and len(throttled) >= len(set(samples.distinct("uuid")) & set(pinned or throttled)):
        speedup = None  # Every GPU is at its limit, so another node would be no faster.
    elif hosts := ",".join(dict.fromkeys(gpu.host for gpu in throttled.values() if gpu.host)):
        fix = f'Add exclude = "{hosts}" under [sbatch] in the template, and {worst.request}'
    return Finding(
        ranks=sorted(shares),
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={"gpus": list(throttled), "max_sm_clock": worst.full_clock} | worst.figures,
        predicted_speedup=speedup,
    )


def _may_be_throttled(samples: Rows) -> bool:
    """A mean cut needs a sample with that cut. This is much quicker than judging a thousand GPUs."""
    clocks = samples.passing("throttle", lambda bits: bits & gpus.ANY_REASON > 0)["sm_clock"]
    full = np.fmax.reduce(samples["max_sm_clock"], initial=samples["sm_clock"].max())
    return bool(clocks.min(initial=np.inf) < (1 - MIN_CUT / 2) * max(full, 1))


def host_sync(run: RunData) -> Finding | None:
    """The CPU keeps waiting for the GPU. The thresholds are in model/, because `compare` uses them too."""
    if not (by_rank := host_syncs(run)):
        used_gpu = run.is_on_gpus or run.is_imported
        raise gpus.no_gpu_data(run, "syncs were not counted" if used_gpu else "the model was not on a GPU")
    if not (ranks := sorted(rank for rank, syncs in by_rank.items() if syncs.are_many(run))):
        return None
    worst = max((by_rank[rank] for rank in ranks), key=lambda syncs: syncs.total)
    busy = {rank: share for rank in ranks if math.isfinite(share := gpus.utilization(run, rank))}
    if busy and min(busy.values()) > gpus.MAX_UTILIZATION and not worst.are_close(run):
        return None
    lost_shares = {}
    if (steps := run.steady) and not steps.unmeasured:
        for rank, share in busy.items():
            idle = (1 - share) * steps.mean - steps["data"][rank].mean()  # Idling for batches is not the syncs' fault.
            lost_shares[rank] = float(np.clip(idle / max(steps.compute[rank].mean(), 1e-12), 0, 0.95))
    lost, speedup = _cost_of_lost_compute(run, lost_shares)
    return Finding(
        ranks=ranks,
        lost_seconds=lost,
        evidence=f"{worst.describe(run)} After each wait, the GPU idles until the CPU queues more work.",
        fix=worst.fix,
        figures={"syncs_per_step": worst.total, "lines": dict(list(worst.by_line.items())[:20])},
        predicted_speedup=speedup,
    )


def shared_gpu(run: RunData) -> Finding | None:
    """Several ranks or jobs use one GPU, or an allocated GPU is unused."""
    if run.is_imported or not (len(run.once(gpus.gpu_samples)) or any(run.per_rank("gpu"))):
        raise gpus.no_gpu_data(run, gpus.NO_PROCESSES)
    used = gpus.gpu_users(run)
    shared, idle = [users for users in used if users.total > 1], _idle_gpus(run, used)
    if not (shared or idle):
        return None

    shares = {rank: 1 - 1 / users.total for users in shared for rank in users.ranks}
    lost, speedup = _cost_of_lost_compute(run, shares)
    if not shared and (steps := run.steady):
        lost = steps.run_total(steps.mean * len(idle) / (len(idle) + len(used)))
    wasted = sum(meter.joules for meter in run.once(gpu_meters) if meter.uuid in idle) or None
    evidence = [f"{units.sentence(units.listed(map(str, shared), 4))}."] if shared else []
    if idle:
        names, verb = units.listed(map(gpus.short_name, idle), 3), "was" if len(idle) == 1 else "were"
        evidence.append(f"{names} {verb} allocated but unused{f', and drew {units.joules(wasted)}' if wasted else ''}.")
    if foreign := sum(users.other_processes for users in used):
        fix = "Reserve GPUs with --gpus-per-node. If you already do, report the other processes to the administrators"
    elif shared and idle:
        fix = units.sentence(how_to(run, "device"))
    elif shared:
        ranks_per_node = max(map(len, run.hosts.values()), default=run.ranks)
        fix = f"Give each rank its own GPU: use --gpus-per-node {ranks_per_node}, without --share-gpus"
    else:
        gpus_per_node = math.ceil((len(used) + len(idle)) / max(1, len(run.hosts)))
        fix = f"Start one rank per GPU with --ntasks-per-node {gpus_per_node}, or ask for fewer GPUs"
    return Finding(
        ranks=sorted(shares),
        lost_seconds=lost,
        lost_joules=wasted,
        evidence=" ".join(evidence),
        fix=fix,
        figures={"shared": {users.gpu: users.ranks for users in shared}, "other_processes": foreign, "idle": idle},
        predicted_speedup=speedup,
    )


def _idle_gpus(run: RunData, used: list[gpus.GpuUsers]) -> list[str]:
    """The GPUs with no process. If NVML could not be read, the GPUs from Slurm to which no rank was pinned."""
    if len(samples := run.once(gpus.gpu_samples)):
        busy = {users.gpu for users in used} | set(gpus.gpu_samples(run, "gpu_processes").distinct("uuid"))
        if not (
            unused := [
                uuid for uuid in samples.passing("mig", lambda mig: mig != 1).distinct("uuid") if uuid not in busy
            ]
        ):
            return []
        pinned = run.per_rank("gpu_uuid")
        samples = samples.passing("uuid", lambda uuids: np.isin(uuids, unused))
        last_ranks = dict(zip(samples["uuid"], samples["rank"], strict=True))
        # Outside Slurm, a GPU is no longer sampled once its rank's script has chosen another.
        busy |= {
            uuid for uuid, rank in last_ranks.items() if 0 <= rank < len(pinned) and pinned[rank] not in ("", uuid)
        }
        return [uuid for uuid in unused if uuid not in busy]
    pinned, visible = run.per_rank("gpu"), run.per_rank("visible_gpus")
    return [
        f"GPU {device} of {host}"
        for host, ranks in (run.hosts.items() if run.settings.get("gpus_per_node") else ())
        for device in filter(None, visible[ranks[0]].split(","))
        if device not in {pinned[rank] for rank in ranks}
    ]


def _cost_of_lost_compute(run: RunData, shares: dict[int, float]) -> tuple[float | None, float | None]:
    """The lost seconds and the speed-up from a fix, if each of these ranks loses this share of its compute time."""
    with suppress_and_log(NotCheckable):
        steps = run.steps
        saved = np.zeros_like(steps.compute)
        for rank, share in shares.items():
            saved[rank] = steps.compute[rank] * share
        if shares:
            return steps.run_total(gain := float(steps.gain(saved).mean())), run.speedup(gain)
    return None, None
