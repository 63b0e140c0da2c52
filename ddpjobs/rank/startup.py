"""Builds a rank's `RankContext` and the services that use it, and ends them. Importing this loads torch."""

import gc
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from ddpjobs.cluster.env import EXPORTED, RANK_MARK, RUN_DIR
from ddpjobs.observe.heartbeat import Heartbeat
from ddpjobs.observe.recorder import Recorder
from ddpjobs.observe.torch.patches import Patches
from ddpjobs.rank.context import RankContext, RankInfo
from ddpjobs.rank.own_checkpoints.driver import OwnCheckpoints
from ddpjobs.rank.pace_meter import MeanStep, PaceMeter
from ddpjobs.rank.profiling.setup import Instrumentation
from ddpjobs.rank.runtime.binding import Placement
from ddpjobs.rank.runtime.control_plane import ControlPlane
from ddpjobs.rank.runtime.rendezvous import DefaultGroup, set_up_rendezvous
from ddpjobs.rank.runtime.script_gpus import follow_script
from ddpjobs.rank.runtime.tcp_store import JobStore
from ddpjobs.rank.script.child_processes import share_with_children
from ddpjobs.rank.writer_thread import WriterThread
from ddpjobs.stopping.controller import StopController
from ddpjobs.stopping.deadline import Deadline, JobClock
from ddpjobs.stopping.vote import StopReason
from ddpjobs.store.control_files import Progress, cancel_requested, latest_progress, write_mark, write_progress
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.snapshot import read_snapshot, stamp_of
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import process_age

_MAX_STARTUP_SECONDS = 20.0
_MAX_PROGRESS_GAP_SECONDS = 2.0
"""Between two writes of the progress file. A write costs as much as watching twenty steps."""
_FLUSH_TIMEOUT_SECONDS = 10.0
"""How long a rank whose script has failed waits for the checkpoint that is being written."""
_EXIT_SECONDS = 1.0
_UNUSED_TAG = 2**31 - 1


class LoopDriver(Protocol):
    """What counts a script's steps and stops it in time, as `Job`'s engine does."""

    stop_controller: StopController

    @property
    def step(self) -> int: ...
    @property
    def will_save(self) -> bool: ...
    def progress(self) -> Progress: ...
    def script_returned(self) -> bool: ...


_Driver = TypeVar("_Driver", bound=LoopDriver)


class RankServices:
    """What runs beside the script: the rendezvous, the recorder, the instrumentation, and a `LoopDriver` if any."""

    def __init__(
        self,
        group: ControlPlane,
        placement: Placement,
        folder: RunFolder,
        manifest: Manifest,
        attempt: int,
        heartbeat: Heartbeat,
        seconds_left: float,
        monitor_pid: int = 0,
        periodic: Sequence[Callable[[], None]] = (),
        import_seconds: float = 0.0,
    ) -> None:
        """Every rank calls it. The recorder's thread calls each of `periodic` about twice a second.

        `import_seconds` is the part of a start-up that a restarted rank was spared.
        """
        deadline = Deadline(JobClock(), seconds_left)
        if monitor_pid:
            arguments_and_code: object = manifest.args, read_snapshot(folder, manifest).taken
        else:
            arguments_and_code = sys.argv, stamp_of(sys.argv[0])
        if torch.get_num_threads() != placement.threads:
            torch.set_num_threads(placement.threads)
        info = RankInfo(group.rank, group.size, placement.local_rank, placement.device, str(folder.path))
        self._store, variables = set_up_rendezvous(group, placement, manifest.id, attempt, manifest.settings.interface)
        store = JobStore(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), group.size, os.getpid())
        share_with_children(heartbeat, store, has_monitor=bool(monitor_pid))
        variables |= {RUN_DIR: str(folder.path), RANK_MARK: json.dumps(vars(info))}
        os.environ.update(variables)
        os.environ[EXPORTED] = ",".join([*variables, *placement.exported])
        self._default_group = DefaultGroup()
        patches = Patches()
        patches.start_default_group(self._default_group.init_for_script)
        patches.before_a_graph_is_captured(self._default_group.note_graph)

        self.context = RankContext(
            info=info,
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
            recorder=Recorder(folder.journal(attempt, group.rank, os.getpid())),
            deadline=deadline,
            startup_seconds=min(process_age() + import_seconds, _MAX_STARTUP_SECONDS),
            job_store=store,
            writer_thread=WriterThread(),
        )
        self.instrumentation = Instrumentation(self.context)
        self.driver: LoopDriver | None = None
        self._take_loop_back: Callable[[], None] | None = None
        self.own_checkpoints: OwnCheckpoints | None = None
        self._is_ending = False
        self._progress: Progress | None = None
        self._pace_meter = PaceMeter()
        self._began = self._progress_written_at = time.monotonic()
        callbacks = [deadline.clock.tick, self.instrumentation.check_sampler]
        if monitor_pid and manifest.settings.hang_seconds < math.inf:
            callbacks.append(heartbeat.check_main_thread)
        if group.rank == 0:
            callbacks += [self._write_progress, self._poll_cancel]
            self._mean_step = MeanStep(latest_progress(folder))
            self.context.recorder.readers.append(self._mean_step.read)
        self.context.recorder.start(self.instrumentation.sources, [*callbacks, *periodic])

    def start_driver(self, make: Callable[[RankContext, Instrumentation], _Driver]) -> _Driver:
        """Starts torch.distributed, and hands the counting of steps over to the driver that `make` builds."""
        if take_back := self._take_loop_back:
            self._take_loop_back = None
            take_back()
        self.instrumentation.timeline.note("stop_inferring")
        placement = follow_script(self.context.group, self.context.placement)
        self.context.info.device = placement.device
        os.environ[RANK_MARK] = json.dumps(vars(self.context.info))
        device = torch.device(placement.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._default_group.start(placement.backend)
        self.driver = driver = make(self.context, self.instrumentation)
        return driver

    def watch_own_checkpoints(self, manifest: Manifest) -> OwnCheckpoints:
        """For a launched script. Its saves are always recorded, but a `LoopDriver` takes over the stopping."""
        own = OwnCheckpoints(self.context, self.instrumentation, manifest, lambda: self.driver is not None)
        self.own_checkpoints = own
        return own

    def lend_loop(self, driver: LoopDriver, take_back: Callable[[], None]) -> None:
        """For the driver of an unchanged script. `take_back` is called if the script starts a `Job` after all."""
        self.driver, self._take_loop_back = driver, take_back

    def has_no_job(self) -> bool:
        return self.driver is None or self._take_loop_back is not None

    def script_returned(self) -> bool:
        """Raises if the script never reached its checkpoint. Returns True if SIGTERM cannot have been what ended it."""
        outlived_signals = self.own_checkpoints is not None and self.own_checkpoints.script_returned()
        return self.driver.script_returned() if self.driver else outlived_signals

    def leave_job(self, *, hard: bool) -> None:
        """Ends a rank whose script succeeded. Under torchrun the rank would just exit.

        Here it waits for the others, since MPI's launchers take an early exit for a crash, and since rank 0 hosts
        their store. So it drops its connections by hand, which is all that they would notice.
        """
        context = self.context
        self._is_ending = True
        self.instrumentation.end_timeline()
        with context.heartbeat.saving():
            context.writer_thread.join(context.deadline.left() - _EXIT_SECONDS)
        context.recorder.catch_up()  # The rank may wait long for the others, and be killed meanwhile.
        write_mark(context.folder, context.attempt, context.group.rank, "finished")
        if not hard:
            _destroy_gloo_groups()
        context.group.finalize(on_long_wait=_drop_connections, before_finalize=self.instrumentation.measure_clock)
        self.close()
        if hard:
            context.group.notify_launcher()
        else:
            self._default_group.abort_if_ours()

    def close(self) -> None:
        self._is_ending = True
        self.context.writer_thread.join(_FLUSH_TIMEOUT_SECONDS)
        self.instrumentation.close()
        self.context.recorder.close()

    def _write_progress(self) -> None:
        """For `status` and the live view. `will_save` decides how the job is stopped, so a change of it is urgent."""
        progress = self.driver.progress() if self.driver else self.instrumentation.inferred_progress()
        if progress is None:
            return
        if self.own_checkpoints and self.own_checkpoints.is_saving:
            progress.will_save = True
        logged, deadline = self.instrumentation.timeline.steps.latest.copy(), self.context.deadline
        progress.metrics = {name: v if math.isfinite(v) else None for name, v in logged.items()} | progress.metrics
        progress.pace = self._pace_meter.read(progress.step, deadline.clock(), time.time(), deadline.left())
        progress.mean_step_seconds = self._mean_step.seconds
        written, now = self._progress, time.monotonic()
        if progress == written:
            return
        is_urgent = self._is_ending or not written or progress.will_save != written.will_save
        if is_urgent or now - self._progress_written_at > min((now - self._began) / 20, _MAX_PROGRESS_GAP_SECONDS):
            write_progress(self.context.folder, progress)
            self._progress, self._progress_written_at = progress, now

    def _poll_cancel(self) -> None:
        if self.driver and cancel_requested(self.context.folder):
            self.driver.stop_controller.requests.add(StopReason.CANCEL, "the run was cancelled")


def _destroy_gloo_groups() -> None:
    """NCCL's groups are left to the exit, as under torchrun.

    Destroying one blocks while a CUDA graph that captured it is alive, and while a peer or a collective is unfinished.
    """
    with suppress_and_log(Exception):
        groups = dist.distributed_c10d._world.pg_names if torch.cuda.is_initialized() else ()
        if dist.is_initialized() and all(dist.get_backend(group) == "gloo" for group in groups):
            dist.destroy_process_group()


def _live_groups() -> list[Any]:
    """Destroyed ones too, which torch no longer lists. The collector tracks only what refers to them."""
    found: dict[int, Any] = {}
    gc.unfreeze()
    referrers = gc.get_objects()
    while referrers:
        referents = gc.get_referents(*referrers)
        found |= {id(thing): thing for thing in referents if type(thing) is dist.ProcessGroup}
        referrers = [thing for thing in referents if type(thing) in (tuple, dict) and not gc.is_tracked(thing)]
    return list(found.values())


def _drop_connections() -> None:
    """A rank that still needs this one then fails, and does not hang.

    Destroying a group leaves its sockets open while anything refers to it. But gloo closes them all when a wait
    times out, so this waits a moment for a message that no one sends.
    """
    for group in (group for group in _live_groups() if group.size() > 1):
        with suppress_and_log(RuntimeError):  # It is the timeout, or NCCL's refusal of a tensor on the CPU.
            peer = (group.rank() + 1) % group.size()
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
