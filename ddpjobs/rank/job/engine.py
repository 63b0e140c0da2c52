"""Wires together what takes a `Job` through its attempts: the saver, the way back to a checkpoint, and the vote."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.observe.torch.patches import Patches
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.checkpointer import Checkpointer
from ddpjobs.rank.job.fast_forward import FastForward
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.rank.job.loops import Loops
from ddpjobs.rank.job.decisions import StopController
from ddpjobs.stopping.vote import StopReason
from ddpjobs.training.ddp.buckets import rebuild_buckets
from ddpjobs.training.ddp.models import DdpModels
from ddpjobs.util.errors import UsageError


class Engine:
    def __init__(self, context: RankContext) -> None:
        self.context, self.checkpointer = context, Checkpointer(context)
        resume_state = self.checkpointer.restore()
        self.place = LoopState(resume_state.position if resume_state else None)
        self.replay = FastForward(
            resume_state, self.checkpointer, torch.device(context.info.device), context.say, context.heartbeat.reads
        )
        self.stop_controller = StopController(context, self.checkpointer, lambda: self.place.step)
        self.models = DdpModels()
        """Those that the script wraps by itself too."""
        self.loops = Loops(context, self.place, self.stop_controller, self.replay, self.models, self._before_loops)
        self.patches = patches = Patches()
        patches.after_ddp_is_made(self.models.add)
        if context.settings.watch:
            patches.around_join(self._infer_steps, self._count_inferred_steps)
        if resume_state and resume_state.asked:
            self.stop_controller.stop_requests.add(StopReason.ASKED, resume_state.asked)
        context.at_the_end = self._end

    @property
    def will_save(self) -> bool:
        return self.stop_controller.voter.tracking and self.loops.are_open

    def track(self, things: Mapping[str, Any]) -> None:
        tracked = self.checkpointer.tracked
        with self.context.heartbeat.saving():
            lacking = tracked.add(things, self.place.outer)
        for name in lacking:
            self.context.say(f"the checkpoint holds no {name}, which so starts afresh.")
        if not self.stop_controller.voter.tracking:
            gradients, reads = tracked.found.gradients, self.context.heartbeat.reads
            self.patches.steady_persistent_loaders()
            self.patches.open_passes(tracked.found.dataloaders.make_iterator)
            self.patches.before_backward(self._note_backward)
            self.patches.around_updates(gradients.note_step, gradients.note_zero_grad)
            self.patches.when_weights_are_read(lambda: reads.__setitem__(0, True))
        self.stop_controller.voter.tracking = True
        for thing in things.values():
            modules = thing.modules() if isinstance(thing, torch.nn.Module) else ()
            self._settle(module for module in modules if isinstance(module, DistributedDataParallel))

    def _note_backward(self) -> None:
        self.checkpointer.tracked.found.gradients.note_backward()
        if self.place.current:
            self.place.current.worked = True

    def _before_loops(self, outer: int) -> None:
        self._settle(model for model in self.models.live() if model.process_group.size() == self.context.world.size)
        with self.context.heartbeat.saving():
            self.checkpointer.tracked.begin(outer)

    def _settle(self, models: Iterable[DistributedDataParallel]) -> None:
        if not all(list(map(rebuild_buckets, models))) and not self.context.world.rank:
            self.context.recorder.warn_once(
                "buckets",
                "with these options, such as static_graph, DDP sums its first steps in another order."
                " A resumed run will differ from an unbroken one in the last bits.",
            )

    def save(self, name: str) -> None:
        path = self.context.folder.named_checkpoint(name)
        if not self.stop_controller.voter.tracking:
            raise UsageError("job.save writes what is tracked, and nothing is. First call job.track().")
        if not self.replay.under_way:  # Otherwise it would overwrite an earlier attempt's with later weights.
            self.checkpointer.save(self.replay.resume_state(self.place.position()), path)

    def stop(self, reason: str) -> None:
        if not self.replay.under_way:
            self.stop_controller.stop_requests.add(StopReason.ASKED, reason)

    def _infer_steps(self) -> None:
        """`job.steps` needs every rank in every step, so a script that keeps `Join` loops without it."""
        if not (self.place.current or self.replay.target):
            self.context.watch.timeline.note("infer", self.place.step, self.place.open_epoch())

    def _count_inferred_steps(self) -> None:
        if not (self.place.current or self.replay.target):
            timeline = self.context.watch.timeline
            timeline.note("stop_inferring")
            self.context.recorder.catch_up()
            self.place.step = max(self.place.step, *self.context.world.all_gather(timeline.steps.next_step))

    def _end(self) -> bool:
        signals_were_flags = self.stop_controller.stop_requests.ignore_signals()
        if self.replay.under_way and not self.stop_controller.halt:
            raise self.replay.lost()
        return signals_were_flags
