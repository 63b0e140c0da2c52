"""The global generators of torch, Python and numpy: their state for a checkpoint, and their seeds for a sample."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

RandomState = dict[str, Any]
Stage = Literal["init", "after-outer", "epoch", "after-loop", "loop"]

_KEPT_AT_EACH_END = 3
_ODD = 0x9E3779B1  # Times an odd number, distinct indices stay distinct in the 32 bits that the generators take.


def random_state(device: torch.device) -> RandomState:
    """In types that `weights_only=True` loads."""
    version, words, gauss = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
    }
    return state | {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def set_random_state(state: RandomState, device: torch.device) -> None:
    version, words, gauss = state["python"]
    torch.set_rng_state(state["torch"].clone())
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


class Trail:
    """The random state at the places that a resumed script passes on its way back, such as the top of the epoch.

    With each put back there, the script draws what it drew before: a shuffle, a split, a subset.
    """

    def __init__(self, device: torch.device, saved: dict[str, RandomState]) -> None:
        self._device, self.states = device, saved

    def note(self, kind: Stage, number: int = 0) -> None:
        self.states[f"{kind} {number}"] = random_state(self._device)
        same_kind = [key for key in self.states if key.startswith(f"{kind} ")]
        for key in same_kind[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]:
            del self.states[key]

    def revisit(self, kind: Stage, number: int = 0) -> None:
        if state := self.states.get(f"{kind} {number}"):
            set_random_state(state, self._device)

    def forget(self, *kinds: Stage) -> None:
        self.states = {key: state for key, state in self.states.items() if key.partition(" ")[0] not in kinds}


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


@contextmanager
def random_state_kept() -> Iterator[None]:
    """For loading in the rank's own process, which then draws as little from the script's numbers as a worker does."""
    torchs, pythons, numpys = torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        torch.set_rng_state(torchs)
        random.setstate(pythons)
        np.random.set_state(numpys)


def _seed(base: int, index: int) -> None:
    seed = (base + index * _ODD) % 2**32
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed ^ _ODD)  # With torch's seed, it would give torch's bits.


def only_looks_up(dataset: object) -> bool:
    """Whether a data set is of a type that draws no random numbers. Seeding would cost more than its look-ups do."""
    if type(dataset) is Subset:
        return only_looks_up(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(only_looks_up, dataset.datasets))
    return type(dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, tuple, range)


def draws_at_random(dataset: Any, index: int) -> bool:
    """Whether reading a sample moves one of the global generators."""

    def next_draws(reads: bool) -> tuple[float, ...]:
        _seed(0, index)
        if reads:
            dataset[index]
        return torch.rand((), device="cpu").item(), random.random(), np.random.rand()

    with random_state_kept():
        return next_draws(reads=True) != next_draws(reads=False)


def _takes_batches(dataset: object) -> bool:
    if isinstance(dataset, Subset):
        return _takes_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


class SeededIndices(list[int]):
    """A batch's indices, with the seed of their pass."""

    def __init__(self, indices: Sequence[int], seed: int) -> None:
        super().__init__(indices)
        self.seed = seed


class Seeded:
    """A data set whose samples do not depend on which worker loads them, or on what it loaded before.

    Its attributes are the inner data set's, since a `worker_init_fn` finds this one in `get_worker_info()`.
    """

    _inner: Any

    def __init__(self, dataset: object) -> None:
        vars(self)["_inner"] = dataset

    def __getitems__(self, batch: SeededIndices) -> Any:
        base, indices = batch.seed, list(batch)
        if _takes_batches(self._inner):
            _seed(base, indices[0])
            return self._inner.__getitems__(indices)
        if only_looks_up(self._inner):
            _seed(base, indices[0])  # For collate_fn.
            return [self._inner[index] for index in indices]
        samples = []
        for index in indices:
            _seed(base, index)
            samples.append(self._inner[index])
        return samples

    def __getitem__(self, index: int) -> Any:
        return self._inner[index]

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)

    def __reduce__(self) -> tuple[type["Seeded"], tuple[object]]:
        return Seeded, (self._inner,)
