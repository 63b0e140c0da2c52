"""The loader behind `job.loader`: each sample once, and the same number of steps on every rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpjobs.training.collectives import Collectives
from ddpjobs.training.data.consistency import find_difference
from ddpjobs.training.data.pickling import borrow, dump_filler
from ddpjobs.training.data.sharding import BatchSlice, count_batches, shard_slicer
from ddpjobs.training.rng import SeededDataset, SeededIndices, is_plain_lookup, preserve_random_state
from ddpjobs.util.errors import UsageError

_RESERVED_OPTIONS = {
    "batch_size": "Give global_batch_size, the samples of one step over all ranks.",
    "sampler": "It chooses the samples itself; see shuffle and seed.",
    "batch_sampler": "It makes the batches itself; see global_batch_size.",
    "in_order": "Batches must come in the same order on every rank.",
}
_SHARDING_ADVICE = "Give every rank the whole data set and the same arguments, or its own part with sharded=True."


class _BatchSampler:
    """A batch sampler that is told its batches before each pass."""

    def __init__(self) -> None:
        self.order: np.ndarray[Any, Any] = np.empty(0, "int64")
        self.slices: list[BatchSlice] = []
        self.filler: list[int] = []
        """What an empty share gets, since DDP needs every rank in every step."""
        self.seed: int | None = None
        """For a `SeededDataset` data set. It travels with each batch, since workers may outlive a pass."""

    def __iter__(self) -> Iterator[Any]:
        order, filler, seed = self.order, self.filler, self.seed
        batches = (order[batch_slice.start : batch_slice.stop].tolist() or filler[:] for batch_slice in self.slices)
        return batches if seed is None else (SeededIndices(batch, seed) for batch in batches)

    def __len__(self) -> int:
        return len(self.slices)


class InternalDataLoader(DataLoader[Any]):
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
        shard_sizes: Sequence[int] | None = None,
        compare_samples: bool = True,
    ) -> None:
        """`place` tells where the script is in its loops, by numbers that are the same in a resumed run.

        With `shard_sizes`, the size of each rank's, the data set is this rank's part.
        """
        check_indexable(dataset, "job.loader")
        _check_arguments(global_batch_size, seed, options)
        self.dataset, self.global_batch_size, self.shard_sizes = dataset, int(global_batch_size), shard_sizes
        self._rank, self._world_size, self._place = rank, world_size, place
        self._shuffle, self._seed, self._drop_last = bool(shuffle), int(seed), bool(drop_last)
        self._check_size()
        self._may_draw = not is_plain_lookup(dataset) or options.get("collate_fn") is not None
        self._options = options
        # A read would move a stateful data set on, at another point in a resumed run than in an unbroken one.
        self._compare_samples, self._is_checked = bool(compare_samples) and not hasattr(dataset, "state_dict"), False
        self._fillers: dict[int, bytes] = {}
        """The filler of a rank whose part is empty, by its size."""
        self._repeats: tuple[Sequence[int], int] = (), 0
        """The whole passes that the script has made by itself at one place."""
        self._batches = _BatchSampler()
        # With a generator of its own, a DataLoader draws its workers' seeds without touching the script's.
        self._generator = torch.Generator()
        source: Any = SeededDataset(dataset) if self._may_draw else dataset
        self._loader = InternalDataLoader(
            source, batch_sampler=self._batches, **{"generator": self._generator, **options}
        )

    @property
    def samples(self) -> int:
        """Those of all ranks."""
        return len(self.dataset) if self.shard_sizes is None else sum(self.shard_sizes)

    def __len__(self) -> int:
        return self.count_from(0)

    def count_from(self, offset: int) -> int:
        """The global batches that follow so many samples."""
        return count_batches(max(0, self.samples - offset), self.global_batch_size, self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches, without filler. So the ranks may get different numbers of them."""
        place = self._place()
        repeat = self._repeats[1] if self._repeats[0] == place else 0
        yield from self.without_filler(repeat)
        self._repeats = place, repeat + self._shuffle

    def without_filler(self, repeat: int = 0) -> Iterator[Any]:
        return (batch for batch, _ in self.iter_epoch(filler=False, repeat=repeat))

    def check_across_ranks(self, group: Collectives) -> None:
        """Every rank calls it before a pass that they take together. All raise if their shares would not fit."""
        if not self._is_checked:
            self._compare(group)
            self._is_checked = True
        if self.shard_sizes is not None:
            self.shard_sizes = group.all_gather(len(self.dataset))  # A part may grow from pass to pass.
            self._check_size()

    def broadcast_filler(self, group: Collectives, pieces: int) -> None:
        """Every rank calls it before a pass with filler."""
        if (
            self.shard_sizes is not None
            and not all(self.shard_sizes)
            and (size := self._filler_size(pieces)) not in self._fillers
        ):
            self._fillers[size] = group.broadcast(
                lambda: self._make_filler(size), self.shard_sizes.index(max(self.shard_sizes))
            )

    def iter_epoch(
        self, *, filler: bool, offset: int = 0, repeat: int = 0, pieces: int = 1
    ) -> Iterator[tuple[Any, BatchSlice]]:
        """The batches after the first `offset` samples. Their order follows from the seed, the place and the lap.

        This rank's share of each comes in so many `pieces`.
        """
        slices, size = self.slices_of(self._rank, offset), self._filler_size(pieces)
        if pieces > 1:
            usual = self._micro_batch_size(len(self.dataset), pieces)
            slices = [
                piece for batch_slice in slices for piece in batch_slice.cut(pieces, usual, self.global_batch_size)
            ]
        slices = [batch_slice for batch_slice in slices if filler or batch_slice.size]
        if not len(self.dataset):
            return ((borrow(self._fillers[size]), batch_slice) for batch_slice in slices)
        entropy = [self._seed, *self._place(), *[repeat] * bool(repeat)]
        return zip(self._load(slices, entropy, size), slices, strict=True)

    def slices_of(self, rank: int, offset: int) -> list[BatchSlice]:
        """A rank's share of each global batch that follows so many samples."""
        samples, size = self.samples, self.global_batch_size
        starts = range(offset, offset + size * self.count_from(offset), size)
        batches = (BatchSlice(start, stop := min(start + size, samples), stop - start) for start in starts)
        if self.shard_sizes is None:
            return [batch.piece(rank, self._world_size) for batch in batches]
        return list(map(shard_slicer(self.shard_sizes, rank), batches))

    def _micro_batch_size(self, held: int, pieces: int) -> int:
        """Of a full batch, on a rank that holds so many samples."""
        all_held = held * self._world_size if self.shard_sizes is None else self.samples
        return -(-self.global_batch_size * held // (all_held * pieces))

    def _filler_size(self, pieces: int) -> int:
        """BatchNorm refuses one sample. So it is two, unless no real batch beside it is that large."""
        if self.shard_sizes is None and pieces == 1:
            return 1
        return min(2, self._micro_batch_size(max(self.shard_sizes or [self.samples]), pieces))

    def _load(self, slices: list[BatchSlice], entropy: list[int], filler: int) -> Iterator[Any]:
        batches, held, is_sharded = self._batches, len(self.dataset), self.shard_sizes is not None
        draws = np.random.default_rng([*entropy, self._rank + 1, 1] if is_sharded else entropy)
        batches.slices, batches.order = slices, draws.permutation(held) if self._shuffle else np.arange(held)
        batches.filler = np.resize(batches.order[:filler], filler).tolist()
        batches.seed = int(draws.integers(2**32)) if self._may_draw else None
        self._generator.manual_seed(int(np.random.default_rng([*entropy, self._rank + 1]).integers(2**63)))
        in_process = self._may_draw and not self._loader.num_workers
        yield from _preserving_random_state(self._loader) if in_process else self._loader

    def _make_filler(self, size: int) -> bytes:
        (batch,) = self._load([BatchSlice(0, 0, 0)], [self._seed], size)
        return dump_filler(batch)

    def _compare(self, group: Collectives) -> None:
        settings = {
            "sharded": self.shard_sizes is not None,
            "samples": self.samples,
            "global_batch_size": self.global_batch_size,
            "drop_last": self._drop_last,
        }
        if self.shard_sizes is None:
            settings |= {"shuffle": self._shuffle, "seed": self._seed if self._shuffle else 0}
        first, *others = group.all_gather(settings | {"compare_samples": self._compare_samples})
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in theirs if theirs[name] != first[name]):
                raise UsageError(
                    f"job.loader differs between ranks: {name} is {first[name]} on rank 0 and {theirs[name]} on"
                    f" rank {rank}. {_SHARDING_ADVICE}"
                )
        compares = others and self.shard_sizes is None and self._compare_samples
        if compares and (difference := find_difference(self.dataset, self._options, group)):
            raise UsageError(
                f"job.loader was given different data sets: sample {difference[1]} is not the same on ranks 0 and"
                f" {difference[0]}. {_SHARDING_ADVICE} A random split needs the same seed on all ranks."
                " If the difference is meant, pass compare_samples=False."
            )

    def _check_size(self) -> None:
        if not self.samples:
            where = "" if self.shard_sizes is None else " on every rank"
            raise UsageError(f"job.loader was given an empty data set{where}. Check the path or filter that made it.")
        if not len(self):
            raise UsageError(
                f"drop_last leaves no batch of {self.global_batch_size} from {self.samples} samples."
                " Use a smaller batch."
            )


def _preserving_random_state(loader: DataLoader[Any]) -> Iterator[Any]:
    batches, end = iter(loader), object()
    while True:
        with preserve_random_state():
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


def check_integer(what: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{what} must be a whole number from {least} up, not {value!r}.")


def _check_arguments(batch_size: object, seed: object, options: Mapping[str, Any]) -> None:
    check_integer("job.loader's global_batch_size", batch_size, 1)
    check_integer("job.loader's seed", seed, 0)
    for name in options.keys() & _RESERVED_OPTIONS.keys():
        raise UsageError(f"job.loader takes no {name}. {_RESERVED_OPTIONS[name]}")


def count_samples(batch: object) -> int | None:
    """The samples in a batch from any other source: the first dimension of its first tensor or array."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    shard_sizes = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((count for part in shard_sizes if (count := count_samples(part)) is not None), None)
