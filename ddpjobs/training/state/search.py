"""The search through the script's variables, and through what they hold."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Container, Mapping
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader

from ddpjobs.training.data.loader import Loader
from ddpjobs.training.state import frames
from ddpjobs.training.state.kinds import (
    CONTAINERS,
    DATA,
    LEAVES,
    Kind,
    attributes,
    attributes_of_module,
    contents,
    items_of,
    kind_of,
    set_attribute,
    set_in_function,
    set_item,
)

Setter = Callable[[Any, object], None]

DEEPEST = 8
_OF_A_DATALOADER = "generator", "sampler", "batch_sampler", "dataset", "collate_fn", "_ddpjobs_passes"


class Reference(NamedTuple):
    """A variable, an attribute or an item."""

    space: str
    name: Any
    value: Any
    kind: Kind
    is_read: bool = True
    """False if the script will assign it before it reads it again."""
    is_assigned: bool = True
    """False if no loop of the script assigns it."""
    in_data: bool = False
    """Whether it is part of a data set, a sampler or a loader."""
    of: str = ""
    """For an alias, the key under which the object is."""

    @property
    def is_variable(self) -> bool:
        return not self.space or self.space.rstrip("'").endswith("()")


def key_of(space: str, name: object) -> str:
    """As the script would spell it: `best`, `main().stopper.count`, `models[0]`. A space of items ends in `[]`."""
    if space.endswith("[]"):
        return f"{space[:-2]}[{name!r}]"
    return f"{space}.{name}" if space else str(name)


def bare(module: nn.Module) -> nn.Module:
    wraps = "module" if isinstance(module, DistributedDataParallel | DataParallel) else "_orig_mod"
    return bare(inner) if (inner := module._modules.get(wraps)) is not None else module


class Search:
    def __init__(
        self,
        named: Mapping[str, Any],
        key_at_start: Callable[[object], str | None],
        left_out: Container[object],
        *,
        in_modules: bool = True,
        opened: Container[str] = (),
    ) -> None:
        """`left_out` has ids and keys. An object that was there at the start keeps the key that it had then.

        `opened` has the spaces of containers that are searched though they are plain, as an empty one is.
        """
        self._opened = opened
        self.slots: dict[str, Reference] = {}
        self.setters: dict[str, Setter] = {}
        """By space."""
        self.things: dict[str, Any] = {}
        """Each object that is no plain value, by its one key."""
        self._key_at_start, self.left_out, self._in_modules = key_at_start, left_out, in_modules
        self._keys: dict[int, str] = {}
        self._ahead: deque[tuple[str, Any, int, bool]] = deque()
        for name, thing in named.items():
            self._keys[id(thing)], self.things[key] = (key := f"job.track({name})"), thing
            if isinstance(thing, nn.Module):
                self._ahead.append((key, thing, 0, False))
        self._add_variables()
        while self._ahead:
            self._descend(*self._ahead.popleft())

    def _add_variables(self) -> None:
        stack = frames.scripts_frames()
        tops = {id(frame.f_globals): frame for frame in stack if not frames.is_function(frame)}
        spaces = {frame.f_globals["__name__"]: frame.f_globals for frame in stack}
        for name, variables in spaces.items():
            top = tops.get(id(variables))
            self._add_space(
                "" if name == "__main__" else f"<{name}>",
                variables,
                variables.__setitem__,
                top and frames.future_of(top),
            )
        for frame in filter(frames.is_function, stack):
            space = f"{frame.f_code.co_name}()"
            while space in self.setters:
                space += "'"
            self._add_space(
                space, frames.locals_of(frame), functools.partial(frames.set_local, frame), frames.future_of(frame)
            )
        for name in _scripts_modules(len(sys.modules)):
            if (
                name not in spaces
                and name in sys.modules
                and not any(vars(sys.modules[name]) is one for one in spaces.values())
            ):
                self._add_space(f"<{name}>", vars(sys.modules[name]), vars(sys.modules[name]).__setitem__)

    def _add_space(
        self,
        space: str,
        items: Mapping[Any, Any],
        setter: Setter,
        future: frames.Future | None = None,
        depth: int = 0,
        in_data: bool = False,
    ) -> None:
        self.setters[space] = setter
        for name, value in list(items.items()):
            key = key_of(space, name)
            is_private = isinstance(name, str) and name.startswith("__")
            if is_private or key in self.left_out or id(value) in self.left_out or not (kind := kind_of(value)):
                continue
            if kind == "value" and f"{key}[]" in self._opened and isinstance(value, CONTAINERS):
                kind = "container"
            is_read = not future or future.read is None or name in future.read
            slot = Reference(space, name, value, kind, is_read, not future or name in future.assigned, in_data)
            if kind not in LEAVES and type(value) is not tuple:
                is_new = id(value) not in self._keys
                own = self._keys.setdefault(id(value), self._key_at_start(value) or key)
                if own != key:
                    slot = slot._replace(kind="alias", of=own)
                if is_new and own not in self.things:
                    self.things[own] = value
                    self._ahead.append((own, value, depth + 1, in_data))
                elif is_new:  # The object that this key had at the start is still there, by another name.
                    self._keys[id(value)] = own = f"{key}'"
                    self.things[own] = value
            elif kind not in LEAVES:
                self._ahead.append((key, value, depth + 1, in_data))
            self.slots[key] = slot

    def _descend(self, key: str, thing: Any, depth: int, in_data: bool) -> None:
        def add(space: str, items: Mapping[Any, Any], setter: Setter) -> None:
            self._add_space(space, items, setter, None, depth, in_data or isinstance(thing, DATA))

        if depth > DEEPEST:
            return
        if isinstance(thing, nn.Module):
            for path, part in thing.named_modules() if self._in_modules else ():
                if self._keys.setdefault(-id(part), key) == key:
                    add(f"{key}.{path}".rstrip("."), attributes_of_module(part), functools.partial(setattr, part))
        elif isinstance(thing, CONTAINERS):
            add(f"{key}[]", items_of(thing), functools.partial(set_item, thing))
            if frames.is_scripts(type(thing).__module__):
                add(key, attributes(thing), functools.partial(set_attribute, thing))
        elif isinstance(thing, type):
            own = {name: value for name, value in vars(thing).items() if not hasattr(type(value), "__get__")}
            own.pop("_abc_impl", None)
            add(key, own, functools.partial(setattr, thing))
        elif isinstance(thing, GeneratorType):
            if (
                (frame := thing.gi_frame)
                and not thing.gi_running
                and frames.is_scripts(frame.f_globals.get("__name__"))
            ):
                add(key, frames.locals_of(frame), functools.partial(frames.set_local, frame))
        elif isinstance(thing, FunctionType):
            cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
            add(key, dict(contents(cells)) | vars(thing), functools.partial(set_in_function, thing, cells))
        elif kind_of(thing) == "object":
            own = attributes(thing)
            if isinstance(thing, DataLoader | Loader):
                names = _OF_A_DATALOADER if isinstance(thing, DataLoader) else ("dataset",)
                own = {name: own[name] for name in names if name in own}
            add(key, own, functools.partial(set_attribute, thing))


@functools.lru_cache(1)
def _scripts_modules(_count: int) -> list[str]:
    return [name for name in list(sys.modules) if frames.is_scripts(name) and hasattr(sys.modules[name], "__dict__")]
