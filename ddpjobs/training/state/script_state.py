"""Captures the state that a script's loops change and that it did not name in job.track, as checkpoint entries."""

import math
import sys
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ddpjobs.training.checkpoint.digests import memory_of
from ddpjobs.training.checkpoint.state_dict import check_loadable, map_tensors, state_of
from ddpjobs.training.sharding.tensors import FlatShard, local_part
from ddpjobs.training.state import frames, modules
from ddpjobs.training.state.baseline import Baseline
from ddpjobs.training.state.dataloaders import EPOCH_COUNT, DataLoaderTracker
from ddpjobs.training.state.kinds import clock_of
from ddpjobs.training.state.search import StateSearch
from ddpjobs.training.state.values import SCALARS
from ddpjobs.training.state.variables import Entries, VariableCapture, class_name, location_of
from ddpjobs.util.errors import UsageError

WEIGHTS_KEY = "(weights)"
"""The entry that holds the gradients, and any change to `requires_grad`."""
OPEN_EPOCHS_KEY = "(passes)"
_FROZEN_VALUES, _FROZEN_SHARE = 1 << 16, 0.25
_LOGGED_KINDS = "module", "stateful", "generator", "iterator", "value", "pickled"
_UNLOGGED_SUFFIXES = EPOCH_COUNT, ".training", ".require_forward_param_sync", "sampler.epoch"


class ScriptState:
    def __init__(self, rank: int, named: Mapping[str, Any], job_state: dict[Any, Any]) -> None:
        """`job_state` and the containers in it are saved separately, so the search skips them."""
        self._named = named
        self._job_state = job_state
        self.baseline = Baseline()
        self.gradients = modules.GradientTracker()
        self.dataloaders = DataLoaderTracker(rank)
        self._ignored: set[object] = set()
        """The ids and keys that were given to `job.ignore`."""
        self._keep_alive: list[object] = []

    def ignore(self, obj: object) -> None:
        self._keep_alive.append(obj)  # Or another object could get its id.
        self._ignored |= {obj} if isinstance(obj, str) else {id(obj)}
        if isinstance(obj, nn.Module):
            self._ignored |= {id(part) for part in obj.modules()}

    def search(
        self, *, in_modules: bool = True, without: Iterable[str] = (), opened: Container[str] = ()
    ) -> StateSearch:
        parts = self._job_state, *self._job_state.values()
        own = {id(part) for part in parts if isinstance(part, list | dict | set | torch.Tensor)}
        ignored = self._ignored.union(own, without)
        return StateSearch(self._named, self.baseline.key_of, ignored, in_modules, opened)

    def take_baseline(self) -> dict[str, Any]:
        """Call it before the first loop. Returns the floats, and the scalars that the loops assign, by key."""
        self.baseline.take(search := self.search())
        return {
            key: ref.value
            for key, ref in search.references.items()
            if type(ref.value) is float or (type(ref.value) in SCALARS and ref.is_variable and ref.is_assigned)
            if not clock_of(ref.value)
        }

    def capture(self, source: object = None, search: StateSearch | None = None) -> Entries:
        """`source` is the iterable of the open `job.steps`. It is not saved, since a resumed run reads it again."""
        search = search or self.search()
        self.baseline.name_tensors(search)
        weights = modules.weights_in(search)
        entries, trained, unchanged = {}, modules.trained_in(search), []
        for key, obj in modules.stateful_in(search).items():
            ref = search.references.get(key)
            is_new = self.baseline.key_of(search.objects[key]) is None
            if is_new and ref and not ref.is_read:
                continue
            state, frozen = self._changed_state(key, obj, trained)
            if state is None:
                if isinstance(obj, nn.Module) and list(obj.parameters()):
                    unchanged.append(key)
                continue
            check_loadable(state, f"{key}.state_dict()", f" If it need not be saved, call job.ignore({key!r}).")
            entry = {"kind": "module" if isinstance(obj, nn.Module) else "stateful", "state": state}
            entries[key] = entry | {"class": class_name(type(obj)), "is_new": is_new, **location_of(ref)}
            if isinstance(obj, nn.Module):
                entries[key] |= _for_export(frozen, state)
            elif isinstance(obj, Optimizer):
                entries[key]["weights"] = modules.weight_names(obj, weights)
            elif isinstance(getattr(obj, "optimizer", None), Optimizer):
                entries[key]["optimizer"] = search.keys.get(id(obj.optimizer))
        entries |= VariableCapture(search, self.baseline, small_only=False).entries(source)
        entries |= self._layout_entries(search, small_only=False)
        self._refuse_unreachable_weights(search, weights)
        changed = self.baseline.requires_grad_changed
        switched = {name: weight.requires_grad for name, weight in weights.items() if changed(name, weight)}
        gradients = self.gradients.capture(weights, is_ever_zeroed=frames.script_mentions("zero_grad", "grad"))
        entries[OPEN_EPOCHS_KEY] = {"kind": "passes", "open": self.dataloaders.open_epochs(search.keys)}
        entries[WEIGHTS_KEY] = {"kind": "weights", "gradients": gradients, "trained": switched, "unchanged": unchanged}
        return entries

    def capture_small(self) -> Entries:
        """Copies of the small values only, which is fast enough to do in every epoch."""
        search = self.search(in_modules=False, without=self.baseline.large)
        entries = VariableCapture(search, self.baseline, small_only=True).entries()
        entries |= self._layout_entries(search, small_only=True)
        return map_tensors(entries, lambda tensor: tensor.detach().clone())  # type: ignore[no-any-return]

    def full_state_dicts(self) -> dict[str, Any]:
        """The `state_dict` of each unnamed object that is not frozen, by variable name."""
        search, states = self.search(in_modules=False), dict[str, Any]()
        for key, obj in modules.stateful_in(search).items():
            names = [str(ref.name) for own, ref in search.references.items() if key in (own, ref.of)]
            if self._changed_state(key, obj, modules.trained_in(search))[0] is not None:
                states = dict.fromkeys(filter(str.isidentifier, names), state_of(obj)) | states
        return states

    def names_for_log(self, entries: Entries) -> list[str]:
        """The keys that a user would recognise: those in `entries`, and those that will be once they change."""
        search = self.search(in_modules=False)
        kinds = {key: entry["kind"] for key, entry in entries.items()}
        for key, obj in modules.stateful_in(search).items():
            if isinstance(obj, nn.Module) and any(weight.requires_grad for weight in obj.parameters()):
                kinds[key] = "module"
        for key, ref in search.references.items():
            if ref.kind == "value" and ref.is_variable and ref.is_read and ref.is_assigned:
                kinds.setdefault(key, "clock" if clock_of(ref.value) else "value")
        order = {key: number for number, key in enumerate(search.references)}
        listed = sorted(
            (_LOGGED_KINDS.index(kind), order.get(key, 0), key) for key, kind in kinds.items() if kind in _LOGGED_KINDS
        )
        names = [key for *_, key in listed if not (modules.is_named(key) or key.endswith(_UNLOGGED_SUFFIXES))]
        names = [name for name in names if not name.startswith(tuple(f"{other}." for other in names))]
        if any(map(torch.is_tensor, entries[WEIGHTS_KEY]["gradients"].values())):
            names.append("gradients")
        return names

    def _changed_state(self, key: str, obj: Any, trained: Container[int]) -> tuple[Any, dict[str, torch.Tensor]]:
        """The `state_dict` without a module's frozen and unchanged tensors, and those tensors.

        The state is None if a module has not changed.
        """
        if not isinstance(obj, nn.Module):
            return state_of(obj), {}
        tensors = dict((*obj.named_parameters(remove_duplicate=False), *obj.named_buffers(remove_duplicate=False)))
        same = {name for name, one in tensors.items() if id(one) not in trained and self.baseline.has_same_values(one)}
        if same == tensors.keys() and key not in self.baseline.restored:
            return None, {}
        frozen = [name for name in same if not tensors[name].requires_grad]
        gone = {memory_of(tensors[name]) for name in frozen if f"{key}/{name}" not in self.baseline.restored}
        state = state_of(obj)
        kept = {name: part for name, part in state.items() if not (torch.is_tensor(part) and memory_of(part) in gone)}
        return kept, {name: part for name, part in state.items() if name not in kept}

    def _layout_entries(self, search: StateSearch, *, small_only: bool) -> Entries:
        """The param groups, hooks and layers that the loops have added. No `state_dict` can restore those."""
        entries, before = {}, self.baseline.layouts
        for key, obj in search.objects.items():
            if isinstance(obj, Optimizer) and len(obj.param_groups) > before.get(key, sys.maxsize):
                names = modules.weight_names(obj, modules.weights_in(search))
                entries[param_groups_key(key)] = {"kind": "groups", "of": key, "weights": names}
        for key, module in {} if small_only else modules.modules_in(search).items():
            is_original = key in before and self.baseline.key_of(search.objects[key])
            is_ignored = f"{key}.hooks" in self._ignored
            if is_original and not is_ignored and (structure := modules.structure_of(module)) != before[key]:
                entries[f"{key}.hooks"] = {"kind": "structure", "of": key, "structure": structure}
        return entries

    def _refuse_unreachable_weights(self, search: StateSearch, weights: Mapping[str, torch.Tensor]) -> None:
        """Skipped if another library's object is saved: its `state_dict` may hold the weights."""
        saved = (*modules.stateful_in(search).values(), *self._named.values())
        if any(not isinstance(obj, nn.Module) and not type(obj).__module__.startswith("torch.") for obj in saved):
            return
        known = set(map(id, weights.values()))
        for optimizer in list(self.gradients.stepped):
            if id(optimizer) not in self._ignored and known.isdisjoint(map(id, modules.weights_of([optimizer]))):
                raise UsageError(
                    f"cannot save the weights that an optimizer ({type(optimizer).__name__}) trains, because they were"
                    " not found in the script's variables. Pass the model and the optimizer to job.track, as in"
                    " job.track(model=model, optimizer=optimizer)."
                )


def _for_export(frozen: dict[str, torch.Tensor], state: Mapping[str, Any]) -> dict[str, Any]:
    """A resume needs no frozen tensors, but a file of weights does. So they are saved unless they are large."""
    size = sum(one.numel() for one in frozen.values())
    trained = sum(math.prod(one.shape) for one in state.values() if isinstance(one, torch.Tensor | FlatShard))
    are_plain = all(type(local_part(one)) is torch.Tensor and not one.is_meta for one in frozen.values())
    if are_plain and size <= max(_FROZEN_VALUES, _FROZEN_SHARE * trained):
        return {"frozen": frozen}
    return {"lacks": list(frozen)}


def param_groups_key(optimizer: str) -> str:
    return f"{optimizer}.param_groups"
