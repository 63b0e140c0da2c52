"""`Run`, the handle on a run, and `Handle`, which waits for, cancels and resumes a list of runs."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ddpjobs.config.states import State
from ddpjobs.launch.cancel import cancel_runs
from ddpjobs.launch.locate import find_run
from ddpjobs.launch.resume import Changes, make_resumption
from ddpjobs.launch.start import AnyRequest, is_queued, start
from ddpjobs.launch.status import Status, describe, overall, refresh, watch_all
from ddpjobs.launch.sweeps.resume import Plan, resume_together
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import SweepFolder
from ddpjobs.util.log import log

if TYPE_CHECKING:
    from ddpjobs.store.results import Results


class Handle(ABC):
    folder: RunFolder | SweepFolder

    @abstractmethod
    def _run_folders(self) -> list[RunFolder]: ...

    @abstractmethod
    def _plan_resume(self, changes: Changes) -> AnyRequest | None:
        """None if there is nothing to resume."""

    @property
    def dir(self) -> Path:
        return self.folder.path

    @property
    def state(self) -> State:
        """A sweep is `running` or `pending` while any of its runs is, and then has the state of its worst run."""
        return overall(manifest.state for manifest in refresh(self._run_folders()))

    def wait(self, timeout: float | None = None) -> State:
        """Waits until every run has ended, and returns the state. Raises TimeoutError after `timeout` seconds."""
        began = time.monotonic()
        for manifests in watch_all(self._run_folders()):
            state = overall(manifest.state for manifest in manifests)
            if state.active and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{self.dir} is still {state} after {timeout:g} s")
        return state

    def cancel(self, now: bool = False, *, wait: bool = True) -> None:
        """Cancels every run that has not ended. Each saves a checkpoint first, unless `now` is true."""
        if cancel_runs(self._run_folders(), now=now) and wait:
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
    ) -> Self:
        """Resumes from the last checkpoint, queued or local as before. Settings that are not given stay the same.

        By default it waits for a local run, and not for a queued one. A completed run resumes only with new `args`
        or with `refresh_code`. A sweep resumes the runs that ended without finishing.
        """
        if request := self._plan_resume(Changes(args, ranks, template, refresh_code, keys)):
            start_and_wait(request, wait)
        return self

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.dir)!r})"


class Run(Handle):
    """A run, given by its folder or its job id. Each property reads the run's current state."""

    folder: RunFolder

    def __init__(self, run: str | int | os.PathLike[str]) -> None:
        self.folder = find_run(run)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.dir == other.dir

    def __hash__(self) -> int:
        return hash(self.dir)

    @property
    def reason(self) -> str:
        return self.status().reason

    @property
    def job_id(self) -> str | None:
        return read_manifest(self.folder).job_id

    @property
    def grid(self) -> dict[str, str]:
        """The run's point in its sweep's grid. Empty outside a sweep."""
        return read_manifest(self.folder).grid

    def status(self) -> Status:
        return describe(self.folder, refresh([self.folder])[0])

    def results(self, *, sparing: bool = False) -> "Results":
        """What the run has recorded so far, without waiting. `sparing` is as for `load`."""
        from ddpjobs.store.results import Results  # numpy and h5py are slow to import.

        (manifest,) = refresh([self.folder])
        manifest = read_manifest(self.folder) if manifest.state.active else manifest
        return Results.of_run(self.folder, manifest, sparing=sparing)

    def _run_folders(self) -> list[RunFolder]:
        return [self.folder]

    def _plan_resume(self, changes: Changes) -> AnyRequest | None:
        request = make_resumption(self.folder, changes)
        return resume_together([request]) if request and request.before.pack else request


def start_and_wait(request: AnyRequest, wait: bool | None) -> Path:
    """Returns the folder. By default it waits for local runs, which then end with this process or at Ctrl-C."""
    wait = not is_queued(request) if wait is None else wait
    path = start(request, attached=wait)
    runs = [RunFolder(path / name) for name in request.runs] if isinstance(request, Plan) else [RunFolder(path)]
    try:
        if wait:
            _wait_for(runs)
    except KeyboardInterrupt:
        if not is_queued(request):
            _cancel_at_interrupt(runs)
        raise
    return path


def _wait_for(runs: list[RunFolder]) -> None:
    for _ in watch_all(runs):
        pass


def _cancel_at_interrupt(runs: list[RunFolder]) -> None:
    try:
        log.warning("cancelling, and waiting for the ranks to save. Press Ctrl-C again to kill them.")
        _wait_for(cancel_runs(runs, now=False))
    except KeyboardInterrupt:
        _wait_for(cancel_runs(runs, now=True))
