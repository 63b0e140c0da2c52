"""One run of `job.steps` over an iterable, which may begin where an earlier attempt left it."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ddpjobs.training.data.loader import Loader
from ddpjobs.training.data.sharding import BatchSlice


@dataclass(slots=True)
class Step:
    """One accumulation window. It has the same number of items on every rank."""

    items: int
    samples: int | None
    """This rank's, by its last item. None if the batches do not tell."""
    total: float | None
    """Those of all ranks, where that is known beforehand."""
    advance: int
    """What it adds to the offset."""
    buffers_from: int = 0
    """A rank with real samples, where rank 0 has filler."""
    loss_weights: list[Any] = field(default_factory=list)
    """What `job.backward` keeps from item to item."""


@dataclass(slots=True)
class MicroBatch:
    """What `job.steps` has yielded last."""

    step: Step
    samples: int | None
    is_last: bool
    backwards: int = 0
    worked: bool = False

    @property
    def is_filler(self) -> bool:
        return self.samples == 0


class EpochStart(NamedTuple):
    offset: int = 0
    moved_on: bool = False
    """Whether the iterable itself starts at the offset."""
    ran_out: bool = False
    """Whether this rank's has ended already."""
    length: int | None = None
    """That of the whole pass, where the iterable's own is not."""


def length_of(iterable: Iterable[Any]) -> int | None:
    """In the unit of an offset: samples for a `Loader`, and items for anything else."""
    try:
        return iterable.samples if isinstance(iterable, Loader) else len(iterable)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError, OverflowError):  # A DataLoader has the method where its data set has none.
        return None


def shard_sizes_checksum(iterable: Iterable[Any]) -> int | None:
    """Of their sizes, for a sharded loader."""
    parts = iterable.shard_sizes if isinstance(iterable, Loader) else None
    return None if parts is None else zlib.crc32(repr(list(parts)).encode())


class EpochIterator:
    """What it says of the steps to come is the same on every rank."""

    def __init__(self, source: Iterable[Any], start: EpochStart, max_steps: float) -> None:
        self.source, self.offset, self.length = source, start.offset, start.length or length_of(source)
        self.ran_out = start.ran_out
        self.steps_per_epoch: int | None = None
        """Those of a whole pass, if the iterable tells."""
        self._steps_left: int | None = None
        self._steps_allowed = max_steps
        self._items: Iterator[tuple[Any, MicroBatch]] = iter(())
        self._prefetched: list[tuple[Any, MicroBatch]] = []

    @property
    def remaining(self) -> int | None:
        """The most steps to come, if that is known."""
        steps = self._steps_allowed if self._steps_left is None else min(self._steps_left, self._steps_allowed)
        return None if steps == math.inf else int(steps)

    @property
    def was_cut_short(self) -> bool:
        return not self._steps_allowed and self._steps_left != 0

    def __iter__(self) -> Iterator[tuple[Any, MicroBatch]]:
        while self._steps_allowed and (pair := self._prefetched.pop() if self._prefetched else next(self._items, None)):
            if (item := pair[1]).is_last:
                self.offset += item.step.advance
                self._steps_left = self._steps_left - 1 if self._steps_left else None  # A length may be an estimate.
                self._steps_allowed -= 1
            yield pair

    def has_more(self) -> bool:
        """Every rank calls it, between steps. Where the length does not tell, it fetches the next step now."""
        if self._steps_left is not None or not self._steps_allowed:
            return bool(self.remaining)
        self._prefetched = self._prefetched or list(itertools.islice(self._items, 1))
        return bool(self._prefetched)


class LoaderIterator(EpochIterator):
    """Each rank can work out every share, so the ranks need not speak."""

    def __init__(self, loader: Loader, start: EpochStart, max_steps: float, accumulate: int) -> None:
        super().__init__(loader, start, max_steps)
        self._steps_left, self.steps_per_epoch = loader.count_from(start.offset), len(loader)
        batches = loader.iter_epoch(filler=True, offset=start.offset, pieces=accumulate)
        self._items = _in_steps(batches, accumulate, iter(_buffer_sources(loader, start.offset, accumulate)))


def _in_steps(
    batches: Iterable[tuple[Any, BatchSlice]], accumulate: int, buffer_sources: Iterator[int]
) -> Iterator[tuple[Any, MicroBatch]]:
    for (batch, piece), number in zip(batches, itertools.cycle(range(accumulate))):
        if number == 0:
            step, samples = Step(accumulate, 0, piece.total, piece.total, next(buffer_sources, 0)), 0
        step.samples = samples = samples + piece.size
        yield batch, MicroBatch(step, piece.size, number == accumulate - 1)


def _buffer_sources(loader: Loader, offset: int, accumulate: int) -> list[int]:
    if loader.shard_sizes is None or not (largest := loader.shard_sizes.index(max(loader.shard_sizes))):
        return []
    pairs = zip(loader.slices_of(0, offset), loader.slices_of(largest, offset), strict=True)
    return [largest if first.size < min(accumulate, other.size) else 0 for first, other in pairs]
