"""Notices a `break` from `job.steps` even if a variable keeps the loop open, as `bar = tqdm(job.steps(...))` does."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ddpjobs.training.state.frames import is_closed_by_end_of, script_place


class BreakableSteps:
    """Each `for` gets an iterator of its own, which Python closes when the loop is left."""

    def __init__(self, steps: Generator[Any, None, None], on_break: Callable[[], None]) -> None:
        self._steps, self._on_break = steps, on_break
        self.close = steps.close

    def __next__(self) -> Any:
        return next(self._steps)

    def __iter__(self) -> Iterator[Any]:
        """A chain has no `close`, which a wrapper might call on only some ranks, as a disabled tqdm does."""
        return itertools.chain(self._until_left())

    def _until_left(self) -> Iterator[Any]:
        loop = script_place()
        try:
            # `yield from` would close the steps too, and the script may go on with them.
            for batch in self._steps:  # noqa: UP028
                yield batch
        except GeneratorExit:
            if not sys.is_finalizing() and is_closed_by_end_of(loop):
                self._on_break()
            raise
