"""Compares the starts of epochs, and of a DataLoader's workers, for the same order, samples or random draws."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable

from ddpjobs.observe.steps.epoch_start import ORDER_LENGTH, Draws, FirstBatches
from ddpjobs.store.schema import SYMPTOMS, Row, Table

MIN_ORDER_LENGTH = 12
"""A shuffle of fewer samples may come twice by chance."""
MAX_COMPARISONS = 16
_KEPT_EPOCHS, _KEPT_WORKERS = 8, 1024


class Repeats:
    """For the recorder's thread. A row counts how many of the comparisons so far found a repeat."""

    def __init__(self, add: Callable[[Table, Row], None], steps: Callable[[], int]) -> None:
        self._add, self._steps = add, steps
        self.first_epoch: FirstBatches | None = None
        self._waiting: deque[FirstBatches] = deque(maxlen=MAX_COMPARISONS)
        self._judged: deque[FirstBatches] = deque(maxlen=_KEPT_EPOCHS)
        self._worker_draws: dict[int, Draws] = {}
        self._repeats: Counter[str] = Counter()
        self._comparisons: Counter[str] = Counter()
        self._latest: FirstBatches | None = None

    def take_epoch(self, epoch: FirstBatches) -> None:
        """For an epoch that has fed its first step. An evaluation may well repeat itself."""
        self._latest = epoch
        if len(self._waiting) < MAX_COMPARISONS:
            self._waiting.append(epoch)

    def take_draws(self, pid: int, generator: str, fingerprint: int) -> None:
        self._worker_draws.setdefault(pid, {}).setdefault(generator, fingerprint)
        if len(self._worker_draws) > _KEPT_WORKERS:
            del self._worker_draws[next(iter(self._worker_draws))]

    def collect(self, *, wait: bool, last: bool) -> None:
        for epoch in [epoch for epoch in self._waiting if last or epoch.is_complete]:
            self._waiting.remove(epoch)
            if epoch.worker_pids:
                epoch.draws = [self._worker_draws.pop(pid, {}) for pid in epoch.worker_pids]
            self._compare_workers(epoch)
            earlier = (one for one in reversed(self._judged) if one.step < epoch.step and one.has_dataset_of(epoch))
            if before := next(earlier, None):
                self._compare_epochs(before, epoch)
            self._judged.append(epoch)
            self.first_epoch = self.first_epoch or epoch
        self._check_for_cycle()

    def _compare_workers(self, epoch: FirstBatches) -> None:
        workers, batches = len(epoch.worker_pids), epoch.batches
        if epoch.is_stream and workers > 1 and len(batches) == 3 and batches[0] != batches[2]:
            self._count("same samples in workers", batches[0] == batches[1], epoch.dataset_name, str(workers))
        # A stream's workers may shuffle alike on purpose, and then each take a part.
        if not epoch.is_stream and workers > 1 and all(epoch.draws[:2]):
            generator = _shared_generator(*epoch.draws[:2])
            self._count("same draws in workers", bool(generator), generator, str(workers))
        if not (workers or epoch.is_stream or self._comparisons["own generator"]):
            for generator in [name for name in epoch.draws[0] if name.startswith("the ")][:1]:
                self._count("own generator", True, generator, "")

    def _compare_epochs(self, before: FirstBatches, epoch: FirstBatches) -> None:
        detail = "set_epoch" if epoch.has_set_epoch else ""
        if epoch.is_stream:
            is_told = before.number != epoch.number
            if is_told and epoch.worker_pids and epoch.worker_pids == before.worker_pids:
                is_told, detail = False, "persistent_workers"  # Their copies of the stream keep the first number.
            # A stream that shuffles a few files anew may begin with the same one by chance.
            is_reseeded = is_told or _differ(before.draws[0], epoch.draws[0])
            is_same = bool(epoch.batches) and before.batches[:1] == epoch.batches[:1] and not is_reseeded
        else:
            is_same = before.order[:ORDER_LENGTH] == epoch.order[:ORDER_LENGTH]
        is_shuffled = len(set(epoch.order)) >= MIN_ORDER_LENGTH and epoch.order != sorted(epoch.order)
        if epoch.shuffler and (is_shuffled or (epoch.is_stream and epoch.batches)):
            self._count("same order", is_same, epoch.shuffler, detail)
        # Without workers, a dataset that seeds each sample by its index looks the same, as long as the order is.
        if before.draws[0] and epoch.draws[0] and (epoch.worker_pids or not is_same):
            generator = _shared_generator(before.draws[0], epoch.draws[0])
            self._count("same draws in epochs", bool(generator), generator, str(len(epoch.worker_pids)))

    def _check_for_cycle(self) -> None:
        """The last epoch ran out long ago, and its first batch is still in memory."""
        epoch = self._latest
        if epoch and epoch.shuffler and epoch.ran_out and epoch.fetched >= 3 and epoch.first_tensor() is not None:
            length = epoch.last_step + 1 - epoch.step
            if length >= 3 and self._steps() > epoch.last_step + length + 2:
                self._latest = None
                self._count("cached epoch", True, epoch.dataset_name, str(epoch.last_step))

    def _count(self, name: str, is_repeat: bool, subject: str, detail: str) -> None:
        self._repeats[name] += is_repeat
        self._comparisons[name] += 1
        if self._repeats[name] and (total := self._comparisons[name]) <= MAX_COMPARISONS:
            self._add(SYMPTOMS, (name, time.time(), math.nan, self._repeats[name], total, subject, detail))


def _differ(one: Draws, other: Draws) -> bool:
    return any(other.get(generator, fingerprint) != fingerprint for generator, fingerprint in one.items())


def _shared_generator(one: Draws, other: Draws) -> str:
    return next((generator for generator, fingerprint in one.items() if other.get(generator) == fingerprint), "")
