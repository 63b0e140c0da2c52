"""Wires together all that watches a rank. Only its start and its end speak to other ranks, and the probe."""

import math
import os
import subprocess
import time
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.cluster.env import RECORD_PIPE
from ddpjobs.observe import spans
from ddpjobs.observe.nccl_transport import NcclTransports
from ddpjobs.observe.record_pipe import RecordReceiver
from ddpjobs.observe.stack_sampler import StackSampler, follow_children
from ddpjobs.observe.steps.events import OTHER, PHASE_NAMES
from ddpjobs.observe.steps.step_rows import StepRows
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.system.sampler import Sampler, Task
from ddpjobs.observe.torch.callbacks import TorchCallbacks
from ddpjobs.observe.torch.patches import Patches
from ddpjobs.rank.profiling import clock_sync
from ddpjobs.rank.profiling.gpu_assignment import GpuAssignment, gpus_to_sample, identify_gpus
from ddpjobs.rank.profiling.network_probe import probe
from ddpjobs.rank.profiling.progress import ProgressReporter
from ddpjobs.store.control_files import Progress, steps_before
from ddpjobs.store.schema import CLOCKS, LINES, NETWORK, RANKS, Row, Table
from ddpjobs.training.data.loader import count_samples
from ddpjobs.util.durations import parse_period

if TYPE_CHECKING:
    from ddpjobs.rank.context import RankContext


class Instrumentation:
    """With `watch = false`, it keeps the steps and spans that a script marks itself, and the watch for hangs."""

    def __init__(self, context: "RankContext", monitor: int) -> None:
        self._context, self._recorder, self._is_on = context, context.recorder, context.settings.watch
        recorder, world = context.recorder, context.world
        self._sampler: Sampler | None = None
        self._has_probed = False
        self._first_step = first_step = world.broadcast(lambda: steps_before(context.folder, context.attempt))
        self.timeline = Timeline(StepRows(recorder.add, first_step, has_phases=self._is_on), watching=self._is_on)
        self._callbacks = TorchCallbacks(self.timeline, count_samples, recorder.warn_once)
        self._lines, self._receiver = StackSampler(recorder.add, self._phase), RecordReceiver(self._deliver)
        os.environ[RECORD_PIPE] = self._receiver.address
        spans.record_here(recorder.add)
        recorder.sources += [self._receiver, self.timeline]
        self.reporter = ProgressReporter(context.folder, self._inferred_progress)
        if world.rank == 0:
            recorder.after_flush.append(self.reporter.report)

        patches = Patches()
        if self._is_on or (monitor and context.settings.hang_seconds < math.inf):
            patches.watch_progress(context.heartbeat, self._callbacks)
        self._record_place(self._start_sampling(monitor) if self._is_on else "")
        if self._is_on:
            self._watch_the_script(patches)
            self.measure_clock()

    def note_compression(self, model: DistributedDataParallel, wire: torch.dtype) -> None:
        self._callbacks.count_gradient_bytes(model, wire.itemsize)

    def measure_clock(self) -> None:
        """Every rank calls it."""
        if self._is_on and (world := self._context.world).size > 1:
            offset, error = clock_sync.offset_from(world.sample_clocks(clock_sync.ROUNDS))
            self._recorder.add(CLOCKS, (time.time(), offset, error if world.rank else 0.0))

    def script_has_ended(self) -> None:
        """Puts all on record. The rank may wait long for the others, and be killed meanwhile."""
        self._end_timeline()
        self._recorder.catch_up()

    def close(self) -> None:
        self._end_timeline()
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.stop()
        self._recorder.close()

    def _end_timeline(self) -> None:
        self.reporter.has_ended = True
        if self.timeline.thread:
            self._callbacks.finish()
            self.timeline.thread = None

    def _watch_the_script(self, patches: Patches) -> None:
        context, recorder, world = self._context, self._recorder, self._context.world
        patches.after_ddp_is_made(self._probe)
        patches.watch_steps(self._callbacks)
        patches.watch_saves(self._callbacks)
        world.waiting = self.timeline.waiting
        follow_children()
        recorder.sources.append(self._lines)
        if context.placement.device != "cpu" and world.size > 1:
            folder, where = context.folder, (context.attempt, world.rank)
            log = NcclTransports(folder.nccl_log(*where), folder.rank_log(*where), context.placement.host, recorder.add)
            patches.before_a_group_is_made(log.ask_for_it)
            recorder.sources.append(log)
        recorder.after_flush.append(self._check_sampler)

    def _start_sampling(self, monitor: int) -> str:
        """Returns the UUID of the rank's GPU."""
        context, place, rank = self._context, self._context.placement, self._context.world.rank
        boards, own = identify_gpus(place, lambda message: self._recorder.warn_once("nvml", message))
        posts = context.world.all_gather(GpuAssignment(rank, place.host, context.pid, monitor, boards, own))
        neighbours = [post for post in posts if post.host == place.host]
        task = Task(
            receiver=self._receiver.address,
            period=parse_period(context.settings.sample_every),
            host=place.host,
            ranks=[(post.rank, post.pid, post.monitor) for post in neighbours],
            gpus=gpus_to_sample(neighbours, rank),
            granted=sorted({uuid for post in neighbours for uuid, _ in post.boards}),
            whole_node=not place.local_rank,
        )
        try:
            self._sampler = Sampler(task) if task.whole_node or task.gpus else None
        except (OSError, subprocess.SubprocessError) as error:
            self._recorder.warn_once("sampler", f"processes and GPUs are not sampled ({error}). The job goes on.")
        return own

    def _check_sampler(self) -> None:
        if (sampler := self._sampler) and sampler.has_died and self._sampler:
            self._recorder.warn_once(
                "sampler", "the sampler has ended, so processes and GPUs go unsampled. The job goes on."
            )

    def _record_place(self, gpu_uuid: str) -> None:
        place = self._context.placement
        gpus = (place.pin.gpu, ",".join(place.pin.visible)) if place.pin else ("", "")
        where = place.host, self._context.pid, place.local_rank, *gpus, place.device
        self._recorder.add(RANKS, (*where, place.threads, len(os.sched_getaffinity(0)), gpu_uuid))

    def _phase(self) -> str:
        phase, has_stepped = self.timeline.phase, self.timeline.steps.next_step != self._first_step
        return PHASE_NAMES[phase] if has_stepped or phase != OTHER else "startup"

    def _deliver(self, table: Table, row: Row) -> None:
        if table is LINES:
            self._lines.take(row)
        else:
            self._recorder.add(table, row)

    def _probe(self, model: DistributedDataParallel) -> None:
        """The first DDP model over all ranks is a place to which they all come, with their group and device ready."""
        group, context = getattr(model, "process_group", None), self._context
        if self._has_probed or os.getpid() != context.pid or not (group and group.size() == context.world.size > 1):
            return
        self._has_probed = True
        try:
            for row in probe(group, torch.device(model.device)):
                self._recorder.add(NETWORK, row)
        except (RuntimeError, ValueError, AttributeError) as error:
            self._recorder.warn_once("probe", f"the network could not be probed ({error}).")

    def _inferred_progress(self) -> Progress | None:
        steps = self.timeline.steps
        if steps.next_step == self._first_step:
            return None
        return Progress(
            attempt=self._context.attempt, step=steps.next_step, epoch=None if steps.epoch < 0 else steps.epoch
        )
