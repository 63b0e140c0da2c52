"""Wires together what takes a `Job` through its attempts: the saver, the way back to a checkpoint, and the vote."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjobs.config.errors import UsageError
from ddpjobs.observe.hooks import Patches
from ddpjobs.rank.loops import Loops
from ddpjobs.rank.pilot import Pilot
from ddpjobs.rank.place import Place
from ddpjobs.rank.replay import Replay
from ddpjobs.rank.saving import Saver
from ddpjobs.rank.session import Session
from ddpjobs.rank.vote import Cause
from ddpjobs.training.buckets import settle_buckets
from ddpjobs.training.models import Models


class Course:
    def __init__(self, session: Session) -> None:
        self.session, self.saver = session, Saver(session)
        bookmark = self.saver.restore()
        self.place = Place(bookmark.position if bookmark else None)
        self.replay = Replay(bookmark, self.saver.tracked, torch.device(session.facts.device), session.say)
        self.pilot = Pilot(session, self.saver, lambda: self.place.step)
        self.models = Models()
        """Those that the script wraps by itself too."""
        self.loops = Loops(session, self.place, self.pilot, self.replay, self.models)
        patches = Patches()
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
        with self.session.pulse.saving():
            lacking = self.saver.tracked.add(things, self.place.outer)
        for name in lacking:
            self.session.say(f"the checkpoint holds no {name}, which so starts afresh.")
        if not self.pilot.voter.tracking:
            Patches().steady_persistent_loaders()
        self.pilot.voter.tracking = True
        for name, thing in things.items():
            modules = thing.modules() if isinstance(thing, torch.nn.Module) else ()
            if not all(settle_buckets(module) for module in modules if isinstance(module, DistributedDataParallel)):
                self.session.say(
                    f"with these options, such as static_graph, DDP sums the first steps of {name} in another order."
                    " A resumed run will differ from an unbroken one in the last bits."
                )

    def save(self, name: str) -> None:
        path = self.session.folder.named_checkpoint(name)
        if not self.pilot.voter.tracking:
            raise UsageError("job.save writes what is tracked, and nothing is. First call job.track(model=model).")
        if not self.replay.under_way:  # Otherwise it would overwrite an earlier attempt's with later weights.
            self.saver.save(self.replay.bookmark(self.place.position()), path)

    def stop(self, reason: str) -> None:
        if not self.replay.under_way:
            self.pilot.wishes.add(Cause.ASKED, reason)

    def note_plain_pass(self) -> None:
        """For a shuffling `job.loader` that the script iterates by itself."""
        if self.pilot.voter.tracking and self.place.current and not self.session.world.rank:
            self.session.recorder.warn_once(
                "plain pass",
                "a job.loader is read inside a step, where its place is not saved, so a resumed run would start it"
                " again. Give the batches to job.steps, as in job.steps(itertools.islice(batches, n)).",
            )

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
