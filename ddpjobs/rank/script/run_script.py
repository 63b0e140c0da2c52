"""Runs the user's script as `__main__`, from the snapshot of its code."""

import importlib.util
import os
import pkgutil
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from ddpjobs.store.manifest import Script
from ddpjobs.util.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[2]


def run_script(script: Script, args: list[str], code: Path) -> None:
    """Like `python`, and unlike runpy, it leaves the script as `__main__` for threads and exit handlers."""
    main = types.ModuleType("__main__")
    sys.path.insert(0, str((code / script.path).parent) if script.path else os.getcwd())
    if script.source:
        _import_from_snapshot(Path(script.source), code)
    if script.path:
        main.__file__ = str(code / script.path)
        loader = SourceFileLoader("__main__", main.__file__)
        program = loader.source_to_code(loader.get_data(main.__file__), main.__file__)
        main.__loader__ = loader
    else:
        sys.argv = ["-m", *args]
        program = _load_module(script.module or "", main)
    sys.argv = [main.__file__ or "", *args]
    main.__dict__["__builtins__"] = sys.modules["builtins"]
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, by which a spawned worker's results are unpickled.
        sys.modules["__mp_main__"] = main
    exec(program, main.__dict__)


def _load_module(name: str, main: types.ModuleType) -> types.CodeType:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    program = spec.loader.get_code(spec.name) if spec and spec.loader else None  # type: ignore[attr-defined]
    if spec is None or not isinstance(program, types.CodeType):
        raise UsageError(f"cannot find the module {name} or {name}.__main__. Check the name after -m.")
    main.__file__, main.__spec__, main.__loader__, main.__package__ = spec.origin, spec, spec.loader, spec.parent
    return program


def _import_from_snapshot(source: Path, code: Path) -> None:
    """Redirects imports from the source tree to the snapshot: by PYTHONPATH, an editable install or sys.path."""

    def copy_of(entry: str) -> str | None:
        folder = Path(os.path.realpath(entry))
        if not folder.is_relative_to(source) or folder.is_relative_to(code) or folder.is_relative_to(_PACKAGE):
            return None
        copy = code / folder.relative_to(source)
        return str(copy) if os.path.isdir(copy) and os.path.realpath(copy) == str(copy) else None  # Not by a link.

    def hook(entry: str) -> Any:
        if (copy := copy_of(entry)) is None or (finder := pkgutil.get_importer(copy)) is None:
            raise ImportError(entry)  # Python then tries the next hook.
        return finder

    sys.path[:] = [copy_of(entry) or entry for entry in sys.path]  # A spawned worker gets the list, and no hook.
    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


def missing_from_snapshot(error: BaseException, script: Script, code: Path) -> str | None:
    """A hint, if the script used its `__file__` to look for a module or a file that the snapshot does not include."""
    if not (source := script.source):
        return None

    def original_of(path: Path) -> str:
        return os.path.normpath(Path(source, os.path.relpath(path, code)))

    if isinstance(error, ModuleNotFoundError) and error.name:
        for entry in (entry for entry in map(Path, sys.path) if entry.is_relative_to(code) or entry in code.parents):
            live = original_of(entry.joinpath(*error.name.split(".")))
            if os.path.isdir(live) or os.path.isfile(f"{live}.py"):
                is_newer = entry.is_relative_to(code) and entry.is_dir()  # All older files are copied or linked.
                fix = "Resume" if is_newer else f"Add the absolute path {original_of(entry)} to sys.path, then resume"
                return f"The job's snapshot of {source} does not include {live}. {fix} with --refresh-code."
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | os.PathLike):
        wanted = Path(os.path.abspath(error.filename))
        if wanted.is_relative_to(code.parent) and os.path.exists(original := original_of(wanted)):
            return (
                f"The job runs from a snapshot of the code, which does not include this file. Open {original} by that"
                " path or relative to the working directory, not relative to __file__."
            )
    return None
