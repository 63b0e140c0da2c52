"""Turns a rank's marks into rows: its steps, evaluations, saves, gradient bytes, checksums and loader settings."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import SupportsFloat

from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import DATA, OTHER, SAVE, SYNC, Attachment, Note, ShardedPass, unmeasured
from ddpjobs.observe.steps.like_steps import LikeSteps, Marks, steps_like_the_last
from ddpjobs.observe.steps.loop_counts import LoopCounts
from ddpjobs.observe.steps.losses import PassLoss, StepLosses
from ddpjobs.observe.steps.phase_totals import (
    FORWARD_SYNC,
    GPU_IDLE,
    HIDDEN_DATA,
    IN_SCHEMA_ORDER,
    OPTIMIZER_SYNC,
    PhaseTotals,
    sync_part,
)
from ddpjobs.observe.steps.repeats import Repeats
from ddpjobs.observe.steps.step_detector import StepDetector
from ddpjobs.store.hang_records import LoopPosition
from ddpjobs.store.metrics.history import LOSS
from ddpjobs.store.schema import (
    CHECKSUMS,
    EVENTS,
    LOSSES,
    METRICS,
    NETWORK,
    OVERLAP,
    PHASES,
    SPANS,
    STEPS,
    TRAINING,
    Row,
    Table,
)

_SHARD_FACTS = "forward_gathers", "forward_gathered", "backward_gathered", "gradient_width"
_MAX_WAITING_LOGS = 100_000
"""A script that never takes a step must not fill the memory."""


class StepRows:
    """Times are on any one clock, which `to_unix` must be added to."""

    def __init__(self, add: Callable[[Table, Row], None], first_step: int = 0, *, has_phases: bool = True) -> None:
        self.infers = True
        """False in a script that uses `Job`, whose steps are those of `job.steps`, except under `Join`."""
        self._counts_epochs = True
        self.next_step, self.epoch, self.to_unix = first_step, -1, 0.0
        self._add, self._has_phases = add, has_phases
        self._detector = StepDetector(self._inferred_step, self._inferred_evaluation)
        self._counts = LoopCounts()
        self.repeats = Repeats(add, lambda: self.next_step)
        self._marked: dict[int, PhaseTotals] = {}
        """The step that each open `job.steps` is in."""
        self._phase, self._now, self._pauses = OTHER, 0.0, 0
        self._counting: tuple[PhaseTotals, ...] = ()
        """Where time goes now."""
        self._sync_part: int | None = None
        """What the present `sync` also counts as."""
        self._last_row: Row = ()
        self._is_on_gpu = self._is_sharded = False
        self._save_began = 0.0
        self._bytes = 0
        self._facts: dict[str, int] = {}
        self._feeding: dict[EpochChecksum, int] = {}
        """The DataLoader epochs that have fed training, and the last step that each has fed."""
        self._uncounted: set[EpochChecksum] = set()
        """Those that began beside an earlier one, as when an epoch's last micro-batches are left over."""
        self.latest: dict[str, float] = {}
        """The last value of each metric from the script's own logger, and the last loss."""
        self._losses, self._logs_loss = StepLosses(), False
        self._early: dict[str, Row] | None = {}
        """What a resumed script has logged before its first step, perhaps before it loaded the checkpoint."""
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
        at, closed = 0, None
        while at < len(marks.notes):
            self._feed_mark(marks, at)
            if (note := marks.notes[at]) and note[0] == ("end" if self._marked else "update"):
                like = closed is not None and self._records_all() and steps_like_the_last(marks, closed, at)
                closed = at = self._skip_over(like, at) if like else at
            at += 1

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
            self._write_like_steps(like)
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
        self._write_like_steps(like)
        return like.end - 1

    def _write_like_steps(self, like: LikeSteps) -> None:
        """They have the epoch, the samples and the facts of the last row."""
        steps: Sequence[int] = range(self.next_step, self.next_step + like.count)
        epoch, samples, passes, counts = self._last_row[1], self._last_row[4], [], []
        drawn: dict[EpochChecksum, list[Sequence[list[int] | None]]] = {}
        for (name, *fixed), values in like.notes():
            if count := self._counts.takers.get(name):
                counts.append((count, fixed))
            if name == "backward":
                passes.append(values)
            elif name == "got":
                drawn.setdefault(fixed[0], []).append(values)
        for source, columns in drawn.items():
            source.take_many_indices(list(chain.from_iterable(zip(*columns, strict=True))))
            self._feeding[source] = source.start.last_step = steps[-1]
        for step in steps:
            for count, fixed in counts:
                count(step, *fixed)
        add, seconds = self._add, like.seconds(self._sync_part)
        starts, phases = like.column(like.marks.times, 0), zip(*IN_SCHEMA_ORDER(seconds), strict=True)
        for step, start, its in zip(steps, starts, phases, strict=True):
            add(STEPS, (step, epoch, start + self.to_unix, sum(its), samples, *its))
        self._is_sharded |= any(seconds[OPTIMIZER_SYNC])
        for step, *its_seconds in zip(steps, *seconds, strict=True) if self._is_on_gpu or self._is_sharded else ():
            self._write_overlap(step, its_seconds)
        for step, losses in zip(steps, zip(*passes, strict=True), strict=False):
            self._write_loss(step, list(filter(None, losses)), samples)
        self.next_step = steps[-1] + 1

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

    def _write_step(self, totals: PhaseTotals, step: int, epoch: int, samples: int) -> None:
        phases = totals.phases()
        self._last_row = row = step, epoch, totals.start + self.to_unix, sum(phases), samples
        if unmeasured or not self._has_phases:
            known = [self._has_phases and phase.name not in unmeasured for phase in PHASES]
            phases = tuple(seconds if is_known else math.nan for seconds, is_known in zip(phases, known, strict=True))
        self._add(STEPS, row + phases)
        for name in _SHARD_FACTS if totals.sharded else ():
            self._record_fact(name, step, getattr(totals.sharded, name))
        self._is_sharded |= bool(totals.sharded or totals.seconds[OPTIMIZER_SYNC])
        self._write_overlap(step, totals.seconds)
        self.next_step, self._early = step + 1, None
        self._write_loss(step, totals.losses, samples)
        if totals.bytes and totals.bytes != self._bytes:
            self._bytes = totals.bytes
            self._add(NETWORK, ("gradient_bytes", step, totals.bytes, -1, ""))
        if totals.backwards:
            self._record_fact("job", step, int(not (self.infers and self._counts_epochs)))
            self._record_fact("passes", step, totals.backwards)
            if "exchanges" not in unmeasured:
                self._record_fact("exchanges", step, totals.exchanges)
                if totals.backwards > 1:
                    self._record_fact("last_exchanges", step, totals.last_exchanges)
        for rows in totals.attachments:
            for table, attached in rows(step):
                self._add(table, attached)
        if totals.batches.keys() != self._feeding.keys():
            self._change_epochs(totals, step)
        for source in totals.batches:
            self._feeding[source] = source.start.last_step = step

    def _write_loss(self, step: int, passes: list[PassLoss], samples: int) -> None:
        if passes and (loss := self._losses.combine(passes, samples)):
            self._add(LOSSES, (step, *loss))
            if not self._logs_loss:
                self.latest[LOSS] = loss[0]

    def _write_overlap(self, step: int, seconds: list[float]) -> None:
        """On a CPU, only a sharded model or optimizer has anything to record."""
        if (self._is_on_gpu or self._is_sharded) and self._has_phases and not unmeasured & {"data", "sync"}:
            on_gpu = seconds[GPU_IDLE:FORWARD_SYNC] if self._is_on_gpu else (math.nan, math.nan)
            self._add(OVERLAP, (step, *on_gpu, *seconds[FORWARD_SYNC:]))

    def _change_epochs(self, totals: PhaseTotals, step: int) -> None:
        for source in [source for source in self._feeding if source not in totals.batches and source.is_over]:
            self._close(source)
        for source in totals.batches:
            if not source.has_fed and "checksums" not in unmeasured:
                source.start.step = step
                self.repeats.take_epoch(source.start)
            self._add_checksums(source.opening_rows(step))
        if totals.batches and "checksums" not in unmeasured:
            for name, value in max(
                totals.batches, key=lambda source: source.loader_info["workers"]
            ).loader_info.items():
                self._record_fact(name, step, value)

    def _record_fact(self, name: str, step: int, value: int) -> None:
        if self._facts.get(name) != value:
            self._facts[name] = value
            self._add(TRAINING, (name, step, value, ""))

    def _close(self, source: EpochChecksum) -> None:
        self._add_checksums(source.closing_rows(self._feeding.pop(source)))

    def _add_checksums(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if "checksums" not in unmeasured:
                self._add(CHECKSUMS, row)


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
