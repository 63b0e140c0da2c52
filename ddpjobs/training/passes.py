"""One run of `job.steps` over an iterable, which may begin where an earlier attempt left it."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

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


def length_of(iterable: Iterable[Any]) -> int | None:
    """In the unit of an offset: samples for a `Loader`, and items for anything else."""
    try:
        return len(iterable.dataset if isinstance(iterable, Loader) else iterable)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError, OverflowError):  # A DataLoader has the method where its data set has none.
        return None


class Pass:
    def __init__(
        self, iterable: Iterable[Any], offset: int = 0, *, moved_on: bool = False, length: int | None = None
    ) -> None:
        """`moved_on`: the iterable itself starts at the offset. Any other but a `Loader` is read up to there."""
        self.source, self.offset, self.length = iterable, offset, length or length_of(iterable)
        self._items: Iterator[tuple[Any, Step]]
        self._ahead: list[tuple[Any, Step]] = []
        if isinstance(iterable, Loader):
            self.remaining: int | None = iterable.count_from(offset)
            """The steps to come, if the iterable tells."""
            self._items = ((batch, Step(s.size, s.total)) for batch, s in iterable.one_pass(filler=True, offset=offset))
        else:
            self.remaining = None if self.length is None else max(0, self.length - offset)
            items = iter(iterable)
            deque(itertools.islice(items, 0 if moved_on else offset), maxlen=0)
            self._items = ((batch, Step(count_samples(batch), None)) for batch in items)

    def __iter__(self) -> Iterator[tuple[Any, Step]]:
        while item := self._ahead.pop() if self._ahead else next(self._items, None):
            self.offset += item[1].total or 1
            self.remaining = self.remaining - 1 if self.remaining else None  # A length may be an estimate.
            yield item

    def has_more(self) -> bool:
        """Where the length does not tell, it fetches the next item now."""
        if self.remaining is not None:
            return self.remaining > 0
        self._ahead = self._ahead or list(itertools.islice(self._items, 1))
        return bool(self._ahead)
