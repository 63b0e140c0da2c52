"""The way from a script's first line back to the position at which it was saved."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ddpjobs.config.errors import UsageError
from ddpjobs.rank.saving import Bookmark
from ddpjobs.training.loader import Loader
from ddpjobs.training.passes import Pass, Start, checksum_of_parts, length_of
from ddpjobs.training.position import Position
from ddpjobs.training.randomness import Stage, Trail, random_state, set_random_state
from ddpjobs.training.tracked import Tracked


class Replay:
    """Loops before the position yield nothing. The code between them runs again, and its effects are undone."""

    def __init__(
        self, bookmark: Bookmark | None, tracked: Tracked, device: torch.device, say: Callable[[str], None]
    ) -> None:
        self._bookmark, self._tracked, self._device, self._say = bookmark, tracked, device, say
        self.target: Position | None = bookmark.position if bookmark else None
        """None once it has been reached."""
        self.under_way = False
        """Whether the script is running code that the saved run had behind it."""
        self.trail = Trail(device, bookmark.trail if bookmark else {})
        self.passes("init")

    def passes(self, stage: Stage, number: int = 0) -> None:
        """For a place from which the script may draw something that its next loops depend on."""
        (self.trail.revisit if self.target else self.trail.note)(stage, number)

    def bookmark(self, position: Position) -> Bookmark:
        return Bookmark(position, random_state(self._device), self.trail.states)

    def skips(self, outer: int, *, in_epochs: bool) -> bool:
        """For the start of an outermost loop: whether the saved run had finished it."""
        if (target := self.target) is None:
            return False
        if not self.under_way and (target.outer or (target.epoch is not None and target.loop is not None)):
            self._tracked.remember()
        self.under_way = True
        if outer == target.outer and in_epochs != (target.epoch is not None):
            raise self.lost()
        return outer < target.outer

    def rejoin(self, iterable: Iterable[Any], make_pass: Callable[[Start], Pass]) -> Pass:
        """The loop that was saved, from its next batch."""
        assert self._bookmark
        position, saved_ranks = self._bookmark.position, self._bookmark.on_other_ranks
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
        if length == position.length and position.parts != checksum_of_parts(iterable):
            self._say(
                "the data were shared out otherwise when it was saved. The first pass may repeat or miss samples."
            )
        self._tracked.arrive()
        self.trail.revisit("loop")  # A DataLoader of the script's own draws its order from there.
        moved_on = shortened or self.keeps_own_place(iterable)
        ran_out = position.ran_out and moved_on and not saved_ranks
        resumed = make_pass(Start(offset, moved_on, ran_out, position.length if shortened else None))
        self.arrive()
        return resumed

    def keeps_own_place(self, iterable: Iterable[Any]) -> bool:
        return any(iterable is thing for thing in self._tracked.things.values())

    def arrive(self) -> None:
        if self._bookmark and self.target:
            self._tracked.arrive()
            if self._bookmark.random:
                set_random_state(self._bookmark.random, self._device)
        self._bookmark, self.target, self.under_way = None, None, False

    def lost(self) -> UsageError:
        return UsageError(
            f"the checkpoint was saved at {self.target}, in a loop that the script has not come to. It must begin the"
            " same job.epochs and job.steps in every attempt, whatever job.step and job.state are: those that are"
            " done yield nothing. Mend the script and resume with --refresh-code."
        )
