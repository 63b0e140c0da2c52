"""The entries of a checkpoint for the variables, attributes and items that the loops have changed."""

import functools
import math
from typing import Any

import torch
from torch import nn

from ddpjobs.training.state import iterators
from ddpjobs.training.state.baseline import LIGHT_BYTES, LIGHT_PARTS, Baseline
from ddpjobs.training.state.clocks import clock_of
from ddpjobs.training.state.generators import generator_state
from ddpjobs.training.state.kinds import DATA, LEAVES, MAX_PARTS, items_of, kind_of
from ddpjobs.training.state.pickling import TooLarge, pickled
from ddpjobs.training.state.search import Reference, Search
from ddpjobs.training.state.values import DICTS, SCALARS, encode, extent
from ddpjobs.util.errors import UsageError

Entry = dict[str, Any]
"""Its `kind`, and what that needs. With `space` and `name`, it says where the thing goes."""
Entries = dict[str, Entry]

_MAX_BYTES_OF_A_CACHE, _MAX_BYTES_OF_AN_OBJECT = 1 << 20, 64 << 20


class Variables:
    def __init__(self, search: Search, baseline: Baseline, *, light: bool) -> None:
        """`light` leaves out all that is large."""
        self._search, self._baseline, self._light = search, baseline, light

    def entries(self, source: object = None) -> Entries:
        slots, entries = self._search.slots, Entries()
        of_the_loop = set() if source is None else set(map(id, iterators.parts_of(source)))
        read = {slot.of or key for key, slot in slots.items() if slot.is_read}
        left_out, made_whole = set[str](), set[str]()
        for key, slot in slots.items():
            owner = slot.space.removesuffix("[]")
            is_passing = not slot.is_read and self._baseline.key_of(slot.value) is None
            if is_passing or (slot.kind == "iterator" and id(slot.value) in of_the_loop) or _is_in(owner, left_out):
                left_out.add(key)
                continue
            entry = self._entry(key, slot, is_part=_is_in(owner, made_whole))
            if entry and not (entry["kind"] == "refusal" and slot.kind == "iterator" and key not in read):
                entries[key] = entry | place_of(slot)
            if _is_in(owner, made_whole) or (
                entry and entry["kind"] in ("pickled", "remade") and slot.kind == "object"
            ):
                made_whole.add(key)
            if slot.kind == "container" and not (self._light or isinstance(slot.value, tuple)):
                names = list(items_of(slot.value))
                if names != self._baseline.shapes.get(key):
                    entries[f"{key}[]"] = {"kind": "items", "space": f"{key}[]", "of": key, "names": names}
        return entries

    def _entry(self, key: str, slot: Reference, *, is_part: bool) -> Entry | None:
        """`is_part` says that it is inside a new data set or loader, which is saved or made again as a whole."""
        value, baseline = slot.value, self._baseline
        if slot.kind == "iterator":
            return self._iterator_entry(key, value)
        is_cache = is_part or (slot.in_data and "cache" in str(slot.name).lower())
        most_bytes = LIGHT_BYTES if self._light else _MAX_BYTES_OF_A_CACHE if is_cache else math.inf
        if slot.kind == "value" and type(value) not in SCALARS:
            size = extent(value, LIGHT_PARTS if self._light and key in baseline.marks else MAX_PARTS)
            if not size or size.bytes > most_bytes:
                return None
        is_argument = key not in baseline.marks and not slot.is_assigned
        if (
            (self._light and slot.kind == "long")
            or (is_argument and (type(value) in SCALARS or slot.kind in ("alias", "function", "opaque")))
            or baseline.is_unchanged(key, slot)
        ):
            return None
        if slot.kind == "value":
            if clock := clock_of(value):
                return {"kind": "clock", "clock": clock}
            return {"kind": "value", "value": encode(value, self._encoded)}
        if slot.kind == "generator":
            return {"kind": "generator", "state": generator_state(value)}
        if slot.kind == "alias":
            return {"kind": "alias", "of": slot.of}
        if slot.kind == "long":
            return self._long_entry(key, value, most_bytes)
        if is_part or baseline.key_of(value) or slot.kind == "stateful":
            return None
        return self._new_entry(slot)

    def _new_entry(self, slot: Reference) -> Entry | None:
        """For an object that the loops have made."""
        value, kind = slot.value, class_name(type(slot.value))
        if slot.kind == "module" and next(iter((*value.parameters(), *value.buffers())), None) is not None:
            return None
        if slot.kind in ("object", "container") and not isinstance(value, (*DATA, tuple)):
            is_foreign = slot.kind == "container" and type(value) not in DICTS | {list}
            if self._light or not is_foreign:
                return None if self._light else {"kind": "object", "class": kind}
        is_kept = isinstance(value, DATA) or slot.kind in ("container", "function")  # Where the replay makes it.
        if self._light and is_kept:
            return None
        try:
            parts = self._pickled(value, LIGHT_BYTES if self._light else _MAX_BYTES_OF_AN_OBJECT)
        except TooLarge:
            return None if self._light else {"kind": "remade", "class": kind}
        if parts:
            return {"kind": "pickled", "is_kept": is_kept, **parts}
        matters = slot.kind != "opaque" or callable(value)  # A thread or a handle does not.
        is_function = slot.is_variable and slot.kind in ("opaque", "function")
        return {"kind": "remade", "class": kind, "is_function": is_function} if matters and not self._light else None

    def _long_entry(self, key: str, value: object, most_bytes: float) -> Entry | None:
        try:
            parts = self._pickled(value, most_bytes)
        except TooLarge:
            return None
        if parts:
            return {"kind": "pickled", "is_kept": False, **parts}
        why = f"{key} changes during training, and its items cannot be pickled. Keep plain values or tensors in it."
        return {"kind": "refusal", "why": f"{why} If it does not matter: job.ignore({key!r})."}

    def _pickled(self, value: object, most_bytes: float) -> Entry | None:
        return pickled(value, self._lasting, self._encoded, most_bytes)

    @functools.cached_property
    def _lasting(self) -> dict[int, str]:
        """The keys of what a resumed script has too, by id."""
        search, baseline = self._search, self._baseline
        found = {
            id(slot.value): key
            for key, slot in search.slots.items()
            if slot.kind in LEAVES
            and (key in baseline.bulky or slot.kind == "opaque")
            and baseline.holds(key, slot.value)
        }
        for key, thing in search.things.items():
            if baseline.key_of(thing) or kind_of(thing) in ("module", "stateful"):
                found[id(thing)] = key
        return found

    def _iterator_entry(self, key: str, iterator: Any) -> Entry | None:
        if getattr(iterator, "gi_running", False) or any(map(_is_a_loop, iterators.parts_of(iterator))):
            return None
        keys = {id(thing): key for key, thing in self._search.things.items()}
        try:
            marks = iterators.marks_of(iterator, lambda loader: keys.get(id(loader)), key)
        except UsageError as error:
            return {"kind": "refusal", "why": f"{error} If its place does not matter: job.ignore({key!r})."}
        return {"kind": "iterator", "marks": marks, "contents": iterators.contents_of(iterator)}

    def _encoded(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if name := self._baseline.name_of(tensor):
            return "of", name, isinstance(tensor, nn.Parameter)
        return (
            "own",
            tensor.detach(),
            tensor.is_cpu,
            self._baseline.had(tensor),
            tensor.is_leaf and tensor.requires_grad,
        )


def _is_in(space: str, owners: set[str]) -> bool:
    """The space of a submodule's attributes has its path after the module's key."""
    while space and space not in owners:
        space = space.rpartition(".")[0]
    return bool(space)


def place_of(slot: Reference | None) -> Entry:
    return {"space": slot.space, "name": slot.name} if slot else {}


def _is_a_loop(part: object) -> bool:
    frame = getattr(part, "gi_frame", None)
    return bool(frame and frame.f_globals.get("__name__", "").startswith("ddpjobs.rank."))


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
