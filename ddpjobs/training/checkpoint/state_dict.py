"""The state of a tracked object: getting it, checking that it can be loaded, and loading it."""

import io
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ddpjobs.training.sharding import fsdp1
from ddpjobs.training.sharding.optimizers import is_sharded_optimizer, load_optimizer, state_of_optimizer
from ddpjobs.training.sharding.tensors import (
    FlatShard,
    PartitionedState,
    StoredTensor,
    fill,
    is_dtensor,
    loaded,
    local_part,
    map_leaves,
    map_stored,
)
from ddpjobs.util.errors import UsageError

_PLAIN = frozenset({bool, int, float, str, type(None)})
_SEQUENCES = frozenset({list, tuple, set})
_CONTAINERS = (dict, OrderedDict, PartitionedState, list, tuple)


def state_of(thing: Any) -> Any:
    """A module's keys carry no wrapper's prefix, so that the bare module loads them."""
    if isinstance(thing, nn.Module):
        if fsdp1.is_in(thing):
            return fsdp1.state_of_module(thing)
        return _renamed(thing.state_dict(), _prefixes(thing))
    return _with_python_numbers(state_of_optimizer(thing) if is_sharded_optimizer(thing) else thing.state_dict())


def _with_python_numbers(state: Any) -> Any:
    """A schedule that uses numpy gives numpy learning rates. These two types compute exactly as float and int do."""
    if type(state) in (np.float64, np.int64):
        return state.item()
    if type(state) is dict:
        return {key: _with_python_numbers(part) for key, part in state.items()}
    return type(state)(map(_with_python_numbers, state)) if type(state) in (list, tuple) else state


def load_state(thing: Any, state: Any) -> None:
    """Raises if the state does not fit. Of a sharded tensor, it reads only this rank's part."""
    stored: list[StoredTensor] = []
    map_stored(state, stored.append)
    if isinstance(thing, torch.optim.Optimizer):
        _check_optimizer(thing, state)
        if stored or is_sharded_optimizer(thing):
            load_optimizer(thing, state)
            return
    elif isinstance(thing, nn.Module):
        if fsdp1.is_in(thing):
            fsdp1.load_module(thing, state)
            return
        if stored or any(map(is_dtensor, thing.parameters())):
            state = _with_own_parts(state, state_of(thing), in_place=True)
        state = _renamed(state, {bare: wrapped for wrapped, bare in _prefixes(thing).items()})
    elif stored:
        state = _with_own_parts(state, thing.state_dict(), in_place=False)
    thing.load_state_dict(state)


def _with_own_parts(saved: Any, own: Any, *, in_place: bool) -> Any:
    """Shards the saved tensors as those in `own` are. `in_place` reads them into those, which takes no memory."""

    def own_part(leaf: Any, path: tuple[Any, ...]) -> Any:
        like = part_at(own, path)
        is_needed = isinstance(leaf, StoredTensor) or (is_dtensor(like) and type(leaf) in (torch.Tensor, nn.Parameter))
        if is_needed and in_place and torch.is_tensor(like):
            if like.shape != leaf.shape:
                raise ValueError(f"its {path[-1]} has the shape {list(like.shape)}, not {list(leaf.shape)} as saved")
            return fill(like, leaf)
        return loaded(leaf, like) if isinstance(leaf, StoredTensor) else leaf

    return map_leaves(saved, own_part)


def part_at(state: Any, path: tuple[Any, ...]) -> Any:
    """None if the state has nothing there."""
    try:
        for name in path:
            state = state[name]
    except (KeyError, IndexError, TypeError):
        return None
    return state


def _prefixes(module: nn.Module, wrapped: str = "", bare: str = "") -> dict[str, str]:
    """For each submodule that is no wrapper, the prefix of its keys with the wrappers' names and without."""
    for name in ("module",) if isinstance(module, DistributedDataParallel | DataParallel) else ("_orig_mod",):
        if (inner := module._modules.get(name)) is not None:
            return _prefixes(inner, f"{wrapped}{name}.", bare)
    found = {wrapped: bare}
    for name, child in module._modules.items():
        found |= {} if child is None else _prefixes(child, f"{wrapped}{name}.", f"{bare}{name}.")
    return found


def _renamed(state: Mapping[str, Any], prefixes: Mapping[str, str]) -> Mapping[str, Any]:
    def rename(key: str) -> str:
        end = len(key)
        while end >= 0:
            end = key.rfind(".", 0, end)
            if key[: end + 1] in prefixes:
                return prefixes[key[: end + 1]] + key[end + 1 :]
        return key

    if all(old == new for old, new in prefixes.items()):
        return state
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})  # Without its version, BatchNorm takes the state for an old one's.
    vars(renamed)["_metadata"] = {new[:-1]: versions[old[:-1]] for old, new in prefixes.items() if old[:-1] in versions}
    return renamed


def _check_optimizer(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    """torch loads another optimizer's state without an error, and fails at the next step."""
    for group in state["param_groups"]:
        if missing := {"betas", "momentum", "alpha", "rho"} & optimizer.defaults.keys() - group.keys():
            raise ValueError(f"it was saved by another kind of optimizer, with no {min(missing)} setting")


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], other: Callable[[Any], Any] | None = None) -> Any:
    """A copy of the containers, with each tensor changed. `other` changes what is no tensor, number or string."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in _SEQUENCES:
        return kind([item if type(item) in _PLAIN else map_tensors(item, change, other) for item in value])
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():
            if type(item) not in _PLAIN:
                copy[key] = map_tensors(item, change, other)
        if hasattr(value, "_metadata"):
            copy._metadata = value._metadata  # type: ignore[attr-defined]
        return copy
    if isinstance(value, torch.Tensor):
        return change(value)
    if kind is FlatShard:
        return replace(value, values=change(value.values))
    return other(value) if other else value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In the order in which `map_tensors` meets them."""
    found: list[torch.Tensor] = []
    _add_tensors([value], found)
    return found


def _add_tensors(values: Iterable[Any], found: list[torch.Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            continue
        if kind in _SEQUENCES:
            _add_tensors(value, found)
        elif isinstance(value, dict):
            _add_tensors(value.values(), found)
        elif isinstance(value, torch.Tensor):
            found.append(value)
        elif kind is FlatShard:
            found.append(value.values)


def check_loadable(value: object, where: str, advice: str = "") -> None:
    """A value that `weights_only=True` cannot load would spoil a checkpoint, and no one would know until the resume."""
    for name, part in _leaves(value, where):
        leaf = part.values if isinstance(part, FlatShard) else local_part(part)
        if type(leaf) not in (torch.Tensor, nn.Parameter) and type(leaf) not in _PLAIN and not _loads(leaf):
            kind = f"{type(leaf).__module__}.{type(leaf).__qualname__}".removeprefix("builtins.")
            raise UsageError(
                f"{name} is a {kind}, so torch.load(weights_only=True) would reject the checkpoint. Store plain"
                f" numbers, strings, tensors, lists and dicts instead. For a numpy value x, store x.tolist().{advice}"
            )


def _leaves(value: Any, where: str) -> Iterator[tuple[str, object]]:
    if type(value) not in _CONTAINERS:
        yield where, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(key) not in _PLAIN:
            yield f"the key {key!r} of {where}", key
        if type(item) not in _PLAIN:
            yield from _leaves(item, f"{where}[{key!r}]")


def _loads(value: object) -> bool:
    try:
        from_bytes(to_bytes(value))
    except Exception:
        return False
    return True


def to_bytes(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
