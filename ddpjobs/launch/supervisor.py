"""The one process that sees an attempt through. It starts the ranks, outlives them, and finalises the run.

Under `submit` it is the batch script's process, and under `run` a child of the command.
"""

import argparse
import importlib
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from ddpjobs.config.durations import format_duration
from ddpjobs.config.errors import UsageError
from ddpjobs.config.linux import GRACE_SECONDS, describe_exit, die_with_parent
from ddpjobs.config.states import State, Verdict
from ddpjobs.launch import slurm
from ddpjobs.launch.endings import ATTEMPT_BEGINS, PREEMPTED, REQUEUED, Evidence
from ddpjobs.launch.mpi import launch_command, step_name
from ddpjobs.store.attempts import CANCELLED, begin_attempt, end_attempt
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.holder import Heartbeat
from ddpjobs.store.notes import cancel_requested

POLL_SECONDS = 0.25
LONGEST_TICK_SECONDS = 2.0
"""A longer gap between two polls means that Slurm had suspended the job, which does not count against its limit."""
NOTICE_SECONDS = 2.0
"""Slurm signals a job's ranks first, and its batch script a moment later."""

_RANK = [sys.executable, "-u", "-P", "-m", "ddpjobs.rank"]


class Supervisor:
    def __init__(self, folder: RunFolder, parent: int | None, spent_seconds: float) -> None:
        self._folder, self._parent = folder, parent
        self._signal: signal.Signals | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        self._for_the_script: list[signal.Signals] = []
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # As from sbatch's --signal=B:USR1.
            signal.signal(number, lambda number, _: self._for_the_script.append(signal.Signals(number)))
        self._manifest = begin_attempt(folder)
        self._attempt = len(self._manifest.attempts) - 1
        self._spent, self._tick = spent_seconds, time.monotonic()
        self._heartbeat = Heartbeat(folder)

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signal = signal.Signals(number)

    def run(self) -> State:
        try:
            verdict = CANCELLED if cancel_requested(self._folder) else self._run_ranks()
        except UsageError as error:
            verdict = Verdict(State.FAILED, str(error))
        _say(f"ddpjobs: attempt {self._attempt} {verdict.state}" + (f": {verdict.reason}" if verdict.reason else ""))
        requeued = self._manifest.launcher == "sbatch" and verdict in (PREEMPTED, REQUEUED)
        end_attempt(self._folder, verdict, requeued=requeued)
        return verdict.state

    def _run_ranks(self) -> Verdict:
        launcher, env = launch_command(self._manifest, os.environ)
        command = [*launcher, *_RANK, str(self._attempt)]
        env["DDPJOBS_DIR"] = str(self._folder.path)
        _say(f"{ATTEMPT_BEGINS} {self._attempt}: {shlex.join(command)}")
        try:
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, preexec_fn=lambda: die_with_parent(signal.SIGTERM)
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}. Put it on the PATH, in setup.") from None
        importlib.import_module("ddpjobs.store.hdf5")  # Now, while the ranks start, and not after their end.

        stop = None
        while not self._has_ended(process) and not (stop := self._reason_to_stop()):
            pass
        if stop:
            self._stop(process)
        return self._judge(process.wait(), stop, os.path.basename(command[0]))

    def _has_ended(self, process: subprocess.Popen[bytes]) -> bool:
        self._heartbeat.beat()
        while self._for_the_script:
            self._signal_ranks(self._for_the_script.pop(0))
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
        return process.returncode is not None

    def _reason_to_stop(self) -> Verdict | None:
        if cancel_requested(self._folder):
            return CANCELLED
        if self._signal:
            return Verdict(State.CANCELLED, f"by {self._signal.name}")
        last, self._tick = self._tick, time.monotonic()
        self._spent += min(self._tick - last, LONGEST_TICK_SECONDS)
        if self._spent >= self._manifest.settings.limit_seconds:
            limit = format_duration(self._manifest.settings.limit_seconds)
            return Verdict(State.TIMEOUT, f"it reached its time limit of {limit}")
        return Verdict(State.FAILED, "the command that ran it was killed") if self._orphaned() else None

    def _orphaned(self) -> bool:
        return self._parent is not None and os.getppid() != self._parent

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        """Asks the ranks to end, and kills them when the grace is over or no one will wait for it."""
        family = psutil.Process().children(recursive=True)

        def hurried() -> bool:
            return cancel_requested(self._folder) == "now" or self._orphaned()

        by_slurm = self._signal and self._manifest.launcher == "sbatch"  # It is signalling the ranks itself.
        if not (hurried() or self._signal_ranks(signal.SIGTERM) or by_slurm):
            process.terminate()
        end = time.monotonic() + GRACE_SECONDS
        while not hurried() and time.monotonic() < end and not self._has_ended(process):
            pass
        if self._manifest.launcher != "mpiexec":
            process.terminate()  # srun answers that by killing its tasks. Killed itself, it might leave them.
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        for member in {*family, *psutil.Process().children(recursive=True)}:
            with suppress(psutil.Error):
                member.kill()

    def _signal_ranks(self, number: signal.Signals) -> bool:
        """False if there are none yet. It goes round the launcher, which would follow a SIGTERM with SIGKILL."""
        if self._manifest.launcher != "mpiexec":
            return slurm.signal_step(self._manifest.job_id or "", step_name(self._manifest), number)
        keepers = _keepers_below(psutil.Process())
        for keeper in keepers:
            with suppress(psutil.Error):
                keeper.send_signal(number)
        return len(keepers) == self._manifest.ranks

    def _judge(self, code: int, stop: Verdict | None, launcher: str) -> Verdict:
        evidence = Evidence.gather(self._folder, self._attempt)
        if code == 0 and not stop and not evidence.blame:
            return Verdict(State.COMPLETED)
        if launcher == "srun" and (self._signal or (not stop and evidence.ranks_were_told)):
            end = time.monotonic() + NOTICE_SECONDS
            while not evidence.from_outside() and time.monotonic() < end:
                time.sleep(0.05)
                evidence = Evidence.gather(self._folder, self._attempt)
        if verdict := evidence.from_outside() or stop:
            return verdict
        words = evidence.last_words()
        return Verdict(State.FAILED, evidence.blame or f"{launcher} {describe_exit(code)}{': ' * bool(words)}{words}")


def _keepers_below(process: psutil.Process) -> list[psutil.Process]:
    """The first processes on each branch that run the ranks' command."""
    found = []
    with suppress(psutil.Error):
        for child in process.children():
            found += [child] if child.cmdline()[: len(_RANK)] == _RANK else _keepers_below(child)
    return found


def _say(line: str) -> None:
    with suppress(OSError):  # A full disk must not keep the run from its end.
        os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=RunFolder.at)
    parser.add_argument("--parent", type=int, help="the process without which the run must not go on")
    parser.add_argument("--spent", type=float, default=0, help="the seconds that the set-up lines took")
    options = parser.parse_args()
    try:
        return Supervisor(options.folder, options.parent, options.spent).run().exit_code
    except UsageError as error:
        _say(f"ddpjobs: {error}")
        return State.FAILED.exit_code


if __name__ == "__main__":
    sys.exit(main())
