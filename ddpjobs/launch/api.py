"""What login-node scripts call."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddpjobs.config.errors import UsageError
from ddpjobs.launch.handle import Run, start
from ddpjobs.launch.locate import find_run, find_runs, sweep_named
from ddpjobs.launch.request import PathLike, make_request
from ddpjobs.launch.sweeps import handle
from ddpjobs.launch.sweeps.handle import Sweep
from ddpjobs.launch.sweeps.request import make_sweep
from ddpjobs.store.folder import RunFolder

if TYPE_CHECKING:
    from ddpjobs.store.results import Results


def run(
    script: PathLike,
    args: Iterable[object] = (),
    template: PathLike | None = None,
    *,
    ranks: int | None = None,
    dir: PathLike | None = None,
    wait: bool = True,
    **keys: object,
) -> Run:
    """Runs a script here and now: under mpiexec, or under srun inside an allocation.

    `script` is a file, `"-m package.module"` or a shipped job, and `keys` are template keys, which beat `template`.
    A wrong request raises UsageError. A script that fails raises nothing: see the `Run`'s state and reason.
    With `wait=False` it returns at once, and the run goes on even if this process ends.
    """
    request = make_request(script, args, queue=False, ranks=ranks, template=template, dir=dir, keys=keys)
    return start(request, wait=wait)


def submit(
    script: PathLike,
    args: Iterable[object] = (),
    template: PathLike | None = None,
    *,
    ranks: int | None = None,
    dir: PathLike | None = None,
    wait: bool = False,
    **keys: object,
) -> Run:
    """Puts a script in Slurm's queue. The arguments are those of `run`."""
    request = make_request(script, args, queue=True, ranks=ranks, template=template, dir=dir, keys=keys)
    return start(request, wait=wait)


def sweep(
    script: PathLike,
    grid: Mapping[str, object],
    args: Iterable[object] = (),
    template: PathLike | None = None,
    *,
    pack: bool = False,
    local: bool = False,
    ranks: int | None = None,
    dir: PathLike | None = None,
    wait: bool | None = None,
    **keys: object,
) -> Sweep:
    """A run for each point of a grid such as `{"lr": [0.1, 0.01]}`. Each gets `args`, and then `--lr 0.1`.

    Where `args` have `{lr}`, the value goes there instead. `{dir}` is each run's own folder.

    They are queued as a job array, or with `pack` as one job in whose slots they take turns. `local` packs them here
    and now, and waits by default. `ranks` are those of each run. The other arguments are those of `run`.
    """
    plan = make_sweep(script, grid, args, pack=pack, local=local, ranks=ranks, template=template, dir=dir, keys=keys)
    return handle.start(plan, wait=wait)


def resume(run: PathLike | int, *args: Any, **options: Any) -> Any:
    """Goes on with a run or a sweep, by its folder or its job id, and returns its `Run` or its `Sweep`.

    The other arguments are those of `Run.resume`.
    """
    return (Sweep(run) if sweep_named(run, find_runs(run)) else Run(run)).resume(*args, **options)


def load(run: PathLike | int, *, sparing: bool = False) -> "Results":
    """What a run has recorded so far. `run` is its folder, its job id, its `Run`, or a results file.

    With `sparing`, a large column is read when it is used and is not kept, which suits a run of many ranks.
    """
    from ddpjobs.store.results import Results  # numpy and h5py are slow to import.

    if isinstance(run, int) or not os.path.isfile(path := Path(os.path.realpath(os.path.expanduser(run)))):
        folder = find_run(run)
        if not os.access(folder.manifest, os.R_OK) and os.access(folder.results, os.R_OK):  # It has another's secrets.
            return Results(folder.results, sparing=sparing)
        return Run(folder.path).results(sparing=sparing)
    folder = RunFolder(path.parent)
    if path in (folder.results, folder.manifest) and folder.holds_run():
        try:
            return Run(path).results(sparing=sparing)
        except UsageError:
            if path == folder.manifest:
                raise
    return Results(path, sparing=sparing)
