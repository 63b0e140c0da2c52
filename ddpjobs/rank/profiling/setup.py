"""Starts everything that watches a rank. Only the start, the end and the network probe involve other ranks."""

import functools
import gc
import math
import os
import subprocess
import time

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.cluster.env import RECORD_PIPE
from ddpjobs.observe import spans
from ddpjobs.observe.nccl_transport import NcclTransports
from ddpjobs.observe.record_pipe import RecordReceiver
from ddpjobs.observe.recorder import Source
from ddpjobs.observe.stack_sampler import StackSampler, follow_children
from ddpjobs.observe.steps.events import OTHER, PHASE_NAMES
from ddpjobs.observe.steps.step_rows import StepRows
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.system.memory_watch import MemoryWatch
from ddpjobs.observe.system.sampler import Sampler, Task
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.callbacks import TorchCallbacks
from ddpjobs.observe.torch.loggers import ScriptLoggers
from ddpjobs.observe.torch.patches import Patches
from ddpjobs.observe.torch.slowdowns import DebugSwitches, GcPauses, Recompilations
from ddpjobs.observe.torch.timers import Timers
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.profiling import clock_sync
from ddpjobs.rank.profiling.draws import WORKER_DRAWS, watch_draws
from ddpjobs.rank.profiling.gpu_assignment import GpuAssignment, gpus_to_sample, identify_gpus
from ddpjobs.rank.profiling.gpu_in_use import GpuInUse
from ddpjobs.rank.profiling.live_checks import LiveChecks
from ddpjobs.rank.profiling.network_probe import probe
from ddpjobs.rank.runtime.binding import Placement
from ddpjobs.rank.script.child_processes import in_spawned_children
from ddpjobs.rank.script.import_hooks import after_import
from ddpjobs.store.control_files import Progress, steps_before
from ddpjobs.store.live_warnings import LiveWarnings
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.schema import CLOCKS, LINES, NETWORK, RANKS, SYMPTOMS, Row, Table
from ddpjobs.training.data.loader import count_samples
from ddpjobs.util.durations import parse_period
from ddpjobs.util.growth import WARM_UP_STEPS
from ddpjobs.util.log import suppress_and_log

_NOT_SAMPLED = "Training continues, but CPU, memory and GPU usage will not be recorded."
_SAMPLER_DELAY_SECONDS = 1.0
"""In a restart. The sampler's imports would take a core from the ranks."""


class Instrumentation:
    """With `watch = false`, only hang detection remains, and the steps and spans that a script marks itself."""

    def __init__(self, context: RankContext) -> None:
        self._context, self._recorder, self._is_on = context, context.recorder, context.settings.watch
        group, recorder = context.group, context.recorder
        logs = context.folder.attempt_logs(context.attempt)
        features.start_reporting(recorder.event, logs, rank=group.rank, watch=self._is_on)
        self._sampler: Sampler | None = None
        self._has_probed = False
        first_step, self._is_restart = group.broadcast(lambda: _earlier_training(context))
        self._first_step = first_step
        self.timeline = Timeline(StepRows(recorder.add, first_step, has_phases=self._is_on), watching=self._is_on)
        self.callbacks = TorchCallbacks(self.timeline, count_samples)
        self.loggers = ScriptLoggers(self.timeline)
        self._lines, self._receiver = StackSampler(recorder.add, self._phase), RecordReceiver(self._deliver)
        os.environ[RECORD_PIPE] = self._receiver.address
        spans.record_here(recorder.add)
        warn = functools.partial(LiveWarnings(context.folder, context.attempt, group.rank).warn, "memory-growth")
        self._memory = MemoryWatch(warn, context.deadline.left)
        self._gpu = GpuInUse(context.placement, self._record_placement, self._has_stepped)
        self.sources: list[Source] = [self._receiver, self.timeline, self._gpu]
        """What the recorder must collect rows from."""

        timers = Timers(self.callbacks)
        if self._is_on or (context.monitor_pid and context.settings.hang_seconds < math.inf):
            timers.watch_progress(context.heartbeat)
        self._record_placement(context.placement, self._start_sampling() if self._is_on else "")
        if self._is_on:
            self._watch_the_script(timers)
            self.measure_clock()

    def count_steps_from(self, step: int) -> None:
        """For a script that resumes from a checkpoint of that step. Call it before the script starts."""
        self._first_step = self.timeline.steps.next_step = step

    def measure_clock(self) -> None:
        """Every rank calls it. A single rank gets its rows too, since the last one tells when the script ended."""
        if not self._is_on:
            return
        group, offset, error = self._context.group, 0.0, 0.0
        if group.size > 1:
            offset, error = clock_sync.offset_from(group.sample_clocks(clock_sync.ROUNDS))
        self._recorder.add(CLOCKS, (time.time(), offset, error if group.rank else 0.0))

    def close(self) -> None:
        self.end_timeline()
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.stop()

    def end_timeline(self) -> None:
        if self.timeline.thread:
            self.callbacks.finish()
            self.timeline.thread = None

    def _watch_the_script(self, timers: Timers) -> None:
        context, recorder, group = self._context, self._recorder, self._context.group
        patches = Patches()
        patches.after_ddp_is_made(self._probe, features.NETWORK_PROBE)
        timers.watch_steps()
        timers.watch_saves()
        for need in features.LOGGED_METRICS.needs:
            after_import(need.partition(":")[0], functools.partial(self.loggers.patch, need))
        follow_children()
        self._watch_for_mistakes()
        self.sources.append(self._lines)
        if context.placement.device != "cpu" and group.size > 1:
            folder, where = context.folder, (context.attempt, group.rank)
            transports = NcclTransports(
                folder.nccl_log(*where), folder.rank_log(*where), context.placement.host, recorder.add
            )
            patches.before_a_group_is_made(transports.enable_log)
            self.sources.append(transports)

    def _watch_for_mistakes(self) -> None:
        context, add, steps = self._context, self._recorder.add, self.timeline.steps
        add(SYMPTOMS, ("watched", time.time(), math.nan, -1, -1, "", ""))
        watch_draws()
        in_spawned_children(functools.partial(after_import, "torch", watch_draws))
        pauses = GcPauses(add)
        gc.callbacks.append(pauses.callback)
        self.sources += [steps.repeats, pauses, Recompilations(add), DebugSwitches(add, lambda: steps.finished_steps)]
        checks = LiveChecks(context.folder, context.attempt, context.group.rank, context.group.size, steps.repeats)
        self._recorder.readers.append(checks.read)

    def _start_sampling(self) -> str:
        """Returns the UUID of the rank's GPU."""
        context, placement, rank = self._context, self._context.placement, self._context.group.rank
        boards, own = identify_gpus(placement, lambda message: self._recorder.warn_once("nvml", message))
        self._gpu.given_uuid = own
        pids, container = (context.pid, context.monitor_pid), _namespaces()
        assignments = context.group.all_gather(
            GpuAssignment(rank, placement.host, *pids, boards, own, self._gpu.note_address, container)
        )
        neighbours = [other for other in assignments if other.host == placement.host]
        in_sight = [other for other in neighbours if other.container == container]
        pins = [(other.rank, other.own, other.note if other in in_sight else "") for other in neighbours]
        task = Task(
            receiver=self._receiver.address,
            period=parse_period(context.settings.sample_every),
            host=placement.host,
            ranks=[(other.rank, other.pid, other.monitor) for other in in_sight],
            gpus=gpus_to_sample(neighbours, rank),
            granted=sorted({uuid for other in neighbours for uuid, _ in other.gpus}),
            whole_node=not placement.local_rank,
            is_apart=in_sight[0].rank == rank,
            pins=[] if placement.local_rank else pins,
            is_allocated="SLURM_JOB_ID" in os.environ,
        )
        delay = _SAMPLER_DELAY_SECONDS if self._is_restart else 0.0
        try:
            self._sampler = Sampler(task, delay) if task.whole_node or task.is_apart or task.gpus else None
        except (OSError, subprocess.SubprocessError) as error:
            self._recorder.warn_once("sampler", f"cannot start the sampler ({error}). {_NOT_SAMPLED}")
        return own

    def check_sampler(self) -> None:
        if (sampler := self._sampler) and sampler.has_died and self._sampler:
            self._recorder.warn_once("sampler", f"the sampler process died. {_NOT_SAMPLED}")

    def _record_placement(self, placement: Placement, gpu_uuid: str) -> None:
        """A later row replaces the earlier one."""
        gpus = (placement.pin.gpu, ",".join(placement.pin.visible)) if placement.pin else ("", "")
        where = placement.host, self._context.pid, placement.local_rank, *gpus, placement.device
        self._recorder.add(RANKS, (*where, placement.threads, len(os.sched_getaffinity(0)), gpu_uuid))

    def _has_stepped(self) -> bool:
        return self.timeline.steps.next_step != self._first_step

    def _phase(self) -> str:
        phase = self.timeline.phase
        return PHASE_NAMES[phase] if self._has_stepped() or phase != OTHER else "startup"

    def _deliver(self, table: Table, row: Row) -> None:
        if table is LINES:
            self._lines.take(row)
        elif table is SYMPTOMS and row[0] == WORKER_DRAWS:
            self.timeline.steps.repeats.take_draws(row[3], row[5], row[4])
        else:
            self._recorder.add(table, row)
            if self.timeline.steps.next_step > self._first_step + WARM_UP_STEPS:
                self._memory.take(table, row)

    def _probe(self, model: DistributedDataParallel) -> None:
        """All ranks create the first DDP model together, when their process group and device are ready."""
        group, context = getattr(model, "process_group", None), self._context
        if self._has_probed or os.getpid() != context.pid or not (group and group.size() == context.group.size > 1):
            return
        self._has_probed = True
        for row in probe(group, torch.device(model.device), with_bandwidth=not self._is_restart):
            self._recorder.add(NETWORK, row)

    def inferred_progress(self) -> Progress | None:
        steps = self.timeline.steps
        if steps.next_step == self._first_step:
            return None
        return Progress(
            attempt=self._context.attempt, step=steps.next_step, epoch=None if steps.epoch < 0 else steps.epoch
        )


def _earlier_training(context: RankContext) -> tuple[int, bool]:
    """The step that the earlier attempts reached, and whether this one goes on with their training on their nodes."""
    step = steps_before(context.folder, context.attempt)
    return step, step > 0 and read_manifest(context.folder).attempts[context.attempt].is_restart


def _namespaces() -> str:
    """Rootless Apptainer gives each rank a user namespace of its own, and --containall a PID namespace too."""
    with suppress_and_log(OSError):
        return os.readlink("/proc/self/ns/user") + os.readlink("/proc/self/ns/pid")
    return ""
