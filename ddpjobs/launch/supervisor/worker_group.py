"""The ranks as the supervisor sees them: the srun or mpiexec that runs them, their signals and their heartbeats."""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import msgspec
import psutil

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import MEETING, MPI_OPTIONAL, NO_MPI, TIME_LEFT
from ddpjobs.cluster.job_end import relay_job_end
from ddpjobs.cluster.process_tree import kill_descendants, modules_below, reap_orphans
from ddpjobs.launch.commands.command import RANK
from ddpjobs.launch.commands.launcher import ranks_command
from ddpjobs.launch.commands.srun import step_name
from ddpjobs.launch.exit_reason import ATTEMPT_BEGINS, log_marked
from ddpjobs.store.control_files import LongWork
from ddpjobs.store.hang_records import STACKS_DUE
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.restarts import RANK_ENDED, RestartOrder, write_order
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import (
    ALIVE,
    CONNECTED,
    GRACE_SECONDS,
    SLURMS_SIGNALS,
    WAKE_UP,
    die_with_parent,
    sleep_unless_it_ends,
)

END_RANKS_SECONDS = 15.0
"""How long the monitors have to kill their ranks for a restart. After that, the ranks are launched anew."""


class WorkerGroup:
    def __init__(self, folder: RunFolder, manifest: Manifest, seconds_left: float, no_mpi: str | None = None) -> None:
        """`no_mpi` is why an earlier launch of this attempt could not start MPI."""
        self._folder, self._manifest, self.no_mpi = folder, manifest, no_mpi
        attempt = len(manifest.attempts) - 1
        env, logs = os.environ | ({NO_MPI: no_mpi} if no_mpi else {}), folder.attempt_logs(attempt)
        if manifest.settings.has_own_python:
            env |= relay_job_end(logs, just_asked=manifest.pack is not None)
        command = ranks_command(manifest, env, logs, RANK, attempt)
        command.env.update({"DDPJOBS_DIR": str(folder.path), TIME_LEFT: _time_left(seconds_left)})
        command.env[MEETING] = str(folder.meeting(attempt))
        self.may_do_without_mpi = MPI_OPTIONAL in command.env and not manifest.attempts[-1].is_restart
        """Until the ranks have connected."""
        self.has_connected = False
        self.waiting_monitors = 0
        """Those whose rank has ended, and that could start another."""
        command.env.setdefault("NCCL_SET_THREAD_NAME", "1")  # NCCL's threads spin, and a monitor knows them by name.
        # After SIGTERM, mpiexec would wait for ever for a rank that ignores it. srun kills its tasks.
        if_orphaned = signal.SIGKILL if manifest.uses_mpiexec else signal.SIGTERM
        before_exec = _shield_mpiexec if manifest.pack else lambda: die_with_parent(if_orphaned)
        self.launcher = "the launcher" if command.argv[0] == sys.executable else os.path.basename(command.argv[0])
        log_marked(f"{ATTEMPT_BEGINS} {attempt}: {manifest.secrets.in_text(shlex.join(command.argv))}")
        self.was_killed = False
        self._from_setup = [child.pid for child in psutil.Process().children()]
        self._process = command.start(manifest.secrets, before_exec, stdout=subprocess.PIPE)
        self._output = self._process.stdout
        self._unfinished = b""
        self._long_work: list[LongWork] = []
        self._are_stacks_due = False
        self._monitors: list[psutil.Process] = []

    @property
    def code(self) -> int | None:
        """The launcher's exit code, once it has ended."""
        return self._process.poll()

    def listen(self, seconds: float) -> bool:
        """Waits `seconds`, or until the launcher or a rank ends. Returns whether a monitor reported a live rank."""
        end, waiting = time.monotonic() + seconds, self.waiting_monitors
        is_alive = self._read_output()
        while self.code is None and self.waiting_monitors == waiting and (left := end - time.monotonic()) > 0:
            sleep_unless_it_ends(self._process.pid, left, *([self._output.fileno()] if self._output else []))
            is_alive |= self._read_output()
        if self.code is None:
            # A rank dies with its monitor. Its children hold mpiexec's pipes, and mpiexec would wait for them.
            reap_orphans(self._process.pid)
        return self._read_output() or is_alive

    def _read_output(self) -> bool:
        while self._output and select.select([self._output], [], [], 0)[0]:
            if chunk := os.read(self._output.fileno(), 1 << 16):
                self._unfinished += chunk
            else:
                self._output = None
        *lines, self._unfinished = self._unfinished.split(b"\n")
        is_alive = False
        for line in lines:
            _, alive, work = line.partition(ALIVE)
            is_alive |= bool(alive)
            if STACKS_DUE in line:
                self._are_stacks_due = True
            elif CONNECTED in line:
                self.may_do_without_mpi, self.has_connected = False, True
            elif RANK_ENDED in line:
                self.waiting_monitors += 1
            elif not alive:
                with suppress_and_log(OSError):  # The launcher's own output. A full disk must not stop the supervisor.
                    os.write(sys.stderr.fileno(), line + b"\n")
            elif work:
                with suppress_and_log(msgspec.DecodeError, UnicodeDecodeError):
                    self._long_work.append(msgspec.json.decode(work, type=LongWork))
        return is_alive

    def take_stacks_due(self) -> bool:
        """Whether a monitor has asked for all ranks' stacks since the last call."""
        are_due, self._are_stacks_due = self._are_stacks_due, False
        return are_due

    def take_long_work(self) -> LongWork | None:
        """The longest work without a step that the monitors have reported since the last call."""
        reported, self._long_work = self._long_work, []
        return max(reported, key=lambda work: (round(work.seconds), -work.rank), default=None)

    def signal(self, number: signal.Signals) -> bool:
        """False if the ranks have not started. It bypasses the launcher, which would follow SIGTERM with SIGKILL."""
        if not self._manifest.uses_mpiexec:
            return slurm.signal_step(self._manifest.job_id or "", step_name(self._manifest.id), number)
        for monitor in (monitors := self._find_monitors()):
            with suppress_and_log(psutil.Error):
                monitor.send_signal(number)
        return len(monitors) == self._manifest.ranks

    def _find_monitors(self) -> list[psutil.Process]:
        """The search reads every process of the machine several times, so later restarts reuse its result."""
        if sum(map(_is_alive, self._monitors)) != self._manifest.ranks:
            self._monitors = modules_below(psutil.Process(), f"ddpjobs.{RANK}")
        return self._monitors

    @property
    def can_restart(self) -> bool:
        return self.code is None and self.waiting_monitors >= self._manifest.ranks

    def end_ranks(self, on_wait: Callable[[], object]) -> None:
        """After one rank's fault, has the monitors kill the others and stay. Where that fails, it kills everything."""
        end = time.monotonic() + END_RANKS_SECONDS
        if self.can_restart or (self.code is None and self.signal(WAKE_UP)):
            while self.code is None and not self.can_restart and time.monotonic() < end:
                self.listen(0.25)
                on_wait()
        if not self.can_restart:
            self.kill()

    def restart(self, attempt: int, seconds_left: float) -> None:
        self.waiting_monitors, self.has_connected = 0, False
        log_marked(f"{ATTEMPT_BEGINS} {attempt}: under the same {self.launcher.removeprefix('the ')}")
        write_order(self._folder, RestartOrder(attempt=attempt, time_left=_time_left(seconds_left)))

    def terminate_launcher(self) -> None:
        if self._manifest.pack:
            self.kill()
        else:
            self._process.terminate()

    def kill(self) -> None:
        """Spares what the setup lines have started, such as a server that restarted ranks still need."""
        self.was_killed = True
        if not self._manifest.uses_mpiexec:
            self._process.terminate()  # srun answers that by killing its tasks. Killed itself, it might leave them.
            with suppress_and_log(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        kill_descendants(sparing=self._from_setup)
        self._process.wait()


def _is_alive(process: psutil.Process) -> bool:
    with suppress_and_log(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _time_left(seconds: float) -> str:
    return f"{seconds} {time.time()} {socket.gethostname()}"


def _shield_mpiexec() -> None:
    """In a pack, Slurm's signals reach mpiexec too, which would kill the ranks in the middle of their save."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SLURMS_SIGNALS)
    die_with_parent(signal.SIGKILL)
