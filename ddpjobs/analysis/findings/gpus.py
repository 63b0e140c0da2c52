"""host-sync, shared-gpu and gpu-throttled: what keeps a GPU from its work."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from ddpjobs.analysis import phrases
from ddpjobs.analysis.answers import Finding
from ddpjobs.analysis.energy import meters
from ddpjobs.analysis.record import Record, Undecided
from ddpjobs.analysis.rows import Floats, Rows
from ddpjobs.analysis.steps import Steps
from ddpjobs.config.words import counted

FEW_SYNCS, MANY_SYNCS = 3, 10
"""In a forward and backward pass. A few come with any loop: the copies of a batch, and the loss for the log."""
CLOSE_SECONDS = 0.002
"""Even a few matter where they come this close together."""
LEAST_IDLING = 0.03
"""A GPU that was seen to idle less does not suffer from its syncs, unless they come close together."""
PRESENT = 0.5
"""A process shares a GPU if it is there in this share of the samples."""
LEAST_CUT, LEAST_CUT_BY_POWER = 0.1, 0.2
"""Of the clock. A GPU at full load meets its power limit by design, and gives up some of its boost."""

_POWER_CAP = 0x4
_REASONS = {_POWER_CAP: "its power limit", 0x8: "a hardware slowdown", 0x60: "heat", 0x80: "the power brake"}


def _samples(record: Record, table: str = "gpus") -> Rows:
    """Those of the training, if it has any."""
    rows = record.latest(table)
    during = record.in_training(rows, "time")
    return during if len(record.in_training(record.latest("gpus"), "time")) else rows


def _no_gpu(record: Record, otherwise: str) -> Undecided:
    has_gpus = record.is_on_gpus or len(record.latest("gpus")) or any(record.place("gpu"))
    return Undecided(otherwise if has_gpus else "no GPU is on record" if record.is_imported else "no GPU")


def _price(record: Record, shares: dict[int, float]) -> tuple[float | None, float | None]:
    """The lost seconds and the speed-up, if these ranks lose these shares of their time for computing."""
    with suppress(Undecided):
        steps: Steps = record.steps
        saved: Floats = np.zeros_like(steps.compute)
        for rank, share in shares.items():
            saved[rank] = steps.compute[rank] * share
        if shares:
            return steps.over_the_run(gain := float(steps.gain(saved).mean())), steps.speedup(gain)
    return None, None


def syncs_a_step(record: Record) -> dict[int, dict[str, float]]:
    """For each rank that counted them, by line, the most first."""
    rows = record.latest("host_syncs")
    rows = Rows(
        {name: rows[name] for name in ("rank", "attempt", "name")} | {"rate": rows["count"] / rows["steps"].clip(1)}
    )
    return {rank: own.sums("rate", "name") for (rank,), own in rows.groups("rank")}


def are_many(syncs: float, record: Record) -> bool:
    """`syncs` are those of a step."""
    each = syncs / (record.habit("passes") or 1)
    return each >= MANY_SYNCS or (each >= FEW_SYNCS and _are_close(syncs, record))


def _are_close(syncs: float, record: Record) -> bool:
    return bool(record.warm and record.warm.mean / syncs < CLOSE_SECONDS)


def host_sync(record: Record) -> Finding | None:
    if not (by_rank := syncs_a_step(record)):
        raise _no_gpu(
            record, "none were counted" if record.is_on_gpus or record.is_imported else "it did not compute on a GPU"
        )
    if not (ranks := sorted(rank for rank, lines in by_rank.items() if are_many(sum(lines.values()), record))):
        return None
    lines = max((by_rank[rank] for rank in ranks), key=lambda lines: sum(lines.values()))
    gpus = _samples(record).measured("utilization")
    idle = {rank: 1 - float(own["utilization"].mean()) / 100 for rank in ranks if len(own := gpus.where(rank=rank))}
    if idle and max(idle.values()) < LEAST_IDLING and not _are_close(sum(lines.values()), record):
        return None
    if (steps := record.warm) and steps.has_phases:  # The GPU also idles while it waits for batches.
        for rank, share in idle.items():
            unexplained = share * steps.mean - steps.data[rank].mean()
            idle[rank] = float(np.clip(unexplained / max(steps.compute[rank].mean(), 1e-12), 0, 0.95))
    lost, speedup = _price(record, idle)
    where = phrases.listed([f"{phrases.figure(count)} at {line}" for line, count in lines.items()], 4)
    return Finding(
        cause="host-sync",
        ranks=ranks,
        lost_seconds=lost,
        evidence=f"The host waits for the GPU {phrases.figure(sum(lines.values()))} times"
        f" {'a step' if record.warm else 'in the trace'}: {where}. Each time, the GPU runs out of work.",
        fix=f"at {next(iter(lines))}, keep the value on the GPU: no .item(), .cpu() or if on a tensor in the step,"
        " and .to(device, non_blocking=True) from pinned memory",
        figures={"syncs_per_step": sum(lines.values()), "lines": dict(list(lines.items())[:20])},
        predicted_speedup=speedup,
    )


def shared_gpu(record: Record) -> Finding | None:
    gpus, seen = _samples(record), _samples(record, "gpu_processes")
    if record.is_imported or not (len(gpus) or any(record.place("gpu"))):
        raise _no_gpu(record, "the GPUs' processes are not on record")
    users, strangers = _users(record, gpus, seen)
    crowded = {gpu: ranks for gpu, ranks in users.items() if len(ranks) + strangers.get(gpu, 0) > 1}
    idle = [uuid for (uuid,), own in gpus.groups("uuid") if uuid not in users and not len(seen.where(uuid=uuid))]
    if not (crowded or idle):
        return None

    told, shares = [], dict[int, float]()
    for gpu, ranks in crowded.items():
        shares |= dict.fromkeys(ranks, 1 - 1 / (len(ranks) + strangers.get(gpu, 0)))
        others = f" with {counted(strangers[gpu], 'other program')}" if strangers.get(gpu) else ""
        told.append(f"{phrases.ranks(ranks)} share{'s' * (len(ranks) == 1)} {_short(gpu)}{others}")
    lost, speedup = _price(record, shares)
    wasted = sum(meter.joules for meter in record.once(meters) if meter.uuid in idle) or None
    if idle:
        used = f", and used {phrases.joules(wasted)}" if wasted else ""
        told.append(
            f"{phrases.listed(map(_short, idle), 3)} {'was' if len(idle) == 1 else 'were'} granted and left idle{used}"
        )
    if not crowded and (steps := record.warm):
        lost, speedup = steps.over_the_run(steps.mean * len(idle) / (len(idle) + len(users))), None
    each = -(-(len(users) + len(idle)) // max(1, len(record.hosts)))
    if any(strangers.get(gpu) for gpu in crowded):
        fix = "ask Slurm for GPUs of its own with --gpus-per-node; if it has them, show the site the other processes"
    elif crowded and idle:
        fix = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the model is made'
    elif crowded:
        fix = f"--gpus-per-node {max(map(len, record.hosts.values()), default=record.ranks)}, without --share-gpus"
    else:
        fix = f"--ntasks-per-node {each}; or ask for no more GPUs than ranks"
    return Finding(
        cause="shared-gpu",
        ranks=sorted(shares),
        lost_seconds=lost,
        lost_joules=wasted,
        evidence=f"{phrases.sentence(phrases.listed(told, 4))}.",
        fix=fix,
        figures={"shared": crowded, "other_processes": sum(strangers.values()), "idle": idle},
        predicted_speedup=speedup,
    )


def _short(gpu: str) -> str:
    return gpu[:12] if gpu.startswith("GPU-") else gpu


def _users(record: Record, gpus: Rows, seen: Rows) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The ranks on each GPU, by where NVML saw them and else by their pins, and the other jobs' processes there."""
    samples = {uuid: len(own) for (uuid,), own in gpus.groups("uuid")}
    sliced = set(gpus.where(mig=1)["uuid"].tolist())
    homes, foreign = defaultdict(list), defaultdict[str, int](int)
    for (uuid, rank, _), own in seen.groups("uuid", "rank", "pid"):
        if len(own) >= PRESENT * samples.get(uuid, 0):
            homes[rank].append(uuid)
            foreign[uuid] += rank < 0
    users = defaultdict(list)
    for rank, (uuid, entry, host) in enumerate(zip(*map(record.place, ("gpu_uuid", "gpu", "host")), strict=True)):
        if uuid in sliced:
            users[uuid if uuid not in users and not _same_slice(record, rank) else entry].append(rank)
        elif homes[rank] and uuid not in homes[rank]:
            users[homes[rank][0]].append(rank)
        elif uuid or entry:
            users[uuid or f"GPU {entry} of {host}"].append(rank)
    # In a container NVML gives the host's process ids, so the job's own look foreign.
    unseen = {gpu: sum(gpu not in homes[rank] for rank in ranks) for gpu, ranks in users.items()}
    is_hidden = record.is_on_gpus and not (seen["rank"] >= 0).any()
    strangers = {gpu: foreign[gpu] - unseen[gpu] * is_hidden for gpu in users if gpu not in sliced}
    return dict(users), {gpu: count for gpu, count in strangers.items() if count > 0}


def _same_slice(record: Record, rank: int) -> bool:
    entries = record.place("gpu")
    return entries.count(entries[rank]) > 1


def gpu_throttled(record: Record) -> Finding | None:
    gpus = _samples(record).measured("throttle").measured("sm_clock")
    if not len(gpus):
        raise _no_gpu(record, "the GPUs' clocks and the reasons for them are not on record")
    cuts: dict[str, tuple[float, float, Rows]] = {}
    for (uuid,), own in gpus.groups("uuid"):
        full = float(np.fmax(own["max_sm_clock"], own["sm_clock"]).max())
        is_cut = own["throttle"] & sum(_REASONS) > 0
        cut = float(((1 - own["sm_clock"] / max(full, 1)) * is_cut).mean())
        by_power = not (own["throttle"] & (sum(_REASONS) - _POWER_CAP)).any()
        if cut >= (LEAST_CUT_BY_POWER if by_power else LEAST_CUT) and (own["rank"][0] >= 0 or record.is_imported):
            cuts[uuid] = cut, full, own.take(is_cut)
    if not cuts:
        return None

    pinned = record.place("gpu_uuid")
    shares = {rank: cuts[uuid][0] for rank, uuid in enumerate(pinned) if uuid in cuts}
    uuid = max(cuts, key=lambda uuid: cuts[uuid][0])
    (cut, full, own), (lost, speedup) = cuts[uuid], _price(record, shares)
    reasons = [reason for bits, reason in _REASONS.items() if (own["throttle"] & bits).any()]
    clock, host = float(own["sm_clock"].mean()), str(own["host"][0])
    evidence = f"{_short(uuid)}{f' on {host}' * bool(host)} runs at {clock:,.0f} of {full:,.0f} MHz in"
    evidence += f" {phrases.share(len(own) / len(gpus.where(uuid=uuid)))} of its samples,"
    evidence += f" held back by {phrases.listed(reasons)}"
    for name, unit in (("power_limit", "W at most"), ("temperature", "degrees C")):
        evidence += f", at {np.nanmax(own[name]):.0f} {unit}" if np.isfinite(own[name]).any() else ""
    evidence += f". So {'is' if len(cuts) == 2 else 'are'} {counted(len(cuts) - 1, 'other')}." if len(cuts) > 1 else "."
    hosts = ",".join(dict.fromkeys(filter(None, (str(rows["host"][0]) for *_, rows in cuts.values()))))
    ask = "about its power limit" if reasons == [_REASONS[_POWER_CAP]] else "to check its cooling and power supply"
    fix = f'exclude = "{hosts}" under [sbatch], and ask the site {ask}' if hosts else f"ask the site {ask}"
    if reasons == [_REASONS[_POWER_CAP]] and len(cuts) >= len(set(gpus["uuid"].tolist()) & set(pinned or cuts)):
        fix, speedup = "all the job's GPUs are at their limit, so ask the site whether it can be raised", None
    return Finding(
        cause="gpu-throttled",
        ranks=sorted(shares),
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={"gpus": list(cuts), "sm_clock": clock, "max_sm_clock": full, "cut": cut, "reasons": reasons},
        predicted_speedup=speedup,
    )
