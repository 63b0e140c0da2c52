"""Turns a rank's marks into rows: its steps, evaluations, saves and logged metrics."""

import os
from collections.abc import Callable
from typing import SupportsFloat

from ddpjobs.observe.steps.events import DATA, OTHER, SAVE, SYNC, Attachment, Note, ShardedPass, unmeasured
from ddpjobs.observe.steps.like_steps import LikeSteps, Marks, steps_like_the_last
from ddpjobs.observe.steps.loop_counts import LoopCounts
from ddpjobs.observe.steps.phase_totals import (
    GPU_IDLE,
    HIDDEN_DATA,
    PhaseTotals,
    sync_part,
)
from ddpjobs.observe.steps.step_detector import StepDetector
from ddpjobs.observe.steps.step_writer import StepWriter
from ddpjobs.store.hang_records import LoopPosition
from ddpjobs.store.schema import (
    EVENTS,
    LOSS,
    METRICS,
    SPANS,
    Row,
    Table,
)

_MAX_WAITING_LOGS = 100_000
"""A script that never takes a step must not fill the memory."""


class StepRows(StepWriter):
    """Times are on any one clock, which `to_unix` must be added to."""

    def __init__(self, add: Callable[[Table, Row], None], first_step: int = 0, *, has_phases: bool = True) -> None:
        super().__init__(add, first_step, has_phases=has_phases)
        self._detector = StepDetector(self._inferred_step, self._inferred_evaluation)
        self._counts = LoopCounts()
        self._marked: dict[int, PhaseTotals] = {}
        """The step that each open `job.steps` is in."""
        self._phase, self._now, self._pauses = OTHER, 0.0, 0
        self._counting: tuple[PhaseTotals, ...] = ()
        """Where time goes now."""
        self._sync_part: int | None = None
        """What the present `sync` also counts as."""
        self._save_began = 0.0
        self._waiting_logs: dict[object, tuple[int, dict[str, float]]] = {}
        """What was logged in a step that has yet to reach its update, each with the steps that were done by then."""

    @property
    def finished_steps(self) -> int:
        """Includes a step that has been taken and has no row yet."""
        return self.next_step + self._detector.steps_held * self.infers

    def position(self, *, has_left: bool = False) -> LoopPosition:
        return self._counts.position(self.finished_steps, infers_steps=self.infers, has_left=has_left)

    def feed_all(self, marks: Marks) -> None:
        """Gives the same rows as `feed` for each mark. Steps that are like the one before them are taken at once."""
        self._is_on_gpu |= bool(marks.idle)
        at, closed, faults = 0, None, []
        while at < len(marks.notes):
            try:
                self._feed_mark(marks, at)
            except Exception as error:  # It must not cost the marks that follow.
                faults.append(error)
            if (note := marks.notes[at]) and note[0] == ("end" if self._marked else "update"):
                if closed is not None and not faults and self._records_all():
                    like = steps_like_the_last(marks, closed, at)
                    at = self._skip_over(like, at) if like else at
                closed = at
            at += 1
        if faults:
            raise faults[0]

    def _records_all(self) -> bool:
        has_steps = len(self._marked) == 1 if self._marked else self.infers
        return has_steps and self._has_phases and not (self._pauses or unmeasured)

    def _feed_mark(self, marks: Marks, at: int) -> None:
        if marks.idle:
            self._count_overlap(marks, at)
        note, value = marks.notes[at], marks.values[at]
        self.feed(marks.phases[at], marks.times[at], note if note is None or value is None else (*note, value))

    def _count_overlap(self, marks: Marks, at: int) -> None:
        for totals in self._counting if marks.idle and self._phase not in (SYNC, SAVE) else ():
            totals.seconds[GPU_IDLE] += marks.idle[at]
            if self._phase == DATA:
                totals.seconds[HIDDEN_DATA] += marks.hidden[at]

    def _skip_over(self, like: LikeSteps, at: int) -> int:
        """The mark `at` was the last to be fed. Returns the last that has been taken."""
        marks = like.marks
        if self._marked:
            self._take_like_steps(like)
            self._now = marks.times[like.end]
            self._counting[0].start = self._now
            return like.end
        for between in range(at + 1, like.first):
            self._feed_mark(marks, between)
        self._count_overlap(marks, like.first)
        self.feed(self._phase, marks.times[like.first], None)
        is_steady, self._counting = self._detector.end_steady_step(), ()
        if not is_steady:
            return like.first - 1
        self._take_like_steps(like)
        return like.end - 1

    def _take_like_steps(self, like: LikeSteps) -> None:
        takers = self._counts.takers
        counts = [(takers[note[0]], note[1:]) for note, _ in like.notes() if note[0] in takers]
        for step in range(self.next_step, self.next_step + like.count):
            for count, values in counts:
                count(step, *values)
        self._write_like_steps(like, self._sync_part)

    def feed(self, phase: int, now: float, note: Note | None) -> None:
        elapsed, before = now - self._now, self._phase
        self._phase, self._now = phase, now
        for totals in self._counting:
            totals.seconds[before] += elapsed
            if before == SYNC and self._sync_part:
                totals.seconds[self._sync_part] += elapsed
        if phase == SYNC != before:
            self._sync_part = sync_part(before, note)
        if phase == SAVE != before:
            self._save_began = now
        if note is None:
            return
        if count := self._counts.takers.get(note[0]):
            count(self.next_step, *note[1:])
        if own := _OWN_NOTES.get(note[0]):
            own(self, *note[1:])
        elif self._pauses:
            return
        elif self._marked:
            self._note_in_marked_steps(note)
            return
        else:
            getattr(self._detector, note[0])(now, *note[1:])
        current = self._detector.current
        self._counting = () if self._pauses else (*self._marked.values(),) or ((current,) if current else ())

    def finish(self) -> None:
        self._detector.finish()
        for done, values in self._waiting_logs.values():  # Such as an evaluation after left-over micro-batches.
            for name, value in values.items():
                self._add(METRICS, (name, done, value, -1))
        self._waiting_logs.clear()
        for source in list(self._feeding):
            self._close(source)

    def _finish(self, last_rows: Attachment | None) -> None:
        self.finish()
        for row in (self._early or {}).values():  # The script was resumed only to evaluate.
            self._add(METRICS, row)
        self._early = None
        for table, row in last_rows(self.next_step - 1) if last_rows else ():
            self._add(table, row)

    def _begin(self, loop: int) -> None:
        self._detector.finish()
        self._marked[loop] = PhaseTotals(self._now)

    def _end(self, loop: int, epoch: int, samples: int, step: int) -> None:
        if totals := self._marked.get(loop):
            self._write_step(totals, step, epoch, samples)
        self._marked[loop] = PhaseTotals(self._now)

    def _leave(self, loop: int) -> None:
        self._marked.pop(loop, None)

    def _infer(self, step: int, epoch: int | None) -> None:
        self._detector.finish()
        self.infers, self.next_step, self._counts_epochs = True, step, False
        self.epoch = -1 if epoch is None else epoch

    def _stop_inferring(self) -> None:
        self._detector.finish()
        self.infers = False

    def _number(self, step: int, epoch: int | None) -> None:
        self._detector.end_held_step()
        self.next_step, self._early = step, None
        if epoch is not None:
            self.epoch = epoch - 1  # The step's batches are from a new pass, which adds one.

    def _settle(self) -> None:
        self._detector.finish()

    def _pause(self) -> None:
        self._pauses += 1

    def _resume(self) -> None:
        self._pauses -= 1

    def _saved(self, file: str) -> None:
        if not self._pauses:
            began, seconds = self._save_began + self.to_unix, self._now - self._save_began
            self._add(EVENTS, ("save", self.finished_steps, began, seconds, file))

    def _attach(self, rows: Attachment) -> None:
        for totals in self._counting[:1]:
            totals.attachments.append(rows)

    def _logged(self, is_apart: bool, logged: list[tuple[str, SupportsFloat]]) -> None:
        """What follows a step's update, such as its loss or the epoch's accuracy, belongs to that step."""
        values, done = {name: float(value) for name, value in logged}, self.finished_steps
        self.latest |= values
        self._logs_loss |= LOSS in values
        if not is_apart and len(self._waiting_logs) < _MAX_WAITING_LOGS and (totals := self._detector.unfinished_step):
            self._waiting_logs[key := object()] = done, values
            totals.attachments.append(lambda step: self._logged_rows(key, step))
            return
        for name, value in values.items():
            if done and self._early is not None and not self._detector.steps_held:
                self._early[name] = name, done, value, -1
            else:
                self._add(METRICS, (name, done, value, -1) if is_apart or not done else (name, done - 1, value, 1))

    def _logged_rows(self, key: object, step: int) -> list[tuple[Table, Row]]:
        _, values = self._waiting_logs.pop(key)
        return [(METRICS, (name, step, value, 1)) for name, value in values.items()]

    def _sharded(self, counts: ShardedPass) -> None:
        for totals in self._counting:
            totals.sharded = counts
            totals.exchanges += bool(counts.scattered)
            totals.bytes += counts.scattered

    def _note_in_marked_steps(self, note: Note) -> None:
        if note[0] == "got":
            note[1].take_indices(*note[3:])
        for totals in self._counting:
            if note[0] == "backward":
                totals.note_backward(*note[1:])
            elif note[0] == "got":
                totals.batches.setdefault(note[1], [])

    def _inferred_step(self, totals: PhaseTotals, samples: int) -> None:
        if self.infers and "steps" not in unmeasured:
            if self._counts_epochs and totals.batches:
                self._uncounted = {one for one in totals.batches if not one.has_fed or one in self._uncounted}
                if len(self._uncounted) == len(totals.batches):
                    self.epoch, self._uncounted = self.epoch + 1, set()
            if self._counts_epochs and "epoch" in unmeasured:
                self.epoch = -1
            self._write_step(totals, self.next_step, self.epoch, -1 if "samples" in unmeasured else samples)

    def _inferred_evaluation(self, totals: PhaseTotals) -> None:
        step = self.next_step if self.infers and "steps" not in unmeasured else -1
        self._add(SPANS, ("evaluate", 0, step, totals.start + self.to_unix, sum(totals.phases()), os.getpid()))


_OWN_NOTES: dict[str, Callable[..., None]] = {
    "begin": StepRows._begin,
    "end": StepRows._end,
    "leave": StepRows._leave,
    "infer": StepRows._infer,
    "stop_inferring": StepRows._stop_inferring,
    "number": StepRows._number,
    "settle": StepRows._settle,
    "pause": StepRows._pause,
    "resume": StepRows._resume,
    "saved": StepRows._saved,
    "attach": StepRows._attach,
    "logged": StepRows._logged,
    "sharded": StepRows._sharded,
    "finish": StepRows._finish,
}
