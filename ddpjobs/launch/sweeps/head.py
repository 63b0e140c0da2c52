"""The one process that sees a pack through. It has each node fill its slots, and then deals with what is left.

In a queued pack it is the batch script's process. It asks for the one requeue that all the runs share.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import BEGAN
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.commands.shell import python_module
from ddpjobs.launch.commands.srun import nodes_step, step_name
from ddpjobs.launch.exit_reason import PACK_BEGINS, SCANCEL, SLURMS_LIMIT, TAKEN_AWAY, Evidence, judge_unseen
from ddpjobs.launch.restart_policy import requeue
from ddpjobs.launch.supervisor.main import NOTICE_SECONDS
from ddpjobs.launch.supervisor.worker_group import say
from ddpjobs.launch.sweeps.node_scheduler import CANNOT_PACK, POLL_SECONDS, NodeScheduler, catch_signals, tell
from ddpjobs.store.attempts import finalise
from ddpjobs.store.manifest import Manifest, read_manifest
from ddpjobs.store.owner import Owner, OwnerHeartbeat
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import PackFolder
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import Stopwatch, die_with_parent, process_age, sleep_unless_it_ends


class PackSupervisor:
    def __init__(self, folder: PackFolder, parent: int | None) -> None:
        self._folder, self._parent, self._start = folder, parent, os.urandom(4).hex()
        self._signals: list[int] = []
        catch_signals(self._signals)
        os.environ[BEGAN] = str(time.time() - process_age())
        self._time, self._heartbeat = Stopwatch(), OwnerHeartbeat(folder)
        self._job_id, self._requeued = os.environ.get("SLURM_JOB_ID", ""), False
        with folder.editing() as self._pack:
            self._pack.holder = Owner.of(os.getpid())

    def run(self) -> int:
        say(PACK_BEGINS)
        failed = False
        try:
            if self._pack.launcher == "mpiexec":
                NodeScheduler(self._folder, self._start, self._time, self._signals).run(self._look)
            else:
                failed = self._run_on_each_node() != 0
        except UsageError as error:
            say(f"{CANNOT_PACK}{error}")
            failed = True
        if left := self._left():
            self._go_on_or_conclude(left, failed)
        return max((read_manifest(run).state.exit_code for run in self._folder.own_runs()), default=0)

    def _look(self) -> None:
        self._heartbeat.beat()
        if self._parent is not None and os.getppid() != self._parent:
            self._parent = None
            self._signals.append(signal.SIGTERM)

    def _run_on_each_node(self) -> int:
        step = step_name(self._pack.id)
        srun, env = nodes_step(self._pack.nodes, self._pack.id, os.environ)
        self._time.tick()
        try:
            process = subprocess.Popen(
                [
                    *srun,
                    *python_module("launch.sweeps.node_scheduler", self._folder.path, self._start, self._time.spent),
                ],
                env=env,
                stdin=subprocess.DEVNULL,
                preexec_fn=lambda: die_with_parent(signal.SIGTERM),
            )
        except OSError as error:
            raise UsageError(f"cannot start srun: {error.strerror}. Put it on the PATH, in setup.") from None
        signalled = None
        while process.poll() is None:
            sleep_unless_it_ends(process.pid, POLL_SECONDS)
            self._look()
            if self._signals:
                signalled = signalled or time.monotonic()
                if slurm.signal_step(self._job_id, step, self._signals[0]) or time.monotonic() - signalled > 10:
                    self._signals.pop(0)
                else:  # The step has yet to begin.
                    sleep_unless_it_ends(process.pid, NOTICE_SECONDS)
            if signalled and time.monotonic() - signalled > NOTICE_SECONDS and not self._requeued:
                self._requeue_before_the_kill()
        return process.returncode

    def _requeue_before_the_kill(self) -> None:
        """At its own limit, Slurm kills this process together with any run that is still saving."""
        if self._outside() == SLURMS_LIMIT and self._may_requeue():
            self._requeued = requeue(self._job_id, timed_out=True) is None

    def _outside(self) -> Outcome | None:
        return Evidence.of_pack(self._folder).from_outside()

    def _may_requeue(self) -> bool:
        return self._pack.launcher == "sbatch" and self._pack.settings.on_limit != "stop" and self._has_begun_any()

    def _has_begun_any(self) -> bool:
        return self._folder.claims(self._start).exists()

    def _left(self) -> dict[RunFolder, Manifest]:
        return {run: seen for run in self._folder.own_runs() if (seen := read_manifest(run)).state.active}

    def _go_on_or_conclude(self, left: dict[RunFolder, Manifest], failed: bool) -> None:
        end = time.monotonic() + NOTICE_SECONDS * (self._pack.launcher != "mpiexec")
        while not (outside := self._outside()) and time.monotonic() < end:
            time.sleep(0.05)
        if self._requeued or (outside in TAKEN_AWAY and self._pack.launcher == "sbatch"):
            return
        why_not = None
        if outside in (None, SLURMS_LIMIT) and self._may_requeue():
            tell(f"{len(left)} of its runs are left, so it goes back in the queue")
            if (why_not := requeue(self._job_id, timed_out=outside == SLURMS_LIMIT)) is None:
                return
        for run, seen in left.items():
            with suppress_and_log(OSError, UsageError):
                finalise(run, seen, self._verdict(run, seen, outside, why_not, failed))

    def _verdict(
        self, run: RunFolder, seen: Manifest, outside: Outcome | None, why_not: str | None, failed: bool
    ) -> Outcome:
        if seen.state is State.RUNNING:
            evidence = Evidence.gather(run, len(seen.attempts) - 1, self._folder)
            return judge_unseen(evidence, started=True, slurm_state=None)
        if outside == SCANCEL:
            return SCANCEL
        if failed and not (outside or self._has_begun_any()):
            evidence = Evidence.of_pack(self._folder)
            _, refused, after = (evidence.log or "").partition(CANNOT_PACK)
            said = after.partition("\n")[0] if refused else evidence.last_words()
            return Outcome(State.FAILED, f"its pack could not start: {said}")
        reason = seen.reason or "its pack ended before its turn came"
        return Outcome(State.PAUSED, reason.rstrip(".") + (f", and {why_not}" if why_not else ""))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: PackFolder(Path(text)))
    parser.add_argument("--parent", type=int, help="the process without which the pack must not go on")
    options = parser.parse_args()
    try:
        return PackSupervisor(options.folder, options.parent).run()
    except UsageError as error:
        say(f"ddpjobs: {error}")
        return State.FAILED.exit_code


if __name__ == "__main__":
    sys.exit(main())
