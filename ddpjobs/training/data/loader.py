"""The loader behind `job.loader`: each sample once, and the same number of steps on every rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpjobs.training.collectives import Collectives
from ddpjobs.training.data.consistency import find_difference
from ddpjobs.training.data.pickling import borrow, lend
from ddpjobs.training.data.sharding import Share, count_batches, sharer
from ddpjobs.training.rng import Seeded, SeededIndices, only_looks_up, random_state_kept
from ddpjobs.util.errors import UsageError

_OURS = {
    "batch_size": "Give global_batch_size, the samples of one step over all ranks.",
    "sampler": "It chooses the samples itself; see shuffle and seed.",
    "batch_sampler": "It makes the batches itself; see global_batch_size.",
    "in_order": "Batches must come in the same order on every rank.",
}
_PARTS_ADVICE = "Give every rank the whole data set and the same arguments, or its own part with sharded=True."


class _Batches:
    """A batch sampler that is told its batches before each pass."""

    def __init__(self) -> None:
        self.order: np.ndarray[Any, Any] = np.empty(0, "int64")
        self.shares: list[Share] = []
        self.filler: list[int] = []
        """What an empty share gets, since DDP needs every rank in every step."""
        self.seed: int | None = None
        """For a `Seeded` data set. It travels with each batch, since workers may outlive a pass."""

    def __iter__(self) -> Iterator[Any]:
        order, filler, seed = self.order, self.filler, self.seed
        batches = (order[share.start : share.stop].tolist() or filler[:] for share in self.shares)
        return batches if seed is None else (SeededIndices(batch, seed) for batch in batches)

    def __len__(self) -> int:
        return len(self.shares)


class OwnDataLoader(DataLoader[Any]):
    """That of a `Loader`, whose order follows from the script's place alone."""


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
        parts: Sequence[int] | None = None,
        compare_samples: bool = True,
    ) -> None:
        """`place` tells where the script is in its loops, by numbers that are the same in a resumed run.

        With `parts`, the size of each rank's, the data set is this rank's part.
        """
        check_indexable(dataset, "job.loader")
        _check_arguments(global_batch_size, seed, options)
        self.dataset, self.global_batch_size, self.parts = dataset, int(global_batch_size), parts
        self._rank, self._world_size, self._place = rank, world_size, place
        self._shuffle, self._seed, self._drop_last = bool(shuffle), int(seed), bool(drop_last)
        self._check_size()
        self._may_draw = not only_looks_up(dataset) or options.get("collate_fn") is not None
        self._options = options
        # A read would move a stateful data set on, at another point in a resumed run than in an unbroken one.
        self._compare_samples, self._is_agreed = bool(compare_samples) and not hasattr(dataset, "state_dict"), False
        self._borrowed: dict[int, bytes] = {}
        """The filler of a rank whose part is empty, by its size."""
        self._laps: tuple[Sequence[int], int] = (), 0
        """The whole passes that the script has made by itself at one place."""
        self._batches = _Batches()
        # With a generator of its own, a DataLoader draws its workers' seeds without touching the script's.
        self._generator = torch.Generator()
        source: Any = Seeded(dataset) if self._may_draw else dataset
        self._loader = OwnDataLoader(source, batch_sampler=self._batches, **{"generator": self._generator, **options})

    @property
    def samples(self) -> int:
        """Those of all ranks."""
        return len(self.dataset) if self.parts is None else sum(self.parts)

    def __len__(self) -> int:
        return self.count_from(0)

    def count_from(self, offset: int) -> int:
        """The global batches that follow so many samples."""
        return count_batches(max(0, self.samples - offset), self.global_batch_size, self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches, without filler. So the ranks may get different numbers of them."""
        place = self._place()
        lap = self._laps[1] if self._laps[0] == place else 0
        yield from self.without_filler(lap)
        self._laps = place, lap + self._shuffle

    def without_filler(self, lap: int = 0) -> Iterator[Any]:
        return (batch for batch, _ in self.one_pass(filler=False, lap=lap))

    def agree(self, peers: Collectives) -> None:
        """Every rank calls it before a pass that they take together. All raise if their shares would not fit."""
        if not self._is_agreed:
            self._compare(peers)
            self._is_agreed = True
        if self.parts is not None:
            self.parts = peers.all_gather(len(self.dataset))  # A part may grow from pass to pass.
            self._check_size()

    def share_filler(self, peers: Collectives, pieces: int) -> None:
        """Every rank calls it before a pass with filler."""
        if self.parts is not None and not all(self.parts) and (size := self._filler_size(pieces)) not in self._borrowed:
            self._borrowed[size] = peers.broadcast(lambda: self._lend(size), self.parts.index(max(self.parts)))

    def one_pass(self, *, filler: bool, offset: int = 0, lap: int = 0, pieces: int = 1) -> Iterator[tuple[Any, Share]]:
        """The batches after the first `offset` samples. Their order follows from the seed, the place and the lap.

        This rank's share of each comes in so many `pieces`.
        """
        shares, size = self.shares_of(self._rank, offset), self._filler_size(pieces)
        if pieces > 1:
            usual = self._usual_piece(len(self.dataset), pieces)
            shares = [piece for share in shares for piece in share.cut(pieces, usual, self.global_batch_size)]
        shares = [share for share in shares if filler or share.size]
        if not len(self.dataset):
            return ((borrow(self._borrowed[size]), share) for share in shares)
        entropy = [self._seed, *self._place(), *[lap] * bool(lap)]
        return zip(self._load(shares, entropy, size), shares, strict=True)

    def shares_of(self, rank: int, offset: int) -> list[Share]:
        """A rank's share of each global batch that follows so many samples."""
        samples, size = self.samples, self.global_batch_size
        starts = range(offset, offset + size * self.count_from(offset), size)
        batches = (Share(start, stop := min(start + size, samples), stop - start) for start in starts)
        if self.parts is None:
            return [batch.piece(rank, self._world_size) for batch in batches]
        return list(map(sharer(self.parts, rank), batches))

    def _usual_piece(self, held: int, pieces: int) -> int:
        """Of a full batch, on a rank that holds so many samples."""
        all_held = held * self._world_size if self.parts is None else self.samples
        return -(-self.global_batch_size * held // (all_held * pieces))

    def _filler_size(self, pieces: int) -> int:
        """BatchNorm refuses one sample. So it is two, unless no real batch beside it is that large."""
        if self.parts is None and pieces == 1:
            return 1
        return min(2, self._usual_piece(max(self.parts or [self.samples]), pieces))

    def _load(self, shares: list[Share], entropy: list[int], filler: int) -> Iterator[Any]:
        batches, held, is_part = self._batches, len(self.dataset), self.parts is not None
        draws = np.random.default_rng([*entropy, self._rank + 1, 1] if is_part else entropy)
        batches.shares, batches.order = shares, draws.permutation(held) if self._shuffle else np.arange(held)
        batches.filler = np.resize(batches.order[:filler], filler).tolist()
        batches.seed = int(draws.integers(2**32)) if self._may_draw else None
        self._generator.manual_seed(int(np.random.default_rng([*entropy, self._rank + 1]).integers(2**63)))
        in_process = self._may_draw and not self._loader.num_workers
        yield from _keeping_random_state(self._loader) if in_process else self._loader

    def _lend(self, size: int) -> bytes:
        (batch,) = self._load([Share(0, 0, 0)], [self._seed], size)
        return lend(batch)

    def _compare(self, peers: Collectives) -> None:
        recipe = {
            "sharded": self.parts is not None,
            "samples": self.samples,
            "global_batch_size": self.global_batch_size,
            "drop_last": self._drop_last,
        }
        if self.parts is None:
            recipe |= {"shuffle": self._shuffle, "seed": self._seed if self._shuffle else 0}
        first, *others = peers.all_gather(recipe | {"compare_samples": self._compare_samples})
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in theirs if theirs[name] != first[name]):
                raise UsageError(
                    f"job.loader differs between ranks: {name} is {first[name]} on rank 0 and {theirs[name]} on"
                    f" rank {rank}. {_PARTS_ADVICE}"
                )
        compares = others and self.parts is None and self._compare_samples
        if compares and (difference := find_difference(self.dataset, self._options, peers)):
            raise UsageError(
                f"job.loader was given different data sets: sample {difference[1]} is not the same on ranks 0 and"
                f" {difference[0]}. {_PARTS_ADVICE} Data that are split or drawn at random need one seed on all ranks."
                " If the difference is meant, pass compare_samples=False."
            )

    def _check_size(self) -> None:
        if not self.samples:
            where = "" if self.parts is None else " on every rank"
            raise UsageError(f"job.loader was given an empty data set{where}. Check the path or filter that made it.")
        if not len(self):
            raise UsageError(
                f"drop_last leaves no batch of {self.global_batch_size} from {self.samples} samples."
                " Use a smaller batch."
            )


def _keeping_random_state(loader: DataLoader[Any]) -> Iterator[Any]:
    batches, end = iter(loader), object()
    while True:
        with random_state_kept():
            batch = next(batches, end)
        if batch is end:
            return
        yield batch


def check_indexable(dataset: object, caller: str) -> int:
    """Returns its length."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise UsageError(
            f"{caller} needs a data set with a length and indices, which {type(dataset).__name__} is not."
            " Pass any other iterable straight to job.steps."
        )
    return len(dataset)


def check_whole_number(what: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{what} must be a whole number from {least} up, not {value!r}.")


def _check_arguments(batch_size: object, seed: object, options: Mapping[str, Any]) -> None:
    check_whole_number("job.loader's global_batch_size", batch_size, 1)
    check_whole_number("job.loader's seed", seed, 0)
    for name in options.keys() & _OURS.keys():
        raise UsageError(f"job.loader takes no {name}. {_OURS[name]}")


def count_samples(batch: object) -> int | None:
    """The samples in a batch from any other source: the first dimension of its first tensor or array."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((count for part in parts if (count := count_samples(part)) is not None), None)
