"""The loader behind `job.loader`: each sample once an epoch, and the same number of steps on every rank."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ddpjobs.training.collectives import Collectives
from ddpjobs.training.data.consistency import find_difference
from ddpjobs.training.data.pickling import dump_filler
from ddpjobs.training.rng import SeededDataset, SeededIndices, is_plain_lookup, preserve_random_state
from ddpjobs.util.errors import UsageError

_RESERVED_OPTIONS = {
    "batch_size": "Pass global_batch_size, the number of samples in one step on all ranks together.",
    "sampler": "Use shuffle and seed to control the order of the samples.",
    "batch_sampler": "Use global_batch_size to control the batches.",
    "in_order": "Remove that argument: batches must arrive in the same order on every rank.",
}
_SHARDING_ADVICE = "Give every rank the whole dataset, or give each rank its own shard and pass sharded=True."


class BatchSlice(NamedTuple):
    """One rank's part of one global batch, as indices into the epoch's order."""

    start: int
    stop: int
    total: int
    """The size of the global batch."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def piece(self, number: int, pieces: int) -> "BatchSlice":
        """Pieces differ by one sample at most, and the earlier ones are the larger."""
        each, extra = divmod(self.size, pieces)
        start = self.start + number * each + min(number, extra)
        return BatchSlice(start, start + each + (number < extra), self.total)

    def cut(self, pieces: int, usual: int, batch_size: int) -> list["BatchSlice"]:
        """Micro-batches. A short batch fills as few as their `usual` size allows, since BatchNorm needs two samples."""
        filled = pieces if self.total == batch_size else min(pieces, -(-self.size // max(1, usual)))
        empty = BatchSlice(self.stop, self.stop, self.total)
        return [self.piece(number, filled) if number < filled else empty for number in range(pieces)]


def shard_slicer(shard_sizes: Sequence[int], rank: int) -> Callable[[BatchSlice], BatchSlice]:
    """Returns a function from a global batch to this rank's slice of it, as indices into the rank's own shard.

    The ranks are halved repeatedly, and each time the samples so far are divided in proportion to the shard sizes. So
    the slices always add up, no rank's index ever decreases, and all shards run out together.
    """
    halvings = []
    while len(shard_sizes) > 1:
        middle = len(shard_sizes) // 2
        halvings.append((sum(shard_sizes[:middle]), sum(shard_sizes) or 1, rank < middle))
        shard_sizes, rank = (shard_sizes[:middle], rank) if rank < middle else (shard_sizes[middle:], rank - middle)

    def own(samples: int) -> int:
        for lower, both, is_lower in halvings:
            taken = (2 * samples * lower + both) // (2 * both)
            samples = taken if is_lower else samples - taken
        return samples

    return lambda batch: BatchSlice(own(batch.start), own(batch.stop), batch.total)


class _BatchSampler:
    """A batch sampler whose batches are set before each epoch."""

    def __init__(self) -> None:
        self.order: np.ndarray[Any, Any] = np.empty(0, "int64")
        self.slices: list[BatchSlice] = []
        self.filler: list[int] = []
        """The indices that replace an empty slice, since DDP needs every rank in every step."""
        self.seed: int | None = None
        """For a `SeededDataset`. It travels with each batch, since workers may outlive an epoch."""

    def __iter__(self) -> Iterator[Any]:
        order, filler, seed = self.order, self.filler, self.seed
        batches = (order[own.start : own.stop].tolist() or filler[:] for own in self.slices)
        return batches if seed is None else (SeededIndices(batch, seed) for batch in batches)

    def __len__(self) -> int:
        return len(self.slices)


class InternalDataLoader(DataLoader[Any]):
    """Marks the DataLoader inside a `Loader`, whose order needs no saved state."""


class Loader:
    """Pass it to `job.steps` to train, or to `job.evaluate`. Its length is the number of global batches."""

    def __init__(
        self,
        dataset: Any,
        *,
        rank: int,
        world_size: int,
        loop_position: Callable[[], Sequence[int]],
        global_batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        options: Mapping[str, Any],
        shard_sizes: Sequence[int] | None = None,
        compare_samples: bool = True,
    ) -> None:
        """`loop_position()` says where the script is in its loops, in numbers that are the same in a resumed run.

        With `shard_sizes`, one for each rank, `dataset` is this rank's shard.
        """
        check_indexable(dataset, "job.loader")
        check_integer("job.loader's global_batch_size", global_batch_size, 1)
        check_integer("job.loader's seed", seed, 0)
        for name in options.keys() & _RESERVED_OPTIONS.keys():
            raise UsageError(f"job.loader does not accept {name}. {_RESERVED_OPTIONS[name]}")
        self.dataset = dataset
        self.global_batch_size = int(global_batch_size)
        self.shard_sizes = shard_sizes
        self._rank = rank
        self._world_size = world_size
        self._loop_position = loop_position
        self._shuffle = bool(shuffle)
        self._seed = int(seed)
        self._drop_last = bool(drop_last)
        self._check_size()
        self._may_draw = not is_plain_lookup(dataset) or options.get("collate_fn") is not None
        self._options = options
        # Reading samples would advance a stateful dataset, at a different step in a resumed run.
        self._compare_samples = bool(compare_samples) and not hasattr(dataset, "state_dict")
        self._is_checked = False
        self._fillers: dict[int, bytes] = {}
        """Pickled batches for a rank whose shard is empty, by batch size."""
        self._repeats: tuple[Sequence[int], int] = (), 0
        """The last position, and how often the script has iterated over the whole loader there."""
        self._batches = _BatchSampler()
        # With a generator of its own, a DataLoader draws its workers' seeds without touching the script's.
        self._generator = torch.Generator()
        source: Any = SeededDataset(dataset) if self._may_draw else dataset
        options = {"generator": self._generator, **options}
        self._loader = InternalDataLoader(source, batch_sampler=self._batches, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A run that resumes on another number of ranks gives every rank the loader that rank 0 saved."""
        vars(self).update(state)
        if dist.is_initialized():
            self._rank, self._world_size = dist.get_rank(), dist.get_world_size()

    @property
    def samples(self) -> int:
        """The number of samples on all ranks together."""
        return len(self.dataset) if self.shard_sizes is None else sum(self.shard_sizes)

    def __len__(self) -> int:
        return self.count_from(0)

    def count_from(self, offset: int) -> int:
        """The number of global batches after the first `offset` samples."""
        left = max(0, self.samples - offset)
        return left // self.global_batch_size if self._drop_last else -(-left // self.global_batch_size)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches, without filler, so ranks may get different numbers of batches."""
        position = self._loop_position()
        repeat = self._repeats[1] if self._repeats[0] == position else 0
        yield from self.without_filler(repeat)
        self._repeats = position, repeat + self._shuffle

    def without_filler(self, repeat: int = 0) -> Iterator[Any]:
        return (batch for batch, _ in self.iter_epoch(filler=False, repeat=repeat))

    def check_across_ranks(self, group: Collectives) -> None:
        """Every rank calls it before each epoch. All raise if their datasets or arguments do not match."""
        if not self._is_checked:
            self._compare(group)
            self._is_checked = True
        if self.shard_sizes is not None:
            self.shard_sizes = group.all_gather(len(self.dataset))  # A shard may grow between epochs.
            self._check_size()

    def broadcast_filler(self, group: Collectives, pieces: int) -> None:
        """Every rank calls it before a training epoch, so that ranks with empty shards have a batch to run."""
        sizes = self.shard_sizes
        if sizes is not None and not all(sizes) and (size := self._filler_size(pieces)) not in self._fillers:
            self._fillers[size] = group.broadcast(lambda: self._make_filler(size), sizes.index(max(sizes)))

    def iter_epoch(
        self, *, filler: bool, offset: int = 0, repeat: int = 0, pieces: int = 1
    ) -> Iterator[tuple[Any, BatchSlice]]:
        """This rank's slice of each batch after the first `offset` samples, cut into `pieces` micro-batches.

        The order follows from the seed, the position in the loops and `repeat`.
        """
        slices, size = self.slices_of(self._rank, offset), self._filler_size(pieces)
        if pieces > 1:
            usual = self._micro_batch_size(len(self.dataset), pieces)
            slices = [piece for own in slices for piece in own.cut(pieces, usual, self.global_batch_size)]
        slices = [own for own in slices if filler or own.size]
        if not len(self.dataset):
            return ((pickle.loads(self._fillers[size]), own) for own in slices)
        entropy = [self._seed, *self._loop_position()]
        if repeat:
            entropy.append(repeat)
        return zip(self._load(slices, entropy, size), slices, strict=True)

    def slices_of(self, rank: int, offset: int) -> list[BatchSlice]:
        """A rank's slice of each global batch after the first `offset` samples."""
        samples, size = self.samples, self.global_batch_size
        starts = range(offset, offset + size * self.count_from(offset), size)
        batches = (BatchSlice(start, stop := min(start + size, samples), stop - start) for start in starts)
        if self.shard_sizes is None:
            return [batch.piece(rank, self._world_size) for batch in batches]
        return list(map(shard_slicer(self.shard_sizes, rank), batches))

    def _micro_batch_size(self, held: int, pieces: int) -> int:
        """In a full global batch, on a rank that has `held` samples."""
        all_held = held * self._world_size if self.shard_sizes is None else self.samples
        return -(-self.global_batch_size * held // (all_held * pieces))

    def _filler_size(self, pieces: int) -> int:
        """Two, since BatchNorm refuses a single sample, unless no real micro-batch is that large."""
        if self.shard_sizes is None and pieces == 1:
            return 1
        return min(2, self._micro_batch_size(max(self.shard_sizes or [self.samples]), pieces))

    def _load(self, slices: list[BatchSlice], entropy: list[int], filler: int) -> Iterator[Any]:
        batches, held, is_sharded = self._batches, len(self.dataset), self.shard_sizes is not None
        draws = np.random.default_rng([*entropy, self._rank + 1, 1] if is_sharded else entropy)
        batches.slices = slices
        batches.order = draws.permutation(held) if self._shuffle else np.arange(held)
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
            "len(dataset)": self.samples,
            "global_batch_size": self.global_batch_size,
            "drop_last": self._drop_last,
        }
        if self.shard_sizes is None:
            settings |= {"shuffle": self._shuffle, "seed": self._seed if self._shuffle else 0}
        first, *others = group.all_gather(settings | {"compare_samples": self._compare_samples})
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in theirs if theirs[name] != first[name]):
                advice = _SHARDING_ADVICE if name == "len(dataset)" else f"Pass the same {name} on every rank."
                raise UsageError(
                    f"job.loader differs between ranks: {name} is {first[name]} on rank 0 and {theirs[name]} on"
                    f" rank {rank}. {advice}"
                )
        compares = others and self.shard_sizes is None and self._compare_samples
        if compares and (difference := find_difference(self.dataset, self._options, group)):
            raise UsageError(
                f"job.loader was given different datasets: sample {difference[1]} is not the same on ranks 0 and"
                f" {difference[0]}. {_SHARDING_ADVICE} A random split needs the same seed on all ranks."
                " If the difference is intended, pass compare_samples=False."
            )

    def _check_size(self) -> None:
        if not self.samples:
            where = "" if self.shard_sizes is None else " on every rank"
            raise UsageError(f"job.loader was given an empty dataset{where}. Check the path or filter that made it.")
        if not len(self):
            raise UsageError(
                f"job.loader has no batches: drop_last=True, and the dataset has fewer samples ({self.samples}) than"
                f" global_batch_size ({self.global_batch_size}). Lower global_batch_size, or remove drop_last."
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
    """Returns the dataset's length."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise UsageError(
            f"{caller} needs a map-style dataset, with __len__ and __getitem__, but got {type(dataset).__name__}."
            f" For any other data, skip {caller} and pass your own DataLoader or iterable straight to job.steps."
        )
    return len(dataset)


def check_integer(what: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{what} must be an integer of at least {least}, not {value!r}.")


def count_samples(batch: object) -> int | None:
    """The size of any batch: the first dimension of its first tensor or array."""
    if type(batch) is list and batch and type(batch[0]) is torch.Tensor and (shape := batch[0].shape):
        return shape[0]  # The usual case, sooner.
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return shape[0] if (shape := batch.shape) else None
    for part in batch if isinstance(batch, (list, tuple)) else batch.values() if isinstance(batch, Mapping) else ():
        if (count := count_samples(part)) is not None:
            return count
    return None
