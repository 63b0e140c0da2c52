"""Makes each pass over a script's own DataLoader follow from a little state, so that a resumed run can repeat it."""

import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils import worker

from ddpjobs.training.data.epoch_iterator import length_of
from ddpjobs.training.data.loader import InternalDataLoader
from ddpjobs.training.rng import PrivateRandomState, random_state, seed_all, set_random_state
from ddpjobs.training.state.generators import generator_state, generators_of, restored_generator
from ddpjobs.training.state.values import SCALARS

EPOCH_COUNT = "_ddpjobs_passes"
"""An attribute of the DataLoader. It is saved as any other that changes."""

_CPU = torch.device("cpu")


@dataclass
class DataLoaderEpoch:
    loader: "weakref.ref[DataLoader[Any]]"
    number: int
    starts: list[Any]
    """What it drew from when it was opened, and when it gave its first batch."""
    settings: list[dict[str, Any]]
    """The numbers of its loader's parts that never change, such as a batch size. A resumed script may give others."""

    def saved_starts(self) -> list[Any]:
        if (loader := self.loader()) is not None:
            _keep_unchanged(self.settings, loader)

        def changing(numbers: list[dict[str, Any]]) -> list[dict[str, Any]]:
            pairs = zip(numbers, self.settings, strict=False)
            return [{name: value for name, value in one.items() if name not in fixed} for one, fixed in pairs]

        return [start | {"numbers": changing(start["numbers"])} for start in self.starts]


def epoch_of(iterator: object) -> DataLoaderEpoch | None:
    found: DataLoaderEpoch | None = getattr(iterator, "__dict__", {}).get("_ddpjobs_start")
    return found


def position_of(iterator: Any) -> dict[str, Any]:
    epoch = epoch_of(iterator)
    starts = epoch.saved_starts() if epoch else []
    return {"pass": epoch.number if epoch else -1, "batches": iterator._num_yielded, "starts": starts}


class DataLoaderTracker:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.targets: dict[int, dict[str, Any]] = {}
        """By a loader's id, the place to which it is to skip. Its passes before that one are empty."""
        self._iterators: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()
        self._settings: weakref.WeakKeyDictionary[object, list[dict[str, Any]]] = weakref.WeakKeyDictionary()
        self._expected: list[dict[str, Any]] = []
        self._keys: Mapping[int, str] = {}

    def open_epochs(self, keys: Mapping[int, str]) -> list[dict[str, Any]]:
        """How each open pass began. `keys` are those of the loaders, by id."""
        return [
            {
                "key": keys.get(id(loader)),
                "looks": _signature(loader),
                "pass": epoch.number,
                "starts": epoch.saved_starts(),
            }
            for epoch in filter(None, map(epoch_of, list(self._iterators)))
            if (loader := epoch.loader()) is not None
        ]

    @contextmanager
    def replaying(self, epochs: list[dict[str, Any]], keys: Mapping[int, str]) -> Iterator[None]:
        """While a resumed loop drops what was done. Its iterable may open a pass, with no steps to draw before that."""
        self._expected, self._keys = list(epochs), keys
        try:
            yield
        finally:
            self._expected = []

    def _expected_starts(self, loader: DataLoader[Any], number: int) -> list[Any]:
        key = self._keys.get(id(loader))
        for at, one in enumerate(self._expected):
            if one["pass"] == number and (one["key"] == key if key else one["looks"] == _signature(loader)):
                return list(self._expected.pop(at)["starts"])
        return []

    def make_iterator(self, loader: DataLoader[Any], iterate: Callable[[DataLoader[Any]], Any]) -> Iterator[Any]:
        """In place of `iter(loader)`. `iterate` is torch's own."""
        if isinstance(loader, InternalDataLoader) or get_worker_info():
            return iterate(loader)  # type: ignore[no-any-return]
        number, settings = vars(loader).get(EPOCH_COUNT, 0), self._settings.setdefault(loader, _numbers(loader))
        vars(loader)[EPOCH_COUNT] = number + 1
        if (target := self.targets.get(id(loader))) and number < target["pass"]:
            return iter(())
        starts = self.targets.pop(id(loader))["starts"] if target else self._expected_starts(loader, number)
        if target:
            vars(loader)[EPOCH_COUNT] = (number := target["pass"]) + 1
        if starts:
            _set_order_state(loader, starts[0])
        _keep_unchanged(settings, loader)
        epoch = DataLoaderEpoch(weakref.ref(loader), number, [_order_state(loader)], settings)
        seed = xxhash.xxh32_intdigest(torch.get_rng_state().numpy().tobytes() + f"{number} {self._rank}".encode())
        iterator = (
            _iter_persistent(loader, iterate, number, seed) if loader.persistent_workers and number else iterate(loader)
        )
        vars(iterator).pop("_next_data", None)
        vars(iterator)["_ddpjobs_start"] = epoch
        self._iterators[iterator] = None
        if not loader.num_workers:
            _hook_first_batch(
                iterator, epoch, starts[1:], seed if isinstance(loader.dataset, IterableDataset) else None
            )
        for _ in range(target["batches"] if target else 0):
            next(iterator, None)
        return iterator  # type: ignore[no-any-return]


def end_epoch(iterator: Any) -> None:
    def no_data() -> None:
        raise StopIteration

    vars(iterator)["_next_data"] = no_data


def _signature(loader: DataLoader[Any]) -> str:
    """What tells a loader that no variable holds."""
    return f"{type(loader.dataset).__name__} {length_of(loader.dataset)} {loader.batch_size}"  # type: ignore[arg-type]


def _parts(loader: DataLoader[Any]) -> list[Any]:
    parts = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.dataset
    return [part for part in parts if hasattr(part, "__dict__")]


def _order_state(loader: DataLoader[Any]) -> dict[str, Any]:
    """All that the order of its samples may follow from, such as the epoch that its sampler was told."""
    return {
        "random": random_state(_CPU),
        "generators": [generator_state(one) for one in generators_of(loader)],
        "numbers": _numbers(loader),
    }


def _numbers(loader: DataLoader[Any]) -> list[dict[str, Any]]:
    return [{k: v for k, v in vars(part).items() if type(v) in SCALARS - {str}} for part in _parts(loader)]


def _keep_unchanged(settings: list[dict[str, Any]], loader: DataLoader[Any]) -> None:
    for fixed, now in zip(settings, _numbers(loader), strict=False):
        for name in [name for name, value in fixed.items() if now.get(name) != value]:
            del fixed[name]


def _set_order_state(loader: DataLoader[Any], state: dict[str, Any]) -> None:
    set_random_state(state["random"], _CPU)
    for generator, saved in zip(generators_of(loader), state["generators"], strict=False):
        restored_generator(generator, saved)
    for part, numbers in zip(_parts(loader), state["numbers"], strict=False):
        vars(part).update({name: value for name, value in numbers.items() if name in vars(part)})


def _hook_first_batch(iterator: Any, epoch: DataLoaderEpoch, starts: list[Any], seed: int | None) -> None:
    """Without workers, a sampler draws when the first batch is asked for.

    A stream draws all along, between the script's own draws. So it gets generators of its own, as in a worker.
    """
    reference, fetch = weakref.ref(iterator), type(iterator)._next_data

    def first() -> Any:
        this: Any = reference()
        del vars(this)["_next_data"]
        if (loader := epoch.loader()) is not None:
            if starts:
                _set_order_state(loader, starts[0])
            epoch.starts = [*epoch.starts, _order_state(loader)]
        if seed is None:
            return fetch(this)
        generators = PrivateRandomState(seed)
        vars(this)["_next_data"] = lambda: generators.call(fetch, reference())
        return this._next_data()

    vars(iterator)["_next_data"] = first


def _iter_persistent(loader: DataLoader[Any], iterate: Callable[[DataLoader[Any]], Any], number: int, seed: int) -> Any:
    """Persistent workers would go on with their random numbers, which no checkpoint has. So each pass seeds them."""
    if loader._iterator is None:  # This is a resumed run. A stream may count its passes, in the workers.
        state = _order_state(loader)
        for _ in range(number if isinstance(loader.dataset, IterableDataset) else 1):
            iterate(loader)
        _set_order_state(loader, state)

    iterator: Any = loader._iterator
    queues = iterator._index_queues
    iterator._index_queues = [_Reseeding(queue, seed) for queue in queues]
    try:
        return iterate(loader)
    finally:
        iterator._index_queues = queues


class _Reseeding:
    """A worker's queue, in which the message that begins a pass also seeds it."""

    def __init__(self, queue: Any, seed: int) -> None:
        self._queue, self._seed = queue, seed

    def put(self, message: Any) -> None:
        self._queue.put(_Seeded(message, self._seed) if isinstance(message, worker._ResumeIteration) else message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


@dataclass
class _Seeded:
    message: Any
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _reseed_worker, (self.message, self.seed)


def _reseed_worker(message: Any, seed: int) -> Any:
    """It runs as a worker unpickles the message that begins a pass."""
    if info := get_worker_info():
        seeds = random.Random(f"{seed} {info.id}")
        seed_all(seeds.getrandbits(32))
        for generator in generators_of(info.dataset):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seeds.getrandbits(32)).state
            else:
                (getattr(generator, "manual_seed", None) or generator.seed)(seeds.getrandbits(32))
    return message
