"""Evidence from the process samples: CPU use, waits for a core, and where in the kernel a process waits."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Mask, Rows
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import units

_LOCAL_STORAGE = re.compile(
    r"_*(folio_(wait|lock)|wait_on_(page|buffer)|lock_(page|buffer)|(bit_wait_)?io(_schedule|$)|submit_bio|bio_await"
    r"|blk(dev)?_|get_request|rq_qos_wait|wbt_wait|iomap_dio|(do_)?blockdev_direct|balance_dirty_pages|wb_wait"
    r"|filemap_|generic_file_|jbd2_|wait_transaction_locked|do_get_write_access|ext4_|xfs_|xlog_|btrfs_|zio_|txg_"
    r"|cv_wait_common)"
)
REMOTE_STORAGE = re.compile(
    r"_*(rpc_wait|nfs4?_|ptlrpc_|cl_sync_io|osc_|ldlm_|ll_|obd_get_mod_rpc|cxiWait|ceph_|cifs_|p9_client"
    r"|request_wait_answer|fuse_)"
)
"""NFS, Lustre, GPFS, Ceph, SMB, 9P and FUSE. Their traffic need not show as block I/O, nor their waits as state D."""
STORAGE = re.compile(f"{_LOCAL_STORAGE.pattern}|{REMOTE_STORAGE.pattern}")
GPU_DRIVER = re.compile(r"_*(os_(acquire|wait|cond)|nv(idia|kms|\d|_)|uvm_|rm_|amdgpu_|kfd_)")
NO_STORAGE = re.compile(
    r"_*(kernel_clone|do_fork|wait_for_vfork|(call_)?rwsem_|mutex_|down($|_)|(vm_)?mmap_|lock_mm|synchronize_|refrigerator)"
)
"""Starting a process, locks, and a frozen job."""
MAX_USE_BESIDE_OTHERS = 0.6
"""A job that waits for cores while it uses less than this share of its own does not compete with itself."""
NO_CORE_WAITS = "this kernel does not report waits for a CPU core"


class Processes:
    """The samples of a group of processes, such as one rank's DataLoader workers."""

    def __init__(self, rows: Rows) -> None:
        pids = rows["pid"]
        if (pids[1:] < pids[:-1]).any():
            rows = rows.take(order := np.argsort(pids, kind="stable"))
            pids = pids[order]
        self.rows, self._gaps = rows, np.diff(rows["time"])
        self._follows: Mask = pids[1:] == pids[:-1]
        self.seconds = float(self._gaps[self._follows].sum())
        """The time between samples, summed over the processes."""

    def __len__(self) -> int:
        return len(self.rows)

    def rate(self, counter: str) -> float:
        """The counter's growth per second, in the mean process. NaN if it was not measured."""
        values = self.rows[counter]
        known = self._follows & (values[1:] >= 0) & (values[:-1] >= 0)
        seconds = float(self._gaps[known].sum())
        return float(np.diff(values)[known].sum()) / seconds if seconds else math.nan

    @property
    def at_once(self) -> float:
        """The mean number of processes."""
        return self.seconds / float(np.ptp(self.rows["time"]))

    @property
    def asleep(self) -> float:
        """The share of the time in which a main thread neither had a core nor wanted one."""
        running = self.rate("running_seconds")
        busy = (self.rate("cpu_seconds") if math.isnan(running) else running) + self.rate("queued_seconds")
        return float(np.clip(1 - busy, 0, 1))

    @property
    def missed_sleep(self) -> float:
        """The share of the time asleep that the samples do not show, if it is more than chance would hide.

        A wait of under a millisecond, as for a fast disk, ends while the sampler has the core, and shows as state R.
        """
        missed = self.asleep - float(np.mean(self.rows["state"] != "R"))
        return missed if missed > 3 * math.sqrt(0.25 / len(self)) else 0.0

    @property
    def in_state_d(self) -> Mask:
        return np.asarray(self.rows["state"] == "D")

    def seen_in(self, *functions: re.Pattern[str]) -> Mask:
        names = self.rows["waits_in"].tolist()
        fitting = {name for name in set(names) if any(pattern.match(name) for pattern in functions)}
        return np.array([name in fitting for name in names], bool)

    def commonest(self, samples: Mask) -> str:
        """The kernel function that most of these samples waited in. Empty if the kernel did not report any."""
        names = Counter(filter(None, self.rows["waits_in"][samples].tolist()))
        return names.most_common(1)[0][0] if names else ""


class CpuUsage(NamedTuple):
    """In cores: seconds of CPU time, or of waiting for a core, per second."""

    own: float
    queued: float
    children: float
    children_queued: float


def samples_by_rank(run: RunData, *, widen: bool = False) -> Iterator[tuple[int, Rows]]:
    """Each rank's process samples in the steady steps. If there are under two, `widen` adds those around them."""
    start, end = run.steps.windows[run.attempt]
    for (rank,), rows in run.latest("processes").groups("rank"):
        first, last = start, end
        if widen:
            times = rows["time"][rows["role"] == "rank"]
            if np.count_nonzero((times >= start) & (times <= end)) < 2:
                first, last = times[times < start].max(initial=-np.inf), times[times > end].min(initial=np.inf)
        yield rank, rows.between("time", first, last)


def too_few_samples(run: RunData) -> NotCheckable:
    if not len(run.latest("processes")):
        return NotCheckable("processes were not sampled")
    return NotCheckable("too few process samples; rerun with --sample-every 200ms")


def cpu_usage(run: RunData) -> dict[int, CpuUsage]:
    """For each rank that was sampled at least twice during the steady steps."""
    found = {}
    for rank, rows in samples_by_rank(run):
        main, children = (
            Processes(rows.where(role="rank")),
            Processes(rows.passing("role", lambda role: role != "rank")),
        )
        if main.seconds and 0 <= rank < run.ranks:
            count = children.seconds / main.seconds
            cpu, queued = (children.rate(name) * count if count else 0.0 for name in ("cpu_seconds", "queued_seconds"))
            found[rank] = CpuUsage(main.rate("cpu_seconds"), main.rate("queued_seconds"), cpu, queued)
    return found


def slowed_by_others(run: RunData) -> dict[int, CpuUsage]:
    """The ranks on nodes where the job has enough cores, so that any wait for one is due to other processes."""
    usage = {rank: own for rank, own in run.once(cpu_usage).items() if math.isfinite(own.queued)}
    found: dict[int, CpuUsage] = {}
    for ranks in run.hosts.values() or [list(usage)]:
        near = {rank: usage[rank] for rank in ranks if rank in usage}
        cores = {rank: cores_of_rank(run, rank) or 1.0 for rank in near}
        used, wanted = sum(own.own + own.children for own in near.values()), sum(map(sum, near.values()))
        has_room = wanted <= sum(cores.values()) or used < MAX_USE_BESIDE_OTHERS * sum(cores.values())
        if has_room and all(threads_of_rank(run, rank) <= max(cores[rank], 1) for rank in near):
            found |= near
    return found


def describe_core_wait(subject: str, share: float) -> str:
    return f"{units.sentence(subject)} waited for a free CPU core {units.share(share)} of the time"


def threads_of_rank(run: RunData, rank: int) -> int:
    return int(run.usual("threads", rank) or run.per_rank("threads")[rank])


def cores_of_rank(run: RunData, rank: int) -> float | None:
    """The rank's share of its node's cores. Several ranks may have the same affinity mask."""
    cores, threads = run.per_rank("cores")[rank], run.per_rank("threads")[rank]
    if cores < 1:
        return None
    if granted := run.settings.get("cpus_per_task"):
        return float(min(granted, cores))
    ranks_on_node = next((len(ranks) for ranks in run.hosts.values() if rank in ranks), 1)
    return float(max(cores / ranks_on_node, threads if threads == cores > 1 else 0))
