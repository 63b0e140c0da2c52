"""A rank's shard of a tensor, where it lies in the whole tensor, and how it is filled from a checkpoint."""

import copy
import functools
import gc
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

_SCALARS = frozenset({int, float, str, bool})


class Chunk(NamedTuple):
    """A box of a whole tensor, as torch.distributed.checkpoint stores it."""

    offsets: tuple[int, ...]
    values: torch.Tensor


@dataclass(frozen=True)
class FlatShard:
    """Consecutive elements of a flattened tensor. FSDP1 gives a rank any range, and ZeRO a whole tensor."""

    values: torch.Tensor
    start: int
    shape: torch.Size
    first_rank: int
    """The lowest of the ranks that share the tensor."""
    is_replica: bool = False
    """Whether a lower rank has the same elements."""


_T = TypeVar("_T", torch.Tensor, FlatShard)


class PartitionedState(OrderedDict[int, Any]):
    """An optimizer's state by parameter number, on a rank that has the state of only some parameters."""


@dataclass(frozen=True)
class StoredTensor:
    """A sharded tensor in a checkpoint. It is read once the script has a tensor that says which part it needs."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Sequence[Chunk]], None]
    """Fills the chunks' values."""
    layout: str | None = None
    """From `layout_of`, if it was a DTensor."""
    values: torch.Tensor | None = None
    """What no chunks hold: an optimizer's step count, or this rank's term of a DTensor that awaits a reduction."""

    @property
    def is_in_chunks(self) -> bool:
        return self.values is None


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which is slow, and without touching an unknown object's attributes."""
    return type(value).__name__ == "DTensor" and issubclass(type(value), torch.Tensor)


def is_sharded(value: object) -> bool:
    return type(value) is FlatShard or is_dtensor(value)


def local_part(tensor: Any) -> torch.Tensor:
    """A DTensor's shard on this rank, or else the whole tensor."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def is_partial(shard: Any) -> bool:
    return is_dtensor(shard) and any(placement.is_partial() for placement in shard.placements)


def is_replica(shard: Any) -> bool:
    if isinstance(shard, FlatShard):
        return shard.is_replica
    place = shard.device_mesh.get_coordinate()
    return place is None or any(at and one.is_replicate() for at, one in zip(place, shard.placements, strict=True))


_offsets: dict[tuple[Any, ...], tuple[int, ...]] = {}
"""Of this rank's shard, by a DTensor's shape, mesh and placements. torch takes long to compute them."""


def chunks_of(tensor: Any) -> list[Chunk]:
    """Views of this rank's values. `tensor` is a DTensor, a `FlatShard` or a whole tensor."""
    values = tensor.values if isinstance(tensor, FlatShard) else local_part(tensor).detach()
    if not values.numel():
        return []
    if values.shape == tensor.shape:
        return [Chunk((0,) * values.ndim, values)]
    if is_dtensor(tensor):
        if (key := (tensor.shape, tensor.device_mesh, tensor.placements)) not in _offsets:
            _offsets[key] = tuple(tensor.__create_chunk_list__()[0].offsets)
        return [Chunk(_offsets[key], values)]
    boxes = list(boxes_of(tuple(tensor.shape), tensor.start, tensor.start + values.numel()))
    parts = values.view(-1).split([math.prod(sizes) for _, sizes in boxes])
    return [Chunk(offsets, part.view(sizes)) for (offsets, sizes), part in zip(boxes, parts, strict=True)]


def boxes_of(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the boxes that cover a range of the flattened tensor, in order."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, stop - index * row)
            yield from (((index, *offsets), (1, *sizes)) for offsets, sizes in boxes_of(shape[1:], within, end))
            start = index * row + end


def box_in(tensor: torch.Tensor, chunk: Chunk) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.values.shape, strict=True))]


@torch.no_grad()
def fill(target: _T, source: Any) -> _T:
    """Copies this rank's part of `source` into `target`, and returns that. It never communicates."""
    if target.shape != source.shape:
        raise ValueError(f"a tensor has the shape {list(target.shape)}, but was saved with {list(source.shape)}")
    if isinstance(source, StoredTensor) and not source.is_in_chunks:
        local_part(target).copy_(whole(source))
    elif isinstance(source, StoredTensor):
        source.read(chunks_of(target))
    elif is_sharded(source):  # A copy that this process made.
        for chunk, saved in zip(chunks_of(target), chunks_of(source), strict=True):
            chunk.values.copy_(saved.values)
    else:
        for chunk in chunks_of(target):
            chunk.values.copy_(box_in(source, chunk))
    return target


def layout_of(tensor: Any) -> str:
    """A DTensor's mesh and placements, as text that `weights_only=True` loads."""
    return _layout(tensor.device_mesh, tuple(tensor.placements))


@functools.lru_cache(64)
def _layout(mesh: Any, placements: tuple[Any, ...]) -> str:
    return pickle.dumps((mesh.mesh_dim_names, mesh.ndim, mesh.device_type, placements)).hex()


def loaded(stored: StoredTensor, like: Any = None) -> torch.Tensor:
    """A new tensor, sharded as `like` is. Without that, it is sharded as it was, if the script has such a mesh."""
    fits = isinstance(like, torch.Tensor) and like.shape == stored.shape and not is_partial(like)
    if fits and stored.is_in_chunks:
        return fill(torch.empty_like(like, dtype=stored.dtype), stored)
    *kind, placements = pickle.loads(bytes.fromhex(stored.layout)) if stored.layout else [None]
    if not kind or (mesh := _mesh_of_kind(kind, like)) is None:
        return whole(stored)
    from torch.distributed import tensor as dtensors

    if stored.values is not None:
        local, stride = stored.values.to(mesh.device_type, copy=True), torch.empty(stored.shape, device="meta").stride()
        return dtensors.DTensor.from_local(local, mesh, placements, shape=stored.shape, stride=stride)
    return fill(dtensors.empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements), stored)


def whole(stored: StoredTensor) -> torch.Tensor:
    if stored.values is not None:
        return stored.values.clone()
    return fill(torch.empty(stored.shape, dtype=stored.dtype, device="cpu"), stored)


def map_stored(value: Any, change: Callable[[StoredTensor], Any]) -> Any:
    return map_leaves(value, lambda leaf, _: change(leaf) if type(leaf) is StoredTensor else leaf)


def map_leaves(
    value: Any,
    change: Callable[[Any, tuple[Any, ...]], Any],
    is_leaf: Callable[[Any], bool] = lambda _: False,
    path: tuple[Any, ...] = (),
) -> Any:
    """A copy of the containers. `change` gets each leaf that is no number or string, with the keys that lead to it."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if is_leaf(value) or not (kind is list or kind is tuple or isinstance(value, dict)):
        return change(value, path)
    changed: Any = list(value) if kind is list or kind is tuple else value.copy() if kind is dict else copy.copy(value)
    for key, item in enumerate(value) if type(changed) is list else value.items():
        if type(item) not in _SCALARS:
            changed[key] = map_leaves(item, change, is_leaf, (*path, key))
    return tuple(changed) if kind is tuple else changed


_meshes: list[Any] = []


def _mesh_of_kind(kind: list[Any], like: Any) -> Any:
    """torch keeps no list of its meshes. That of a DTensor is the one which other DTensors can compute with."""

    def first(meshes: Sequence[Any]) -> Any:
        return next((one for one in meshes if [one.mesh_dim_names, one.ndim, one.device_type] == kind), None)

    if (mesh := first([like.device_mesh] if is_dtensor(like) else _meshes)) is not None:
        return mesh
    things = gc.get_objects()
    _meshes[:] = {one.device_mesh: None for one in things if is_dtensor(one)}
    _meshes.extend(one for one in things if type(one).__name__ == "DeviceMesh")
    return first(_meshes)
