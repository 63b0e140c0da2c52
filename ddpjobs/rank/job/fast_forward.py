"""The way from a script's first line back to the position at which it was saved."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from ddpjobs.rank.job.checkpointer import Checkpointer, ResumeState
from ddpjobs.training.data.epoch_iterator import EpochIterator, EpochStart, length_of, shard_sizes_checksum
from ddpjobs.training.data.loader import Loader
from ddpjobs.training.position import Position
from ddpjobs.training.rng import RngHistory, Stage, random_state, set_random_state
from ddpjobs.training.state.loop_wrappers import advance_enumerates
from ddpjobs.util.errors import UsageError


class FastForward:
    """Loops before the position yield nothing. The code between them runs again, and its effects are undone.

    That code sees what it saw the first time: the random state and the small things always, and the weights if it read
    them. Between two outermost loops those come from a file of their own, and within an epoch from the checkpoint.
    """

    def __init__(
        self,
        resume_state: ResumeState | None,
        checkpointer: Checkpointer,
        device: torch.device,
        say: Callable[[str], None],
        reads: bytearray,
    ) -> None:
        """`reads` is set whenever the script calls, copies or saves a module."""
        self._resume_state, self._checkpointer, self._tracked, self._device, self._say = (
            resume_state,
            checkpointer,
            checkpointer.tracked,
            device,
            say,
        )
        self.target: Position | None = resume_state.position if resume_state else None
        """None once it has been reached."""
        self.under_way = False
        """Whether the script is running code that the saved run had behind it."""
        self.trail = RngHistory(device, resume_state.trail if resume_state else {})
        self._glances, self._reads = resume_state.glances if resume_state else {}, reads
        self._last: tuple[Stage, int] = "init", 0
        (self.trail.revisit if self.target else self.trail.note)("init")

    def passes(self, stage: Stage, number: int = 0) -> None:
        """For a place from which the script may draw or read something that its next loops depend on."""
        name = f"{stage} {number}"
        if not self.target:
            self.trail.note(stage, number)
            self._glances[name] = self._tracked.glance()
        else:
            if (glance := self._glances.get(name, {})).get("has_file"):
                self._tracked.restore(self._checkpointer.read_after(number), is_final=False)
            self._tracked.look_back(glance)
            self.trail.revisit(stage, number)
        self._last, self._reads[0] = (stage, number), False

    def begins_loop(self, position: Position) -> None:
        """The code since the last place will run again in a resumed script, since a loop follows it."""
        (stage, number), was_read = self._last, bool(self._reads[0])
        glance, self._last = self._glances.get(f"{stage} {number}"), ("init", 0)
        if self.target or glance is None:
            return
        if stage == "after-outer":
            glance["has_file"] = self._checkpointer.keep_after(number, self.resume_state(position), was_read=was_read)
        elif was_read and stage != "loop":
            glance |= self._tracked.glance(with_weights=True)

    def begins_epoch(self) -> None:
        self.trail.forget("epoch", "after-loop", "loop")
        self._glances = {name: one for name, one in self._glances.items() if name.startswith("after-outer ")}

    def resume_state(self, position: Position) -> ResumeState:
        return ResumeState(position, random_state(self._device), self.trail.states, self._glances)

    def skips(self, outer: int, *, in_epochs: bool) -> bool:
        """For the start of an outermost loop: whether the saved run had finished it."""
        if (target := self.target) is None:
            return False
        self.under_way = True
        if outer == target.outer and in_epochs != (target.epoch is not None):
            raise self.lost()
        if outer == target.outer and in_epochs and target.loop is not None:
            self._tracked.restore_stateful()
        return outer < target.outer

    def rejoin(self, iterable: Iterable[Any], make_pass: Callable[[EpochStart], EpochIterator]) -> EpochIterator:
        """The loop that was saved, from its next batch."""
        assert self._resume_state
        position, saved_ranks = self._resume_state.position, self._resume_state.on_other_ranks
        offset, length = position.offset, length_of(iterable)
        shortened = False
        if length and position.length and length != position.length:
            # As range(job.step, n) is.
            shortened = length == position.length - offset and not (saved_ranks or isinstance(iterable, Loader))
            if saved_ranks and not isinstance(iterable, Loader):
                offset = offset * length // position.length
            if not shortened:
                self._say(
                    f"the loop had a length of {position.length} when it was saved, and has {length} now."
                    " Its first pass may repeat or miss samples."
                )
        if length == position.length and position.parts != shard_sizes_checksum(iterable):
            self._say(
                "the data were shared out otherwise when it was saved. The first pass may repeat or miss samples."
            )
        self.passes("loop")  # A DataLoader of the script's own draws its order from there.
        if keeps_own_place := self.keeps_own_place(iterable):
            self._tracked.arrive()
        moved_on = shortened or keeps_own_place
        ran_out = position.ran_out and moved_on and not saved_ranks
        with nullcontext() if moved_on else self._tracked.repeating_passes():
            resumed = make_pass(EpochStart(offset, moved_on, ran_out, position.length if shortened else None))
        advance_enumerates(
            position.offset if position.yielded is None and not isinstance(iterable, Loader) else position.yielded or 0
        )
        self.arrive()
        return resumed

    def keeps_own_place(self, iterable: Iterable[Any]) -> bool:
        return any(iterable is thing for thing in self._tracked.things.values())

    def arrive(self) -> None:
        if self._resume_state and self.target:
            self._tracked.arrive()
            if self._resume_state.random:
                set_random_state(self._resume_state.random, self._device)
        self._resume_state, self.target, self.under_way = None, None, False

    def lost(self) -> UsageError:
        return UsageError(
            f"the checkpoint was saved at {self.target}, in a loop that the script has not come to. It must begin the"
            " same job.epochs and job.steps in every attempt, whatever job.step and job.state are: those that are"
            " done yield nothing. Mend the script and resume with --refresh-code."
        )
