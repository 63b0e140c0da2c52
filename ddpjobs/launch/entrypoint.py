"""Resolves SCRIPT to a file, a module, or an example job that comes with ddpjobs."""

import importlib.util
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ddpjobs.launch.snapshot.source_tree import source_root
from ddpjobs.store.manifest import Script
from ddpjobs.util.errors import UsageError, did_you_mean
from ddpjobs.util.resources import shipped

_NEEDED_BY_JOB = {
    "uneven-mnist": ("mlxtend",),
    "lm-finetune": ("transformers",),
    "trainer-finetune": ("transformers", "accelerate"),
    "lightning-mnist": ("lightning", "mlxtend"),
    "time-limit": ("mlxtend",),
    "graphsage": ("pymetis", "scipy"),
}
_NOT_PYTHON = {
    ".ipynb": "Convert the notebook first, with `jupyter nbconvert --to script`.",
    **dict.fromkeys((".sh", ".bash", ".sbatch", ".slurm"), "Give the .py file, and other commands with --setup."),
}


def find_script(given: str, *, path_may_change: bool) -> Script:
    """`path_may_change`: the ranks may find modules that this process cannot, through setup lines or a container."""
    if given.startswith("-m "):
        return _find_module(given[3:].strip(), path_may_change)
    path = Path(os.path.realpath(os.path.expanduser(given)))
    if os.path.isfile(path):
        if path.suffix in _NOT_PYTHON:
            raise UsageError(f"{given} is not a Python script. {_NOT_PYTHON[path.suffix]}")
        root = source_root(path.parent)
        return Script(given=given, path=str(path.relative_to(root)), source=str(root))
    jobs = {file.stem.replace("_", "-"): file for file in shipped("jobs").glob("*.py")}
    if (job := given.replace("_", "-")) in jobs:
        for package in _NEEDED_BY_JOB.get(job, ()):
            if not path_may_change and importlib.util.find_spec(package) is None:
                raise UsageError(
                    f"the example job {job} needs {package}, which is not installed."
                    " Install ddpjobs with its `jobs` extra. In a checkout, run: pip install '.[jobs]'"
                )
        return Script(given=job, path=jobs[job].name, source=str(shipped("jobs")))
    if os.path.isdir(path):
        raise UsageError(f"{given} is a directory. Give the path of a Python script, or run a package with -m NAME.")
    nearby = [os.path.join(os.path.dirname(given), file.name) for file in path.parent.glob("*.py")]
    raise UsageError(
        f"the script {given!r} does not exist.{did_you_mean(given, [*nearby, *jobs])}"
        f" Give a Python file, -m MODULE, or one of the example jobs: {', '.join(sorted(jobs))}."
    )


def _find_module(name: str, path_may_change: bool) -> Script:
    if name.startswith("__main__") or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is not a valid module name. Write the name as in an import: -m package.train.")
    spec = _find_spec(name)
    if spec is None and not path_may_change:
        raise UsageError(f"{sys.executable} cannot find the module {name!r}. Install it, or cd to its directory.")
    source: Path | None = source_root(Path.cwd())
    if spec and spec.origin:
        file = Path(spec.origin).resolve()
        installed = "site-packages" in file.parts or file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        source = None if installed else source_root(file.parents[name.count(".") + (file.name == "__init__.py")])
    return Script(given=f"-m {name}", module=name, source=str(source) if source else None)


def _find_spec(name: str) -> ModuleSpec | None:
    """As `python -m` would find it, but without importing its packages, which could take long or need a GPU."""
    top, *rest = name.split(".")
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or importlib.util.find_spec(top)
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec
