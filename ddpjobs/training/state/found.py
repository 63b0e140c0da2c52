"""All that a script's loops change and that it has not named, as the entries of a checkpoint."""

import sys
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpjobs.training.checkpoint.digests import memory_of
from ddpjobs.training.checkpoint.state_dict import check_loadable, map_tensors, state_of
from ddpjobs.training.state import frames
from ddpjobs.training.state.baseline import Baseline
from ddpjobs.training.state.clocks import clock_of
from ddpjobs.training.state.dataloaders import PASSES, LoaderEpochs
from ddpjobs.training.state.gradients import Gradients, weights_of
from ddpjobs.training.state.modules import (
    is_named,
    modules_in,
    stateful_in,
    structure_of,
    trained_in,
    weight_names,
    weights_in,
)
from ddpjobs.training.state.search import Search
from ddpjobs.training.state.values import SCALARS
from ddpjobs.training.state.variables import Entries, Variables, class_name, place_of
from ddpjobs.util.errors import UsageError

WEIGHTS = "(weights)"
"""The key of the entry that has the gradients, and which weights are trained."""
OPEN_PASSES = "(passes)"
_LISTED = "module", "stateful", "generator", "iterator", "value", "pickled"
_NOT_LISTED = PASSES, ".training", ".require_forward_param_sync", "sampler.epoch"


class Found:
    def __init__(self, rank: int, named: Mapping[str, Any], own: dict[Any, Any]) -> None:
        """`own` is `job.state`, which is saved by itself, with the containers that are in it."""
        self._named, self._own = named, own
        self.baseline, self.gradients, self.passes = Baseline(), Gradients(), LoaderEpochs(rank)
        self._left_out: set[object] = set()
        """Ids and keys."""
        self._ignored: list[object] = []

    def ignore(self, thing: object) -> None:
        self._ignored.append(thing)  # Its id must stay its own.
        self._left_out |= {thing} if isinstance(thing, str) else {id(thing)}
        if isinstance(thing, nn.Module):
            self._left_out |= {id(part) for part in thing.modules()}

    def search(self, *, in_modules: bool = True, without: Iterable[str] = (), opened: Container[str] = ()) -> Search:
        parts = self._own, *self._own.values()
        own = {id(part) for part in parts if isinstance(part, list | dict | set | torch.Tensor)}
        left_out = self._left_out.union(own, without)
        return Search(self._named, self.baseline.key_of, left_out, in_modules=in_modules, opened=opened)

    def begin(self) -> dict[str, Any]:
        """Notes how things stand before the first loop. Returns the floats, and the scalars that the loops assign."""
        self.baseline.take(search := self.search())
        return {
            key: slot.value
            for key, slot in search.slots.items()
            if type(slot.value) is float or (type(slot.value) in SCALARS and slot.is_variable and slot.is_assigned)
            if not clock_of(slot.value)
        }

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
            entries[key] = entry | {"class": class_name(type(thing)), "is_new": is_new, **place_of(slot)}
            if isinstance(thing, Optimizer):
                entries[key]["weights"] = weight_names(thing, weights)
            elif isinstance(getattr(thing, "optimizer", None), Optimizer):
                entries[key]["optimizer"] = keys.get(id(thing.optimizer))
        entries |= Variables(search, self.baseline, light=False).entries(source) | self._shapes(search, light=False)
        self._refuse_hidden_weights(search, weights)
        is_zeroed = frames.script_mentions("zero_grad", "grad")
        switched = {name: w.requires_grad for name, w in weights.items() if self.baseline.was_switched(name, w)}
        gradients = self.gradients.capture(weights, is_ever_zeroed=is_zeroed)
        entries[OPEN_PASSES] = {"kind": "passes", "open": self.passes.under_way(keys)}
        return entries | {WEIGHTS: {"kind": "weights", "gradients": gradients, "trained": switched}}

    def glance(self) -> Entries:
        """The small things alone, as copies. It is quick enough for each epoch."""
        search = self.search(in_modules=False, without=self.baseline.bulky)
        entries = Variables(search, self.baseline, light=True).entries() | self._shapes(search, light=True)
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
            if slot.kind == "value" and slot.is_variable and slot.is_read and slot.is_assigned:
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

    def _shapes(self, search: Search, *, light: bool) -> Entries:
        """What the loops have added to an optimizer or a module, beside their states."""
        entries, before = {}, self.baseline.shapes
        for key, thing in search.things.items():
            if isinstance(thing, Optimizer) and len(thing.param_groups) > before.get(key, sys.maxsize):
                names = weight_names(thing, weights_in(search))
                entries[groups_key(key)] = {"kind": "groups", "of": key, "weights": names}
        for key, module in {} if light else modules_in(search).items():
            is_watched = (
                key in before and self.baseline.key_of(search.things[key]) and f"{key}.hooks" not in self._left_out
            )
            if is_watched and (structure := structure_of(module)) != before[key]:
                entries[f"{key}.hooks"] = {"kind": "structure", "of": key, "structure": structure}
        return entries

    def _refuse_hidden_weights(self, search: Search, weights: Mapping[str, torch.Tensor]) -> None:
        """An object of another library may have them in its `state_dict`."""
        others = [
            one for one in (*stateful_in(search).values(), *self._named.values()) if not isinstance(one, nn.Module)
        ]
        if any(not type(one).__module__.startswith("torch.") for one in others):
            return
        known = set(map(id, weights.values()))
        for optimizer in self.gradients.optimizers():
            if id(optimizer) not in self._left_out and known.isdisjoint(map(id, weights_of([optimizer]))):
                raise UsageError(
                    f"an optimizer ({type(optimizer).__name__}) trains weights that no variable of the script leads to,"
                    " so they would not be saved. Name both, as in job.track(model=model, optimizer=optimizer)."
                )


def groups_key(optimizer: str) -> str:
    return f"{optimizer}.param_groups"
