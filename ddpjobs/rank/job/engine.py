"""Wires together what takes a `Job` through its attempts: the saver, the way back to a checkpoint, and the vote."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.observe.torch.patches import Patches
from ddpjobs.rank.context import Session
from ddpjobs.rank.job.checkpointer import Saver
from ddpjobs.rank.job.fast_forward import Replay
from ddpjobs.rank.job.loop_state import Place
from ddpjobs.rank.job.loops import Loops
from ddpjobs.rank.stop_controller import Pilot
from ddpjobs.stopping.vote import Cause
from ddpjobs.training.ddp.buckets import settle_buckets
from ddpjobs.training.ddp.models import Models
from ddpjobs.util.errors import UsageError


class Course:
    def __init__(self, session: Session) -> None:
        self.session, self.saver = session, Saver(session)
        bookmark = self.saver.restore()
        self.place = Place(bookmark.position if bookmark else None)
        self.replay = Replay(bookmark, self.saver, torch.device(session.facts.device), session.say, session.pulse.reads)
        self.pilot = Pilot(session, self.saver, lambda: self.place.step)
        self.models = Models()
        """Those that the script wraps by itself too."""
        self.loops = Loops(session, self.place, self.pilot, self.replay, self.models, self._before_loops)
        self.patches = patches = Patches()
        patches.after_ddp_is_made(self.models.add)
        if session.settings.watch:
            patches.around_join(self._infer_steps, self._count_inferred_steps)
        if bookmark and bookmark.asked:
            self.pilot.wishes.add(Cause.ASKED, bookmark.asked)
        session.at_the_end = self._end

    @property
    def will_save(self) -> bool:
        return self.pilot.voter.tracking and self.loops.are_open

    def track(self, things: Mapping[str, Any]) -> None:
        tracked = self.saver.tracked
        with self.session.pulse.saving():
            lacking = tracked.add(things, self.place.outer)
        for name in lacking:
            self.session.say(f"the checkpoint holds no {name}, which so starts afresh.")
        if not self.pilot.voter.tracking:
            gradients, reads = tracked.found.gradients, self.session.pulse.reads
            self.patches.steady_persistent_loaders()
            self.patches.open_passes(tracked.found.passes.open)
            self.patches.before_backward(self._note_backward)
            self.patches.around_updates(gradients.note_step, gradients.note_zeroing)
            self.patches.when_weights_are_read(lambda: reads.__setitem__(0, True))
        self.pilot.voter.tracking = True
        for thing in things.values():
            modules = thing.modules() if isinstance(thing, torch.nn.Module) else ()
            self._settle(module for module in modules if isinstance(module, DistributedDataParallel))

    def _note_backward(self) -> None:
        self.saver.tracked.found.gradients.note_backward()
        if self.place.current:
            self.place.current.worked = True

    def _before_loops(self, outer: int) -> None:
        self._settle(model for model in self.models.live() if model.process_group.size() == self.session.world.size)
        with self.session.pulse.saving():
            self.saver.tracked.begin(outer)

    def _settle(self, models: Iterable[DistributedDataParallel]) -> None:
        if not all(list(map(settle_buckets, models))) and not self.session.world.rank:
            self.session.recorder.warn_once(
                "buckets",
                "with these options, such as static_graph, DDP sums its first steps in another order."
                " A resumed run will differ from an unbroken one in the last bits.",
            )

    def save(self, name: str) -> None:
        path = self.session.folder.named_checkpoint(name)
        if not self.pilot.voter.tracking:
            raise UsageError("job.save writes what is tracked, and nothing is. First call job.track().")
        if not self.replay.under_way:  # Otherwise it would overwrite an earlier attempt's with later weights.
            self.saver.save(self.replay.bookmark(self.place.position()), path)

    def stop(self, reason: str) -> None:
        if not self.replay.under_way:
            self.pilot.wishes.add(Cause.ASKED, reason)

    def _infer_steps(self) -> None:
        """`job.steps` needs every rank in every step, so a script that keeps `Join` loops without it."""
        if not (self.place.current or self.replay.target):
            self.session.watch.timeline.note("infer", self.place.step, self.place.open_epoch())

    def _count_inferred_steps(self) -> None:
        if not (self.place.current or self.replay.target):
            timeline = self.session.watch.timeline
            timeline.note("stop_inferring")
            self.session.recorder.catch_up()
            self.place.step = max(self.place.step, *self.session.world.gather(timeline.steps.next_step))

    def _end(self) -> bool:
        signals_were_flags = self.pilot.wishes.ignore_signals()
        if self.replay.under_way and not self.pilot.halt:
            raise self.replay.lost()
        return signals_were_flags
