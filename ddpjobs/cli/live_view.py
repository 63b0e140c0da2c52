"""What the live views of a run and of a sweep share: the first lines, following the runs, Ctrl-C and the exit code."""

from abc import ABC, abstractmethod
from pathlib import Path

from ddpjobs.cli.foreground import SignalGuard
from ddpjobs.cli.options import INTERRUPTED
from ddpjobs.cli.output import echo, quoted_path, short_path
from ddpjobs.config.states import State
from ddpjobs.launch.cancel import cancel_runs
from ddpjobs.launch.status import overall, refresh, watch_all
from ddpjobs.store.manifest import Manifest, read_manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.log import log
from ddpjobs.util.text import printable


class LiveView(ABC):
    follow_command: str
    """What a user types to follow the runs later. `{}` stands for the directory."""

    def __init__(self, path: Path, runs: list[RunFolder], title: str, guard: SignalGuard | None) -> None:
        """`path` is the run's or the sweep's directory. There is a `guard` unless the runs went to Slurm's queue."""
        self._path = path
        self._runs = runs
        self._title = f"{title}, in {short_path(path)}"
        self._guard = guard
        self._is_cancelling = False

    def show(self, wait: bool) -> int:
        """Returns the command's exit code. Queued runs are followed only if `wait`."""
        if self._guard:
            self._guard.forward(pause=self._pause, cancel=self._cancel)
            echo(f"Running {self._title}")
        else:
            all_queued = self._announce_jobs()
            if not wait:
                echo(f"To follow progress: {self.follow_command.format(quoted_path(self._path))}")
                return 0 if all_queued else State.FAILED.exit_code
        try:
            manifests = self._follow()
        except KeyboardInterrupt:
            cancel = f"ddpjobs cancel {quoted_path(self._path)}"
            log.info(printable(f"stopped waiting, but the job continues. To cancel the job: {cancel}"))
            return INTERRUPTED
        self._summarize(manifests)
        return overall(manifest.state for manifest in manifests).exit_code

    def _announce_jobs(self) -> bool:
        """Returns whether Slurm accepted every run."""
        ids = {run: read_manifest(run).job_id for run in self._runs}
        jobs = list(dict.fromkeys(job.partition("_")[0] for job in ids.values() if job))
        echo(f"Submitted {'jobs' if len(jobs) > 1 else 'job'} {', '.join(jobs)}: {self._title}")
        if refused := refresh([run for run, job in ids.items() if not job]):
            log.error(printable(f"{len(refused)} of the runs could not be queued: {refused[0].reason}"))
        return not refused

    def _follow(self) -> list[Manifest]:
        for manifests in watch_all(self._runs):
            self._announce_cancel()
            self._update(manifests)
        return manifests

    def _announce_cancel(self) -> None:
        if self._guard and self._guard.interrupts and not self._is_cancelling:
            self._is_cancelling = True
            log.warning("cancelling. Press Ctrl-C again to kill the ranks without saving.")

    @abstractmethod
    def _pause(self) -> bool:
        """Asks the runs to save and pause. Returns False if there is no process to ask yet."""

    def _cancel(self, now: bool) -> None:
        cancel_runs(self._runs, now=now)

    @abstractmethod
    def _update(self, manifests: list[Manifest]) -> None:
        """Shows what has changed since the last call."""

    @abstractmethod
    def _summarize(self, manifests: list[Manifest]) -> None:
        """Prints how the runs ended, and what to do next."""
