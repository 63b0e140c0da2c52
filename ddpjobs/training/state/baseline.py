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
from ddpjobs.training.state.search import Reference, StateSearch
from ddpjobs.training.state.values import SCALARS, encode, plain_size

SMALL_PARTS, SMALL_BYTES = 200, 1 << 16


class Baseline:
    def __init__(self) -> None:
        self.is_taken = False
        self.originals: dict[str, Callable[[], Any]] = {}
        """The objects that the script had, by their keys."""
        self.fingerprints: dict[str, object] = {}
        """What each variable held."""
        self.large: set[str] = set()
        """The containers and tensors that are too large to be looked at in each epoch."""
        self.layouts: dict[str, Any] = {}
        """The names of each container's items, each module's structure and each optimizer's number of groups."""
        self._ids: dict[str, int] = {}
        self._opaque: dict[str, Callable[[], Any]] = {}
        self.initially_non_finite: set[str] = set()
        """Weights that began so, as a mask may."""
        self.restored: set[str] = set()
        """What a checkpoint has set, which counts as changed."""
        self._keys: dict[int, str] = {}
        self._tensors: dict[int, tuple[weakref.ref[torch.Tensor], str, bool]] = {}
        """For each tensor, its fingerprint and whether it was trained."""
        self._names: dict[tuple[object, ...], str] = {}

    def take(self, search: StateSearch) -> None:
        self.is_taken = True
        for tensor in self.name_tensors(search):
            self._note_tensor(tensor)
        self.initially_non_finite = {name for name, weight in weights_in(search).items() if not is_finite(weight)}
        for key, obj in search.objects.items():
            self._keys[id(obj)], self.originals[key] = key, weak_reference(obj)
            if isinstance(obj, torch.optim.Optimizer):
                self.layouts[key] = len(obj.param_groups)
        self.layouts |= {key: structure_of(module) for key, module in modules_in(search).items()}
        inside = Counter[str]()
        for key, ref in reversed(search.references.items()):  # A thing comes before what it holds.
            if ref.kind == "value":
                size = plain_size(ref.value, SMALL_PARTS)
                self.large |= set() if size and size.bytes <= SMALL_BYTES else {key}
                encode(ref.value, self._note_tensor, len)
            elif ref.kind == "opaque":
                self._opaque[key] = weak_reference(ref.value)
            elif ref.kind == "container":
                self.layouts[key] = list(items_of(ref.value))
            if ref.kind == "long" or (ref.kind == "container" and inside[key] > SMALL_PARTS):
                self.large.add(key)
            inside[ref.namespace.removesuffix("[]")] += 1 + inside[key]
            self.fingerprints[key], self._ids[key] = self._fingerprint(key, ref), id(ref.value)

    def name_tensors(self, search: StateSearch) -> list[torch.Tensor]:
        """Those of the modules. Anywhere else, their name stands for them."""
        tensors = module_tensors_in(search)
        self._names = {memory_of(tensor): name for name, tensor in tensors.items()}
        return list(tensors.values())

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(memory_of(tensor))

    def key_of(self, obj: object) -> str | None:
        """None for an object that the loops have made."""
        key = self._keys.get(id(obj))
        return key if key and self.originals[key]() is obj else None

    def holds(self, key: str, value: object) -> bool:
        """Whether the variable still has the object that it had, as far as its id tells."""
        return self._ids.get(key) == id(value)

    def had(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors and self._tensors[id(tensor)][0]() is tensor

    def has_same_values(self, tensor: torch.Tensor) -> bool:
        return self.had(tensor) and self._tensors[id(tensor)][1] == fingerprint(tensor)

    def requires_grad_changed(self, name: str, weight: torch.Tensor) -> bool:
        """Between frozen and trained."""
        return not self.had(weight) or self._tensors[id(weight)][2] != weight.requires_grad or name in self.restored

    def is_unchanged(self, key: str, ref: Reference) -> bool:
        return (
            key in self.fingerprints
            and key not in self.restored
            and self.fingerprints[key] == self._fingerprint(key, ref)
        )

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
    """Numbers and texts count by their values. Other items count by their ids, and some of them by their values too."""
    step, hashed = len(container) // 16 + 1, xxhash.xxh3_64()
    items = container.values() if isinstance(container, dict) else container
    sample = [(item, plain_size(item, MAX_PARTS)) for item in islice(items, 0, None, step)]
    hashed.update(repr([encode(item, fingerprint, fingerprint) for item, size in sample if size]).encode())
    is_simple, rest = all(size and not size.bytes for _, size in sample), iter(items)
    while chunk := list(islice(rest, 4096)):
        try:
            hashed.update(marshal.dumps(chunk if is_simple else list(map(id, chunk)), 2))
        except ValueError:
            hashed.update(marshal.dumps(list(map(id, chunk)), 2))
    return len(container), hashed.hexdigest()


def weak_reference(obj: object) -> Callable[[], Any]:
    """A weak one where it can be, so that the script can let go of a model."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj
