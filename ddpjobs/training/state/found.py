"""All that a script's loops change and that it has not named, as the entries of a checkpoint."""

import sys
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpjobs.config.errors import UsageError
from ddpjobs.training.digests import memory_of
from ddpjobs.training.state import frames, iterators
from ddpjobs.training.state.baseline import LIGHT_BYTES, LIGHT_PARTS, Baseline
from ddpjobs.training.state.clocks import clock_of
from ddpjobs.training.state.dataloaders import PASSES, Passes
from ddpjobs.training.state.generators import generator_state
from ddpjobs.training.state.gradients import Gradients
from ddpjobs.training.state.modules import is_named, stateful_in, trained_in, weight_names, weights_in
from ddpjobs.training.state.search import DATA, MOST_PARTS, Search, Slot
from ddpjobs.training.state.values import SCALARS, encode, extent
from ddpjobs.training.states import check_loadable, map_tensors, state_of

Entry = dict[str, Any]
"""Its `kind`, and what that needs. With `space` and `name`, it says where the thing goes."""
Entries = dict[str, Entry]

WEIGHTS = "(weights)"
"""The key of the entry that has the gradients, and which weights are trained."""
OPEN_PASSES = "(passes)"
MOST_BYTES_IN_DATA = 1 << 20
_LISTED = "module", "stateful", "generator", "iterator", "value"
_NOT_LISTED = PASSES, ".training", ".require_forward_param_sync", "sampler.epoch"


class Found:
    def __init__(self, rank: int, named: Mapping[str, Any], own: dict[Any, Any]) -> None:
        """`own` is `job.state`, which is saved by itself, with the containers that are in it."""
        self._named, self._own = named, own
        self.baseline, self.gradients, self.passes = Baseline(), Gradients(), Passes(rank)
        self._left_out: set[object] = set()
        """Ids and keys."""
        self._ignored: list[object] = []

    def ignore(self, thing: object) -> None:
        self._ignored.append(thing)  # Its id must stay its own.
        self._left_out |= {thing} if isinstance(thing, str) else {id(thing)}
        if isinstance(thing, nn.Module):
            self._left_out |= {id(part) for part in thing.modules()}

    def search(self, *, in_modules: bool = True) -> Search:
        parts = self._own, *self._own.values()
        own = {id(part) for part in parts if isinstance(part, list | dict | set | torch.Tensor)}
        return Search(self._named, self.baseline.key_of, self._left_out | own, in_modules=in_modules)

    def begin(self) -> dict[str, float]:
        """Notes how things stand before the first loop. Returns the variables that are floats."""
        self.baseline.take(search := self.search())
        return {key: slot.value for key, slot in search.slots.items() if type(slot.value) is float}

    def capture(self, source: object = None) -> Entries:
        """`source` is what the open `job.steps` reads, which a resumed run reads again by itself."""
        search = self.search()
        self.baseline.name_tensors(search)
        weights, keys = weights_in(search), {id(thing): key for key, thing in search.things.items()}
        entries, trained = {}, trained_in(search)
        for key, thing in stateful_in(search).items():
            slot = search.slots.get(key)
            is_new = self.baseline.key_of(search.things[key]) is None
            if (is_new and slot and not slot.is_read) or (state := self._changed_state(key, thing, trained)) is None:
                continue
            check_loadable(state, f"{key}.state_dict()", f" Or leave it out: job.ignore({key!r}).")
            entry = {"kind": "module" if isinstance(thing, nn.Module) else "stateful", "state": state}
            entries[key] = entry | {"class": class_name(type(thing)), "is_new": is_new, **_place(slot)}
            if isinstance(thing, Optimizer):
                entries[key]["weights"] = weight_names(thing, weights)
            elif isinstance(getattr(thing, "optimizer", None), Optimizer):
                entries[key]["optimizer"] = keys.get(id(thing.optimizer))
        entries |= self._variables(search, source, light=False)
        is_zeroed = frames.script_mentions("zero_grad", "grad")
        switched = {name: w.requires_grad for name, w in weights.items() if self.baseline.was_switched(name, w)}
        gradients = self.gradients.capture(weights, is_ever_zeroed=is_zeroed)
        entries[OPEN_PASSES] = {"kind": "passes", "open": self.passes.under_way(keys)}
        return entries | {WEIGHTS: {"kind": "weights", "gradients": gradients, "trained": switched}}

    def glance(self) -> Entries:
        """The small things alone, as copies. It is quick enough for each epoch."""
        entries = self._variables(self.search(in_modules=False), None, light=True)
        return map_tensors(entries, lambda tensor: tensor.detach().clone())  # type: ignore[no-any-return]

    def whole_states(self) -> dict[str, Any]:
        """Those of the unnamed things that are not frozen, by their variables."""
        search, states = self.search(in_modules=False), dict[str, Any]()
        for key, thing in stateful_in(search).items():
            names = [str(slot.name) for own, slot in search.slots.items() if key in (own, slot.of)]
            if self._changed_state(key, thing, trained_in(search)) is not None:
                states = dict.fromkeys(filter(str.isidentifier, names), state_of(thing)) | states
        return states

    def names(self, entries: Entries) -> list[str]:
        """For the log: what is in `entries`, and what will be as soon as it changes."""
        search = self.search(in_modules=False)
        kinds = {key: entry["kind"] for key, entry in entries.items()}
        for key, thing in stateful_in(search).items():
            if isinstance(thing, nn.Module) and any(weight.requires_grad for weight in thing.parameters()):
                kinds[key] = "module"
        for key, slot in search.slots.items():
            is_variable = not slot.space or slot.space.endswith("()")
            if slot.kind == "value" and is_variable and slot.is_read and slot.is_assigned:
                kinds.setdefault(key, "clock" if clock_of(slot.value) else "value")
        order = {key: number for number, key in enumerate(search.slots)}
        listed = sorted((_LISTED.index(kind), order.get(key, 0), key) for key, kind in kinds.items() if kind in _LISTED)
        names = [key for *_, key in listed if not (is_named(key) or key.endswith(_NOT_LISTED))]
        names = [name for name in names if not name.startswith(tuple(f"{other}." for other in names))]
        return names + ["gradients"] * any(map(torch.is_tensor, entries[WEIGHTS]["gradients"].values()))

    def _changed_state(self, key: str, thing: Any, trained: Container[int]) -> Any:
        """Of a module, the tensors that are frozen and have not changed are left out. None if that is all."""
        if not isinstance(thing, nn.Module):
            return state_of(thing)
        tensors = dict((*thing.named_parameters(remove_duplicate=False), *thing.named_buffers(remove_duplicate=False)))
        same = {name for name, one in tensors.items() if id(one) not in trained and self.baseline.has_same_values(one)}
        if same == tensors.keys() and key not in self.baseline.restored:
            return None
        frozen = {
            id(tensors[name])
            for name in same
            if f"{key}/{name}" not in self.baseline.restored and not tensors[name].requires_grad
        }
        gone = {memory_of(tensor) for tensor in tensors.values() if id(tensor) in frozen}
        state = state_of(thing)
        return {name: part for name, part in state.items() if not (torch.is_tensor(part) and memory_of(part) in gone)}

    def _variables(self, search: Search, source: object, *, light: bool) -> Entries:
        entries, unread, keys = {}, list[str](), {id(thing): key for key, thing in search.things.items()}
        of_the_loop = set() if source is None else set(map(id, iterators.parts_of(source)))
        for key, slot in search.slots.items():
            is_passing = not slot.is_read and self.baseline.key_of(slot.value) is None
            if (
                is_passing
                or (slot.kind == "iterator" and id(slot.value) in of_the_loop)
                or key.startswith(tuple(unread))
            ):
                unread += [f"{key}.", f"{key}["] * (slot.kind != "value")
            elif not (light and key in self.baseline.bulky) and (entry := self._entry(key, slot, keys, light=light)):
                entries[key] = entry | _place(slot)
        return entries

    def _entry(self, key: str, slot: Slot, keys: Mapping[int, str], *, light: bool) -> Entry | None:
        value = slot.value
        if slot.kind == "iterator":
            return self._iterator_entry(key, value, keys)
        if slot.kind == "value" and type(value) not in SCALARS:
            size = extent(value, LIGHT_PARTS if light and key in self.baseline.marks else MOST_PARTS)
            if not size or size.bytes > (LIGHT_BYTES if light else MOST_BYTES_IN_DATA if slot.in_data else sys.maxsize):
                return None
        if self.baseline.is_unchanged(key, slot):
            return None
        if (
            key not in self.baseline.marks
            and not slot.is_assigned
            and (type(value) in SCALARS or slot.kind in ("alias", "function"))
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
        if slot.kind in ("object", "function", "container") and self.baseline.key_of(value) is None and not light:
            can_be_made = slot.kind != "function" and not isinstance(value, (*DATA, tuple))
            return {"kind": "object" if can_be_made else "remade", "class": class_name(type(value))}
        return None

    def _iterator_entry(self, key: str, iterator: Any, keys: Mapping[int, str]) -> Entry | None:
        if getattr(iterator, "gi_running", False) or any(map(_is_a_loop, iterators.parts_of(iterator))):
            return None
        try:
            marks = iterators.marks_of(iterator, lambda loader: keys.get(id(loader)), key)
        except UsageError as error:
            return {"kind": "refusal", "why": f"{error} If its place does not matter: job.ignore({key!r})."}
        return {"kind": "iterator", "marks": marks, "contents": iterators.contents_of(iterator)}

    def _encoded(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if name := self.baseline.name_of(tensor):
            return "of", name, isinstance(tensor, nn.Parameter)
        return "own", tensor.detach(), tensor.is_cpu, self.baseline.had(tensor), tensor.is_leaf and tensor.requires_grad


def _place(slot: Slot | None) -> Entry:
    return {"space": slot.space, "name": slot.name} if slot else {}


def _is_a_loop(part: object) -> bool:
    frame = getattr(part, "gi_frame", None)
    return bool(frame and frame.f_globals.get("__name__", "").startswith("ddpjobs.rank."))


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
