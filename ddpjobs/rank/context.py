"""What a process has once it is a rank: its world, its place, its run, its recorder and its watch."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ddpjobs.cluster.env import EXPORTED, RANK_MARK, RUN_DIR
from ddpjobs.observe.heartbeat import Heartbeat
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.rank.script.child_processes import share_with_children
from ddpjobs.stopping.deadline import Deadline, JobClock
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.snapshot import read_snapshot, stamp_of
from ddpjobs.util.log import log
from ddpjobs.util.process import process_age

if TYPE_CHECKING:
    from ddpjobs.rank.runtime.binding import Placement
    from ddpjobs.rank.runtime.mpi import MpiGroup

_SLOWEST_STARTUP_SECONDS = 20.0


@dataclass(frozen=True)
class RankInfo:
    """What a rank's child processes may know of it."""

    rank: int
    world_size: int
    local_rank: int
    device: str
    dir: str

    @classmethod
    def of_parent(cls) -> "RankInfo | None":
        return cls(**json.loads(os.environ[RANK_MARK])) if RANK_MARK in os.environ else None


class RankContext:
    current: ClassVar["RankContext | None"] = None

    def __init__(
        self,
        world: "MpiGroup",
        placement: "Placement",
        folder: RunFolder,
        manifest: Manifest,
        attempt: int,
        *,
        heartbeat: Heartbeat,
        seconds_left: float,
        monitor: int = 0,
    ) -> None:
        """`monitor` is the process id of the rank's, if it has one."""
        self.clock = JobClock()
        self.deadline = Deadline(self.clock, seconds_left)
        # These import numpy and torch, which must not come before the placement.
        import torch

        from ddpjobs.observe.recorder import Recorder
        from ddpjobs.observe.torch.patches import Patches
        from ddpjobs.rank.profiling.setup import Instrumentation
        from ddpjobs.rank.runtime.default_group import DefaultGroup
        from ddpjobs.rank.runtime.rendezvous import meet

        self.world, self.placement, self.folder, self.attempt = world, placement, folder, attempt
        self.settings, self.heartbeat, self.pid = manifest.settings, heartbeat, os.getpid()
        asked = (manifest.args, read_snapshot(folder, manifest).taken) if monitor else (sys.argv, stamp_of(sys.argv[0]))
        self.request = repr([asked, manifest.settings.env])
        """It is another if the user has given the script other arguments, variables or code."""
        self.is_packed = manifest.pack is not None and bool(monitor)
        self.at_the_end: Callable[[], bool] = lambda: False
        """Called when the script has ended well. It returns whether a stop signal could not have been the cause."""
        self.info = RankInfo(world.rank, world.size, placement.local_rank, placement.device, str(folder.path))
        if torch.get_num_threads() != placement.threads:
            torch.set_num_threads(placement.threads)

        self._store, variables = meet(world, placement, manifest.id, attempt)
        store = JobStore(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), world.size, self.pid)
        share_with_children(heartbeat, store, has_monitor=bool(monitor))
        self.default_group = DefaultGroup()
        Patches().start_default_group(self.default_group.init_for_script)
        variables[RUN_DIR] = str(folder.path)
        variables[RANK_MARK] = json.dumps(vars(self.info))
        os.environ.update(variables)
        os.environ[EXPORTED] = ",".join([*variables, *placement.exported])

        self.recorder: Recorder = Recorder(folder.journal(attempt, world.rank, self.pid))
        self.watch: Instrumentation = Instrumentation(self, monitor)
        self.startup_seconds = min(process_age(), _SLOWEST_STARTUP_SECONDS)
        RankContext.current = self

    def say(self, message: str) -> None:
        """For what every rank knows. Rank 0 prints it."""
        if not self.world.rank:
            log.warning(message)
