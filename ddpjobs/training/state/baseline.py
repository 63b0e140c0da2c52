"""Fingerprints the script's state before its first loop. Whatever still matches at a save is left out."""

import marshal
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import xxhash

from ddpjobs.training.checkpoint.digests import digest, fingerprint, is_finite, memory_of
from ddpjobs.training.rng import generator_state
from ddpjobs.training.state.kinds import MAX_PARTS, items_of
from ddpjobs.training.state.modules import module_tensors_in, modules_in, structure_of, weights_in
from ddpjobs.training.state.search import Reference, StateSearch
from ddpjobs.training.state.values import SCALARS, encode, is_plain

SMALL_PARTS = 200
SMALL_BYTES = 1 << 16


class Baseline:
    def __init__(self) -> None:
        self.is_taken = False
        self.originals: dict[str, Callable[[], Any]] = {}
        """Weak references to the script's objects, by key."""
        self.fingerprints: dict[str, object] = {}
        """Of each variable's value, by key."""
        self.large: set[str] = set()
        """The keys of containers and tensors that are too large to check in every epoch."""
        self.layouts: dict[str, Any] = {}
        """The item names of each container, the structure of each module, and each optimizer's number of groups."""
        self._ids: dict[str, int] = {}
        self._opaque: dict[str, Callable[[], Any]] = {}
        self.initially_non_finite: set[str] = set()
        """Weights that held inf or NaN from the start, as a mask may."""
        self.restored: set[str] = set()
        """The keys that were loaded from a checkpoint, which always count as changed."""
        self._keys: dict[int, str] = {}
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], str, bool]] = {}
        """By id: the tensor, its fingerprint and its `requires_grad`."""
        self._names: dict[tuple[object, ...], str] = {}

    def take(self, search: StateSearch) -> None:
        self.is_taken = True
        for tensor in self.name_tensors(search):
            self._note_tensor(tensor)
        self.initially_non_finite = {name for name, weight in weights_in(search).items() if not is_finite(weight)}
        for key, obj in search.objects.items():
            self._keys[id(obj)] = key
            self.originals[key] = weak_reference(obj)
            if isinstance(obj, torch.optim.Optimizer):
                self.layouts[key] = len(obj.param_groups)
        self.layouts |= {key: structure_of(module) for key, module in modules_in(search).items()}
        inside = Counter[str]()
        for key, ref in reversed(search.references.items()):  # Children first, to count each container's parts.
            if ref.kind == "value":
                if not is_plain(ref.value, SMALL_PARTS, SMALL_BYTES):
                    self.large.add(key)
                encode(ref.value, self._note_tensor, len)
            elif ref.kind == "opaque":
                self._opaque[key] = weak_reference(ref.value)
            elif ref.kind == "container":
                self.layouts[key] = list(items_of(ref.value))
            if ref.kind == "long" or (ref.kind == "container" and inside[key] > SMALL_PARTS):
                self.large.add(key)
            inside[ref.namespace.removesuffix("[]")] += 1 + inside[key]
            self.fingerprints[key] = self._fingerprint(key, ref)
            self._ids[key] = id(ref.value)

    def name_tensors(self, search: StateSearch) -> list[torch.Tensor]:
        """Indexes the modules' tensors for `name_of`, and returns them. Other references to them are saved by name."""
        tensors = module_tensors_in(search)
        self._names = {memory_of(tensor): name for name, tensor in tensors.items()}
        return list(tensors.values())

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(memory_of(tensor))

    def key_of(self, obj: object) -> str | None:
        """None for an object that was created inside the loops."""
        key = self._keys.get(id(obj))
        return key if key and self.originals[key]() is obj else None

    def holds(self, key: str, value: object) -> bool:
        """Whether the variable still refers to its original object, judged by id."""
        return self._ids.get(key) == id(value)

    def had(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)][0]() is tensor

    def has_same_values(self, tensor: torch.Tensor) -> bool:
        return self.had(tensor) and self._tensors[id(tensor)][1] == fingerprint(tensor)

    def requires_grad_changed(self, name: str, weight: torch.Tensor) -> bool:
        return not self.had(weight) or self._tensors[id(weight)][2] != weight.requires_grad or name in self.restored

    def is_unchanged(self, key: str, ref: Reference) -> bool:
        is_comparable = key in self.fingerprints and key not in self.restored
        return is_comparable and self.fingerprints[key] == self._fingerprint(key, ref)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        self._tensors[id(tensor)] = weakref.ref(tensor), fingerprint(tensor), tensor.requires_grad

    def _fingerprint(self, key: str, ref: Reference) -> object:
        if ref.kind == "generator":
            return digest(generator_state(ref.value))
        if ref.kind == "opaque":
            return "is", key in self._opaque and self._opaque[key]() is ref.value
        if ref.kind == "long":
            return _fingerprint_of_long(ref.value)
        if ref.kind != "value":
            return "holds", ref.of or self.key_of(ref.value)
        if type(ref.value) in SCALARS:
            return type(ref.value), repr(ref.value)
        return digest(encode(ref.value, lambda tensor: self.name_of(tensor) or fingerprint(tensor), fingerprint))


def _fingerprint_of_long(container: Any) -> tuple[int, str]:
    """Hashes numbers and strings by value. Other items are hashed by id, and a sample of them by value too."""
    items = container.values() if isinstance(container, dict) else container
    sample = list(islice(items, 0, None, len(container) // 16 + 1))
    encoded = [encode(item, fingerprint, fingerprint) for item in sample if is_plain(item, MAX_PARTS)]
    hashed = xxhash.xxh3_64(repr(encoded).encode())
    is_simple = all(is_plain(item, MAX_PARTS, max_bytes=0) for item in sample)
    rest = iter(items)
    while chunk := list(islice(rest, 4096)):
        try:
            hashed.update(marshal.dumps(chunk if is_simple else list(map(id, chunk)), 2))
        except ValueError:
            hashed.update(marshal.dumps(list(map(id, chunk)), 2))
    return len(container), hashed.hexdigest()


def weak_reference(obj: object) -> Callable[[], Any]:
    """Lets the script free a model. An object that allows no weak reference gets a strong one."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj
