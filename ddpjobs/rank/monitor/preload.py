"""Notes which libraries a rank imports, and imports them ahead of time for the rank that may replace it.

Each import is repeated with the variables that it saw, since scripts set those before their imports. Only libraries
that are known to survive a fork are taken, and never the script's own modules.
"""

import importlib
import importlib.util
import os
import random
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from ddpjobs.util.resources import is_library

LIBRARIES = {
    *("ddpjobs", "torch", "torchvision", "torchmetrics", "pandas", "scipy", "sklearn"),
    *("transformers", "accelerate", "datasets", "evaluate", "peft", "lightning", "pytorch_lightning"),
}
_LAST_BEFORE_PATCHES = "ddpjobs.rank.startup"
_MAX_DRAWN_WORDS = 64
_OPENED_BY_GPU_RUNTIME = {"/dev/nvidia-uvm", "/dev/kfd"}

Variables = dict[str, str | None]
"""Changes to the monitor's environment. None removes a variable."""
_Place = tuple[dict[str, Any], str, bool]


class NotedImport(NamedTuple):
    module: str
    package_file: str | None
    """Of the top-level package. A script that changes `sys.path` may have got another copy than the spare would."""
    variables: Variables
    precedes_draws: bool
    """Whether the script had neither seeded Python's `random` nor drawn from it."""


class ImportWatcher:
    """An entry of `sys.meta_path` that finds nothing. Create it in the monitor."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self.asked_for: dict[str, tuple[Variables, bool]] = {}
        self._random_at_start: object = None
        self._left_out: set[str] = set()
        """Those that another library was the first to import, as one does that patches them."""

    def note_start_of_script(self) -> None:
        self._random_at_start = random.getstate()

    def find_spec(self, name: str, *_: object) -> None:
        package = name.partition(".")[0]
        if package not in LIBRARIES or package in self._left_out or name.startswith("ddpjobs.integrations"):
            return
        for frame, _line in traceback.walk_stack(sys._getframe()):
            importer = str(frame.f_globals.get("__name__")).partition(".")[0]
            if frame.f_code.co_name != "<module>" or importer == "__main__":
                continue
            if importer in LIBRARIES:  # It comes with that import.
                return
            if is_library(frame.f_code.co_filename):
                self._left_out |= {name} & LIBRARIES
                return
        changed = os.environ.items() ^ self._variables.items()
        variables = {variable: os.environ.get(variable) for variable, _value in changed}
        self.asked_for[name] = variables, random.getstate() == self._random_at_start

    def take(self) -> list[NotedImport]:
        """The modules that have been imported since the last call."""
        asked_for, self.asked_for = self.asked_for, {}
        for name in LIBRARIES if asked_for else ():
            if (file := _package_file(name)) and not is_library(file):  # Even if a library has imported it.
                asked_for.setdefault(name, ({}, False))
        noted = list(asked_for.items())
        return [NotedImport(name, _package_file(name), *seen) for name, seen in noted if name in sys.modules]


class Preloader:
    def __init__(self) -> None:
        self._early_modules: set[str] | None = None
        self._drawn_words = 0
        self._copies: list[tuple[object, list[_Place]]] = []
        """Each function with several names: their namespaces, and whether a rank would import those after patching."""

    def load(self, imports: list[NotedImport]) -> None:
        """Raises if a fork of this process would not be as good as a new one."""
        if new := [one for one in imports if one.module not in sys.modules and _is_the_same_library(one)]:
            self._import(new)
        for one in imports:  # As transformers imports datasets, though the script has a package of that name.
            if (file := _package_file(one.module)) and file != one.package_file:
                raise RuntimeError(f"a library has imported {file}, but the script must get its own {one.module}")

    def _import(self, new: list[NotedImport]) -> None:
        for module, _, variables, precedes_draws in new:
            random_before = random.getstate()
            before = self._early_modules and _random_states()
            # With this variable, a library that asks whether there is a GPU does not start CUDA.
            with _environment(variables | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
                importlib.import_module(module)
            words = _words_drawn_since(random_before)
            if before and (before != _random_states() or (words and not precedes_draws)):
                raise RuntimeError(f"importing {module} draws random numbers")
            self._drawn_words += words if before else 0
            if module == _LAST_BEFORE_PATCHES:
                self._early_modules = set(sys.modules)
        open_files = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
        if threading.active_count() > 1 or open_files & _OPENED_BY_GPU_RUNTIME:
            raise RuntimeError("an import has started a thread or the GPU's runtime")
        self._find_copies()

    def _find_copies(self) -> None:
        places = defaultdict(list)
        for module_name, module in list(sys.modules.items()):
            is_late = module_name not in (self._early_modules or sys.modules) and not module_name.startswith("ddpjobs")
            namespace = getattr(module, "__dict__", {})
            for name, value in list(namespace.items()):
                if type(value) in (FunctionType, BuiltinFunctionType):
                    places[value].append((namespace, name, is_late))
        self._copies = [(one, names) for one, names in places.items() if names[1:] and any(n[2] for n in names)]

    def catch_up(self) -> None:
        """Call it just before the script, to make up for what the early imports have missed.

        A library's `from module import name` has missed ddpjobs's patch of that name. And rich draws a number when it
        is imported, without which a script that sets no seed would split its data differently.
        """
        random.getrandbits(32 * self._drawn_words)
        for original, places in self._copies:
            for namespace, name, _ in places:
                if (patched := namespace.get(name, original)) is not original:
                    _replace_late_copies(places, original, patched)
                    break


def _replace_late_copies(places: list[_Place], original: object, patched: object) -> None:
    for namespace, name, is_late in places if patched else ():
        if is_late and namespace.get(name) is original:
            namespace[name] = patched


def _package_file(module: str) -> str | None:
    """Of the top-level package, if that has been imported."""
    return getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)


def _is_the_same_library(noted: NotedImport) -> bool:
    """A script's own `evaluate` or `datasets` may be on PYTHONPATH."""
    if not (noted.package_file and is_library(noted.package_file)):
        return False
    spec = importlib.util.find_spec(noted.module.partition(".")[0])
    return spec is not None and spec.origin == noted.package_file


def _words_drawn_since(state: tuple[Any, ...]) -> int:
    """From Python's `random`, in words of 32 bits."""
    replay = random.Random()
    replay.setstate(state)
    for words in range(_MAX_DRAWN_WORDS):
        if replay.getstate() == random.getstate():
            return words
        replay.getrandbits(32)
    raise RuntimeError("an import has seeded Python's random")


def _random_states() -> object:
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    return str(numpy.random.get_state()), torch.get_rng_state().tolist()


@contextmanager
def _environment(variables: Variables) -> Iterator[None]:
    """What the block itself sets stays, since the new rank does not run the import again."""
    before = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    yield
    _update_environment({name: value for name, value in before.items() if os.environ.get(name) == variables[name]})


def _update_environment(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
