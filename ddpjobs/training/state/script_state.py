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
from ddpjobs.training.state.dataloaders import EPOCH_COUNT, DataLoaderTracker
from ddpjobs.training.state.gradients import GradientTracker, weights_of
from ddpjobs.training.state.modules import (
    is_named,
    modules_in,
    stateful_in,
    structure_of,
    trained_in,
    weight_names,
    weights_in,
)
from ddpjobs.training.state.search import StateSearch
from ddpjobs.training.state.values import SCALARS
from ddpjobs.training.state.variables import Entries, VariableCapture, class_name, location_of
from ddpjobs.util.errors import UsageError

WEIGHTS_KEY = "(weights)"
"""The key of the entry that has the gradients, and which weights are trained."""
OPEN_EPOCHS_KEY = "(passes)"
_LOGGED_KINDS = "module", "stateful", "generator", "iterator", "value", "pickled"
_UNLOGGED_SUFFIXES = EPOCH_COUNT, ".training", ".require_forward_param_sync", "sampler.epoch"


class ScriptState:
    def __init__(self, rank: int, named: Mapping[str, Any], own: dict[Any, Any]) -> None:
        """`own` is `job.state`, which is saved by itself, with the containers that are in it."""
        self._named, self._job_state = named, own
        self.baseline, self.gradients, self.dataloaders = Baseline(), GradientTracker(), DataLoaderTracker(rank)
        self._ignored: set[object] = set()
        """Ids and keys."""
        self._keep_alive: list[object] = []

    def ignore(self, obj: object) -> None:
        self._keep_alive.append(obj)  # Its id must stay its own.
        self._ignored |= {obj} if isinstance(obj, str) else {id(obj)}
        if isinstance(obj, nn.Module):
            self._ignored |= {id(part) for part in obj.modules()}

    def search(
        self, *, in_modules: bool = True, without: Iterable[str] = (), opened: Container[str] = ()
    ) -> StateSearch:
        parts = self._job_state, *self._job_state.values()
        own = {id(part) for part in parts if isinstance(part, list | dict | set | torch.Tensor)}
        ignored = self._ignored.union(own, without)
        return StateSearch(self._named, self.baseline.key_of, ignored, in_modules=in_modules, opened=opened)

    def take_baseline(self) -> dict[str, Any]:
        """Notes how things stand before the first loop. Returns the floats, and the scalars that the loops assign."""
        self.baseline.take(search := self.search())
        return {
            key: ref.value
            for key, ref in search.references.items()
            if type(ref.value) is float or (type(ref.value) in SCALARS and ref.is_variable and ref.is_assigned)
            if not clock_of(ref.value)
        }

    def capture(self, source: object = None) -> Entries:
        """`source` is what the open `job.steps` reads, which a resumed run reads again by itself."""
        search = self.search()
        self.baseline.name_tensors(search)
        weights, keys = weights_in(search), {id(obj): key for key, obj in search.objects.items()}
        entries, trained = {}, trained_in(search)
        for key, obj in stateful_in(search).items():
            ref = search.references.get(key)
            is_new = self.baseline.key_of(search.objects[key]) is None
            if (is_new and ref and not ref.is_read) or (state := self._changed_state(key, obj, trained)) is None:
                continue
            check_loadable(state, f"{key}.state_dict()", f" Or leave it out: job.ignore({key!r}).")
            entry = {"kind": "module" if isinstance(obj, nn.Module) else "stateful", "state": state}
            entries[key] = entry | {"class": class_name(type(obj)), "is_new": is_new, **location_of(ref)}
            if isinstance(obj, Optimizer):
                entries[key]["weights"] = weight_names(obj, weights)
            elif isinstance(getattr(obj, "optimizer", None), Optimizer):
                entries[key]["optimizer"] = keys.get(id(obj.optimizer))
        entries |= VariableCapture(search, self.baseline, small_only=False).entries(source) | self._layout_entries(
            search, small_only=False
        )
        self._refuse_unreachable_weights(search, weights)
        is_zeroed = frames.script_mentions("zero_grad", "grad")
        switched = {
            name: w.requires_grad for name, w in weights.items() if self.baseline.requires_grad_changed(name, w)
        }
        gradients = self.gradients.capture(weights, is_ever_zeroed=is_zeroed)
        entries[OPEN_EPOCHS_KEY] = {"kind": "passes", "open": self.dataloaders.open_epochs(keys)}
        return entries | {WEIGHTS_KEY: {"kind": "weights", "gradients": gradients, "trained": switched}}

    def capture_small(self) -> Entries:
        """The small things alone, as copies. It is quick enough for each epoch."""
        search = self.search(in_modules=False, without=self.baseline.large)
        entries = VariableCapture(search, self.baseline, small_only=True).entries() | self._layout_entries(
            search, small_only=True
        )
        return map_tensors(entries, lambda tensor: tensor.detach().clone())  # type: ignore[no-any-return]

    def full_state_dicts(self) -> dict[str, Any]:
        """Those of the unnamed things that are not frozen, by their variables."""
        search, states = self.search(in_modules=False), dict[str, Any]()
        for key, obj in stateful_in(search).items():
            names = [str(ref.name) for own, ref in search.references.items() if key in (own, ref.of)]
            if self._changed_state(key, obj, trained_in(search)) is not None:
                states = dict.fromkeys(filter(str.isidentifier, names), state_of(obj)) | states
        return states

    def names_for_log(self, entries: Entries) -> list[str]:
        """For the log: what is in `entries`, and what will be as soon as it changes."""
        search = self.search(in_modules=False)
        kinds = {key: entry["kind"] for key, entry in entries.items()}
        for key, obj in stateful_in(search).items():
            if isinstance(obj, nn.Module) and any(weight.requires_grad for weight in obj.parameters()):
                kinds[key] = "module"
        for key, ref in search.references.items():
            if ref.kind == "value" and ref.is_variable and ref.is_read and ref.is_assigned:
                kinds.setdefault(key, "clock" if clock_of(ref.value) else "value")
        order = {key: number for number, key in enumerate(search.references)}
        listed = sorted(
            (_LOGGED_KINDS.index(kind), order.get(key, 0), key) for key, kind in kinds.items() if kind in _LOGGED_KINDS
        )
        names = [key for *_, key in listed if not (is_named(key) or key.endswith(_UNLOGGED_SUFFIXES))]
        names = [name for name in names if not name.startswith(tuple(f"{other}." for other in names))]
        return names + ["gradients"] * any(map(torch.is_tensor, entries[WEIGHTS_KEY]["gradients"].values()))

    def _changed_state(self, key: str, obj: Any, trained: Container[int]) -> Any:
        """Of a module, the tensors that are frozen and have not changed are left out. None if that is all."""
        if not isinstance(obj, nn.Module):
            return state_of(obj)
        tensors = dict((*obj.named_parameters(remove_duplicate=False), *obj.named_buffers(remove_duplicate=False)))
        same = {name for name, one in tensors.items() if id(one) not in trained and self.baseline.has_same_values(one)}
        if same == tensors.keys() and key not in self.baseline.restored:
            return None
        frozen = {
            id(tensors[name])
            for name in same
            if f"{key}/{name}" not in self.baseline.restored and not tensors[name].requires_grad
        }
        gone = {memory_of(tensor) for tensor in tensors.values() if id(tensor) in frozen}
        state = state_of(obj)
        return {name: part for name, part in state.items() if not (torch.is_tensor(part) and memory_of(part) in gone)}

    def _layout_entries(self, search: StateSearch, *, small_only: bool) -> Entries:
        """What the loops have added to an optimizer or a module, beside their states."""
        entries, before = {}, self.baseline.layouts
        for key, obj in search.objects.items():
            if isinstance(obj, Optimizer) and len(obj.param_groups) > before.get(key, sys.maxsize):
                names = weight_names(obj, weights_in(search))
                entries[param_groups_key(key)] = {"kind": "groups", "of": key, "weights": names}
        for key, module in {} if small_only else modules_in(search).items():
            is_watched = (
                key in before and self.baseline.key_of(search.objects[key]) and f"{key}.hooks" not in self._ignored
            )
            if is_watched and (structure := structure_of(module)) != before[key]:
                entries[f"{key}.hooks"] = {"kind": "structure", "of": key, "structure": structure}
        return entries

    def _refuse_unreachable_weights(self, search: StateSearch, weights: Mapping[str, torch.Tensor]) -> None:
        """An object of another library may have them in its `state_dict`."""
        others = [
            one for one in (*stateful_in(search).values(), *self._named.values()) if not isinstance(one, nn.Module)
        ]
        if any(not type(one).__module__.startswith("torch.") for one in others):
            return
        known = set(map(id, weights.values()))
        for optimizer in self.gradients.optimizers():
            if id(optimizer) not in self._ignored and known.isdisjoint(map(id, weights_of([optimizer]))):
                raise UsageError(
                    f"an optimizer ({type(optimizer).__name__}) trains weights that no variable of the script leads to,"
                    " so they would not be saved. Name both, as in job.track(model=model, optimizer=optimizer)."
                )


def param_groups_key(optimizer: str) -> str:
    return f"{optimizer}.param_groups"
