"""The checking job as the login node sees it: its script, its log, and the wait for its end."""

import dataclasses
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import state_folder, without_rank
from ddpjobs.doctor.checks.job_exit import NEVER_STARTS, judge_end, judge_refusal
from ddpjobs.doctor.checks.result import Check, CheckStatus
from ddpjobs.doctor.plan import JobSpec, SharedFolder
from ddpjobs.doctor.run_probe import listen_to, module
from ddpjobs.doctor.scratch import Scratch
from ddpjobs.launch.commands import shell
from ddpjobs.launch.sbatch import Batch, sbatch_options
from ddpjobs.launch.status import ASK_SLURM_SECONDS
from ddpjobs.store.doctor_records import Done, Records
from ddpjobs.store.manifest import Manifest
from ddpjobs.util.durations import format_duration
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import OWNER_ALONE
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

OVERTIME_SECONDS = 120.0
"""Slurm ends a job at its limit. This is for a job that it has suspended or cannot end, or when it does not answer."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
RUN_FOLDER, WORKING_FOLDER = "run folder", "working directory"
LOG_TAIL_BYTES = 16_000_000
_LOG = "job.log"


class CheckingJob:
    def __init__(self, manifest: Manifest, folder: Path, progress: Callable[[str], None]) -> None:
        self._manifest, self._folder, self._progress = manifest, folder, progress
        # It stays where Slurm starts it: the survey tells which nodes lack the working directory.
        settings = dataclasses.replace(manifest.settings, env={}, setup=())  # Others can read a process's arguments.
        self._bare = msgspec.structs.replace(manifest, settings=settings, cwd=".", mode=OWNER_ALONE)
        self._scratches: list[Scratch] = []
        self._in_queue = False
        self.id: str | None = None
        self.places: dict[str, SharedFolder] = {}

    def run(self) -> Check:
        """Sees the job through, and tells how it went. However this ends, the job does not outlive it."""
        self._make_logs()
        if not self._scratches:
            return Check("job", CheckStatus.NOT_CHECKED, "there is no folder for its log")
        limit = self._manifest.settings.limit_seconds
        if self._manifest.launcher != "sbatch":
            ended = listen_to(*shell.bash_command(self._script(), without_rank(os.environ)), limit).trouble
            return self._judge("the ranks on this machine", ended)
        try:
            return self._submit() or self._wait(limit)
        finally:
            if self.id and self._in_queue:
                self._cancel(self.id)

    @property
    def log(self) -> Path | None:
        """The one that the job has written in."""
        for path in (scratch.path / _LOG for scratch in self._scratches):
            with suppress_and_log(OSError), path.open("rb") as file:  # NFS tells the truth about a file that is opened.
                if file.read(1):
                    return path
        return None

    def records(self) -> Records:
        """They come last, after whatever the set-up lines have printed."""
        if not (log := self.log):
            return Records([])
        with log.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - LOG_TAIL_BYTES))
            return Records(file.read(LOG_TAIL_BYTES).decode(errors="replace").split("\n"))

    def clear_up(self, *, keep_log: bool) -> None:
        kept = self.log if keep_log else None
        for scratch in reversed(self._scratches):
            if not kept or kept.parent != scratch.path:
                scratch.remove()

    def _make_logs(self) -> None:
        """The job writes in the first that its first node sees, so it is heard even if that lacks the run folder."""
        home = state_folder()
        self.places[WORKING_FOLDER] = SharedFolder(os.getcwd(), _any_entry(), False)
        for parent in (home, self._folder):
            with suppress_and_log(OSError):
                self._scratches.append(scratch := Scratch(parent))
                (scratch.path / _LOG).touch()
                if parent is self._folder:
                    self.places[RUN_FOLDER] = SharedFolder(str(scratch.path), _LOG, True)

    def _script(self) -> str:
        """The set-up lines are part of it, so that they write in the log."""
        shown = dataclasses.replace(self._bare.settings, sbatch=self._bare.secrets.in_table(self._bare.settings.sbatch))
        orders = msgspec.json.encode(JobSpec(msgspec.structs.replace(self._bare, settings=shown), self.places)).decode()
        logs = shlex.join(str(scratch.path / _LOG) for scratch in self._scratches)
        return "\n".join(
            [
                f'for log in {logs}; do [ -w "$log" ] && exec >>"$log" 2>&1 && break; done',
                'echo "ddpjobs: the job begins on $HOSTNAME" >>"$log" || exit 1',
                *shell.preamble(self._manifest.settings, "."),
                f"exec {shlex.join(module('doctor.job_main', orders))}",
            ]
        )

    def _submit(self) -> Check | None:
        options, script_file = sbatch_options(self._bare, None), self._scratches[0].path / "job.sbatch"
        batch = Batch(manifest=self._bare, options=options, command=self._script(), script_file=script_file)
        try:
            with _uninterrupted():  # Or there might be a job whose id no one knows.
                self.id, self._in_queue = batch.queue(), True
        except UsageError as error:
            return judge_refusal(str(error).partition(". Change ")[0], slurm.partitions())
        size = f"{counted(self._manifest.ranks, 'rank')} on {counted(self._manifest.nodes, 'node')}"
        limit = format_duration(self._manifest.settings.limit_seconds).removesuffix("00s")
        self._progress(f"Submitted job {self.id}: {size}, for at most {limit}. Ctrl-C cancels it.")
        return None

    def _wait(self, limit: float) -> Check:
        assert self.id
        name, start, told = f"job {self.id}", time.monotonic(), "None"
        next_look, last_waiting = start + 1, start
        while not self.records().first(Done):
            if (now := time.monotonic()) > last_waiting + limit + OVERTIME_SECONDS:
                return self._judge(name, "it outlasted its time limit, or Slurm no longer answers")
            if now < next_look:
                time.sleep(0.1 if now - start < 60 else 1)
                continue
            next_look = now + min(max(1.0, (now - start) / 2), ASK_SLURM_SECONDS[1])
            try:
                job = slurm.jobs([self.id]).get(self.id)
            except slurm.SlurmError:
                continue
            if job is None or job.is_over:
                self._in_queue = False
                return self._judge(name, f"Slurm says {job.state}" if job else "it left the queue")
            if job.is_waiting:
                if job.reason == told and NEVER_STARTS.match(job.reason):
                    return judge_refusal(f"Slurm would keep it waiting for ever, for {job.reason}", slurm.partitions())
                if job.reason != told:
                    self._progress(f"Job {self.id} waits in the queue: {job.reason}")
                last_waiting, told = now, job.reason
        self._in_queue = False
        return self._judge(name, "")

    def _judge(self, name: str, ended: str) -> Check:
        return judge_end(name, self.records(), ended, self._folder)

    def _cancel(self, job_id: str) -> None:
        try:
            slurm.cancel_job(job_id)
            self._progress(f"Cancelled job {job_id}.")
        except slurm.SlurmError as error:
            self._progress(f"Job {job_id} stays in the queue, since {error}. End it with: scancel {job_id}")


def _any_entry() -> str:
    """The oldest in the working directory, which is the least likely to go while the job waits."""
    ages = {}
    with suppress_and_log(OSError), os.scandir() as entries:
        for _, entry in zip(range(100), entries, strict=False):
            if entry.name.isprintable():
                ages[entry.name] = entry.stat(follow_symlinks=False).st_mtime
    return min(ages, key=ages.__getitem__, default="")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
