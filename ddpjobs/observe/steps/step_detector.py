"""Finds the steps and evaluations of a script that does not say where they are. It sees only notes and times.

What a stretch of time belongs to is known only afterwards: a batch may be for training or for evaluation, and a
forward pass after an optimizer's step may begin the next step or, in a GAN, the second half of this one. So time
first goes to a `_Stretch`, which is settled at the next batch or update.
"""

from collections.abc import Callable

from ddpjobs.observe.steps.checksums import EpochChecksum
from ddpjobs.observe.steps.events import EVALUATION, NO_WEIGHTS, TRAINING
from ddpjobs.observe.steps.losses import PassLoss
from ddpjobs.observe.steps.phase_totals import PhaseTotals

_NO_OPTIMIZER = -1
_MAX_BATCHES = 10_000
"""A script that only ever loads must not fill the memory."""


class _Stretch(PhaseTotals):
    __slots__ = (
        "evaluates",
        "fetched",
        "infers",
        "inputs",
        "ran_out",
        "shadows",
        "so_far",
        "took_over",
        "trains",
        "updates",
    )

    def __init__(self, start: float) -> None:
        super().__init__(start)
        self.fetched = self.ran_out = self.trains = self.infers = self.evaluates = False
        self.took_over = False
        """Whether it got batches that were set aside."""
        self.inputs: int | None = None
        """The samples that its forward passes were given."""
        self.updates: set[int] = set()
        self.shadows = 0
        self.so_far: list[float] | None = None
        """Its seconds at the last update, evaluated batch or end of an epoch. At the script's end, no more counts."""


class StepDetector:
    """Its public methods are named after the notes. `now` is the time of the note."""

    def __init__(
        self, on_step: Callable[[PhaseTotals, int], None], on_evaluation: Callable[[PhaseTotals], None]
    ) -> None:
        """`on_step` also gets the step's samples, or -1."""
        self._on_step, self._on_evaluation = on_step, on_evaluation
        self._stretch: _Stretch | None = None
        self._step: _Stretch | None = None
        self._evaluation: _Stretch | None = None
        self._ahead: dict[EpochChecksum, list[int]] = {}
        """For each epoch that fed the last step, the batches that it left over."""
        self._set_aside: dict[EpochChecksum, list[int]] = {}
        """Batches that were fetched before another DataLoader began, such as an evaluation's."""
        self._exchanges_per_step = 1
        self._has_stepped = False
        self._is_steady = False
        """Whether the last step used as many batches as it fetched."""

    @property
    def current(self) -> PhaseTotals | None:
        """Where time goes now."""
        return self._stretch or self._evaluation or self._step

    @property
    def unfinished_step(self) -> PhaseTotals | None:
        """The part of a step that has begun to train, and has not reached its update."""
        if self._stretch and self._stretch.trains:
            return self._stretch
        return None if self.steps_held else self._step

    @property
    def steps_held(self) -> int:
        """1 while a step has been taken, and is not yet known to be over."""
        return int(bool(self._step and self._step.updates))

    def ask(self, now: float, source: EpochChecksum | None) -> None:
        if (stretch := self._stretch) and (stretch.trains or stretch.infers or stretch.ran_out):
            stretch.fetched |= stretch.trains  # Some scripts fetch the next batch between forward and backward.
            self._settle()
        elif stretch and source is None and any(stretch.batches.values()):
            self._set_aside, stretch.batches = stretch.batches, {}
            if not (self._step or self._has_stepped):  # Usually the script has only peeked at a batch.
                self._stretch = None
        stretch = self._open(now)
        stretch.fetched = True
        if source:
            stretch.batches.setdefault(source, [])

    def got(self, now: float, source: EpochChecksum, samples: int, indices: list[int] | None = None) -> None:
        source.take_indices(indices)
        if len(sizes := self._open(now).batches.setdefault(source, [])) < _MAX_BATCHES:
            sizes.append(samples)

    def ran_out(self, now: float) -> None:
        stretch = self._open(now)
        stretch.ran_out, stretch.so_far = True, stretch.seconds.copy()

    def call(self, now: float, kind: int, samples: int | None) -> None:
        if kind == NO_WEIGHTS:
            return
        if kind == TRAINING and self._stretch and self._ends_an_evaluation(self._stretch):
            self._settle()
        stretch = self._open(now)
        if samples is not None and kind != EVALUATION:
            stretch.inputs = (stretch.inputs or 0) + samples
        if kind == TRAINING:
            stretch.trains = True
            if stretch.fetched and self.steps_held:  # Were this step to hang, the one before would be on record.
                self._end_step()
        else:
            stretch.infers = True
            stretch.evaluates |= kind == EVALUATION

    def inferred(self, now: float) -> None:
        if self._stretch:
            self._stretch.so_far = self._stretch.seconds.copy()

    def backward(self, now: float, exchanges: int, size: int, loss: PassLoss | None = None) -> None:
        stretch = self._open(now)
        stretch.trains = True
        stretch.note_backward(exchanges, size, loss)

    def optimize(self, now: float) -> None:
        if self._stretch and self._stretch.infers and not self._stretch.trains and self._stretch.fetched:
            self._settle()
        self._open(now)

    def update(self, now: float, key: int) -> None:
        stretch = self._open(now)
        stretch.trains = True
        stretch.updates.add(key)
        self._settle()
        if step := self._step:
            step.so_far, self._exchanges_per_step = step.seconds.copy(), step.exchanges or self._exchanges_per_step

    def join(self, now: float) -> None:
        self._settle()
        self._open(now)

    def shadow(self, now: float) -> None:
        """A step of the other ranks has as many exchanges as this rank's last had."""
        stretch = self._open(now)
        stretch.shadows += 1
        if stretch.shadows >= self._exchanges_per_step:
            stretch.fetched = True
            self.update(now, _NO_OPTIMIZER)
            self._open(now)

    def set_up(self, now: float) -> None:
        """What came before was a peek at a batch, or a trial of the model."""
        if not (self._has_stepped or self.steps_held):
            self._end_evaluation()
            self._stretch = self._step = None

    def end_held_step(self) -> None:
        if self.steps_held:
            self._end_step()

    def end_steady_step(self) -> bool:
        """Right after an update, when a step like it is known to follow. True if that one will have as many samples."""
        self.end_held_step()
        return self._is_steady

    def finish(self) -> None:
        stretch, step = self._stretch, self._step
        if stretch and not stretch.trains and stretch.infers and (stretch.fetched or stretch.evaluates):
            stretch.seconds = stretch.so_far or stretch.seconds
            self._settle()
        elif stretch and not stretch.trains and stretch.so_far:
            stretch.seconds = stretch.so_far
            self._settle()
        elif step and step.so_far and step.updates:
            step.seconds = step.so_far
        self._stretch = None
        self._end_evaluation()
        if self.steps_held:
            self._end_step()
        self._step = None

    def _open(self, now: float) -> _Stretch:
        if self._stretch is None:
            self._stretch = _Stretch(now)
        return self._stretch

    def _ends_an_evaluation(self, stretch: _Stretch) -> bool:
        """As opposed to being a teacher's pass over a training batch."""
        if stretch.trains or not (stretch.infers or stretch.ran_out):
            return False
        if not stretch.fetched:
            return stretch.evaluates
        return bool(self._evaluation and stretch.batches.keys() & self._evaluation.batches.keys())

    def _settle(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch is None:
            return
        if stretch.trains:
            self._train(stretch)
        elif (stretch.infers and (stretch.fetched or stretch.evaluates)) or self._evaluation:
            self._evaluate(stretch)
        elif step := self._step:
            if stretch.so_far:
                step.so_far = [mine + theirs for mine, theirs in zip(step.seconds, stretch.so_far, strict=True)]
            step.absorb(stretch)

    def _train(self, stretch: _Stretch) -> None:
        self._end_evaluation()
        if self._set_aside:
            if self._has_stepped or not stretch.batches:
                for source, sizes in self._set_aside.items():
                    stretch.batches[source] = sizes + stretch.batches.get(source, [])
            self._set_aside, stretch.took_over = {}, True
        step = self._step
        if step and step.updates and (stretch.fetched or step.shadows or stretch.updates & step.updates):
            self._end_step()
        if (step := self._step) is None:
            self._step = stretch
            return
        step.absorb(stretch)
        if not step.updates and stretch.inputs is not None:
            step.inputs = (step.inputs or 0) + stretch.inputs
        step.updates |= stretch.updates
        step.shadows += stretch.shadows

    def _evaluate(self, stretch: _Stretch) -> None:
        if self.steps_held:
            self._end_step()
        for source, sizes in stretch.batches.items():
            if sizes and source in self._ahead:  # The next training batch was fetched before the evaluation.
                self._set_aside[source] = sizes[-1:]
        stretch.batches = {source: [] for source in stretch.batches if source not in self._ahead}
        if self._evaluation:
            self._evaluation.absorb(stretch)
            self._evaluation.batches = stretch.batches or self._evaluation.batches
        else:
            self._evaluation = stretch

    def _end_evaluation(self) -> None:
        if evaluation := self._evaluation:
            self._evaluation = None
            self._on_evaluation(evaluation)

    def _end_step(self) -> None:
        step, self._step, self._has_stepped = self._step, None, True
        assert step
        self._on_step(step, 0 if step.shadows else self._samples_of(step))

    def _samples_of(self, step: _Stretch) -> int:
        """A backward pass uses one batch of each DataLoader.

        One more is left for later, since Accelerate and Lightning fetch ahead. Several more were skipped.
        """
        used, ahead = [], {}
        for source, sizes in step.batches.items():
            waiting = self._ahead.get(source, []) + sizes
            if len(waiting) > (count := max(step.backwards, 1)) + 1:
                del waiting[:-count]
            used += waiting[:count]
            ahead[source] = waiting[count:]
        self._is_steady, self._ahead = ahead == self._ahead and not step.took_over, ahead
        if used and min(used) >= 0:
            return sum(used)
        return -1 if step.inputs is None else step.inputs
