"""The samples of some processes: how fast their counters grew, and where in the kernel they were seen to wait."""

import math
import re
from collections import Counter

import numpy as np

from ddpjobs.analysis.model.table import Mask, Rows

LOCAL_STORAGE = re.compile(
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
GPU_DRIVER = re.compile(r"_*(os_(acquire|wait|cond)|nv(idia|kms|\d|_)|uvm_|rm_|amdgpu_|kfd_)")
NO_STORAGE = re.compile(
    r"_*(kernel_clone|do_fork|wait_for_vfork|(call_)?rwsem_|mutex_|down($|_)|(vm_)?mmap_|lock_mm|synchronize_|refrigerator)"
)
"""Starting a process, locks, and a frozen job."""


class Processes:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows = rows.take(np.argsort(rows["pid"], kind="stable"))
        self._follows: Mask = np.diff(rows["pid"]) == 0
        self.seconds = float(np.diff(rows["time"])[self._follows].sum())
        """Between the samples, summed over the processes."""

    def __len__(self) -> int:
        return len(self.rows)

    def rate(self, counter: str) -> float:
        """What it gains in a second, in the mean process. NaN if it was not measured."""
        values = self.rows[counter]
        known = self._follows & (values[1:] >= 0) & (values[:-1] >= 0)
        seconds = float(np.diff(self.rows["time"])[known].sum())
        return float(np.diff(values)[known].sum()) / seconds if seconds else math.nan

    @property
    def at_once(self) -> float:
        """How many there were."""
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
    def held(self) -> Mask:
        """The samples in state D."""
        held: Mask = self.rows["state"] == "D"
        return held

    def seen_in(self, *functions: re.Pattern[str]) -> Mask:
        names = self.rows["waits_in"].tolist()
        fitting = {name for name in set(names) if any(pattern.match(name) for pattern in functions)}
        return np.array([name in fitting for name in names], bool)

    def commonest(self, samples: Mask) -> str:
        """The function in which most of these waited. Empty if the kernel did not tell."""
        names = Counter(filter(None, self.rows["waits_in"][samples].tolist()))
        return names.most_common(1)[0][0] if names else ""
