"""Plans which samples `job.rebalance` moves where, and takes them out of one dataset and into another."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from ddpjobs.training.rng import SeededDataset, SeededIndices, preserve_random_state

BLOCK_BYTES = 2**24


class Move(NamedTuple):
    source: int
    target: int
    samples: range
    """Indices into the source rank's shard."""


def plan_moves(sizes: Sequence[int], hosts: Sequence[str]) -> list[Move]:
    """Evens out the shards, within each node first. A rank sends from its shard's end or receives, never both."""
    held = list(sizes)
    each, extra = divmod(sum(sizes), len(sizes))
    largest = set(sorted(range(len(sizes)), key=lambda rank: -sizes[rank])[:extra])  # These keep the extra samples.
    wanted = [each + (rank in largest) for rank in range(len(sizes))]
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
    if all(type(one) is np.ndarray or (type(one) is torch.Tensor and one.layout is torch.strided) for one in arrays):
        count = max(1, BLOCK_BYTES * len(base) // max(1, sum(array.nbytes for array in arrays)))
        for first in range(0, len(rows), count):
            taken = [array[rows[first : first + count]] for array in arrays]
            yield TensorDataset(*taken) if type(base) is TensorDataset else taken[0]
        return
    with preserve_random_state():
        seeded = SeededDataset(dataset)  # A resumed run must move the very same samples.
        for index in indices:
            yield list(seeded.__getitems__(SeededIndices([index], 0)))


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
