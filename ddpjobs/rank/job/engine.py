"""Builds and connects the parts behind `Job`: the checkpointer, the fast-forward, the stop controller and the loops."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.observe.metrics import Metrics
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.patches import Patches
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.checkpointer import Checkpointer
from ddpjobs.rank.job.evaluate import Evaluations
from ddpjobs.rank.job.fast_forward import FastForward
from ddpjobs.rank.job.fsdp_support import require_fsdp_support
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.rank.job.loops import Loops
from ddpjobs.rank.profiling.setup import Instrumentation
from ddpjobs.rank.stop_setup import make_stop_controller
from ddpjobs.stopping.vote import StopReason
from ddpjobs.store.control_files import Progress
from ddpjobs.store.schema import TRAINING
from ddpjobs.training.ddp.local_sgd import LocalRounds, LocalSgd
from ddpjobs.training.ddp.models import DdpModels
from ddpjobs.training.sharding import fsdp1
from ddpjobs.util.errors import UsageError


class Engine:
    def __init__(self, context: RankContext, instrumentation: Instrumentation) -> None:
        self.context, self.instrumentation = context, instrumentation
        self.metrics = Metrics(context.recorder)
        self.models = DdpModels()
        """Every DDP model, also those that the script wraps by itself."""
        self._rounds = LocalRounds()
        self._timeline = instrumentation.timeline
        self._is_tracking = False

        self._checkpointer = Checkpointer(context, self._timeline)
        self.registry = self._checkpointer.registry
        resume_state = self._checkpointer.restore()
        self.loop_state = LoopState(resume_state.position if resume_state else None)
        self.fast_forward = FastForward(context, self._checkpointer, resume_state)
        self.stop_controller = make_stop_controller(context, lambda: self.loop_state.step, lambda: self._is_tracking)
        self._checkpointer.flush_timeouts = self.stop_controller.flush_timeouts
        if resume_state and resume_state.stop_message:
            self.stop_controller.requests.add(StopReason.SCRIPT, resume_state.stop_message)
        self.loops = Loops(
            context,
            self._timeline,
            self.loop_state,
            self.stop_controller,
            self._checkpointer,
            self.fast_forward,
            self.models,
            self._rounds,
        )
        self.evaluations = Evaluations(self.loop_state, self._timeline, context.group, self._rounds)
        fsdp1.watch_wrappers()
        self.patches = Patches()
        self.patches.after_ddp_is_made(self.models.add)
        if context.settings.watch:
            self.patches.around_join(self._infer_steps, self._count_inferred_steps)

    def start_local_sgd(self, model: DistributedDataParallel, period: int, wire: torch.dtype | None) -> None:
        if not self._rounds.count:
            self.patches.around_updates(self._rounds.check_optimizer, lambda: None)
        self._rounds.add(model, period, self.context.group.all_gather(self.context.placement.host), wire)
        hook = LocalSgd.average_within_node.__qualname__  # It tells the checks that the nodes will differ.
        self.context.recorder.add(TRAINING, ("hook", self.loop_state.step, -1, hook))
        if self._is_tracking:
            self.track({})

    def track(self, things: Mapping[str, Any]) -> None:
        features.EXACT_RESUME.require()
        features.ZERO_RESUME.require()
        require_fsdp_support()
        rounds = {name: one for name, one in self._rounds.live().items() if name not in self.registry.named}
        with self.context.heartbeat.saving():
            missing = self.registry.add({**things, **rounds}, self.loop_state.outer)
        for name in filter(things.__contains__, missing):
            self.context.log_on_main(f"{name!r} is not in the checkpoint, so it keeps its initial state.")
        if not self._is_tracking:
            self._is_tracking = True
            found, reads = self.registry.found, self.context.heartbeat.reads
            self.patches.isolate_worker_seeds()
            self.patches.replace_loader_iter(found.dataloaders.make_iterator)
            self.patches.before_backward(self._note_backward)
            self.patches.around_updates(found.gradients.note_step, found.gradients.note_zero_grad)
            self.patches.when_weights_are_read(lambda: reads.__setitem__(0, True))
        for thing in things.values():
            modules = thing.modules() if isinstance(thing, torch.nn.Module) else ()
            self.loops.fix_bucket_order(module for module in modules if isinstance(module, DistributedDataParallel))

    def save(self, name: str) -> None:
        path = self.context.folder.named_checkpoint(name)
        if not self._is_tracking:
            raise UsageError("job.save has nothing to save. Call job.track() first.")
        if not self.fast_forward.is_active:  # Otherwise it would overwrite an earlier attempt's with later weights.
            with self._rounds.shared_weights():
                self._checkpointer.save(self.fast_forward.resume_state(self.loop_state.position()), path)

    def stop(self, message: str) -> None:
        if not self.fast_forward.is_active:
            self.stop_controller.requests.add(StopReason.SCRIPT, message)

    @property
    def step(self) -> int:
        return self.loop_state.step

    @property
    def will_save(self) -> bool:
        return self._is_tracking and self.loops.are_open

    def progress(self) -> Progress:
        return Progress(
            attempt=self.context.attempt,
            step=self.loop_state.step,
            total_steps=self.loop_state.expected_steps,
            epoch=self.loop_state.open_epoch(),
            metrics={name: v if math.isfinite(v) else None for name, v in self.metrics.latest.copy().items()},
            will_save=self.will_save,
        )

    def script_returned(self) -> bool:
        outlived_signals = self.stop_controller.requests.ignore_signals()
        if self.fast_forward.is_active and not self.stop_controller.stopped:
            raise self.fast_forward.loop_not_reached()
        if self._rounds.have_unshared_steps:
            self.context.log_on_main(
                "the nodes did not share their last steps, because the script never finished its last job.steps loop."
                " Each node ended with its own weights. End the loop with max_steps or job.stop."
            )
        return outlived_signals

    def _note_backward(self) -> None:
        self.registry.found.gradients.note_backward()
        if self.loop_state.current:
            self.loop_state.current.was_used = True

    def _infer_steps(self) -> None:
        """`job.steps` needs every rank in every step, so a script that uses `Join` loops without it."""
        if not (self.loop_state.current or self.fast_forward.target):
            self._timeline.note("infer", self.loop_state.step, self.loop_state.open_epoch())

    def _count_inferred_steps(self) -> None:
        if not (self.loop_state.current or self.fast_forward.target):
            self._timeline.note("stop_inferring")
            self.context.recorder.catch_up()
            steps = self.context.group.all_gather(self._timeline.steps.next_step)
            self.loop_state.step = max(self.loop_state.step, *steps)
