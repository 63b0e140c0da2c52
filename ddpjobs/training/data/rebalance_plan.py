"""Plans which samples `job.rebalance` moves where, and takes them out of one dataset and into another."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from ddpjobs.training.data.consistency import arrays_in
from ddpjobs.training.rng import SeededDataset, SeededIndices, is_plain_lookup, preserve_random_state

BLOCK_BYTES = 2**24
_PROBES = 4
_READS = 16
_MAX_BYTES_READ = 2**28


class Move(NamedTuple):
    source: int
    target: int
    samples: range
    """Indices into the source rank's shard."""


def even_sizes(sizes: Sequence[int]) -> list[int]:
    """Sizes that differ by one at most. The extra samples stay on the largest shards."""
    each, extra = divmod(sum(sizes), len(sizes))
    largest = set(sorted(range(len(sizes)), key=lambda rank: -sizes[rank])[:extra])
    return [each + (rank in largest) for rank in range(len(sizes))]


def plan_moves(sizes: Sequence[int], hosts: Sequence[str]) -> list[Move]:
    """A rank sends from the end of its shard, or receives, but never both. Moves within a node come first."""
    held = list(sizes)
    wanted = even_sizes(sizes)
    moves = []
    nodes = defaultdict(list)
    for rank, host in enumerate(hosts):
        nodes[host].append(rank)
    for ranks in (*nodes.values(), range(len(sizes))):
        senders = [rank for rank in ranks if held[rank] > wanted[rank]]
        for target in ranks:
            while senders and held[target] < wanted[target]:
                source = senders[-1]
                count = min(held[source] - wanted[source], wanted[target] - held[target])
                moves.append(Move(source, target, range(held[source] - count, held[source])))
                held[source] -= count
                held[target] += count
                if held[source] == wanted[source]:
                    senders.pop()
    return moves


def split_into_blocks(dataset: Any, indices: Sequence[int]) -> Iterator[Any]:
    """Small datasets that hold these samples: `BLOCK_BYTES` of rows each for tensors, or else one sample each."""
    base, rows = dataset, np.asarray(indices)
    while type(base) is Subset:
        rows, base = np.asarray(base.indices)[rows], base.dataset
    arrays = base.tensors if type(base) is TensorDataset else (base,)
    if all(
        type(array) is np.ndarray or (type(array) is torch.Tensor and array.layout is torch.strided) for array in arrays
    ):
        count = max(1, BLOCK_BYTES * len(base) // max(1, sum(array.nbytes for array in arrays)))
        for first in range(0, len(rows), count):
            taken = [array[rows[first : first + count]] for array in arrays]
            yield TensorDataset(*taken) if type(base) is TensorDataset else taken[0]
        return
    with preserve_random_state():
        seeded = SeededDataset(dataset)  # A resumed run must move the very same samples.
        for index in indices:
            yield list(seeded.__getitems__(SeededIndices([index], 0)))


def find_changing_sample(dataset: Any) -> int | None:
    """The index of a sample that differs between reads. It reads many times, since an augmentation may apply rarely."""
    indices = sorted({n * (len(dataset) - 1) // (_PROBES - 1) for n in range(_PROBES)}) if len(dataset) else []
    seeded, bytes_read = SeededDataset(dataset), 0
    with preserve_random_state():
        for index in () if is_plain_lookup(dataset) else indices:
            for seed in range(_READS):
                if seed != 1 and bytes_read > _MAX_BYTES_READ:
                    return None
                digest = xxhash.xxh3_128()
                for array in arrays_in(seeded.__getitems__(SeededIndices([index], seed))):
                    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                    bytes_read += array.nbytes
                if not seed:
                    first = digest.digest()
                elif digest.digest() != first:
                    return index
    return None


class TransformedDataset(Dataset[Any]):
    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.transform = transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.dataset[index])


def concat_blocks(dataset: Any, blocks: Iterable[Any]) -> ConcatDataset[Any]:
    """The dataset followed by the blocks. No sample is copied."""
    parts = [dataset]
    for block in blocks:
        if len(parts) > 1 and type(block) is type(parts[-1]) is list:
            parts[-1] += block
        else:
            parts.append(block)
    return ConcatDataset(parts)
