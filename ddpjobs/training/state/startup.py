"""Tells what a resumed script's start-up means from what it merely does again.

What it also did in its first attempt is initialisation, and the checkpoint wins. What it does differently stays.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ddpjobs.training.checkpoint.digests import digest
from ddpjobs.training.state.values import SCALARS

StatePath = tuple[Any, ...]
Fingerprints = dict[StatePath, Any]
"""A state's leaves: a number or a text as it is, and anything else as its digest in a list."""

_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "params"}
_RATES = "lr", "initial_lr"
_MAX_NAMED = 3


def leaves(state: Any, path: StatePath = (), *, max_depth: int = 9) -> Iterator[tuple[StatePath, Any]]:
    is_nested = type(state) is list and any(type(part) is dict for part in state)
    if len(path) < max_depth and (type(state) in (dict, OrderedDict) or is_nested):
        for name, part in enumerate(state) if is_nested else state.items():
            yield from leaves(part, (*path, name), max_depth=max_depth)
    else:
        yield path, state


def _fingerprints(values: Mapping[StatePath, Any]) -> Fingerprints:
    return {path: value if type(value) in SCALARS else [digest(value)] for path, value in values.items()}


class StartupChanges:
    def __init__(self, earlier: Mapping[str, Any] | None, request: str, warn: Callable[[str], None]) -> None:
        """`earlier` is the `record` of the checkpoint. `request` is a digest of the arguments and the code."""
        self._earlier, self._warn = dict((earlier or {}).get("things", {})), warn
        self._variables: Mapping[str, Any] = (earlier or {}).get("variables", {})
        self._random = (earlier or {}).get("random")
        self._is_new_request = bool(earlier and earlier["request"] != request)
        self.record: dict[str, Any] = {"request": request, "things": {}, "variables": {}, "random": self._random}
        self._rates: dict[float, float] = {}
        """The new learning rate for each old one."""
        self._created: dict[str, Fingerprints] = {}
        self._restored: dict[str, Fingerprints] = {}

    def record_created(self, key: str, obj: object, state: Any, saved: Any, outer: int) -> None:
        """For a thing as the script has made it. What it was given differently, such as a rate, goes into `saved`."""
        values = dict(leaves(state, max_depth=1 if key == "job.state" else 9))
        self._created[key] = made = _fingerprints(values)
        settings = {path: fingerprint for path, fingerprint in made.items() if not _has_tensors(values[path])}
        earlier = self._earlier.get(key, {})
        if saved is None or earlier.get("outer") != outer:
            self.record["things"][key] = {"outer": outer, "made": settings}
            return
        self.record["things"][key] = earlier | {"made": settings}
        if not (
            self._is_new_request or type(obj).__module__.startswith("torch.") or isinstance(obj, torch.optim.Optimizer)
        ):
            return
        for path in settings.keys() & earlier["made"].keys():
            old, new = earlier["made"][path], settings[path]
            if _same(old, new) or not path or path[-1] in _PROGRESS:
                continue
            if path[0] != "param_groups" or path[-1] not in _RATES:
                self._keep_changes(key, saved, {path: values[path]})
            elif path[-1] == "initial_lr" or (*path[:-1], "initial_lr") not in settings:
                self._change_rate(key, saved, earlier.get("start", {}), path[:-1], old, new)

    def _change_rate(self, key: str, saved: Any, start: Fingerprints, group: StatePath, old: float, new: float) -> None:
        """A schedule goes on from where it is, in proportion."""

        def scaled(rate: float) -> float:
            return new if rate == old or not old else rate * (new / old)

        rates, self._rates[old] = _at(saved, group), new
        for name in (name for name in _RATES if name in rates):
            rates[name] = scaled(rates[name])
            if isinstance(start.get((*group, name)), float):
                start[(*group, name)] = scaled(start[(*group, name)])
        further = "" if rates["lr"] == new else f", which its schedule has brought to {rates['lr']:g}"
        self._warn(f"{key} now has the learning rate {new:g} in place of {old:g}{further}.")

    def is_pending(self, key: str) -> bool:
        return key in self._created

    def record_restored(self, key: str, state: Any) -> None:
        self._restored[key] = _fingerprints(dict(leaves(state, max_depth=1 if key == "job.state" else 9)))

    def finish(self, key: str, state: Any, saved: Any) -> None:
        """For a thing as it stands before the loop. What the script has done to it differently goes into `saved`."""
        if (made := self._created.pop(key, None)) is None:
            return
        values = dict(leaves(state, max_depth=1 if key == "job.state" else 9))
        start, record, restored = _fingerprints(values), self.record["things"][key], self._restored.pop(key, None)
        if "start" not in record:
            changed = [path for path in start if path not in made or not _same(made[path], start[path])]
            record |= {"start": start, "changed": changed}
            if saved is None or restored is None:
                return
            record["changed"] = []  # The checkpoint has no record of a start-up, so each change counts as meant.
            intended = [path for path in start if path not in restored or not _same(restored[path], start[path])]
        elif restored is None:
            intended = self._intended_at_creation(key, values, start, record["start"], saved)
        else:
            intended = [path for path in start if _is_intended(path, values[path], start[path], restored, record, key)]
        self._keep_changes(key, saved, {path: values[path] for path in intended})
        record["start"] = record["start"] | {path: start[path] for path in intended}

    def _intended_at_creation(
        self, key: str, values: Mapping[StatePath, Any], start: Fingerprints, first: Fingerprints, saved: Any
    ) -> list[StatePath]:
        """Weights that begin otherwise were most likely drawn from another seed, and must not undo the training."""
        differing = [path for path in start if _has_tensors(values[path]) and not _same(first.get(path), start[path])]
        are_few = 2 * len(differing) <= len(start)
        is_edit = self._is_new_request and self._random == _rng_digest() and are_few
        if differing and not is_edit:
            kept = [path for path in differing if _at(saved, path) is not None]
            if kept and (self._is_new_request or are_few):
                self._warn(
                    f"{_format_paths(key, kept)} began otherwise than in the first attempt, and the checkpoint wins."
                    " To change a module, give it a name in job.track, and change it after that line."
                )
            if len(kept) < len(differing):
                frozen = [path for path in differing if path not in kept]
                self._warn(
                    f"{_format_paths(key, frozen)} is frozen, and is not as it was in the first attempt."
                    " It stays as the script has made it."
                )
        return differing if is_edit else []

    def changed_variables(self, now: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """Those that begin otherwise than before, and so are not restored.

        A number needs new arguments or code for that. Without them it was measured, or read from an older file.
        """
        fingerprints = {
            key: [digest(value)] if type(value) is str else value for key, value in now.items()
        }  # No secrets.
        self.record["variables"] = fingerprints if self._is_new_request else fingerprints | dict(self._variables)
        self.record["random"], intended = self._random or _rng_digest(), {}
        for key in now.keys() & self._variables.keys() & saved.keys():
            value, old, reached = now[key], self._variables[key], saved[key].get("value")
            if _same(fingerprints[key], old) or _same(value, reached):
                continue
            if type(value) in (bool, str):
                intended[key] = value
                self._warn(f"{key} begins with another value than in the first attempt, and keeps that value.")
            elif self._is_new_request and {type(value), type(old)} <= {int, float}:
                is_rate = old and self._rates.get(old) == value and type(reached) is float  # Decayed by hand.
                intended[key] = reached * (value / old) if is_rate else value
                self._warn(f"{key} begins as {value:g} in place of {old:g}, and goes on from {intended[key]:g}.")
        return intended

    def _keep_changes(self, key: str, saved: Any, values: Mapping[StatePath, Any]) -> None:
        for path, value in values.items():
            if path and (parent := _at(saved, path[:-1])) is not None:
                parent[path[-1]] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
        if values:
            (value, *others) = values.values()
            shown = f" to {value!r:.60}" if not others and not _has_tensors(value) else ""
            self._warn(f"the script has set {_format_paths(key, list(values))}{shown}, unlike in its first attempt.")


def _is_intended(
    path: StatePath, value: object, fingerprint: Any, restored: Fingerprints, record: Mapping[str, Any], key: str
) -> bool:
    first = record["start"].get(path, [])
    if (path in restored and _same(restored[path], fingerprint)) or _same(first, fingerprint):
        return False
    if path not in record["changed"]:
        return True
    if _has_tensors(value):  # The same work on other values gives another result.
        return False
    numbers = record["made"].get(path), first, restored.get(path), fingerprint
    if key == "job.state" or not all(type(number) in (int, float) for number in numbers):
        return True
    made, first, before, now = numbers
    return not (math.isclose(first * before, now * made) or math.isclose(first - made, now - before))


def _same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is float:
        return math.isclose(one, other, rel_tol=1e-12) or (one != one and other != other)
    return bool(one == other)


def _has_tensors(value: object) -> bool:
    return torch.is_tensor(value) or (isinstance(value, list | tuple) and any(map(torch.is_tensor, value)))


def _at(state: Any, path: StatePath) -> Any:
    try:
        for name in path:
            state = state[name]
    except (KeyError, IndexError, TypeError):
        return None
    return state


def _format_paths(key: str, paths: list[StatePath]) -> str:
    names = [key + "".join(f"[{name!r}]" for name in path) for path in paths[:_MAX_NAMED]]
    return ", ".join(names) + f" and {len(paths) - _MAX_NAMED} more" * (len(paths) > _MAX_NAMED)


def _rng_digest() -> str:
    return digest(torch.get_rng_state())
