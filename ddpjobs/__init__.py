"""Launch PyTorch DDP jobs on Slurm, and record each run in one HDF5 file.

Each name is imported when it is first used, so `import ddpjobs` loads neither torch nor MPI.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ddpjobs.config.errors import UsageError
from ddpjobs.config.states import State
from ddpjobs.config.version import __version__

if TYPE_CHECKING:
    from ddpjobs.afterwards import compare, explain, import_logs, report
    from ddpjobs.launch.api import load, resume, run, submit, sweep
    from ddpjobs.launch.handle import Run
    from ddpjobs.launch.sweeps.handle import Sweep
    from ddpjobs.observe.spans import span
    from ddpjobs.rank.job import Job, init
    from ddpjobs.store.results import Results

__all__ = [
    "Job",
    "Results",
    "Run",
    "State",
    "Sweep",
    "UsageError",
    "__version__",
    "compare",
    "explain",
    "import_logs",
    "init",
    "load",
    "report",
    "resume",
    "run",
    "span",
    "submit",
    "sweep",
]

_HOMES = {
    "Job": "rank.job",
    "Results": "store.results",
    "Run": "launch.handle",
    "Sweep": "launch.sweeps.handle",
    "compare": "afterwards",
    "explain": "afterwards",
    "import_logs": "afterwards",
    "init": "rank.job",
    "load": "launch.api",
    "report": "afterwards",
    "resume": "launch.api",
    "run": "launch.api",
    "span": "observe.spans",
    "submit": "launch.api",
    "sweep": "launch.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpjobs' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ddpjobs.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
