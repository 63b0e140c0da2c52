"""Puts what was found back into a resumed script, and makes again what its loops had made."""

import copy
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ddpjobs.training.checkpoint.state_dict import load_state, map_tensors, state_of
from ddpjobs.training.state import frames, iterators
from ddpjobs.training.state.generators import restored_generator
from ddpjobs.training.state.kinds import CONTAINERS, items_of
from ddpjobs.training.state.modules import module_tensors_in, modules_in, structure_of, weight_names, weights_in
from ddpjobs.training.state.pickling import unpickled
from ddpjobs.training.state.script_state import WEIGHTS_KEY, ScriptState
from ddpjobs.training.state.search import StateSearch, unwrap_module
from ddpjobs.training.state.values import decode, restore_in_place
from ddpjobs.training.state.variables import Entries, Entry, class_name
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

LOAD_ERRORS = RuntimeError, ValueError, KeyError, TypeError, AttributeError, IndexError


class Restorer:
    def __init__(self, state: ScriptState, device: torch.device) -> None:
        self._state, self._baseline, self._device = state, state.baseline, device
        self._namespaces: set[str] = set()
        self._is_stale = False
        """Whether something has been unpickled since the last search."""

    def _search(self) -> StateSearch:
        return self._state.search(opened=self._namespaces)

    def load(self, key: str, obj: Any, entry: Entry) -> None:
        """Gives a stateful thing its state. It raises if that does not fit, and has then changed nothing."""
        state = entry["state"]
        if isinstance(obj, nn.Module):
            own = state_of(obj)
            for name, part in state.items():
                if name not in own or (
                    torch.is_tensor(part) and not nn.parameter.is_lazy(own[name]) and part.shape != own[name].shape
                ):
                    raise ValueError(f"it has no {name} of the saved size")
            whole = copy.copy(own)
            vars(whole).update(vars(own))
            whole.update(state)
            load_state(obj, whole)
            self._baseline.restored |= {key, *(f"{key}/{name}" for name in state)}
        else:
            load_state(obj, map_tensors(state, lambda tensor: tensor.to(copy=True)))

    def restore(self, entries: Entries, *, is_final: bool) -> None:
        """Unless it `is_final`, it passes over what has no place yet."""
        if not entries:
            return
        self._namespaces = {entry["space"] for entry in entries.values() if "space" in entry}
        self.add_param_groups(entries)
        for restore in (self._restore_objects, self._restore_values, self._restore_items, self._restore_iterators):
            restore(entries, is_final)
        for key, entry in _of_kinds(entries, "structure") if is_final else ():
            module = modules_in(self._search()).get(entry["of"])
            if module is not None and structure_of(module) != entry["structure"] and key not in self._search().ignored:
                raise _cannot_recreate_error(key, f"a hook or a layer of {entry['of']}")
        if any(entry["kind"] == "iterator" for entry in entries.values()):  # Reading them has changed things.
            self._restore_values(entries, is_final)
            self._check_iterators(entries)
        if WEIGHTS_KEY in entries:
            entry = entries[WEIGHTS_KEY]
            weights = weights_in(self._state.search())
            for name in entry["trained"].keys() & weights.keys():
                weights[name].requires_grad_(entry["trained"][name])
                self._baseline.restored.add(name)
            self._state.gradients.restore(weights, entry["gradients"])

    def add_param_groups(self, entries: Entries) -> None:
        """Those that the loops had given to an optimizer. Its state has their settings."""
        for _, entry in _of_kinds(entries, "groups"):
            search = self._search()
            optimizer, weights = search.objects.get(entry["of"]), weights_in(search)
            for names in entry["weights"][len(optimizer.param_groups) :] if optimizer else ():
                if optimizer and weights.keys() >= set(names):
                    optimizer.add_param_group({"params": [weights[name] for name in names]})

    def _restore_objects(self, entries: Entries, is_final: bool) -> None:
        """Some were made inside the loops, and so the resumed script lacks them."""
        search = self._search()
        for key, entry in _of_kinds(entries, "object", "module", "stateful", "pickled", "remade", "alias"):
            if "space" in entry and entry["space"] not in search.setters and self._is_stale:
                search, self._is_stale = self._search(), False
            present = self._object(search, key, entry)
            if entry["kind"] == "pickled":
                self._restore_pickled(search, key, entry, is_final)
                continue
            if entry["kind"] == "alias":
                wanted = self._object(search, entry["of"], {})
            elif entry["kind"] == "remade":
                if is_final and entry["space"] in search.setters and not self._is_remade(key, present):
                    if not entry.get("is_function"):
                        raise _cannot_recreate_error(key)
                    search.setters[entry["space"]](entry["name"], _raising_stub(key))
                continue
            else:
                wanted = present if self._matches(search, present, entry) else self._recreate(search, entry)
            if wanted is None:
                if is_final and entry["kind"] != "alias" and entry.get("space") in search.setters:
                    raise _cannot_recreate_error(key)
                continue
            if "state" in entry:
                try:
                    self.load(key, unwrap_module(wanted) if isinstance(wanted, nn.Module) else wanted, entry)
                except LOAD_ERRORS as error:
                    if is_final:
                        raise state_mismatch_error(key, error) from None
            if wanted is not present and entry.get("space") in search.setters:
                search.setters[entry["space"]](entry["name"], wanted)
                search = self._search()

    def _is_remade(self, key: str, present: object) -> bool:
        return not (present is None or self._baseline.key_of(present) or self._baseline.holds(key, present))

    def _restore_pickled(self, search: StateSearch, key: str, entry: Entry, is_final: bool) -> None:
        ref = search.references.get(key)
        present = ref.value if ref else None
        is_kept = entry["is_kept"] and self._is_remade(key, present) and not isinstance(present, CONTAINERS)
        if is_kept or entry["space"] not in search.setters:
            return
        own = functools.cache(lambda: module_tensors_in(search))

        def object_of(key: str) -> Any:
            return search.objects[key] if key in search.objects else search.references[key].value

        try:
            wanted = unpickled(entry, object_of, lambda encoded: self._tensor(encoded, own))
        except Exception:  # Its class may be gone.
            if is_final:
                raise _cannot_recreate_error(key) from None
            return
        if type(present) is type(wanted) and isinstance(wanted, dict | list | set | deque):
            wanted = restore_in_place(present, wanted, lambda _: False)
        self._baseline.restored.add(key)
        search.setters[entry["space"]](entry["name"], wanted)
        self._is_stale = True

    def _tensor(self, encoded: tuple[Any, ...], own: Callable[[], dict[str, torch.Tensor]]) -> torch.Tensor:
        """`own` gives the tensors of the modules."""
        if encoded[0] == "of":
            return own()[encoded[1]] if encoded[2] else own()[encoded[1]].detach()
        _, values, is_cpu, _, is_trained = encoded
        return values.to("cpu" if is_cpu else self._device, copy=True).requires_grad_(is_trained)  # type: ignore[no-any-return]

    def _restore_items(self, entries: Entries, _is_final: bool) -> None:
        """Drops those that the loops had taken out of a container."""
        search = None
        for _, entry in _of_kinds(entries, "items"):
            search = search or self._search()
            container = search.objects.get(entry["of"])
            if isinstance(container, dict):
                for name in items_of(container).keys() - set(entry["names"]):
                    del container[name]
                for name in entry["names"] if list(items_of(container)) != entry["names"] else ():
                    if name in container:
                        container[name] = container.pop(name)
            while isinstance(container, list | deque) and len(container) > len(entry["names"]):
                container.pop()

    def _object(self, search: StateSearch, key: str, entry: Entry) -> Any:
        if key in self._baseline.originals and not entry.get(
            "is_new", entry.get("kind") in ("object", "remade", "alias")
        ):
            return self._baseline.originals[key]()
        return search.references[key].value if key in search.references else search.objects.get(key)

    def _matches(self, search: StateSearch, present: Any, entry: Entry) -> bool:
        """Whether the script has made the object that was saved, or one like it."""
        if present is None or not entry.get("is_new", True):
            return present is not None
        if class_name(type(unwrap_module(present) if isinstance(present, nn.Module) else present)) != entry["class"]:
            return False
        if "weights" in entry:
            return bool(entry["weights"] == weight_names(present, weights_in(search)))
        if entry.get("optimizer"):
            return present.optimizer is self._optimizer(search, entry)
        return True

    def _optimizer(self, search: StateSearch, entry: Entry) -> Any:
        return search.objects.get(entry["optimizer"])

    def _recreate(self, search: StateSearch, entry: Entry) -> Any:
        """None if it cannot be made from what the script has."""
        kind = _class_named(entry["class"])
        if kind is None or entry.get("space") not in search.setters:
            return None
        if entry["kind"] == "module":
            layouts = {name: getattr(part, "shape", None) for name, part in entry["state"].items()}
            for module in (part for obj in modules_in(search).values() for part in obj.modules()):
                if type(module) is kind and layouts == {
                    n: getattr(p, "shape", None) for n, p in state_of(module).items()
                }:
                    return copy.deepcopy(module)
            return None
        with suppress_and_log(KeyError, TypeError, ValueError):
            if "weights" in entry:
                weights = weights_in(search)
                return kind([{"params": [weights[name] for name in group]} for group in entry["weights"]], lr=1.0)
            if entry["kind"] == "object":
                return object.__new__(kind) if frames.is_user_code(kind.__module__) else kind()
            if entry.get("optimizer") and kind.state_dict is torch.optim.lr_scheduler.LRScheduler.state_dict:
                (made := object.__new__(kind)).optimizer = self._optimizer(search, entry)
                return made
        return None

    def _restore_values(self, entries: Entries, _is_final: bool) -> None:
        search = self._search()
        own, in_place = module_tensors_in(search), set[int]()

        def decode_tensor(encoded: tuple[Any, ...]) -> torch.Tensor:
            tensor = self._tensor(encoded, lambda: own)
            if encoded[0] == "own" and any(encoded[3:]):  # It was there before the loops, or is trained.
                in_place.add(id(tensor))
            return tensor

        for key, entry in _of_kinds(entries, "value", "generator", "clock"):
            if entry["space"] not in search.setters:
                continue
            present = search.references[key].value if key in search.references else None
            if entry["kind"] == "clock":
                wanted = present or getattr(time, entry["clock"])()
            elif entry["kind"] == "generator":
                wanted = restored_generator(present, entry["state"])
            else:
                try:
                    wanted = restore_in_place(
                        present, decode(entry["value"], decode_tensor), lambda tensor: id(tensor) in in_place
                    )
                except KeyError:  # It holds the weights of a module that is yet to be made.
                    continue
                in_place.clear()
            self._baseline.restored.add(key)
            if wanted is not present or key not in search.references:
                search.setters[entry["space"]](entry["name"], wanted)

    def _restore_iterators(self, entries: Entries, _is_final: bool) -> None:
        for key, entry in _of_kinds(entries, "iterator"):
            search = self._search()
            if entry["space"] in search.setters:
                present = search.references[key].value if key in search.references else None
                wanted = iterators.advance(present, entry["marks"], search.objects, self._state.dataloaders, key)
                if wanted is not present:
                    search.setters[entry["space"]](entry["name"], wanted)

    def _check_iterators(self, entries: Entries) -> None:
        references = self._state.search().references
        for key, entry in _of_kinds(entries, "iterator"):
            if key in references and iterators.contents_digest(references[key].value) != entry["contents"]:
                raise iterators.cannot_advance_error(key)


def state_mismatch_error(name: str, error: Exception, checkpoint: object = "") -> UsageError:
    detail = " ".join(str(error).split()).removeprefix("Error(s) in loading state_dict for ")
    return UsageError(
        f"the checkpoint {f'{checkpoint} ' * bool(checkpoint)}does not fit {name}: {detail[:400].rstrip('. ')}."
        f" Make {name} as it was when that was saved, or start a new run."
    )


def _cannot_recreate_error(key: str, what: str = "") -> UsageError:
    return UsageError(
        f"the script made {what or key} in an earlier epoch or step, and a resumed run cannot make it again."
        " Make it before the loops, or at the top of each epoch, and resume with --refresh-code."
        f" If it does not matter: job.ignore({key!r})."
    )


def _raising_stub(key: str) -> Callable[..., None]:
    """In place of a lost function. The script may never call it again, as with a signal handler that it put back."""

    def refuse(*_: object, **__: object) -> None:
        raise _cannot_recreate_error(key)

    return refuse


def _of_kinds(entries: Entries, *kinds: str) -> Iterator[tuple[str, Entry]]:
    """An optimizer needs its weights, and a scheduler its optimizer."""
    chosen = [(key, entry) for key, entry in entries.items() if entry["kind"] in kinds]
    return iter(sorted(chosen, key=lambda pair: (kinds.index(pair[1]["kind"]), "optimizer" in pair[1])))


def _class_named(name: str) -> Any:
    """It imports nothing, and also finds a class that was defined in a function."""
    found, pending = None, [object]
    while pending:
        pending += type.__subclasses__(kind := pending.pop())[::-1]
        found = kind if name.endswith(kind.__qualname__) and class_name(kind) == name else found
    return found
