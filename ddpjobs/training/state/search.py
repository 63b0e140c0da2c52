"""Walks the script's variables and the objects that they hold, and gives each a key such as `main().stopper.count`."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader

from ddpjobs.training.data.loader import Loader
from ddpjobs.training.state import frames, kinds
from ddpjobs.training.state.dataloaders import EPOCH_COUNT
from ddpjobs.training.state.kinds import CONTAINERS, DATA, LEAVES, Kind, attributes, items_of, kind_of, set_attribute

Setter = Callable[[Any, object], None]

MAX_DEPTH = 8
_DATALOADER_ATTRIBUTES = "generator", "sampler", "batch_sampler", "dataset", "collate_fn", EPOCH_COUNT


class Reference(NamedTuple):
    """A variable, an attribute or an item."""

    namespace: str
    name: Any
    value: Any
    kind: Kind
    is_read: bool = True
    """False if the script will assign it before it reads it again."""
    is_assigned: bool = True
    """False if no loop of the script assigns it."""
    in_data: bool = False
    """Whether it is part of a dataset, a sampler or a loader."""
    of: str = ""
    """For an alias, the object's primary key."""

    @property
    def is_variable(self) -> bool:
        return not self.namespace or self.namespace.rstrip("'").endswith("()")


def make_key(namespace: str, name: object) -> str:
    """As the script would spell it: `best`, `main().stopper.count`, `models[0]`. Items' namespaces end in `[]`."""
    if namespace.endswith("[]"):
        return f"{namespace[:-2]}[{name!r}]"
    return f"{namespace}.{name}" if namespace else str(name)


def unwrapped(obj: Any) -> Any:
    """A module without DDP and torch.compile around it. Any other object is returned as it is."""
    wraps = "module" if isinstance(obj, DistributedDataParallel | DataParallel) else "_orig_mod"
    inner = obj._modules.get(wraps) if isinstance(obj, nn.Module) else None
    return obj if inner is None else unwrapped(inner)


@dataclass
class StateSearch:
    named: Mapping[str, Any]
    key_at_start: Callable[[object], str | None]
    """An object that existed before the loops keeps the key that it had then."""
    ignored: Container[object]
    """Ids and keys."""
    in_modules: bool
    opened: Container[str]
    """The namespaces of containers to search even if they are plain values, as an empty one is."""

    def __post_init__(self) -> None:
        self.references: dict[str, Reference] = {}
        self.setters: dict[str, Setter] = {}
        """For each namespace, a function that assigns to a name in it."""
        self.objects: dict[str, Any] = {}
        """Each object that is not a plain value, by its primary key."""
        self.keys: dict[int, str] = {}
        self.derived: dict[object, Any] = {}
        """What `modules.py` has picked out of the results, by its function."""
        self._queue: deque[tuple[str, Any, int, bool]] = deque()
        for name, obj in self.named.items():
            self.keys[id(obj)] = key = f"job.track({name})"
            self.objects[key] = obj
            if isinstance(obj, nn.Module):
                self._queue.append((key, obj, 0, False))
        self._add_variables()
        while self._queue:
            self._descend(*self._queue.popleft())

    def value_of(self, key: str) -> Any:
        return self.references[key].value if key in self.references else None

    def _add_variables(self) -> None:
        stack = frames.user_frames()
        tops = {id(frame.f_globals): frame for frame in stack if not frames.is_function(frame)}
        namespaces = {frame.f_globals["__name__"]: frame.f_globals for frame in stack}
        for name, variables in namespaces.items():
            top = tops.get(id(variables))
            namespace = "" if name == "__main__" else f"<{name}>"
            self._add_namespace(namespace, variables, variables.__setitem__, top)
        for frame in filter(frames.is_function, stack):
            namespace = f"{frame.f_code.co_name}()"
            while namespace in self.setters:
                namespace += "'"
            self._add_namespace(namespace, frames.locals_of(frame), functools.partial(frames.set_local, frame), frame)
        for name in _user_modules(len(sys.modules)):
            if name not in namespaces and name in sys.modules:
                variables = vars(sys.modules[name])
                if not any(variables is other for other in namespaces.values()):
                    self._add_namespace(f"<{name}>", variables, variables.__setitem__)

    def _add_namespace(
        self,
        namespace: str,
        items: Mapping[Any, Any],
        setter: Setter,
        frame: FrameType | None = None,
        depth: int = 0,
        in_data: bool = False,
    ) -> None:
        self.setters[namespace] = setter
        use = frames.variable_use(frame.f_code, frame.f_lasti) if frame else None
        for name, value in list(items.items()):
            key = make_key(namespace, name)
            is_private = isinstance(name, str) and name.startswith("__")
            if is_private or key in self.ignored or id(value) in self.ignored or not (kind := kind_of(value)):
                continue
            if kind == "value" and f"{key}[]" in self.opened and isinstance(value, CONTAINERS):
                kind = "container"
            is_read = not use or use.read is None or name in use.read
            ref = Reference(namespace, name, value, kind, is_read, not use or name in use.assigned, in_data)
            if kind not in LEAVES and type(value) is not tuple:
                is_new = id(value) not in self.keys
                own = self.keys.setdefault(id(value), self.key_at_start(value) or key)
                if own != key:
                    ref = ref._replace(kind="alias", of=own)
                if is_new and own not in self.objects:
                    self.objects[own] = value
                    self._queue.append((own, value, depth + 1, in_data))
                elif is_new:  # This key belongs to an original object, which now has another name.
                    self.keys[id(value)] = own = f"{key}'"
                    self.objects[own] = value
            elif kind not in LEAVES:
                self._queue.append((key, value, depth + 1, in_data))
            self.references[key] = ref

    def _descend(self, key: str, obj: Any, depth: int, in_data: bool) -> None:
        def add(namespace: str, items: Mapping[Any, Any], setter: Setter) -> None:
            self._add_namespace(namespace, items, setter, None, depth, in_data or isinstance(obj, DATA))

        if depth > MAX_DEPTH:
            return
        if isinstance(obj, nn.Module):
            for path, part in obj.named_modules() if self.in_modules else ():
                if self.keys.setdefault(-id(part), key) == key:
                    add(f"{key}.{path}".rstrip("."), kinds.attributes_of_module(part), functools.partial(setattr, part))
        elif isinstance(obj, CONTAINERS):
            add(f"{key}[]", items_of(obj), functools.partial(kinds.set_item, obj))
            if frames.is_user_code(type(obj).__module__):
                add(key, attributes(obj), functools.partial(set_attribute, obj))
        elif isinstance(obj, type):
            own = {name: value for name, value in vars(obj).items() if not hasattr(type(value), "__get__")}
            own.pop("_abc_impl", None)
            add(key, own, functools.partial(setattr, obj))
        elif isinstance(obj, GeneratorType):
            if (frame := obj.gi_frame) and not obj.gi_running and frames.is_user_code(frame.f_globals.get("__name__")):
                add(key, frames.locals_of(frame), functools.partial(frames.set_local, frame))
        elif isinstance(obj, FunctionType):
            cells = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
            filled = {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}
            add(key, filled | vars(obj), functools.partial(kinds.set_in_function, obj, cells))
        elif kind_of(obj) == "object":
            own = attributes(obj)
            if isinstance(obj, DataLoader | Loader):
                names = _DATALOADER_ATTRIBUTES if isinstance(obj, DataLoader) else ("dataset",)
                own = {name: own[name] for name in names if name in own}
            add(key, own, functools.partial(set_attribute, obj))


@functools.lru_cache(1)
def _user_modules(_count: int) -> list[str]:
    return [name for name in list(sys.modules) if frames.is_user_code(name) and hasattr(sys.modules[name], "__dict__")]
