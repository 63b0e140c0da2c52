"""Writes the rows of a finished step: its phases, loss, gradient bytes, checksums and loader settings."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import unmeasured
from ddpjobs.observe.steps.like_steps import LikeSteps
from ddpjobs.observe.steps.losses import PassLoss, StepLosses
from ddpjobs.observe.steps.phase_totals import (
    FORWARD_SYNC,
    GPU_IDLE,
    IN_SCHEMA_ORDER,
    OPTIMIZER_SYNC,
    PhaseTotals,
)
from ddpjobs.observe.steps.repeats import Repeats
from ddpjobs.store.schema import (
    CHECKSUMS,
    LOSS,
    LOSSES,
    NETWORK,
    OVERLAP,
    PHASES,
    STEPS,
    TRAINING,
    Row,
    Table,
)

_SHARD_FACTS = "forward_gathers", "forward_gathered", "backward_gathered", "gradient_width"


class StepWriter:
    """The half of `StepRows` that comes after the marks have been read."""

    def __init__(self, add: Callable[[Table, Row], None], first_step: int, *, has_phases: bool) -> None:
        self.infers = True
        """False in a script that uses `Job`, whose steps are those of `job.steps`, except under `Join`."""
        self._counts_epochs = True
        self.next_step, self.epoch, self.to_unix = first_step, -1, 0.0
        self._add, self._has_phases = add, has_phases
        self.repeats = Repeats(add, lambda: self.next_step)
        self._last_row: Row = ()
        self._is_on_gpu = self._is_sharded = False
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

    def _write_like_steps(self, like: LikeSteps, sync_part: int | None) -> None:
        """They have the epoch, the samples and the facts of the last row."""
        steps = range(self.next_step, self.next_step + like.count)
        epoch, samples, passes = self._last_row[1], self._last_row[4], []
        drawn: dict[EpochChecksum, list[Sequence[list[int] | None]]] = {}
        for note, values in like.notes():
            if note[0] == "backward":
                passes.append(values)
            elif note[0] == "got":
                drawn.setdefault(note[1], []).append(values)
        for source, columns in drawn.items():
            source.take_many_indices(list(chain.from_iterable(zip(*columns, strict=True))))
            self._feeding[source] = source.start.last_step = steps[-1]
        add, seconds = self._add, like.seconds(sync_part)
        starts, phases = like.column(like.marks.times, 0), zip(*IN_SCHEMA_ORDER(seconds), strict=True)
        for step, start, its in zip(steps, starts, phases, strict=True):
            add(STEPS, (step, epoch, start + self.to_unix, sum(its), samples, *its))
        self._is_sharded |= any(seconds[OPTIMIZER_SYNC])
        for step, *its_seconds in zip(steps, *seconds, strict=True) if self._is_on_gpu or self._is_sharded else ():
            self._write_overlap(step, its_seconds)
        for step, losses in zip(steps, zip(*passes, strict=True), strict=False):
            self._write_loss(step, list(filter(None, losses)), samples)
        self.next_step = steps[-1] + 1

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
