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
from ddpjobs.config.linux import describe_exit, die_with_parent
from ddpjobs.config.states import State, Verdict
from ddpjobs.launch import slurm
from ddpjobs.launch.endings import ATTEMPT_BEGINS, PREEMPTED, REQUEUED, Evidence
from ddpjobs.launch.mpi import launch_command, step_name
from ddpjobs.store.attempts import CANCELLED, begin_attempt, end_attempt
from ddpjobs.store.folder import RunFolder
from ddpjobs.store.holder import Heartbeat
from ddpjobs.store.notes import cancel_requested

POLL_SECONDS = 0.25
GRACE_SECONDS = 30.0
"""From SIGTERM to SIGKILL, for a script that saves in a handler of its own. It is Slurm's default too."""
NOTICE_SECONDS = 2.0
"""Slurm signals a job's ranks first, and its batch script a moment later."""


class Supervisor:
    def __init__(self, folder: RunFolder, parent: int | None) -> None:
        self._folder, self._parent = folder, parent
        self._signal: signal.Signals | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # Meant for the script, by sbatch's --signal.
            signal.signal(number, lambda *_: None)
        self._manifest = begin_attempt(folder)
        self._attempt = len(self._manifest.attempts) - 1
        self._deadline = time.monotonic() + self._manifest.settings.limit_seconds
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
        command = [*launcher, sys.executable, "-u", "-P", "-m", "ddpjobs.rank", str(self._attempt)]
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
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
        return process.returncode is not None

    def _reason_to_stop(self) -> Verdict | None:
        if cancel_requested(self._folder):
            return CANCELLED
        if self._signal:
            return Verdict(State.CANCELLED, f"by {self._signal.name}")
        if time.monotonic() >= self._deadline:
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

        if not hurried():
            self._terminate_ranks(process)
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

    def _terminate_ranks(self, process: subprocess.Popen[bytes]) -> None:
        """mpiexec passes SIGTERM on. srun would make it a SIGKILL, so Slurm sends it, unless it is doing so already."""
        if self._manifest.launcher != "mpiexec":
            sent = slurm.terminate_step(self._manifest.job_id or "", step_name(self._manifest))
            if sent or self._signal:
                return
        process.terminate()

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


def _say(line: str) -> None:
    with suppress(OSError):  # A full disk must not keep the run from its end.
        os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=RunFolder.at)
    parser.add_argument("--parent", type=int, help="the process without which the run must not go on")
    options = parser.parse_args()
    try:
        return Supervisor(options.folder, options.parent).run().exit_code
    except UsageError as error:
        _say(f"ddpjobs: {error}")
        return State.FAILED.exit_code


if __name__ == "__main__":
    sys.exit(main())
