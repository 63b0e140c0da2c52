"""`Sweep`, the handle on the runs of a sweep."""

import os

from ddpjobs.launch.locate import find_runs, runs_in
from ddpjobs.launch.resume import Changes
from ddpjobs.launch.run import Handle, Run
from ddpjobs.launch.status import Status, describe, refresh
from ddpjobs.launch.sweeps.resume import SweepResumption, resume_unfinished
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import SweepFolder
from ddpjobs.util.errors import UsageError


class Sweep(Handle):
    """A sweep, given by its folder or its job id. Each property reads the sweep's current state."""

    folder: SweepFolder

    def __init__(self, sweep: str | int | os.PathLike[str]) -> None:
        parents = {run.path.parent for run in find_runs(sweep)}
        self.folder = SweepFolder(parents.pop())
        if parents or not self.folder.holds_sweep():
            raise UsageError(f"{sweep} is not a sweep. Give the directory that `ddpjobs sweep` made, or its job id.")

    @property
    def grid(self) -> dict[str, list[str]]:
        return self.folder.read().grid

    @property
    def runs(self) -> list[Run]:
        """In the grid's order."""
        return [Run(folder.path) for folder in self._run_folders()]

    def status(self) -> list[Status]:
        folders = self._run_folders()
        return list(map(describe, folders, refresh(folders)))

    def _run_folders(self) -> list[RunFolder]:
        return runs_in(self.dir)

    def _plan_resume(self, changes: Changes) -> SweepResumption | None:
        return resume_unfinished(self._run_folders(), changes)
