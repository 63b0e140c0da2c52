"""Finds runs of steps whose marks differ only in times and values, and sums up a whole run column by column.

The sums use `map` and slices. numpy would let go of the GIL, and each time that costs the training thread a switch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add, sub
from typing import Any

from ddpjobs.observe.steps.events import DATA, NO_WEIGHTS, SAVE, SYNC, TRAINING, Note
from ddpjobs.observe.steps.phase_totals import GPU_IDLE, HIDDEN_DATA, OVERLAP_PARTS, sync_part

_IN_ANY_STEP = {"got", "backward", "optimize", "update", "sharded", "end"}


@dataclass(slots=True)
class Marks:
    """The columns of the marks that were read at once. The last two are empty unless some were timed on a GPU."""

    phases: Sequence[int]
    notes: Sequence[Note | None]
    values: Sequence[Any]
    times: Sequence[float]
    idle: Sequence[float] = ()
    """How long the GPU had no work since the mark before."""
    hidden: Sequence[float] = ()
    """How much longer than the GPU the host took since the mark before."""


@dataclass(frozen=True, slots=True)
class LikeSteps:
    """`count` steps of `length` marks each. The first begins at the mark `first`, and the last ends at `end`."""

    marks: Marks
    first: int
    length: int
    count: int

    @property
    def end(self) -> int:
        return self.first + self.length * self.count

    def column(self, of: Sequence[Any], place: int) -> Sequence[Any]:
        """What each step has at its mark number `place`."""
        return of[self.first + place : self.end + place : self.length]

    def notes(self) -> Iterator[tuple[Note, Sequence[Any]]]:
        """Each note of a step, with its value in every step."""
        for place, note in enumerate(self.marks.notes[self.first : self.first + self.length]):
            if note:
                yield note, self.column(self.marks.values, place)

    def seconds(self, part: int | None) -> list[Sequence[float]]:
        """A column for each entry of `PhaseTotals.seconds`. `part` is what a `sync` at the start also counts as."""
        marks, zeros = self.marks, [0.0] * self.count
        sums: list[Sequence[float]] = [zeros] * OVERLAP_PARTS.stop

        def count_as(entry: int, seconds: Sequence[float]) -> None:
            sums[entry] = seconds if sums[entry] is zeros else list(map(add, sums[entry], seconds))

        ends = self.column(marks.times, 0)
        for place in range(self.length):
            before, phase = marks.phases[self.first + place - 1], marks.phases[self.first + place]
            starts, ends = ends, self.column(marks.times, place + 1)
            count_as(phase, elapsed := list(map(sub, ends, starts)))
            part = sync_part(before, None) if phase == SYNC != before else part
            if phase == SYNC and part:
                count_as(part, elapsed)
            if marks.idle and phase not in (SYNC, SAVE):
                count_as(GPU_IDLE, self.column(marks.idle, place + 1))
                if phase == DATA:
                    count_as(HIDDEN_DATA, self.column(marks.hidden, place + 1))
        return sums


def steps_like_the_last(marks: Marks, before: int, last: int) -> LikeSteps | None:
    """Those that follow at once. `before` and `last` are the marks of two updates, or of two ends of a `Job`'s step.

    A step that is inferred ends where the next begins, so the last of a run is left out.
    """
    notes, phases, length = marks.notes, marks.phases, last - before
    pattern, its_phases, end = notes[before + 1 : last + 1], phases[before + 1 : last + 1], last + 1
    if notes[before] != notes[last] or not all(map(_only_trains, pattern)):
        return None
    while notes[end : end + length] == pattern and phases[end : end + length] == its_phases:
        end += length
    first, count = last, (end - 1 - last) // length
    if (closing := notes[last]) and closing[0] == "update":
        first += 1 + next(place for place, note in enumerate(pattern) if _opens_a_step(note))
        count -= 1
    return LikeSteps(marks, first, length, count) if count > 1 else None


def _only_trains(note: Note | None) -> bool:
    if note is None or note[0] in _IN_ANY_STEP:
        return True
    return note[1] is not None if note[0] == "ask" else note[0] == "call" and note[1] in (TRAINING, NO_WEIGHTS)


def _opens_a_step(note: Note | None) -> bool:
    return note is not None and note[0] != "sharded" and note[:2] != ("call", NO_WEIGHTS)
