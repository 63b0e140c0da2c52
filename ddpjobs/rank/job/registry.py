"""Captures and restores a script's state: the objects named in `job.track`, `job.state`, and all that is found."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ddpjobs.training.checkpoint.digests import memory_of
from ddpjobs.training.checkpoint.rank_states import Part, pack, unpack
from ddpjobs.training.checkpoint.single_file import OWN_KEY
from ddpjobs.training.checkpoint.state_dict import check_loadable, load_state, map_tensors, state_of, tensors_in
from ddpjobs.training.data.worker_deaths import deferring_worker_deaths
from ddpjobs.training.sharding import fsdp2
from ddpjobs.training.sharding.tensors import is_dtensor
from ddpjobs.training.state.baseline import SMALL_BYTES, weak_reference
from ddpjobs.training.state.modules import stateful_in, weights_in
from ddpjobs.training.state.restore import LOAD_ERRORS, Restorer, state_mismatch_error
from ddpjobs.training.state.script_state import OPEN_EPOCHS_KEY, ScriptState, param_groups_key
from ddpjobs.training.state.startup import DerivedValues, StartupChanges
from ddpjobs.training.state.values import is_plain, restore_in_place
from ddpjobs.training.state.variables import Entries
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

STATE = "job.state"
_MAX_SMALL_PARTS = 2000


class Saved(NamedTuple):
    """What one rank has in a checkpoint."""

    path: Path
    named: dict[str, Part]
    since: Mapping[str, int]
    state: Part
    found: Entries
    start_up: Mapping[str, Any] | None


class Captured(NamedTuple):
    """One rank's present state. Its tensors are not copies."""

    named: dict[str, Any]
    found: Entries
    weights: dict[str, torch.Tensor]
    """The trained weights, which must be finite."""


class StateRegistry:
    def __init__(self, device: torch.device, rank: int, request: str, warn: Callable[[str], None]) -> None:
        self._device, self._request, self._warn = device, request, warn
        self.named: dict[str, Any] = {}
        self.since: dict[str, int] = {}
        """For each name, the outermost loops that had begun when it was tracked."""
        self.state: dict[Any, Any] = {}
        self.found = ScriptState(rank, self.named, self.state)
        self._restorer = Restorer(self.found, device)
        self.start_up = StartupChanges(None, request, warn)
        self._overridden: set[str] = set()
        """The variables that keep their new first values."""
        self._saved: Saved | None = None
        self._derived: DerivedValues | None = None
        self._unclaimed: dict[str, Path] = {}
        self._seen: dict[str, Callable[[], object]] = {}
        self.start_up.record_created(STATE, self.state, {}, None, 0)

    def resume_from(self, saved: Saved) -> None:
        self._saved, self._unclaimed = saved, dict.fromkeys(saved.named, saved.path)
        self.start_up = StartupChanges(saved.start_up, self._request, self._warn)
        self.start_up.record_created(STATE, self.state, {}, saved.state["value"], 0)
        self.state.update(unpack(saved.state, self._device))
        self.start_up.record_restored(STATE, self.state)

    def add(self, things: Mapping[str, Any], outer: int) -> list[str]:
        """Tracks the objects, and restores them in a resumed run. Returns the names that the checkpoint lacks."""
        for name, thing in things.items():
            if name == OWN_KEY:
                raise UsageError(f"the name {OWN_KEY!r} is reserved in job.track. Choose another name.")
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                raise UsageError(
                    f"job.track cannot take {name}: its type, {type(thing).__name__}, lacks state_dict or"
                    " load_state_dict. Remove it from the call; variables that training changes are saved anyway."
                )
        fsdp2.reshard()
        self.named |= things
        self.since |= dict.fromkeys(things, outer)
        new = self._see_all(outer)
        if not outer and any(isinstance(thing, torch.nn.Module) for thing in things.values()):
            self._derived = self._derived or DerivedValues(self.found.search(in_modules=False))
        if (saved := self._saved) is None:
            return []
        for name, thing in self.named.items():
            # Earlier optimizers are loaded again, since creating a scheduler resets their learning rate.
            if name not in things and (outer or not isinstance(thing, torch.optim.Optimizer)):
                continue
            is_later = saved.since.get(name, outer) > outer or _has_added_groups(saved, name)
            if name in saved.named and not is_later:
                self._load_named(saved, name)
                self.start_up.record_restored(name, state_of(thing))
        # An unnamed module waits for the loops, so that the code before them sees the weights that it saw at first.
        for key, thing in new.items() if not outer else ():
            entry = saved.found.get(key)
            if entry and entry["kind"] == "stateful" and not entry["is_new"]:
                with suppress_and_log(*LOAD_ERRORS):  # The script may not be done with making it.
                    self._restorer.load(key, thing, entry)
                    self.start_up.record_restored(key, state_of(thing))
        return [name for name in things if name not in saved.named and not self._load_from_variable(name)]

    def _load_from_variable(self, name: str) -> bool:
        """Restores an object that had no name in the checkpoint, from the variable that is called the same."""
        assert self._saved
        for key, entry in self._saved.found.items():
            if "state" in entry and entry.get("name") == name and entry["kind"] != "generator":
                with suppress_and_log(*LOAD_ERRORS):
                    self._restorer.load(key, self.named[name], entry)
                    self._saved.named[name] = pack(map_tensors(state_of(self.named[name]), torch.clone))
                    return True
        return False

    def _saved_state(self, key: str) -> Any:
        if self._saved is None:
            return None
        if key in self.named:
            return self._saved.named.get(key, {}).get("value")
        entry = self._saved.found.get(key, {"kind": "module", "state": {}})  # A frozen module has no entry.
        return entry["state"] if entry["kind"] in ("module", "stateful") else None

    def _all(self) -> dict[str, Any]:
        return stateful_in(self.found.search(in_modules=False)) | self.named

    def _see_all(self, outer: int) -> dict[str, Any]:
        """Shows `start_up` the objects that it has not seen yet, and returns them."""
        new = {
            key: thing for key, thing in self._all().items() if key not in self._seen or self._seen[key]() is not thing
        }
        for key, thing in new.items():
            self._seen[key] = weak_reference(thing)
            if not (outer and isinstance(thing, torch.nn.Module)):
                self.start_up.record_created(key, thing, state_of(thing), self._saved_state(key), outer)
        return new

    def begin(self, outer: int) -> None:
        """Call it at the start of each outermost loop, where the script's setup code ends."""
        fsdp2.reshard()
        self._see_all(outer)
        for key, thing in self._all().items():
            if key in self.start_up.pending:
                self.start_up.finish(key, state_of(thing), self._saved_state(key))
        self.start_up.finish(STATE, self.state, self._saved.state["value"] if self._saved else None)
        if not self.found.baseline.is_taken:
            found = self._saved.found if self._saved else {}
            starts = self.found.take_baseline()
            if self._derived:
                starts = self._derived.without_computed_numbers(starts)
                if not self._saved:
                    self.found.baseline.restored |= self._derived.weight_copies(self.found.search(in_modules=False))
            for key, value in self.start_up.changed_variables(starts, found).items():
                found[key] = found[key] | {"kind": "value", "value": value}
                self._overridden.add(key)

    def restore_stateful(self) -> None:
        """Restores modules and optimizers for the code at the top of the epoch in which the run was saved."""
        if saved := self._saved:
            entries = {
                key: entry
                for key, entry in saved.found.items()
                if (entry["kind"] in ("module", "stateful") and not entry["is_new"]) or entry.get("is_kept")
            }
            named = {name: part for name, part in saved.named.items() if not _has_added_groups(saved, name)}
            self.restore(saved._replace(named=named, found=entries), is_final=False)

    def repeating_passes(self) -> AbstractContextManager[None]:
        entry = self._saved.found.get(OPEN_EPOCHS_KEY, {}) if self._saved else {}
        return self.found.dataloaders.replaying(entry.get("open", []), self.found.search().keys)

    def finish_restoring(self) -> None:
        """Restores everything, undoing what the script did during the fast-forward, and releases the checkpoint."""
        saved, self._saved = self._saved, None
        if saved:
            self.restore(saved, is_final=True)

    def restore(self, saved: Saved, *, is_final: bool) -> None:
        fsdp2.reshard()
        self._restorer.add_param_groups(saved.found)
        for name in saved.named.keys() & self.named.keys():
            self._load_named(saved, name)
        restore_in_place(self.state, unpack(saved.state, self._device), lambda _: True)
        self._restorer.restore(saved.found, is_final=is_final)

    def copy_small_state(self) -> dict[str, Any]:
        """Copies the small variables, so that code between two loops can see the same values after a resume."""
        is_small = is_plain(self.state, _MAX_SMALL_PARTS, SMALL_BYTES)
        state = {"state": pack(map_tensors(self.state, torch.clone))} if is_small else {}
        return {"found": self.found.capture_small(), **state}

    def copy_weights(self) -> dict[str, Any]:
        """The same for the modules."""
        named = {name: state_of(thing) for name, thing in self.named.items() if isinstance(thing, torch.nn.Module)}
        found = {key: one for key, one in self.found.capture().items() if one["kind"] == "module" and not one["is_new"]}
        return dict(map_tensors({"named": named, "modules": found}, lambda one: one.detach().to("cpu", copy=True)))

    def restore_copy(self, copy: Mapping[str, Any]) -> None:
        for name in copy.get("named", {}).keys() & self.named.keys():
            with suppress_and_log(*LOAD_ERRORS):
                load_state(self.named[name], copy["named"][name])
        if "state" in copy:
            restore_in_place(self.state, unpack(copy["state"], self._device), lambda _: True)
        entries = {key: entry for key, entry in copy.get("found", {}).items() if key not in self._overridden}
        self._restorer.restore(entries | copy.get("modules", {}), is_final=False)

    def check_all_claimed(self) -> None:
        if unclaimed := sorted(self._unclaimed.keys() - self.named.keys()):
            raise UsageError(
                f"the checkpoint {self._unclaimed[unclaimed[0]]} has {' and '.join(unclaimed)}, which the script no"
                " longer passes to job.track. Use the same names in job.track as before, or start a new run."
            )

    @deferring_worker_deaths()
    def capture(self, source: object = None) -> Captured:
        """Refuses values that could not be loaded again. `source` is what the open `job.steps` reads."""
        self.check_all_claimed()
        fsdp2.reshard()
        named = {name: state_of(thing) for name, thing in self.named.items()}
        for name, state in named.items():
            check_loadable(state, f"{name}.state_dict()")
        check_loadable(self.state, STATE)
        if any(map(is_dtensor, tensors_in(self.state))):
            raise UsageError(
                "job.state holds a DTensor, which cannot be restored before its mesh exists. Keep the DTensor in a"
                " variable, or store its full_tensor()."
            )
        if not self.found.baseline.is_taken:
            self.found.take_baseline()
        found = self.found.capture(source, search := self.found.search())
        for entry in (entry for entry in found.values() if entry["kind"] == "refusal"):
            raise UsageError(entry["why"])
        weights = weights_in(search)
        trained = {
            memory_of(w): (name, w)
            for name, w in weights.items()
            if w.requires_grad and name not in self.found.baseline.initially_non_finite
        }
        return Captured(named, found, dict(trained.values()))

    def _load_named(self, saved: Saved, name: str) -> None:
        thing, part = self.named[name], saved.named[name]
        try:
            load_state(thing, part["value"] if isinstance(thing, torch.nn.Module) else unpack(part, self._device))
        except LOAD_ERRORS as error:
            raise state_mismatch_error(name, error, saved.path) from None


def _has_added_groups(saved: Saved, name: str) -> bool:
    """Whether this is an optimizer whose state fits only once it has the parameter groups that the loops added."""
    return param_groups_key(f"job.track({name})") in saved.found
