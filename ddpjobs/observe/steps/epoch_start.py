"""How one epoch of one DataLoader begins: its first indices, batches and random draws."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ddpjobs.observe.steps.shuffles import will_shuffle
from ddpjobs.util.log import suppress_and_log

ORDER_LENGTH = 32
DRAWS = "_ddpjobs_draws"
"""The attribute in which a DataLoader's fetcher has the `Draws` of its first batch."""

Draws = dict[str, int]
"""For each random generator that was used, a number that is equal if the draws were."""

_RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


class FirstBatches:
    """The training thread makes it and adds the batches. The recorder's thread does the rest."""

    def __init__(self, iterator: Any) -> None:
        dataset = getattr(iterator, "_dataset", None)
        self.is_stream = bool(getattr(iterator, "_dataset_kind", 0))
        self.dataset_name = type(dataset).__name__
        self.worker_pids: list[int] = [worker.pid for worker in getattr(iterator, "_workers", ())]
        self.order: list[int] = []
        self.batches: list[int] = []
        """Checksums: of the first batch, and for a stream, of the second worker's first and the first one's second."""
        self.draws: list[Draws] = [{}]
        """By worker."""
        self.first_tensor: Callable[[], object] = type(None)
        self.step = self.last_step = self.fetched = 0
        self.ran_out = False
        self._iterator = weakref.ref(iterator)
        self._dataset: Callable[[], object] = type(None)
        with suppress_and_log(TypeError):  # A list has no weak references.
            self._dataset = weakref.ref(dataset)
        source = dataset if self.is_stream else _innermost(getattr(iterator, "_index_sampler", None))
        self.has_set_epoch = hasattr(type(source), "set_epoch")
        own = getattr(source, "__dict__", {})
        self.number = own["epoch"] if type(own.get("epoch")) is int else None
        """What the script has told the sampler or the stream."""
        says_so = own.get("shuffle", own.get("_shuffling", self.has_set_epoch and not self.is_stream))
        shuffles = says_so or isinstance(source, _RANDOM_SAMPLERS) or will_shuffle(source)
        self.shuffler = type(source).__name__ if shuffles else ""
        """The class that is meant to shuffle. An order that was never meant to change is no mistake."""

    def wants_batch(self, number: int) -> bool:
        workers = len(self.worker_pids)
        return not number or (self.is_stream and workers > 1 and number in (1, workers))

    def take_draws(self) -> None:
        """Without workers, the first batch has just been loaded in this process."""
        self.draws = [getattr(getattr(self._iterator(), "_dataset_fetcher", None), DRAWS, {})]

    def take_indices(self, indices: list[int] | None) -> None:
        self.fetched += 1
        if indices and len(self.order) < ORDER_LENGTH:
            self.order += indices[:ORDER_LENGTH]

    @property
    def is_complete(self) -> bool:
        has_enough = self.fetched > len(self.worker_pids) and not 0 < len(self.order) < ORDER_LENGTH
        return has_enough or self.ran_out or self._iterator() is None

    def has_dataset_of(self, other: "FirstBatches") -> bool:
        """A script may make its dataset anew for each epoch."""
        is_same = (dataset := self._dataset()) is not None and dataset is other._dataset()
        return is_same or (bool(self.batches) and self.batches[:1] == other.batches[:1])


def _innermost(sampler: object) -> object:
    for _ in range(8):
        own = getattr(sampler, "__dict__", {})
        if (inner := own.get("batch_sampler", own.get("sampler"))) is None:
            break
        sampler = inner
    return sampler
