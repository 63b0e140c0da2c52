"""What each process runs under `ddpjobs run` and `submit`: it becomes a rank, and then runs the script."""

import gc
import os
import signal
import socket
import sys
import time
from typing import TYPE_CHECKING

from ddpjobs.cluster.env import BEGAN, TIME_LEFT
from ddpjobs.config.placeholders import filled
from ddpjobs.rank.monitor.link import MAY_EXIT, SURVIVED_SIGNALS
from ddpjobs.rank.monitor.monitor import fork_rank
from ddpjobs.rank.process import RankProcess
from ddpjobs.rank.runtime.errors import Paused, exit_failure, failure_of, print_usage_error, user_line, user_traceback
from ddpjobs.rank.runtime.launcher_env import read_launcher_env
from ddpjobs.rank.script.checkpoint_owners import CheckpointOwners
from ddpjobs.rank.script.child_processes import in_spawned_children
from ddpjobs.rank.script.file_calls import FileCalls
from ddpjobs.rank.script.run_script import missing_from_snapshot, run_script
from ddpjobs.rank.script.snapshot_view import SnapshotView
from ddpjobs.stopping.deadline import seconds_left_at_start
from ddpjobs.store import provenance
from ddpjobs.store.control_files import Failure, Failures
from ddpjobs.store.manifest import editing_manifest, read_manifest
from ddpjobs.store.resume_trace import read_instructions
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.snapshot import read_snapshot
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.text import counted

if TYPE_CHECKING:
    from ddpjobs.rank.startup import RankServices

CLEANUP_TIMEOUT_SECONDS = 20
"""The time that a failed script has for its exit handlers and threads, while the other ranks wait for it."""
PEER_FAILURE_TIMEOUT_SECONDS = 1.0
"""How long a rank with a broken connection waits to learn which rank's failure broke it."""


def main() -> None:
    folder, attempt = RunFolder.at(os.environ.pop("DDPJOBS_DIR")), int(sys.argv[1])
    if not folder.holds_run():
        log.error(f"node {socket.gethostname()} cannot see {folder.path}. Choose a --dir that all nodes share.")
        sys.exit(1)
    LaunchedRank(folder, attempt).run()


class LaunchedRank(RankProcess):
    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder = folder
        self._manifest, self._launcher_env = read_manifest(folder), read_launcher_env(os.environ)
        self._monitor = fork_rank(folder, attempt, self._launcher_env, self._manifest)
        self._attempt = self._monitor.attempt
        if self._attempt != attempt:
            self._manifest = read_manifest(folder)
        super().__init__(self._launcher_env.rank)  # After the fork, since it notes the process id.
        self._outlived_signals = False

    def run(self) -> None:
        self._handle_exits(self._folder, self._attempt)  # The first exit handler to be registered is the last to run.
        if self._manifest.settings.max_restarts:
            self._monitor.notes.watch_imports()
        if self._rank == 0 and self._manifest.attempts[-1].is_restart:
            log.info(f"restarting the run after this failure: {self._manifest.attempts[-2].reason}")
        gc.disable()  # Python would spend a quarter of the start on looking for garbage among torch's objects.
        try:
            services = RankProcess.services = self._start()
        except UsageError as error:  # Every rank has the same error, so only the run's reason shows it.
            self._fail_and_limit_cleanup(failure_of(self._rank, error))
            sys.exit(1)
        self._monitor.serve_stacks(self._folder, self._attempt, self._rank)
        gc.freeze()  # Python would spend half of its exit on looking among them again.
        gc.enable()
        try:
            self._run_script(services)
        except SystemExit as request:
            self._fail_and_limit_cleanup(exit_failure(self._rank, request.code))
            raise
        except BaseException as error:
            self._report(error)
            sys.exit(1)

    def _start(self) -> "RankServices":
        from ddpjobs.rank.runtime.binding import place  # MPI is loaded after the fork.
        from ddpjobs.rank.runtime.planes import open_control_plane

        manifest, launcher_env, heartbeat = self._manifest, self._launcher_env, self._monitor.heartbeat
        if launcher_env.size != manifest.ranks:
            raise UsageError(
                f"the run needs {counted(manifest.ranks, 'rank')}, but {launcher_env.launcher} started"
                f" {counted(launcher_env.size, 'task')}."
                " Remove any other setting of the task count from [sbatch], setup or the environment."
            )
        group = open_control_plane(launcher_env, heartbeat.beat, self.timed_wait, manifest.settings.interface)
        self._monitor.report_connected(may_exit=group.size == 1)
        if manifest.settings.has_own_python and group.rank == 0:  # The request recorded the launcher's.
            with suppress_and_log(OSError, UsageError), editing_manifest(self._folder) as stored:
                stored.versions = provenance.versions()
        placement = place(group, manifest.settings)
        from ddpjobs.rank.startup import RankServices  # numpy and torch are loaded after the binding.

        left = seconds_left_at_start(os.environ)
        del os.environ[TIME_LEFT]
        where, imported = (self._folder, manifest, self._attempt), self._monitor.import_seconds
        return RankServices(group, placement, *where, heartbeat, left, os.getppid(), import_seconds=imported)

    def _run_script(self, services: "RankServices") -> None:
        from ddpjobs.rank.frameworks import follow_frameworks  # It loads torch.

        checked = None
        if instructions := read_instructions(self._folder):
            from ddpjobs.rank.resume_check.checked_rank import CheckedRank  # Only a run of check-resume needs it.

            checked = CheckedRank(services, instructions)
        own_checkpoints = services.watch_own_checkpoints(self._manifest)
        if self._manifest.settings.max_restarts:
            own_checkpoints.on_update = self._monitor.notes.step_counter(services)
        self._wrap_file_calls()
        try:
            args = filled(self._manifest.args, {"dir": str(self._folder.path)}) + own_checkpoints.start()
            if checked:
                checked.start()
            follow_frameworks(services)  # It keeps or restores the random state, so it follows the check's seeding.
            if self._monitor.preloader:
                self._monitor.preloader.catch_up()
            self._monitor.notes.note_start_of_script()
            run_script(self._manifest.script, args, self._folder.code)
        except Paused:  # The supervisor reads the stop record. A launcher would take any code but 0 for a crash.
            pass
        except SystemExit as request:
            if exit_failure(self._rank, request.code):
                raise
        if os.getpid() == self._pid:
            self._monitor.heartbeat.set_ending(True)
            self._outlived_signals = services.script_returned()

    def _wrap_file_calls(self) -> None:
        folder, manifest, attempt, rank = self._folder, self._manifest, self._attempt, self._rank
        record, since = read_snapshot(folder, manifest), float(os.environ.pop(BEGAN, 0))
        view = SnapshotView(folder, manifest.script.source, record, attempt, since, warns=rank == 0)
        calls = FileCalls(view, CheckpointOwners(folder, attempt, rank) if manifest.sweep else None)
        calls.wrap()
        in_spawned_children(calls.wrap)

    def _report(self, error: BaseException) -> None:
        failure = failure_of(self._rank, error)
        if hint := missing_from_snapshot(error, self._manifest.script, self._folder.code):
            failure.summary += f". {hint}"
        self._fail_and_limit_cleanup(failure)
        with suppress_and_log(OSError, ValueError):
            if isinstance(error, UsageError) and failure.kind == "own":
                log.error(f"rank {self._rank} on {socket.gethostname()} {failure.summary}")
            elif isinstance(error, UsageError):
                print_usage_error(error)
            elif failure.kind == "disconnected" and (cause := self._peer_failure()):
                log.error(f"rank {self._rank} lost its connection to rank {cause.rank}{user_line(error, ', ')}")
            else:
                log.error(f"rank {self._rank} on {socket.gethostname()} failed:")
                frames = user_traceback(error)
                sys.excepthook(type(error), error.with_traceback(frames), frames)

    def _peer_failure(self) -> Failure | None:
        end = time.monotonic() + PEER_FAILURE_TIMEOUT_SECONDS
        while time.monotonic() < end:
            if (first := Failures(self._folder, self._attempt).first) and first.kind != "disconnected":
                return first
            time.sleep(max(0.05, self._launcher_env.size / 200))
        return None

    def _fail_and_limit_cleanup(self, failure: Failure | None) -> None:
        if self._fail(failure):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(CLEANUP_TIMEOUT_SECONDS)

    def _finish(self, services: "RankServices", *, hard: bool) -> None:
        self._monitor.heartbeat.set_ending(False)
        if self._failed:
            services.close()
        else:
            services.leave_job(hard=hard)
            self._monitor.heartbeat.set_finished()
            self._monitor.report(MAY_EXIT + (SURVIVED_SIGNALS if self._outlived_signals else b""))
