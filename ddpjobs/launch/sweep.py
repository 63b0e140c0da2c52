"""`Sweep`: the handle on a sweep, for login-node scripts and for the command."""

import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from ddpjobs.config.states import State
from ddpjobs.launch import local
from ddpjobs.launch.cancel import cancel_runs
from ddpjobs.launch.commands import shell
from ddpjobs.launch.locate import find_runs, runs_in
from ddpjobs.launch.run import Run, cancel_at_interrupt
from ddpjobs.launch.status import Status, describe, refresh, watch_all
from ddpjobs.launch.sweeps.resume import Plan, unfinished
from ddpjobs.store.sweep_dir import Pack, SweepFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

_WORST_FIRST = (
    *(State.RUNNING, State.PENDING, State.FAILED, State.TIMEOUT),
    *(State.CANCELLED, State.PAUSED, State.STOPPED, State.COMPLETED),
)


def overall(states: Iterable[State]) -> State:
    return min(states, key=_WORST_FIRST.index)


class Sweep:
    """A sweep, by its folder or its job id. Each property tells how things stand at that moment."""

    def __init__(self, sweep: str | int | os.PathLike[str]) -> None:
        parents = {run.path.parent for run in find_runs(sweep)}
        self.folder = SweepFolder(parents.pop())
        if parents or not self.folder.holds_sweep():
            raise UsageError(f"{sweep} is not a sweep. Name the folder that ddpjobs sweep made, or its job id.")

    @property
    def dir(self) -> Path:
        return self.folder.path

    @property
    def grid(self) -> dict[str, list[str]]:
        return self.folder.read().grid

    @property
    def runs(self) -> list[Run]:
        """In the grid's order."""
        return [Run(folder.path) for folder in runs_in(self.dir)]

    @property
    def state(self) -> State:
        """`running` or `pending` while any run is. Then it is that of the run that came off worst."""
        return overall(manifest.state for manifest in refresh(runs_in(self.dir)))

    def status(self) -> list[Status]:
        folders = runs_in(self.dir)
        return list(map(describe, folders, refresh(folders)))

    def wait(self, timeout: float | None = None) -> State:
        """Waits until every run is over, and returns the state. After `timeout` seconds it raises TimeoutError."""
        start = time.monotonic()
        for manifests in watch_all(runs_in(self.dir)):
            state = overall(manifest.state for manifest in manifests)
            if state.active and timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"{self.dir} is still {state} after {timeout:g} s")
        return state

    def cancel(self, now: bool = False, *, wait: bool = True) -> None:
        """Ends every run that is not over. Each first saves, unless `now`."""
        if cancel_runs(runs_in(self.dir), now=now) and wait:
            self.wait()

    def resume(
        self,
        args: Iterable[object] | None = None,
        template: str | os.PathLike[str] | None = None,
        *,
        ranks: int | None = None,
        refresh_code: bool = False,
        wait: bool | None = None,
        **keys: object,
    ) -> "Sweep":
        """Goes on with the runs that are over and did not finish. The arguments are those of `Run.resume`."""
        plan = unfinished(runs_in(self.dir), args, ranks=ranks, template=template, refresh_code=refresh_code, keys=keys)
        return start(plan, wait=wait) if plan else self

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        return f"Sweep({str(self.dir)!r})"


def is_queued(plan: Plan) -> bool:
    return not plan.pack or plan.pack.launcher == "sbatch"


def launch(plan: Plan, *, attached: bool) -> Sweep:
    """Queues the runs, or starts their pack here. An `attached` pack ends if this process is killed."""
    if not plan.pack or is_queued(plan):
        from ddpjobs.launch.sweeps.submit import submit  # submitit is slow to import.

        return Sweep(submit(plan).path)
    with plan.opened() as sweep, (folder := sweep.pack(plan.pack.id)).editing() as pack:
        command = shell.become("launch.sweeps.head", folder.path, *local.parent_option(attached))
        pack.holder = local.spawn(next(iter(plan.runs.values())), command, folder.launcher_log)
    return Sweep(sweep.path)


def start(plan: Plan, *, wait: bool | None) -> Sweep:
    """By default it waits for a pack that runs here, which then ends with this process, or at Ctrl-C."""
    wait = not is_queued(plan) if wait is None else wait
    started = launch(plan, attached=wait)
    try:
        for _ in watch_all([run for run in runs_in(started.dir) if run.path.name in plan.runs]) if wait else ():
            pass
    except KeyboardInterrupt:
        if not is_queued(plan):
            cancel_at_interrupt(started.cancel)
        raise
    return started


def interrupt(sweep: Sweep, pack: Pack) -> bool:
    """Passes SIGTERM on to a pack that runs here, so that its runs save and pause. False if it has no process."""
    if holder := sweep.folder.pack(pack.id).read().holder:
        with suppress_and_log(ProcessLookupError):
            os.kill(holder.pid, signal.SIGTERM)
    return holder is not None
