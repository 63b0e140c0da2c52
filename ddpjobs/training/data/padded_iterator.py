"""Iterates over the script's own iterable, whose length may be unknown and may differ between ranks."""

import copy
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpjobs.training.collectives import Collectives
from ddpjobs.training.data.epoch_iterator import EpochIterator, EpochStart, MicroBatch, Step
from ddpjobs.training.data.loader import count_samples
from ddpjobs.training.data.pickling import dump_filler
from ddpjobs.util.errors import UsageError

_EXACT = (range, list, tuple, torch.Tensor, np.ndarray, itertools.count)


class PaddedIterator(EpochIterator):
    """Continues until every rank has run out. A rank that runs out early gets filler batches.

    A step's micro-batches are fetched together, since the last must be known before it runs. Nothing further is
    fetched, so an iterable that saves its own position saves the right one.
    """

    def __init__(
        self,
        source: Iterable[Any],
        start: EpochStart,
        max_steps: float,
        accumulate: int,
        group: Collectives,
        *,
        tracked: bool,
    ) -> None:
        super().__init__(source, start, max_steps)
        self._accumulate = accumulate
        self._group = group
        self._is_even = self._compare_lengths()
        # A tracked iterable could not give a resumed rank its last item again, so the filler would differ.
        self._keeps_a_spare = not (tracked or self._is_even)
        items = iter(() if self.ran_out else source)  # A stateful one that has ended would begin again.
        last = deque(itertools.islice(items, 0 if start.is_advanced else start.offset), maxlen=1)
        self._spare = _SpareBatch(last[0]) if last and self._keeps_a_spare else None
        self._items = self._steps(items)

    def _compare_lengths(self) -> bool:
        """True if the ranks are sure to run out together, and so need no collective at each step."""
        left = None if self.length is None else 0 if self.ran_out else max(0, self.length - self.offset)
        mine = left, self.length, self._accumulate, _has_exact_length(self.source)
        poll = self._group.poll_active(0, mine)
        lefts, lengths, accumulates, exact = zip(*poll[1] if poll else [mine], strict=True)
        if len(set(accumulates)) > 1:
            raise UsageError(
                f"job.steps has accumulate={min(accumulates)} on one rank and {max(accumulates)} on another."
                " Pass the same value on every rank."
            )
        if None not in lefts:
            self._steps_left = -(-max(lefts) // self._accumulate)
            self.steps_per_epoch = -(-max(lengths) // self._accumulate)
        return len(lefts) == 1 or (all(exact) and len(set(lefts)) == 1)

    def _steps(self, source: Iterator[Any]) -> Iterator[tuple[Any, MicroBatch]]:
        while True:
            own = deque(() if self.ran_out else itertools.islice(source, self._accumulate))
            self.ran_out = len(own) < self._accumulate
            if own and self._keeps_a_spare:
                self._spare = _SpareBatch(own[-1])
            if self.ran_out and self._spare and not self._spare.secure():
                self._spare = None
            sizes = list(map(_size_of, own))
            step, filler = self._plan_step(own, sizes)
            if is_short := step.items < self._accumulate:
                self._steps_left = min(1, step.items)
            for number, samples in enumerate(sizes + [0] * (step.items - len(own)), 1):
                batch = own.popleft() if own else self._spare.copy() if self._spare else pickle.loads(filler)
                yield batch, MicroBatch(step, samples, number == step.items)
            if is_short:
                return

    def _plan_step(self, own: deque[Any], sizes: list[int | None]) -> tuple[Step, bytes]:
        """The step, and a pickled filler batch for the ranks that have none of their own."""
        count = sum(1 if size is None else size for size in sizes)
        step = Step(len(own), None if None in sizes else count, None, len(own))
        details = (len(own), not self._spare) if self.ran_out else None
        if self._is_even or not (poll := self._group.poll_active(count, details)):
            return step, b""
        step.total, all_details = poll
        if not all_details:
            return step, b""
        holdings = [details or (self._accumulate, False) for details in all_details]
        counts = [items for items, _ in holdings]
        step.items = step.advance = max(counts)
        step.buffers_from = counts.index(step.items)
        if any(needs_filler and items < step.items for items, needs_filler in holdings):
            return step, self._group.broadcast(lambda: dump_filler(own[-1]), step.buffers_from)
        return step, b""


def _has_exact_length(source: object) -> bool:
    """The length of an IterableDataset, or of a sampler that packs batches by tokens, is often an estimate."""
    if type(source) is not DataLoader:
        return type(source) in _EXACT
    samplers = source.sampler, source.batch_sampler, getattr(source.batch_sampler, "sampler", None)
    own = (sampler for sampler in samplers if sampler is not None and type(sampler) not in _EXACT)
    is_torchs = all(type(sampler).__module__.startswith("torch.") for sampler in own)
    return is_torchs and not isinstance(source.dataset, IterableDataset)


def _size_of(batch: object) -> int | None:
    if type(batch) is list and batch and all(isinstance(sample, str | int | float) for sample in batch):
        return len(batch)
    return count_samples(batch)


class _SpareBatch:
    """A batch that may be needed again as filler, kept safe from a script that changes its batches in place."""

    def __init__(self, batch: Any) -> None:
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._batch = _map_batch(batch, self._note_version)

    def secure(self) -> bool:
        """Copies the tensors, which would cost too much at every step. False if they were already changed in place."""
        if any(tensor._version != version for tensor, version in self._versions):
            return False
        if self._versions:
            self._batch, self._versions = self.copy(), []
        return True

    def copy(self) -> Any:
        return _map_batch(self._batch, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))

    def _note_version(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_inference():
            self._versions.append((tensor, tensor._version))
        return tensor


def _map_batch(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if type(batch) in (list, tuple):
        return type(batch)(_map_batch(part, change) for part in batch)
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        for key in list(batch):
            batch[key] = _map_batch(batch[key], change)
    return batch
