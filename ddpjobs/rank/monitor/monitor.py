"""The parent process of a rank. It reports the rank's progress to the supervisor, and records how the rank ended.

srun and mpiexec do not say which rank died, or why.
"""

import os
import signal
import sys
import time
from typing import NoReturn

import msgspec

from ddpjobs.cluster.env import MEETING, TIME_LEFT
from ddpjobs.cluster.process_tree import kill_descendants
from ddpjobs.rank.monitor.link import MAY_EXIT, MPI_STARTED, SURVIVED_SIGNALS, MonitorLink
from ddpjobs.rank.monitor.liveness import Liveness
from ddpjobs.rank.monitor.rank_end import record_end
from ddpjobs.rank.monitor.restart_notes import RestartNotes
from ddpjobs.rank.monitor.restarter import Restarter
from ddpjobs.rank.monitor.signal_probe import SignalProbe
from ddpjobs.rank.monitor.spare import NewRank
from ddpjobs.rank.runtime.launcher_env import LauncherEnv
from ddpjobs.store import control_files, hang_records
from ddpjobs.store.control_files import Failure
from ddpjobs.store.hang_records import STACKS_DUE, STACKS_SECONDS, timed_out
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.restarts import OUT_OF_MEMORY, RANK_ENDED, fault_kind, write_last_step
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util import process
from ddpjobs.util.files import cannot_write
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import ALIVE, GRACE_SECONDS, SLURMS_SIGNALS, STACKS_WANTED, WAKE_UP, has_signal

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_HANDLED_SIGNALS = {*_STOP_SIGNALS, *SLURMS_SIGNALS, signal.SIGCHLD, signal.SIGALRM, STACKS_WANTED, WAKE_UP}


def fork_rank(folder: RunFolder, attempt: int, launcher_env: LauncherEnv, manifest: Manifest) -> MonitorLink:
    """Returns in a new child process, whose output goes to the rank's log. The parent becomes its monitor.

    It returns once more, in another child, for each restart.
    """
    launcher = os.getppid()
    supervisor = os.dup(1)
    _write_to_log(folder, attempt, launcher_env.rank)
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    liveness = Liveness(manifest.settings.hang_seconds)
    link = MonitorLink(write_fd, liveness.heartbeat, liveness.requests, supervisor, RestartNotes(), attempt)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    process.adopt_orphans()
    monitor = os.getpid()
    if child := os.fork():
        try:
            RankMonitor(folder, manifest, launcher_env, liveness, link, launcher, read_fd).run(child)
        except NewRank as new:
            link = link._replace(attempt=new.order.attempt, preloader=new.preloader, import_seconds=new.import_seconds)
            _write_to_log(folder, link.attempt, launcher_env.rank)
            os.environ.update({TIME_LEFT: new.order.time_left, MEETING: str(folder.meeting(link.attempt))})
            if new.pmi is not None:
                os.dup2(new.pmi, int(os.environ["PMI_FD"]))
                os.close(new.pmi)
    process.die_with_parent(signal.SIGKILL)
    if os.getppid() != monitor:  # The monitor died before that took effect.
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask - SLURMS_SIGNALS)  # A packed run's mpiexec has them blocked.
    os.close(read_fd)
    liveness.enter_rank()
    return link


def _write_to_log(folder: RunFolder, attempt: int, rank: int) -> None:
    try:
        folder.attempt_logs(attempt).mkdir(exist_ok=True)  # NFS may not show the supervisor's yet.
        log_fd = os.open(folder.rank_log(attempt, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        refusal = cannot_write(folder.logs, error)
        control_files.write_failure(folder, attempt, Failure(rank=rank, summary=str(refusal), kind="refusal"))
        log.error("%s", refusal)
        sys.exit(1)
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    os.close(log_fd)


class RankMonitor:
    def __init__(
        self,
        folder: RunFolder,
        manifest: Manifest,
        launcher_env: LauncherEnv,
        liveness: Liveness,
        link: MonitorLink,
        launcher: int,
        milestones_fd: int,
    ) -> None:
        self._folder = folder
        self._attempt = link.attempt
        self._launcher_env = launcher_env
        self._rank = launcher_env.rank
        self._liveness = liveness
        self._launcher = launcher
        self._supervisor = link.supervisor
        self._milestones_fd = milestones_fd
        self._notes = link.notes
        self._poll_seconds = process.heartbeat_seconds(manifest.settings.hang_seconds)
        self._restarter = Restarter(folder, manifest, launcher_env, link.notes)
        self._got_stop_signal = False
        self._signal_probe = SignalProbe() if launcher_env.launcher == "srun" else None

    def run(self, child: int) -> NoReturn:
        os.set_blocking(self._supervisor, False)
        # Not sigtimedwait, which in Python returns rubbish if its time runs out while the job is suspended.
        signal.setitimer(signal.ITIMER_REAL, 0.01, self._poll_seconds)
        process.die_with_parent(signal.SIGALRM)  # Only a cue to check: a launcher's thread ending sends it too.
        while True:
            self._liveness.watch(child)
            code = self._wait_for(child)
            milestones = b""
            if code is not None:
                milestones = self._read_milestones()
                self._note_exit(code, milestones)
            may_restart = code is None or self._may_restart(code, milestones)
            if not (may_restart and (restarted := self._restart())):
                self._exit(-signal.SIGKILL if code is None else code, milestones)
            child = restarted

    def _wait_for(self, child: int) -> int | None:
        """Returns the rank's exit code, which is negative for a signal. None if another rank has failed."""
        while True:
            info = signal.sigwaitinfo(_HANDLED_SIGNALS)
            if os.getppid() != self._launcher:
                self._exit_without_launcher()
            if info.si_signo == signal.SIGALRM:
                self._tell_supervisor(self._heartbeat_message())
                if self._liveness.nears_timeout and self._launcher_env.size > 1:
                    self._tell_supervisor(STACKS_DUE + b"\n")
                self._restarter.end_spare_if_memory_is_short()
            elif info.si_signo == signal.SIGCHLD:
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == child:
                        return os.waitstatus_to_exitcode(ended[1])
            elif info.si_signo == WAKE_UP:
                if self._folder.marked_ranks(self._attempt, "dead") and not self._got_stop_signal:
                    return None
                self._restarter.prepare()
            elif info.si_signo == STACKS_WANTED:
                hang_records.write_stacks(self._folder, self._attempt, self._rank, self._liveness.stacks())
            else:
                self._record_stop_signal(info)
                self._forward_signal(info, child)

    def _tell_supervisor(self, message: bytes) -> None:
        with suppress_and_log(OSError):
            os.write(self._supervisor, message)

    def _heartbeat_message(self) -> bytes:
        if not self._liveness.is_alive():
            return b""
        if not self._liveness.long_work:
            return ALIVE + b"\n"
        line, seconds = self._liveness.long_work
        long_work = control_files.LongWork(rank=self._rank, line=line, seconds=seconds)
        return ALIVE + msgspec.json.encode(long_work) + b"\n"

    def _forward_signal(self, info: signal.struct_siginfo, rank: int) -> None:
        # mpiexec signals the whole process group.
        if self._signal_probe.received(info.si_signo) if self._signal_probe else info.si_pid == os.getppid():
            return
        spawned = self._liveness.spawned_ranks()
        # If the parent of mp.spawn died of the signal, torch would interrupt its processes in their save.
        is_spared = spawned and not has_signal(rank, "SigCgt", info.si_signo)
        for pid in spawned if is_spared else [rank, *spawned]:
            with suppress_and_log(ProcessLookupError):
                os.kill(pid, info.si_signo)

    def _exit_without_launcher(self) -> NoReturn:
        """Nothing else would end this rank, and it would keep writing to a run that has ended."""
        summary = "was killed because the process that launched it has exited"
        self._record(Failure(rank=self._rank, summary=summary, kind="told"))
        kill_descendants()
        os._exit(1)

    def _record_stop_signal(self, info: signal.struct_siginfo | None) -> None:
        if info and info.si_signo in _STOP_SIGNALS:
            self._got_stop_signal = True
            summary = f"received {signal.Signals(info.si_signo).name}"
            self._record(Failure(rank=self._rank, summary=summary, kind="told"))

    def _record(self, failure: Failure, *, overrule: bool = False) -> None:
        control_files.write_failure(self._folder, self._attempt, failure, overrule=overrule)

    def _read_milestones(self) -> bytes:
        with suppress_and_log(BlockingIOError):
            return os.read(self._milestones_fd, 16)
        return b""

    def _note_exit(self, code: int, milestones: bytes) -> None:
        """Returns only if the rank has failed."""
        folder, attempt, rank = self._folder, self._attempt, self._rank
        if -code in _STOP_SIGNALS and not self._got_stop_signal:  # The launcher may have signalled the rank first.
            self._record_stop_signal(signal.sigtimedwait(_STOP_SIGNALS, 0.5))
        if code == 0 and MAY_EXIT in milestones:
            failure = control_files.read_failure(folder, attempt, rank) if SURVIVED_SIGNALS in milestones else None
            if failure and failure.kind == "told":
                control_files.withdraw_failure(folder, attempt, rank)
            self._restarter.finish()
            os._exit(0)
        facts = {"was_oom": self._liveness.ran_out_of_memory(), "is_restart": self._restarter.has_restarted}
        record_end(folder, attempt, rank, code, mpi_started=MPI_STARTED in milestones, **facts)
        if self._notes.step:
            write_last_step(folder, attempt, rank, self._notes.step)
        control_files.write_mark(folder, attempt, rank, "dead")
        if not self._got_stop_signal:
            self._wait_for_stacks_after_a_timeout()

    def _may_restart(self, code: int, milestones: bytes) -> bool:
        """Whether to stay for a restart. The supervisor decides if there is one, and can also launch the ranks anew."""
        folder, attempt, rank = self._folder, self._attempt, self._rank
        if self._got_stop_signal or folder.mark(attempt, rank, "finished").exists():
            return False
        has_started = MPI_STARTED in milestones or (self._restarter.has_restarted and code == -signal.SIGKILL)
        failure = control_files.read_failure(folder, attempt, rank)
        if failure and OUT_OF_MEMORY in failure.summary:  # Slurm would fail this step at its end, however it went on.
            return False
        return has_started and fault_kind(failure) is not None and self._restarter.is_possible

    def _restart(self) -> int | None:
        """Returns the new rank's process id, or None if this monitor must exit."""
        if not self._restarter.kill_rank(sparing=[self._signal_probe.pid] if self._signal_probe else []):
            return None
        self._tell_supervisor(RANK_ENDED + b"\n")

        def must_end() -> bool:
            return os.getppid() != self._launcher or not _STOP_SIGNALS.isdisjoint(signal.sigpending())

        if not (order := self._restarter.wait_for_order(self._attempt + 1, must_end)):
            return None
        self._attempt = order.attempt
        _write_to_log(self._folder, self._attempt, self._rank)
        self._read_milestones()
        self._liveness.clear()
        self._notes.clear()
        return self._restarter.start_rank(order)

    def _exit(self, code: int, milestones: bytes) -> NoReturn:
        """Once this process exits, the launcher kills every rank, and one of them may be saving."""
        folder, attempt = self._folder, self._attempt
        end = time.monotonic() + GRACE_SECONDS
        while self._got_stop_signal and MPI_STARTED in milestones and time.monotonic() < end:
            if control_files.all_ranks_ended(folder, attempt, self._launcher_env.size):
                break
            time.sleep(max(0.1, self._launcher_env.size / 200))
        # The rank's forked workers hold its connections open, so neither its peers nor mpiexec would see it gone.
        kill_descendants()
        if MPI_STARTED not in milestones and self._launcher_env.launcher == "mpiexec":
            os.kill(os.getpid(), signal.SIGKILL)  # After a plain exit, MPICH's mpiexec would leave the others waiting.
        os._exit(128 - code if code < 0 else code or 1)

    def _wait_for_stacks_after_a_timeout(self) -> None:
        """The ranks that caused the timeout live only until this process exits."""
        folder, attempt, size = self._folder, self._attempt, self._launcher_env.size
        own = control_files.read_failure(folder, attempt, self._rank)
        is_bystander = own is not None and own.kind == "disconnected"
        if not timed_out(control_files.Failures(folder, attempt).first if is_bystander else own):
            return
        if not self._liveness.has_current_stacks:  # The timeout was not foreseen.
            hang_records.remove_stacks(folder, attempt, self._rank)
            self._tell_supervisor(STACKS_DUE + b"\n")
        end = time.monotonic() + STACKS_SECONDS
        while time.monotonic() < end:
            time.sleep(max(1.0, size / 200))  # The supervisor first removes the earlier stacks.
            living = set(range(size)) - set(folder.marked_ranks(attempt, "dead"))
            if all(folder.stacks(attempt, rank).exists() for rank in living):
                return
