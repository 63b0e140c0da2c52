"""Patches a library when the script imports it. Importing it earlier would change the script's start-up order."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ddpjobs.util.log import suppress_and_log

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(callback)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        with suppress_and_log(AttributeError, TypeError):
            execute = spec.loader.exec_module  # type: ignore[union-attr]

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for callback in _waiting.pop(module.__name__, ()):
                    with suppress_and_log(Exception):  # A failed patch must not fail the script's import.
                        callback(module)

            vars(spec.loader)["exec_module"] = exec_module  # type: ignore[union-attr]
        return spec
