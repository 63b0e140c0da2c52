"""Takes the sharded tensors out of a state, and puts them back. A pair (MARK, key) holds the place of each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch

from ddpjobs.training.checkpoint.digests import memory_of
from ddpjobs.training.sharding import tensors
from ddpjobs.training.sharding.tensors import Chunk, FlatShard, PartitionedState, StoredTensor, map_leaves

MARK = "ddpjobs.sharded"
OF_OTHER_RANKS = " @ rank "
"""It ends the key of a tensor that rank 0 has no share in, such as a later stage's of a pipeline."""


class ShardTable(TypedDict):
    """One rank's share of the sharded state, by key. All its tensors are plain ones."""

    tensors: dict[str, tuple[tuple[int, ...], torch.dtype, str | None]]
    """The shape, dtype and layout of each whole tensor."""
    chunks: dict[str, list[tuple[tuple[int, ...], torch.Tensor]]]
    """What this rank writes. Of replicas, only the first has chunks."""
    values: dict[str, torch.Tensor]
    """As `StoredTensor.values`."""
    partitions: dict[str, dict[int, Any]]
    """The items of each `PartitionedState`."""


def empty_table() -> ShardTable:
    return ShardTable(tensors={}, chunks={}, values={}, partitions={})


def take_shards(states: dict[str, Any], table: ShardTable) -> dict[str, Any]:
    """Moves the shards into `table`. It copies no tensor, and does not communicate."""
    keys: dict[object, str] = {}

    def take(leaf: Any, path: tuple[Any, ...], *, in_partition: bool = False) -> Any:
        is_dtensor = tensors.is_dtensor(leaf)
        is_value = in_partition and isinstance(leaf, torch.Tensor) and not is_dtensor
        if not (is_value or is_dtensor or type(leaf) is FlatShard or type(leaf) is PartitionedState):
            return leaf
        key = ".".join(map(str, path))
        while key in table["tensors"] or key in table["partitions"]:
            key += "'"
        if type(leaf) is PartitionedState:
            table["partitions"][key] = map_leaves(dict(leaf), functools.partial(take, in_partition=True), path=path)
            return MARK, key
        if not is_value and (first_rank := _first_rank(leaf)):
            key += f"{OF_OTHER_RANKS}{first_rank}"
        values = leaf.values if isinstance(leaf, FlatShard) else leaf
        may_be_tied = is_dtensor or (in_partition and values.numel())  # All ranks must see the same ties.
        if may_be_tied and not is_value and (tied := keys.setdefault(memory_of(values), key)) != key:
            return MARK, tied
        layout = tensors.layout_of(leaf) if is_dtensor else None
        table["tensors"][key] = tuple(leaf.shape), values.dtype, layout
        if is_value or tensors.is_partial(leaf):
            table["values"][key] = tensors.local_part(leaf).detach()
        elif not tensors.is_replica(leaf):
            table["chunks"][key] = [(chunk.offsets, chunk.values) for chunk in tensors.chunks_of(leaf)]
        return MARK, key

    return dict(map_leaves(states, take, lambda value: type(value) is PartitionedState))


def merged(tables: Sequence[ShardTable]) -> ShardTable:
    """What a reader needs of all ranks' tables. Where they differ, the lowest rank's counts."""
    every = empty_table()
    for table in reversed(tables):
        every["tensors"] |= table["tensors"]
        every["values"] |= table["values"]
        for key, items in table["partitions"].items():
            every["partitions"].setdefault(key, {}).update(items)
    every["partitions"] = {key: dict(sorted(items.items())) for key, items in every["partitions"].items()}
    return every


def put_back(contents: Any, table: Mapping[str, Any], read: Callable[[str, Sequence[Chunk]], None]) -> Any:
    """Gives each place a `StoredTensor`. `read` fills chunks of the tensor with that key."""

    @functools.cache
    def stored(key: str) -> StoredTensor:
        shape, dtype, layout = table["tensors"][key]
        return StoredTensor(torch.Size(shape), dtype, functools.partial(read, key), layout, table["values"].get(key))

    def put(leaf: Any, _: object) -> Any:
        if not _is_mark(leaf):
            return leaf
        items = table["partitions"].get(leaf[1])
        return stored(leaf[1]) if items is None else map_leaves(items, put, _is_mark)

    return map_leaves(contents, put, _is_mark)


def _is_mark(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == MARK


def _first_rank(shard: Any) -> int:
    return shard.first_rank if isinstance(shard, FlatShard) else _first_of_mesh(shard.device_mesh)


@functools.lru_cache(64)
def _first_of_mesh(mesh: Any) -> int:
    return int(mesh.mesh.min())
