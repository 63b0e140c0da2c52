"""Builds a rank: first its `RankContext`, then the parts that use it. Importing this module loads torch and MPI."""

import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

from ddpjobs.cluster.env import EXPORTED, RANK_MARK, RUN_DIR
from ddpjobs.observe.heartbeat import Heartbeat
from ddpjobs.observe.recorder import Recorder
from ddpjobs.observe.torch.patches import Patches
from ddpjobs.rank.context import RankContext, RankInfo
from ddpjobs.rank.profiling.progress import ProgressReporter
from ddpjobs.rank.profiling.setup import Instrumentation
from ddpjobs.rank.runtime.binding import Placement
from ddpjobs.rank.runtime.mpi import MpiGroup
from ddpjobs.rank.runtime.rendezvous import DefaultGroup, set_up_rendezvous
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.rank.script.child_processes import share_with_children
from ddpjobs.stopping.controller import StopController
from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.vote import StopReason
from ddpjobs.store.control_files import Progress, cancel_requested
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.snapshot import read_snapshot, stamp_of
from ddpjobs.util.process import process_age

_MAX_STARTUP_SECONDS = 20.0


class LoopDriver(Protocol):
    """What counts a script's steps and stops it in time, as `Job`'s engine does."""

    stop_controller: StopController

    def progress(self) -> Progress: ...
    def script_returned(self) -> bool: ...


_Driver = TypeVar("_Driver", bound=LoopDriver)


def start_rank(
    group: MpiGroup,
    placement: Placement,
    folder: RunFolder,
    manifest: Manifest,
    attempt: int,
    heartbeat: Heartbeat,
    deadline: Deadline,
    *,
    monitor_pid: int = 0,
    periodic: Sequence[Callable[[], None]] = (),
) -> "RankServices":
    """Every rank calls it. The recorder's thread calls each of `periodic` about twice a second."""
    if monitor_pid:
        arguments_and_code: object = manifest.args, read_snapshot(folder, manifest).taken
    else:
        arguments_and_code = sys.argv, stamp_of(sys.argv[0])
    context = RankContext(
        info=RankInfo(group.rank, group.size, placement.local_rank, placement.device, str(folder.path)),
        group=group,
        placement=placement,
        folder=folder,
        attempt=attempt,
        settings=manifest.settings,
        request=repr([arguments_and_code, manifest.settings.env]),
        is_packed=manifest.pack is not None and bool(monitor_pid),
        pid=os.getpid(),
        monitor_pid=monitor_pid,
        heartbeat=heartbeat,
        deadline=deadline,
        startup_seconds=min(process_age(), _MAX_STARTUP_SECONDS),
    )
    if torch.get_num_threads() != placement.threads:
        torch.set_num_threads(placement.threads)
    return RankServices(context, manifest.id, periodic)


class RankServices:
    """What runs beside the script: the rendezvous, the recorder, the instrumentation, and a `LoopDriver` if any."""

    def __init__(self, context: RankContext, run_id: str, periodic: Sequence[Callable[[], None]]) -> None:
        self.context = context
        self._driver: LoopDriver | None = None
        self._store, variables = set_up_rendezvous(context.group, context.placement, run_id, context.attempt)
        store = JobStore(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), context.group.size, context.pid)
        share_with_children(context.heartbeat, store, has_monitor=bool(context.monitor_pid))
        variables |= {RUN_DIR: str(context.folder.path), RANK_MARK: json.dumps(vars(context.info))}
        os.environ.update(variables)
        os.environ[EXPORTED] = ",".join([*variables, *context.placement.exported])
        self._default_group = DefaultGroup()
        Patches().start_default_group(self._default_group.init_for_script)

        self._recorder = Recorder(context.folder.journal(context.attempt, context.group.rank, context.pid))
        self.instrumentation = Instrumentation(context, self._recorder)
        self._reporter = ProgressReporter(context.folder, self._progress)
        callbacks = [context.deadline.clock.tick, self.instrumentation.check_sampler]
        if context.monitor_pid and context.settings.hang_seconds < math.inf:
            callbacks.append(context.heartbeat.check_main_thread)
        if context.group.rank == 0:
            callbacks += [self._reporter.report, self._poll_cancel]
        self._recorder.start(self.instrumentation.sources, [*callbacks, *periodic])

    def start_driver(self, make: Callable[[RankContext, Recorder, Instrumentation], _Driver]) -> _Driver:
        """Starts torch.distributed, and hands the counting of steps over to the driver that `make` builds."""
        self.instrumentation.timeline.steps.use_marked_steps()
        device = torch.device(self.context.info.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._default_group.start(self.context.placement.backend)
        self._driver = driver = make(self.context, self._recorder, self.instrumentation)
        return driver

    def script_returned(self) -> bool:
        """Raises if the script never reached its checkpoint. Returns True if SIGTERM cannot have been what ended it."""
        return self._driver is not None and self._driver.script_returned()

    def flush(self) -> None:
        """Writes the script's last records. The rank may then wait long for the others, and be killed meanwhile."""
        self._reporter.finish()
        self.instrumentation.end_timeline()
        self._recorder.catch_up()

    def close(self) -> None:
        self._reporter.finish()
        self.instrumentation.close()
        self._recorder.close()

    def _progress(self) -> Progress | None:
        return self._driver.progress() if self._driver else self.instrumentation.inferred_progress()

    def _poll_cancel(self) -> None:
        if self._driver and cancel_requested(self.context.folder):
            self._driver.stop_controller.requests.add(StopReason.CANCEL, "the run was cancelled")
