"""shared-gpu: several ranks or jobs on one GPU, or a granted GPU left idle."""

from collections import Counter, defaultdict

from ddpjobs.analysis.model.gpus import no_gpu, price, samples_of, short_name
from ddpjobs.analysis.model.energy import gpu_meters
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units
from ddpjobs.util.text import counted

PRESENT = 0.5
"""A process shares a GPU if it is there in this share of the samples."""


def shared_gpu(run: RunData) -> Finding | None:
    gpus, seen = samples_of(run), samples_of(run, "gpu_processes")
    if run.is_imported or not (len(gpus) or any(run.per_rank("gpu"))):
        raise no_gpu(run, "the GPUs' processes are not on record")
    users, strangers = users_of_gpus(run, gpus, seen)
    crowded = {gpu: ranks for gpu, ranks in users.items() if len(ranks) + strangers.get(gpu, 0) > 1}
    whole = dict.fromkeys(gpus["uuid"][gpus["mig"] != 1].tolist())
    unused = whole.keys() - users.keys() - set(seen["uuid"].tolist())
    idle = [uuid for uuid in whole if uuid in unused]
    idle = idle if len(gpus) else _never_pinned(run)
    if not (crowded or idle):
        return None

    told, shares = [], dict[int, float]()
    for gpu, ranks in crowded.items():
        shares |= dict.fromkeys(ranks, 1 - 1 / (len(ranks) + strangers.get(gpu, 0)))
        others = f" with {counted(strangers[gpu], 'other program')}" if strangers.get(gpu) else ""
        told.append(f"{units.ranks(ranks)} share{'s' * (len(ranks) == 1)} {short_name(gpu)}{others}")
    lost, speedup = price(run, shares)
    wasted = sum(meter.joules for meter in run.once(gpu_meters) if meter.uuid in idle) or None
    if idle:
        used = f", and used {units.joules(wasted)}" if wasted else ""
        names = units.listed(map(short_name, idle), 3)
        told.append(f"{names} {'was' if len(idle) == 1 else 'were'} granted and left idle{used}")
    if not crowded and (steps := run.steady):
        lost, speedup = steps.run_total(steps.mean * len(idle) / (len(idle) + len(users))), None
    each = -(-(len(users) + len(idle)) // max(1, len(run.hosts)))
    if any(strangers.get(gpu) for gpu in crowded):
        fix = "ask Slurm for GPUs of its own with --gpus-per-node; if it has them, show the site the other processes"
    elif crowded and idle:
        fix = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the model is made'
    elif crowded:
        fix = f"--gpus-per-node {max(map(len, run.hosts.values()), default=run.ranks)}, without --share-gpus"
    else:
        fix = f"--ntasks-per-node {each}; or ask for no more GPUs than ranks"
    return Finding(
        cause="shared-gpu",
        ranks=sorted(shares),
        lost_seconds=lost,
        lost_joules=wasted,
        evidence=f"{units.sentence(units.listed(told, 4))}.",
        fix=fix,
        figures={"shared": crowded, "other_processes": sum(strangers.values()), "idle": idle},
        predicted_speedup=speedup,
    )


def _never_pinned(run: RunData) -> list[str]:
    """For where NVML could not be read: of the GPUs that Slurm granted, those to which no rank was pinned."""
    pins, seen = run.per_rank("gpu"), run.per_rank("visible_gpus")
    return [
        f"GPU {entry} of {host}"
        for host, ranks in (run.hosts.items() if run.settings.get("gpus_per_node") else ())
        for entry in filter(None, seen[ranks[0]].split(","))
        if entry not in {pins[rank] for rank in ranks}
    ]


def users_of_gpus(run: RunData, gpus: Rows, seen: Rows) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The ranks on each GPU, by where NVML saw them and else by their pins, and the other jobs' processes there."""
    samples = Counter(gpus["uuid"].tolist())
    sliced = set(gpus.where(mig=1)["uuid"].tolist())
    homes, foreign = defaultdict(list), defaultdict[str, int](int)
    for (uuid, rank, _), own in seen.groups("uuid", "rank", "pid"):
        if len(own) >= PRESENT * samples[uuid]:
            homes[rank].append(uuid)
            foreign[uuid] += rank < 0
    users = defaultdict(list)
    for rank, (uuid, entry, host) in enumerate(zip(*map(run.per_rank, ("gpu_uuid", "gpu", "host")), strict=True)):
        if uuid in sliced:
            users[uuid if uuid not in users and not _same_slice(run, rank) else entry].append(rank)
        elif homes[rank] and uuid not in homes[rank]:
            users[homes[rank][0]].append(rank)
        elif uuid or entry:
            users[uuid or f"GPU {entry} of {host}"].append(rank)
    # In a container NVML gives the host's process ids, so the job's own look foreign.
    unseen = {gpu: sum(gpu not in homes[rank] for rank in ranks) for gpu, ranks in users.items()}
    is_hidden = run.is_on_gpus and not (seen["rank"] >= 0).any()
    strangers = {gpu: foreign[gpu] - unseen[gpu] * is_hidden for gpu in users if gpu not in sliced}
    return dict(users), {gpu: count for gpu, count in strangers.items() if count > 0}


def _same_slice(run: RunData, rank: int) -> bool:
    entries = run.per_rank("gpu")
    return entries.count(entries[rank]) > 1
