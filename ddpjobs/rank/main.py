"""What each process runs under `ddpjobs run` and `submit`: it becomes a rank, and then runs the script."""

import atexit
import gc
import math
import os
import signal
import socket
import sys
import time

from ddpjobs.cluster.env import BEGAN, TIME_LEFT
from ddpjobs.config.placeholders import filled
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.monitor.monitor import MAY_EXIT, MPI_STARTED, SURVIVED_SIGNALS, MonitorLink, fork_rank
from ddpjobs.rank.runtime.errors import Paused, exit_failure, failure_of, print_usage_error, user_line, user_traceback
from ddpjobs.rank.runtime.launcher_env import LauncherEnv, read_launcher_env
from ddpjobs.rank.script.checkpoint_owners import CheckpointOwners
from ddpjobs.rank.script.child_processes import in_spawned_children
from ddpjobs.rank.script.file_calls import FileCalls
from ddpjobs.rank.script.run_script import missing_from_snapshot, run_script
from ddpjobs.rank.script.snapshot_view import SnapshotView
from ddpjobs.rank.shutdown import before_hard_exit, leave
from ddpjobs.stopping.deadline import seconds_left_at_start
from ddpjobs.store.control_files import Failure, Failures, write_failure
from ddpjobs.store.manifest import Manifest, read_manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.snapshot import read_snapshot
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

LAST_WORDS_SECONDS = 20
"""The time that a failed script has for its exit handlers and threads, while the other ranks wait for it."""
PEERS_WORD_SECONDS = 1.0
"""The time that a rank with a broken connection waits to learn whose failure broke it."""


def main() -> None:
    folder, attempt = RunFolder.at(os.environ.pop("DDPJOBS_DIR")), int(sys.argv[1])
    if not folder.holds_run():
        sys.exit(f"ddpjobs: {os.uname().nodename} does not see {folder.path}. Choose a --dir that all nodes share.")
    manifest, launcher_env = read_manifest(folder), read_launcher_env(os.environ)
    monitor = fork_rank(folder, attempt, launcher_env, manifest.settings.hang_seconds)
    _Rank(folder, manifest, attempt, launcher_env, monitor).run()


class _Rank:
    def __init__(
        self, folder: RunFolder, manifest: Manifest, attempt: int, launcher_env: LauncherEnv, monitor: MonitorLink
    ) -> None:
        self._folder, self._manifest, self._attempt, self._launcher_env = folder, manifest, attempt, launcher_env
        self._monitor, self._pid = monitor, os.getpid()
        self._failed = self._leaving = self._outlived_signals = False

    def run(self) -> None:
        atexit.register(self._leave)  # The first to be registered is the last to run.
        before_hard_exit(self._on_hard_exit)
        gc.disable()  # Python would spend a quarter of the start on looking for garbage among torch's objects.
        try:
            self._start()
        except UsageError as error:  # Every rank has the same one. The run's reason says it once.
            self._fail(failure_of(self._launcher_env.rank, error))
            sys.exit(1)
        try:
            self._run_script()
        except SystemExit as request:
            if failure := exit_failure(self._launcher_env.rank, request.code):
                self._fail(failure)
            raise
        except BaseException as error:
            self._report(error)
            sys.exit(1)

    def _run_script(self) -> None:
        self._watch_files()
        try:
            args = filled(self._manifest.args, {"dir": str(self._folder.path)})
            run_script(self._manifest.script, args, self._folder.code)
        except Paused:  # The supervisor learns of it from a note. A launcher would take any code but 0 for a crash.
            pass
        except SystemExit as request:
            if exit_failure(self._launcher_env.rank, request.code):
                raise
        if os.getpid() == self._pid and RankContext.current:
            self._monitor.heartbeat.set_ending(True)
            self._outlived_signals = RankContext.current.at_the_end()

    def _watch_files(self) -> None:
        folder, manifest, attempt, rank = self._folder, self._manifest, self._attempt, self._launcher_env.rank
        record, since = read_snapshot(folder, manifest), float(os.environ.pop(BEGAN, 0))
        view = SnapshotView(folder, manifest.script.source, record, attempt, since, speaks=rank == 0)
        calls = FileCalls(view, CheckpointOwners(folder, attempt, rank) if manifest.sweep else None)
        calls.wrap()
        in_spawned_children(calls.wrap)

    def _start(self) -> None:
        from ddpjobs.rank.runtime.binding import place  # MPI is loaded after the fork.
        from ddpjobs.rank.runtime.mpi import MpiGroup

        manifest, launcher_env = self._manifest, self._launcher_env
        if launcher_env.size != manifest.ranks:
            raise UsageError(
                f"{manifest.ranks} ranks were asked for, but {launcher_env.launcher} started"
                f" {counted(launcher_env.size, 'task')}."
                " Remove what else sets the number of tasks, in [sbatch], setup or the environment."
            )
        heartbeat = self._monitor.heartbeat
        world = MpiGroup(launcher_env, heartbeat.beat)
        self._monitor.report(MPI_STARTED + (MAY_EXIT if world.size == 1 else b""))
        placement, left = place(world, manifest.settings), seconds_left_at_start(os.environ)
        del os.environ[TIME_LEFT]
        context = RankContext(
            world,
            placement,
            self._folder,
            manifest,
            self._attempt,
            heartbeat=heartbeat,
            seconds_left=left,
            monitor=os.getppid(),
        )
        if manifest.settings.hang_seconds < math.inf:
            context.recorder.after_flush.append(heartbeat.look)
        gc.freeze()  # Python would spend half of its exit on looking among them again.
        gc.enable()

    def _report(self, error: BaseException) -> None:
        failure = failure_of(self._launcher_env.rank, error)
        if hint := missing_from_snapshot(error, self._manifest.script, self._folder.code):
            failure.summary += f". {hint}"
        self._fail(failure)
        with suppress_and_log(OSError, ValueError):
            if isinstance(error, UsageError):
                print_usage_error(error)
            elif failure.kind == "disconnected" and (cause := self._peers_failure()):
                print(f"ddpjobs: lost its connection to rank {cause.rank}{user_line(error, ', ')}", file=sys.stderr)
            else:
                print(f"ddpjobs: rank {failure.rank} on {socket.gethostname()} failed:", file=sys.stderr)
                frames = user_traceback(error)
                sys.excepthook(type(error), error.with_traceback(frames), frames)

    def _peers_failure(self) -> Failure | None:
        end = time.monotonic() + PEERS_WORD_SECONDS
        while time.monotonic() < end:
            if (first := Failures(self._folder, self._attempt).first) and first.kind != "disconnected":
                return first
            time.sleep(max(0.05, self._launcher_env.size / 200))
        return None

    def _fail(self, failure: Failure) -> None:
        if os.getpid() != self._pid:  # The script forked, and this is its child.
            return
        self._failed = True
        # A save that was refused after SIGTERM says more than the monitor's note of the signal.
        write_failure(self._folder, self._attempt, failure, overrule=failure.kind == "refusal")
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(LAST_WORDS_SECONDS)

    def _on_hard_exit(self, code: int) -> None:
        if failure := exit_failure(self._launcher_env.rank, code):
            self._failed = True
            write_failure(self._folder, self._attempt, failure)
        self._leave(hard=True)

    def _leave(self, *, hard: bool = False) -> None:
        if os.getpid() == self._pid and (context := RankContext.current) and not self._leaving:
            self._leaving = True
            context.heartbeat.set_ending(False)
            if self._failed:
                context.watch.close()
            else:
                leave(context, hard=hard)
                self._monitor.report(MAY_EXIT + SURVIVED_SIGNALS * self._outlived_signals)
