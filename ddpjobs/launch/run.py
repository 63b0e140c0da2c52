"""`Run`: the handle on a run, for login-node scripts and for the command."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ddpjobs.config.states import State
from ddpjobs.launch import local
from ddpjobs.launch.cancel import cancel_runs
from ddpjobs.launch.locate import find_run
from ddpjobs.launch.request import Request
from ddpjobs.launch.resume import Resumption, make_resumption
from ddpjobs.launch.status import Status, Watcher, describe, refresh
from ddpjobs.store.manifest import Manifest, read_manifest
from ddpjobs.util.log import log
from ddpjobs.util.process import sleep_unless_it_ends

if TYPE_CHECKING:
    from ddpjobs.store.results import Results


class Run:
    """A run, by its folder or its job id. Each property tells how things stand at that moment."""

    def __init__(self, run: str | int | os.PathLike[str]) -> None:
        self.folder = find_run(run)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.dir == other.dir

    def __hash__(self) -> int:
        return hash(self.dir)

    @property
    def dir(self) -> Path:
        return self.folder.path

    @property
    def state(self) -> State:
        return self.status().state

    @property
    def reason(self) -> str:
        return self.status().reason

    @property
    def job_id(self) -> str | None:
        return read_manifest(self.folder).job_id

    @property
    def grid(self) -> dict[str, str]:
        """Its point of its sweep's grid. Empty outside a sweep."""
        return read_manifest(self.folder).grid

    def status(self) -> Status:
        return describe(self.folder, self._refresh())

    def watch(self) -> Iterator[Manifest]:
        """Yields the manifest every moment, until one in which the run is over."""
        watcher, written, since, next_check = Watcher(), None, 0.0, 0.0
        while True:
            now = time.monotonic()
            if (latest := read_manifest(self.folder)) != written:
                written, since, next_check = latest, now, now
            if now >= next_check:
                (manifest,) = watcher.refresh([self.folder])
                next_check = time.monotonic() + 1.0
            yield manifest
            if not manifest.state.active:
                return
            if (holder := manifest.holder) and holder.is_here:  # Each look takes the core of a rank for a moment.
                sleep_unless_it_ends(holder.pid, min(max(0.05, (now - since) / 10), 1.0))
                time.sleep(max(0.0, now + 0.02 - time.monotonic()))  # It may have ended some time ago.
            else:
                time.sleep(0.05 if now - since < 60 else 0.25)

    def wait(self, timeout: float | None = None) -> State:
        """Waits until the run is over, and returns its state. After `timeout` seconds it raises TimeoutError."""
        start = time.monotonic()
        for manifest in self.watch():
            if manifest.state.active and timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"{self.dir} is still {manifest.state} after {timeout:g} s")
        return manifest.state

    def cancel(self, now: bool = False, *, wait: bool = True) -> None:
        """Ends the run, if it is not over. It first saves, unless `now`."""
        if cancel_runs([self.folder], now=now) and wait:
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
    ) -> "Run":
        """Goes on from the last checkpoint, in the way that the run was started. What is not given stays as it was.

        By default it waits as `ddpjobs.run` or `ddpjobs.submit` did. A completed run stays so, unless it gets new
        `args` or code.
        """
        request = make_resumption(
            self.folder, args, ranks=ranks, template=template, refresh_code=refresh_code, keys=keys
        )
        if request is None:
            return self
        if request.before.pack:
            from ddpjobs.launch.sweeps import (
                resume,  # A sweep is made of runs.
                sweep,
            )

            sweep.start(resume.together([request]), wait=wait)
            return self
        return start(request, wait=request.manifest.launcher != "sbatch" if wait is None else wait)

    def results(self, *, sparing: bool = False) -> "Results":
        """What the run has recorded so far. It does not wait. `sparing` is as for `load`."""
        from ddpjobs.store.results import Results  # numpy and h5py are slow to import.

        manifest = self._refresh()
        manifest = read_manifest(self.folder) if manifest.state.active else manifest
        return Results.of_run(self.folder, manifest, sparing=sparing)

    def _refresh(self) -> Manifest:
        return refresh([self.folder])[0]

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"


def start(request: Request | Resumption, *, wait: bool) -> Run:
    """Queues the run, or starts it here. One that is waited for here ends with this process, or at Ctrl-C."""
    queued = request.manifest.launcher == "sbatch"
    if queued:
        from ddpjobs.launch import sbatch  # submitit is slow to import.

    started = Run((sbatch.submit(request) if queued else local.start(request, attached=wait)).path)
    try:
        if wait:
            started.wait()
    except KeyboardInterrupt:
        if not queued:
            cancel_at_interrupt(started.cancel)
        raise
    return started


def cancel_at_interrupt(cancel: Callable[[bool], None]) -> None:
    """After the first Ctrl-C, the ranks may save. The second kills them."""
    try:
        log.warning("cancelling. Press Ctrl-C again to kill the ranks.")
        cancel(False)
    except KeyboardInterrupt:
        cancel(True)
