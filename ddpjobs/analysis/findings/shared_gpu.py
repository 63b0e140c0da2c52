"""shared-gpu: several ranks or jobs use one GPU, or an allocated GPU is unused."""

import math

from ddpjobs.analysis.model import gpus
from ddpjobs.analysis.model.energy import gpu_meters
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units


def shared_gpu(run: RunData) -> Finding | None:
    if run.is_imported or not (len(run.once(gpus.gpu_samples)) or any(run.per_rank("gpu"))):
        raise gpus.no_gpu_data(run, gpus.NO_PROCESSES)
    used = gpus.gpu_users(run)
    shared, idle = [users for users in used if users.total > 1], _idle_gpus(run, used)
    if not (shared or idle):
        return None

    shares = {rank: 1 - 1 / users.total for users in shared for rank in users.ranks}
    lost, speedup = gpus.cost_of_lost_compute(run, shares)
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
        fix = 'Before creating the model, call torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
    elif shared:
        ranks_per_node = max(map(len, run.hosts.values()), default=run.ranks)
        fix = f"Give each rank its own GPU: use --gpus-per-node {ranks_per_node}, without --share-gpus"
    else:
        gpus_per_node = math.ceil((len(used) + len(idle)) / max(1, len(run.hosts)))
        fix = f"Start one rank per GPU with --ntasks-per-node {gpus_per_node}, or ask for fewer GPUs"
    return Finding(
        cause="shared-gpu",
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
        busy = {users.gpu for users in used} | set(gpus.gpu_samples(run, "gpu_processes")["uuid"].tolist())
        return [uuid for uuid in dict.fromkeys(samples["uuid"][samples["mig"] != 1].tolist()) if uuid not in busy]
    pinned, visible = run.per_rank("gpu"), run.per_rank("visible_gpus")
    return [
        f"GPU {device} of {host}"
        for host, ranks in (run.hosts.items() if run.settings.get("gpus_per_node") else ())
        for device in filter(None, visible[ranks[0]].split(","))
        if device not in {pinned[rank] for rank in ranks}
    ]
