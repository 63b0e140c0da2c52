"""The loader behind `job.loader`: the same global batches on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpjobs.config.errors import UsageError
from ddpjobs.training.randomness import Seeded, SeededIndices, only_looks_up, random_state_kept
from ddpjobs.training.shares import Share, count_batches, share_of

_OURS = {
    "batch_size": "Give global_batch_size, the samples of one step over all ranks.",
    "sampler": "It chooses the samples itself; see shuffle and seed.",
    "batch_sampler": "It makes the batches itself; see global_batch_size.",
    "in_order": "Batches must come in the same order on every rank.",
}


class _Batches:
    """A batch sampler that is told its batches before each pass."""

    def __init__(self) -> None:
        self.order: np.ndarray[Any, Any] = np.empty(0, "int64")
        self.shares: list[Share] = []
        self.seed: int | None = None
        """For a `Seeded` data set. It travels with each batch, since workers may outlive a pass."""

    def __iter__(self) -> Iterator[Any]:
        order, seed = self.order, self.seed
        # DDP needs every rank in every step, so an empty share gets one sample as filler.
        batches = (order[share.start : share.stop].tolist() or [int(order[0])] for share in self.shares)
        return batches if seed is None else (SeededIndices(batch, seed) for batch in batches)

    def __len__(self) -> int:
        return len(self.shares)


class Loader:
    """Pass it to `job.steps` to train, or to `job.evaluate`. Its length is the number of global batches."""

    def __init__(
        self,
        dataset: Any,
        *,
        rank: int,
        world_size: int,
        place: Callable[[], Sequence[int]],
        global_batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        options: Mapping[str, Any],
        on_plain_pass: Callable[[], None] = lambda: None,
    ) -> None:
        """`place` tells where the script is in its loops, by numbers that are the same in a resumed run."""
        _check(dataset, global_batch_size, seed, drop_last, options)
        self.dataset, self.global_batch_size = dataset, int(global_batch_size)
        self._rank, self._world_size, self._place = rank, world_size, place
        self._shuffle, self._seed, self._drop_last = bool(shuffle), int(seed), bool(drop_last)
        self._may_draw = not only_looks_up(dataset) or options.get("collate_fn") is not None
        self._on_plain_pass = on_plain_pass
        self._laps: tuple[Sequence[int], int] = (), 0
        """The whole passes that the script has made by itself at one place."""
        self._batches = _Batches()
        # With a generator of its own, a DataLoader draws its workers' seeds without touching the script's.
        self._generator = torch.Generator()
        source: Any = Seeded(dataset) if self._may_draw else dataset
        self._loader = DataLoader(source, batch_sampler=self._batches, **{"generator": self._generator, **options})

    def __len__(self) -> int:
        return self.count_from(0)

    def count_from(self, offset: int) -> int:
        """The global batches that follow so many samples."""
        return count_batches(max(0, len(self.dataset) - offset), self.global_batch_size, self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches, without filler. So the ranks may get different numbers of them."""
        place = self._place()
        lap = self._laps[1] if self._laps[0] == place else 0
        if self._shuffle:
            self._on_plain_pass()
        yield from self.without_filler(lap)
        self._laps = place, lap + self._shuffle

    def without_filler(self, lap: int = 0) -> Iterator[Any]:
        return (batch for batch, _ in self.one_pass(filler=False, lap=lap))

    def recipe(self) -> dict[str, int]:
        """What the ranks must agree on, if their shares are to fit together."""
        return {
            "samples": len(self.dataset),
            "global_batch_size": self.global_batch_size,
            "shuffle": self._shuffle,
            "seed": self._seed if self._shuffle else 0,
            "drop_last": self._drop_last,
        }

    def one_pass(self, *, filler: bool, offset: int = 0, lap: int = 0) -> Iterator[tuple[Any, Share]]:
        """The batches after the first `offset` samples. Their order follows from the seed, the place and the lap."""
        entropy = [self._seed, *self._place(), *[lap] * bool(lap)]
        samples, size = len(self.dataset), self.global_batch_size
        shares = [
            share_of(n, samples - offset, size, self._rank, self._world_size) for n in range(self.count_from(offset))
        ]
        self._batches.shares = shares = [share for share in shares if filler or share.size]
        draws = np.random.default_rng(entropy)
        self._batches.order = (draws.permutation(samples) if self._shuffle else np.arange(samples))[offset:]
        self._batches.seed = int(draws.integers(2**32)) if self._may_draw else None
        self._generator.manual_seed(int(np.random.default_rng([*entropy, self._rank + 1]).integers(2**63)))
        in_process = self._may_draw and not self._loader.num_workers
        yield from zip(_keeping_random_state(self._loader) if in_process else self._loader, shares, strict=True)


def _keeping_random_state(loader: DataLoader[Any]) -> Iterator[Any]:
    batches, end = iter(loader), object()
    while True:
        with random_state_kept():
            batch = next(batches, end)
        if batch is end:
            return
        yield batch


def _check(dataset: object, batch_size: object, seed: object, drop_last: bool, options: Mapping[str, Any]) -> None:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise UsageError(
            f"job.loader needs a data set with a length and indices, which {type(dataset).__name__} is not."
            " Pass any other iterable straight to job.steps."
        )
    for name, value, least in (("global_batch_size", batch_size, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise UsageError(f"job.loader's {name} must be a whole number from {least} up, not {value!r}.")
    for name in options.keys() & _OURS.keys():
        raise UsageError(f"job.loader takes no {name}. {_OURS[name]}")
    assert isinstance(batch_size, int | np.integer)
    if not len(dataset):
        raise UsageError("job.loader was given an empty data set. Check the path or the filter that made it.")
    if drop_last and len(dataset) < batch_size:
        raise UsageError(f"drop_last leaves no batch of {batch_size} from {len(dataset)} samples. Use a smaller batch.")


def count_samples(batch: object) -> int | None:
    """The samples in a batch from any other source: the first dimension of its first tensor or array."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((count for part in parts if (count := count_samples(part)) is not None), None)
