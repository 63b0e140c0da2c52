"""The one process that sees an attempt through. It starts the ranks, outlives them, finalises the run and requeues it.

Under `submit` it is the batch script's process, under `run` a child of the command, and in a pack of its node.
"""

import argparse
import importlib
import math
import os
import signal
import time

import msgspec

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import BEGAN
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.exit_reason import PREEMPTED, SLURMS_LIMIT, Evidence, announcement, judge
from ddpjobs.launch.restart_policy import AttemptEnd, RestartDecision, attempts_used_up, decide_restart, requeue
from ddpjobs.launch.snapshot.links import completed_snapshot
from ddpjobs.launch.supervisor.hang_report import Hang
from ddpjobs.launch.supervisor.worker_group import WorkerGroup, say
from ddpjobs.store import control_files
from ddpjobs.store.attempts import CANCELLED, begin_attempt, end_attempt, finalise
from ddpjobs.store.manifest import Slot, read_manifest
from ddpjobs.store.owner import OwnerHeartbeat
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import pack_of
from ddpjobs.util.durations import format_duration
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import cannot_write, is_disk_full
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.process import GRACE_SECONDS, STACKS_WANTED, Stopwatch, adopt_orphans, heartbeat_seconds, process_age

POLL_SECONDS = 0.25
NOTICE_SECONDS = 2.0
"""Slurm signals a job's ranks first, and its batch script a moment later."""
STACKS_SECONDS = 10.0
"""The time that the monitors have to answer."""


class SlotAssignment(msgspec.Struct, frozen=True, kw_only=True):
    """What a pack tells the supervisor of one of its runs."""

    slot: Slot
    spent: float
    """The seconds of `time` that are gone."""
    is_late: bool


class Supervisor:
    def __init__(self, folder: RunFolder, parent: int | None, turn: SlotAssignment | None = None) -> None:
        self._folder, self._parent, self._is_late = folder, parent, bool(turn and turn.is_late)
        self._signal: signal.Signals | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        self._for_the_script: list[signal.Signals] = []
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # As from sbatch's --signal=B:USR1.
            signal.signal(number, lambda number, _: self._for_the_script.append(signal.Signals(number)))
        self._time = Stopwatch(turn.spent if turn else 0.0)  # This process ran the set-up lines, as bash.
        self._manifest = begin_attempt(folder, slot=turn.slot if turn else None)
        self._pack = pack_of(folder, self._manifest)
        self._attempt = len(self._manifest.attempts) - 1
        self._silence: float | None = None
        """The seconds since a rank last showed progress. None until the monitors are heard at all."""
        self._next_note, self._has_noted_work = 0.0, False
        self._heartbeat = OwnerHeartbeat(folder)
        self._checkpoints_at_start, self._requeued = folder.list_checkpoints(), False

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signal = signal.Signals(number)

    def run(self) -> State:
        folder = self._folder
        try:
            ending = AttemptEnd(CANCELLED) if control_files.cancel_requested(folder) else self._run_in_snapshot()
        except UsageError as error:
            ending = AttemptEnd(Outcome(State.FAILED, str(error)))
        verdict, how = self._decision(ending)
        control_files.release_reserved_space(folder)
        say(announcement(self._attempt, verdict))
        end_attempt(folder, verdict, requeued=self._requeued or how is not None)
        if how == "by us" and not (self._requeued or self._pack):  # A pack requeues all its runs at once.
            if control_files.cancel_requested(folder):
                verdict = CANCELLED
            elif why_not := requeue(self._manifest.job_id or "", timed_out=self._timed_out()):
                verdict = Outcome(verdict.state, f"{verdict.reason.rstrip('.')}, and {why_not}")
            else:
                return State.PAUSED
            finalise(folder, read_manifest(folder), verdict)
        return verdict.state

    def _decision(self, ending: AttemptEnd) -> RestartDecision:
        newest = self._folder.list_checkpoints()[-1:]
        advanced = bool(newest) and newest[0] not in self._checkpoints_at_start
        halt = control_files.read_halt(self._folder, self._attempt)
        stopped_for_it = ending.verdict.state is State.STOPPED and halt is not None and halt.cause == "limit"
        cut_short = self._is_late and (ending.interruption == "limit" or stopped_for_it)
        return decide_restart(
            ending, self._manifest, has_checkpoint=bool(newest), advanced=advanced, cut_short=cut_short
        )

    def _evidence(self) -> Evidence:
        return Evidence.gather(self._folder, self._attempt, self._pack)

    def _timed_out(self) -> bool:
        return self._evidence().from_outside() == SLURMS_LIMIT

    def _requeue_before_the_kill(self) -> None:
        """At its own limit, Slurm kills this process together with any ranks that are still at work."""
        if not self._pack and self._timed_out() and self._decision(AttemptEnd(SLURMS_LIMIT, "limit")).requeue:
            self._requeued = requeue(self._manifest.job_id or "", timed_out=True) is None

    def _run_in_snapshot(self) -> AttemptEnd:
        """A change in the source tree is the job's own from its set-up lines on, or if it has waited for another."""
        began = float(os.environ.get(BEGAN) or time.time() - process_age())
        since = 0.0 if self._manifest.settings.dependency else began
        os.environ[BEGAN] = str(since)
        with completed_snapshot(self._folder, self._manifest, since=since):
            return self._run_ranks()

    def _run_ranks(self) -> AttemptEnd:
        self._count_time()
        adopt_orphans()  # Those of a launcher or a monitor that is killed, so that they can be ended.
        ranks = WorkerGroup(self._folder, self._manifest, self._seconds_left())
        importlib.import_module("ddpjobs.store.hdf5.write")  # Now, while the ranks start, and not after their end.

        stop = None
        while self._goes_on(ranks) and not (stop := self._reason_to_stop()):
            if self._hangs():
                return self._end_hang(ranks)
        if stop:
            self._stop(ranks)
        elif ranks.code:
            ranks.kill()
        evidence = self._evidence()
        signalled = self._signal or (not stop and evidence.ranks_were_signalled)
        if self._manifest.launcher != "mpiexec" and signalled:
            end = time.monotonic() + NOTICE_SECONDS
            while not evidence.from_outside() and time.monotonic() < end:
                time.sleep(0.05)
                evidence = self._evidence()
        ending = judge(evidence, ranks=self._manifest.ranks, launcher=ranks.launcher, code=ranks.code or 0, stop=stop)
        return self._if_preempted(ending) if signalled and not evidence.from_outside() else ending

    def _if_preempted(self, ending: AttemptEnd) -> AttemptEnd:
        """GraceTime begins with a SIGTERM and no notice. Before 24.05, Slurm does not requeue a job that ends in it."""
        state, queued = ending.verdict.state, self._manifest.launcher == "sbatch"
        if state is State.COMPLETED or not (queued and slurm.is_preempted(os.environ["SLURM_JOB_ID"])):
            return ending
        return AttemptEnd(Outcome(state, PREEMPTED.reason) if state is State.PAUSED else PREEMPTED, "signal")

    def _goes_on(self, ranks: WorkerGroup) -> bool:
        self._heartbeat.beat()
        while self._for_the_script:
            ranks.signal(self._for_the_script.pop(0))
        alive = ranks.listen(min(POLL_SECONDS, max(self._seconds_left(), 0.05)))
        self._count_time()
        if alive:
            self._silence = 0.0
        self._note_long_work(ranks)
        return ranks.code is None

    def _note_long_work(self, ranks: WorkerGroup) -> None:
        """For `status`. Each monitor speaks at least once between two notes."""
        if time.monotonic() >= self._next_note:
            self._next_note = time.monotonic() + 2 * heartbeat_seconds(self._manifest.settings.hang_seconds)
            work = ranks.take_long_work()
            if work or self._has_noted_work:
                control_files.write_long_work(self._folder, self._attempt, work)
            self._has_noted_work = work is not None

    def _count_time(self) -> None:
        seconds = self._time.tick()
        if self._silence is not None:
            self._silence += seconds

    def _hangs(self) -> bool:
        timeout = self._manifest.settings.hang_seconds
        return self._silence is not None and self._silence >= timeout + heartbeat_seconds(timeout)

    def _seconds_left(self) -> float:
        return self._manifest.settings.limit_seconds - self._time.spent

    def _is_overdue(self) -> bool:
        return self._seconds_left() <= 0

    def _reason_to_stop(self) -> Outcome | None:
        if control_files.cancel_requested(self._folder):
            return CANCELLED
        if self._signal:
            return Outcome(State.CANCELLED, f"by {self._signal.name}")
        if self._is_overdue():
            limit = format_duration(self._manifest.settings.limit_seconds)
            return Outcome(State.TIMEOUT, f"it reached its time limit of {limit}")
        return Outcome(State.FAILED, "the command that ran it was killed") if self._orphaned() else None

    def _orphaned(self) -> bool:
        return self._parent is not None and os.getppid() != self._parent

    def _stop(self, ranks: WorkerGroup) -> None:
        """Asks the ranks to end, and kills them when the grace is over."""

        def hurried() -> bool:
            return control_files.cancel_requested(self._folder) == "now" or self._hangs()

        by_slurm = self._signal and self._manifest.launcher == "sbatch" and not self._pack  # It tells the ranks itself.
        if not (hurried() or ranks.signal(signal.SIGTERM) or by_slurm):
            ranks.terminate_launcher()
        end, signalled = time.monotonic() + GRACE_SECONDS, None
        while not hurried() and time.monotonic() < end and self._goes_on(ranks):
            if self._signal and signalled is None:
                signalled = time.monotonic()
            if signalled and time.monotonic() - signalled > NOTICE_SECONDS:
                signalled = math.inf
                self._requeue_before_the_kill()
            progress = control_files.read_progress(self._folder, self._attempt)
            if progress and progress.will_save and not self._is_overdue():  # A step, an epoch or a save may be long.
                end = time.monotonic() + GRACE_SECONDS
        ranks.kill()

    def _end_hang(self, ranks: WorkerGroup) -> AttemptEnd:
        folder, attempt = self._folder, self._attempt
        ranks.signal(STACKS_WANTED)
        answers: dict[int, control_files.Stacks | None] = dict.fromkeys(range(self._manifest.ranks))
        end = time.monotonic() + STACKS_SECONDS
        while None in answers.values() and time.monotonic() < end and self._goes_on(ranks):
            answers = {
                rank: answer or control_files.read_stacks(folder, attempt, rank) for rank, answer in answers.items()
            }
        hang = Hang(answers, folder.code, self._manifest.settings.hang_seconds)
        with suppress_and_log(OSError):
            folder.hang_report(attempt).write_text(hang.report() + "\n", errors="replace")
        say(hang.report())
        ranks.kill()
        return AttemptEnd(Outcome(State.FAILED, hang.reason()), "lost" if hang.node_is_lost else None)


def _declined(folder: RunFolder) -> State | None:
    """The state of a run that Slurm has started again, though it is over or has had all its attempts."""
    manifest = read_manifest(folder)
    if manifest.launcher != "sbatch" or not manifest.attempts:
        return None
    if manifest.state in (State.COMPLETED, State.STOPPED):
        return manifest.state
    if used_up := attempts_used_up(manifest):
        return finalise(
            folder, manifest, Outcome(State.PAUSED if folder.list_checkpoints() else State.FAILED, used_up)
        ).state
    return None


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=RunFolder.at)
    parser.add_argument("--parent", type=int, help="the process without which the run must not go on")
    parser.add_argument("--turn", type=lambda text: msgspec.json.decode(text, type=SlotAssignment))
    options = parser.parse_args()
    try:
        return (_declined(options.folder) or Supervisor(options.folder, options.parent, options.turn).run()).exit_code
    except UsageError as error:
        say(f"ddpjobs: {error}")
    except OSError as error:
        if not is_disk_full(error):
            raise
        say(f"ddpjobs: {cannot_write(options.folder.path, error)}")
    return State.FAILED.exit_code
