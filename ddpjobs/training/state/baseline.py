"""How things stood before the script's first loop. What has not changed since then needs no saving."""

import marshal
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import xxhash

from ddpjobs.training.checkpoint.digests import digest, fingerprint, is_finite, memory_of
from ddpjobs.training.state.generators import generator_state
from ddpjobs.training.state.kinds import MAX_PARTS, items_of
from ddpjobs.training.state.modules import module_tensors_in, modules_in, structure_of, weights_in
from ddpjobs.training.state.search import Reference, Search
from ddpjobs.training.state.values import SCALARS, encode, extent

LIGHT_PARTS, LIGHT_BYTES = 200, 1 << 16


class Baseline:
    def __init__(self) -> None:
        self.is_taken = False
        self.originals: dict[str, Callable[[], Any]] = {}
        """The objects that the script had, by their keys."""
        self.marks: dict[str, object] = {}
        """What each variable held."""
        self.bulky: set[str] = set()
        """The containers and tensors that are too large to be looked at in each epoch."""
        self.shapes: dict[str, Any] = {}
        """The names of each container's items, each module's structure and each optimizer's number of groups."""
        self._ids: dict[str, int] = {}
        self._opaque: dict[str, Callable[[], Any]] = {}
        self.never_finite: set[str] = set()
        """Weights that began so, as a mask may."""
        self.restored: set[str] = set()
        """What a checkpoint has set, which counts as changed."""
        self._keys: dict[int, str] = {}
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], str, bool]] = {}
        """For each tensor, its fingerprint and whether it was trained."""
        self._names: dict[tuple[object, ...], str] = {}

    def take(self, search: Search) -> None:
        self.is_taken = True
        for tensor in self.name_tensors(search):
            self._note_tensor(tensor)
        self.never_finite = {name for name, weight in weights_in(search).items() if not is_finite(weight)}
        for key, thing in search.things.items():
            self._keys[id(thing)], self.originals[key] = key, reference_to(thing)
            if isinstance(thing, torch.optim.Optimizer):
                self.shapes[key] = len(thing.param_groups)
        self.shapes |= {key: structure_of(module) for key, module in modules_in(search).items()}
        inside = Counter[str]()
        for key, slot in reversed(search.slots.items()):  # A thing comes before what it holds.
            if slot.kind == "value":
                size = extent(slot.value, LIGHT_PARTS)
                self.bulky |= set() if size and size.bytes <= LIGHT_BYTES else {key}
                encode(slot.value, self._note_tensor, len)
            elif slot.kind == "opaque":
                self._opaque[key] = reference_to(slot.value)
            elif slot.kind == "container":
                self.shapes[key] = list(items_of(slot.value))
            if slot.kind == "long" or (slot.kind == "container" and inside[key] > LIGHT_PARTS):
                self.bulky.add(key)
            inside[slot.space.removesuffix("[]")] += 1 + inside[key]
            self.marks[key], self._ids[key] = self._mark(key, slot), id(slot.value)

    def name_tensors(self, search: Search) -> list[torch.Tensor]:
        """Those of the modules. Anywhere else, their name stands for them."""
        tensors = module_tensors_in(search)
        self._names = {memory_of(tensor): name for name, tensor in tensors.items()}
        return list(tensors.values())

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(memory_of(tensor))

    def key_of(self, thing: object) -> str | None:
        """None for an object that the loops have made."""
        key = self._keys.get(id(thing))
        return key if key and self.originals[key]() is thing else None

    def holds(self, key: str, value: object) -> bool:
        """Whether the variable still has the object that it had, as far as its id tells."""
        return self._ids.get(key) == id(value)

    def had(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)][0]() is tensor

    def has_same_values(self, tensor: torch.Tensor) -> bool:
        return self.had(tensor) and self._tensors[id(tensor)][1] == fingerprint(tensor)

    def was_switched(self, name: str, weight: torch.Tensor) -> bool:
        """Between frozen and trained."""
        return not self.had(weight) or self._tensors[id(weight)][2] != weight.requires_grad or name in self.restored

    def is_unchanged(self, key: str, slot: Reference) -> bool:
        return key in self.marks and key not in self.restored and self.marks[key] == self._mark(key, slot)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        self._tensors[id(tensor)] = weakref.ref(tensor), fingerprint(tensor), tensor.requires_grad

    def _mark(self, key: str, slot: Reference) -> object:
        if slot.kind == "generator":
            return digest(generator_state(slot.value))
        if slot.kind == "opaque":
            return "is", key in self._opaque and self._opaque[key]() is slot.value
        if slot.kind == "long":
            return _mark_of_long(slot.value)
        if slot.kind != "value":
            return "holds", slot.of or self.key_of(slot.value)
        if type(slot.value) in SCALARS:
            return type(slot.value), repr(slot.value)
        return digest(encode(slot.value, lambda tensor: self.name_of(tensor) or fingerprint(tensor), fingerprint))


def _mark_of_long(container: Any) -> tuple[int, str]:
    """Numbers and texts count by their values. Other items count by their ids, and some of them by their values too."""
    step, hashed = len(container) // 16 + 1, xxhash.xxh3_64()
    items = container.values() if isinstance(container, dict) else container
    sample = [(item, extent(item, MAX_PARTS)) for item in islice(items, 0, None, step)]
    hashed.update(repr([encode(item, fingerprint, fingerprint) for item, size in sample if size]).encode())
    is_simple, rest = all(size and not size.bytes for _, size in sample), iter(items)
    while chunk := list(islice(rest, 4096)):
        try:
            hashed.update(marshal.dumps(chunk if is_simple else list(map(id, chunk)), 2))
        except ValueError:
            hashed.update(marshal.dumps(list(map(id, chunk)), 2))
    return len(container), hashed.hexdigest()


def reference_to(thing: object) -> Callable[[], Any]:
    """A weak one where it can be, so that the script can let go of a model."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing
