"""The supervisor's hold on the ranks: the srun or mpiexec that runs them, their signals, and their signs of life."""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import time

import msgspec
import psutil

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import TIME_LEFT
from ddpjobs.cluster.process_tree import kill_descendants, tend_orphans
from ddpjobs.launch.commands.mpiexec import launch_command
from ddpjobs.launch.commands.srun import step_name
from ddpjobs.launch.exit_reason import ATTEMPT_BEGINS
from ddpjobs.store.control_files import LongWork
from ddpjobs.store.manifest import Manifest
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import ALIVE, GRACE_SECONDS, SLURMS_SIGNALS, die_with_parent, sleep_unless_it_ends

_RANK = [sys.executable, "-u", "-P", "-m", "ddpjobs.rank"]


def say(line: str) -> None:
    """Writes in the launcher's log."""
    with suppress_and_log(OSError):  # A full disk must not keep the run from its end.
        os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))


class WorkerGroup:
    def __init__(self, folder: RunFolder, manifest: Manifest, seconds_left: float) -> None:
        self._manifest, attempt, now = manifest, len(manifest.attempts) - 1, time.time()
        launcher, env = launch_command(manifest, os.environ)
        command = [*launcher, *_RANK, str(attempt)]
        env |= {"DDPJOBS_DIR": str(folder.path), TIME_LEFT: f"{seconds_left} {now} {socket.gethostname()}"}
        env.setdefault("NCCL_SET_THREAD_NAME", "1")  # Its threads spin, and a monitor knows them by their names.
        # After SIGTERM, mpiexec would wait for ever for a rank that ignores it. srun kills its tasks.
        if_orphaned = signal.SIGKILL if manifest.uses_mpiexec else signal.SIGTERM
        self.launcher = os.path.basename(command[0])
        say(f"{ATTEMPT_BEGINS} {attempt}: {shlex.join(command)}")
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                preexec_fn=_shield_mpiexec if manifest.pack else lambda: die_with_parent(if_orphaned),
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}. Put it on the PATH, in setup.") from None
        self._output, self._unfinished = self._process.stdout, b""
        self._long_work: list[LongWork] = []

    @property
    def code(self) -> int | None:
        """The launcher's, once it has ended."""
        return self._process.poll()

    def listen(self, seconds: float) -> bool:
        """Waits so long, or until the launcher ends. Returns whether a monitor said that its rank is alive."""
        if self.code is None:
            sleep_unless_it_ends(self._process.pid, seconds)
            # A rank dies with its monitor. Its children hold mpiexec's pipes, and mpiexec would wait for them.
            tend_orphans(self._process.pid)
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
            if not alive:
                say(line.decode(errors="replace"))
            elif work:
                with suppress_and_log(msgspec.DecodeError, UnicodeDecodeError):
                    self._long_work.append(msgspec.json.decode(work, type=LongWork))
        return is_alive

    def take_long_work(self) -> LongWork | None:
        """The longest of which the monitors have told since the last call."""
        told, self._long_work = self._long_work, []
        return max(told, key=lambda work: (round(work.seconds), -work.rank), default=None)

    def signal(self, number: signal.Signals) -> bool:
        """False if there are none yet. It goes round the launcher, which would follow a SIGTERM with SIGKILL."""
        if not self._manifest.uses_mpiexec:
            return slurm.signal_step(self._manifest.job_id or "", step_name(self._manifest.id), number)
        monitors = _monitors_below(psutil.Process())
        for monitor in monitors:
            with suppress_and_log(psutil.Error):
                monitor.send_signal(number)
        return len(monitors) == self._manifest.ranks

    def terminate_launcher(self) -> None:
        if self._manifest.pack:
            self.kill()
        else:
            self._process.terminate()

    def kill(self) -> None:
        """Ends all that descends from this process."""
        if not self._manifest.uses_mpiexec:
            self._process.terminate()  # srun answers that by killing its tasks. Killed itself, it might leave them.
            with suppress_and_log(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        kill_descendants()
        self._process.wait()


def _shield_mpiexec() -> None:
    """In a pack, Slurm's signals reach mpiexec too, which would kill the ranks in the middle of their save."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SLURMS_SIGNALS)
    die_with_parent(signal.SIGKILL)


def _monitors_below(process: psutil.Process) -> list[psutil.Process]:
    """The first processes on each branch that run the ranks' command."""
    found = []
    with suppress_and_log(psutil.Error):
        for child in process.children():
            found += [child] if child.cmdline()[: len(_RANK)] == _RANK else _monitors_below(child)
    return found
