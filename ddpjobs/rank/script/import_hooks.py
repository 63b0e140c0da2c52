"""Patches a library when the script imports it. Importing it earlier would change the script's start-up order."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ddpjobs.util.log import suppress_and_log


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.waiting.setdefault(name, []).append(callback)


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        with suppress_and_log(AttributeError, TypeError):
            execute = spec.loader.exec_module  # type: ignore[union-attr]

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for callback in self.waiting.pop(module.__name__, ()):
                    with suppress_and_log(Exception):  # A failed patch must not fail the script's import.
                        callback(module)

            vars(spec.loader)["exec_module"] = exec_module  # type: ignore[union-attr]
        return spec


_FINDER = _Finder()
