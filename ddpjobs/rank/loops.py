"""Where a rank stands in its epochs and steps, and the loops that move it on."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ddpjobs.observe.recorder import Recorder
from ddpjobs.store.schema import STEPS
from ddpjobs.training.loader import Loader, count_samples


@dataclass(slots=True)
class Step:
    """The step that is under way."""

    samples: int | None
    """This rank's. None if the batch does not tell."""
    total: int | None
    """Those of all ranks, where that is known without asking them."""
    worked: bool = False

    @property
    def is_filler(self) -> bool:
        return self.samples == 0


class Loops:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.step = 0
        self.epoch = 0
        self.current: Step | None = None
        self.expected_steps: int | None = None
        """The step at which training will end, if the loops go on as they are."""
        self._epochs: int | None = None

    def open_epoch(self) -> int | None:
        return None if self._epochs is None else self.epoch

    def epochs(self, n: int) -> Iterator[int]:
        self._epochs = n
        try:
            for self.epoch in range(n):
                yield self.epoch
            self.epoch = n
        finally:
            self._epochs = None

    def steps(self, iterable: Iterable[Any]) -> Iterator[Any]:
        self.expected_steps = self._forecast(iterable)
        epoch = self.open_epoch()
        start, began = time.time(), time.perf_counter()
        for batch, step in _with_steps(iterable):
            self.current, finished = step, False
            try:
                yield batch
                finished = True
            finally:
                self.current = None
                if finished or step.worked:  # A `break` may come before the step's work, or after it.
                    ended = time.perf_counter()
                    samples = -1 if step.samples is None else step.samples
                    self._recorder.add(
                        STEPS, (self.step, -1 if epoch is None else epoch, start, ended - began, samples)
                    )
                    self.step += 1
                    start, began = time.time(), ended

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """For work that interrupts a step and has samples of its own."""
        step, self.current = self.current, None
        try:
            yield
        finally:
            self.current = step

    def _forecast(self, iterable: Iterable[Any]) -> int | None:
        try:
            length = len(iterable)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):  # A DataLoader has the method even where its data set has none.
            return None
        return self.step + length * (1 if self._epochs is None else self._epochs - self.epoch)


def _with_steps(iterable: Iterable[Any]) -> Iterator[tuple[Any, Step]]:
    if isinstance(iterable, Loader):
        return ((batch, Step(share.size, share.total)) for batch, share in iterable.one_pass(filler=True))
    return ((batch, Step(count_samples(batch), None)) for batch in iterable)
