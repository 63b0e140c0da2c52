"""How things stood before the script's first loop. What has not changed since then needs no saving."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ddpjobs.training.digests import digest, fingerprint, is_finite, memory_of
from ddpjobs.training.state.generators import generator_state
from ddpjobs.training.state.modules import module_tensors_in, weights_in
from ddpjobs.training.state.search import MOST_SEARCHED_ITEMS, Search, Slot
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
        for key, slot in search.slots.items():
            if slot.kind == "value":
                size = extent(slot.value, LIGHT_PARTS)
                self.bulky |= set() if size and size.bytes <= LIGHT_BYTES else {key}
                if not _is_long(slot.value):
                    encode(slot.value, self._note_tensor, len)
            self.marks[key] = self._mark(key, slot)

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

    def had(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)][0]() is tensor

    def has_same_values(self, tensor: torch.Tensor) -> bool:
        return self.had(tensor) and self._tensors[id(tensor)][1] == fingerprint(tensor)

    def was_switched(self, name: str, weight: torch.Tensor) -> bool:
        """Between frozen and trained."""
        return not self.had(weight) or self._tensors[id(weight)][2] != weight.requires_grad or name in self.restored

    def is_unchanged(self, key: str, slot: Slot) -> bool:
        return key in self.marks and key not in self.restored and self.marks[key] == self._mark(key, slot)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        self._tensors[id(tensor)] = weakref.ref(tensor), fingerprint(tensor), tensor.requires_grad

    def _mark(self, key: str, slot: Slot) -> object:
        if slot.kind == "generator":
            return digest(generator_state(slot.value))
        if slot.kind != "value":
            return "holds", slot.of or self.key_of(slot.value)
        if type(slot.value) in SCALARS:
            return type(slot.value), repr(slot.value)
        if _is_long(slot.value) and key in self.bulky:  # A data set, most likely.
            return len(slot.value), repr(encode(list(slot.value)[:: len(slot.value) // 16], fingerprint, fingerprint))
        return digest(encode(slot.value, lambda tensor: self.name_of(tensor) or fingerprint(tensor), fingerprint))


def _is_long(value: object) -> bool:
    return isinstance(value, list | tuple | dict | set) and len(value) > MOST_SEARCHED_ITEMS


def reference_to(thing: object) -> Callable[[], Any]:
    """A weak one where it can be, so that the script can let go of a model."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing
