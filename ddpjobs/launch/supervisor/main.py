"""The supervisor of a run in one allocation. It starts and restarts the ranks, records the outcome and requeues.

Under `submit` it is the batch script's process. Its parent is the command under `run`, and the node's scheduler in a
pack.
"""

import importlib
import os
import signal
import time

import msgspec

from ddpjobs.cluster import slurm
from ddpjobs.cluster.env import BEGAN
from ddpjobs.cluster.process_tree import kill_descendants
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.exit_reason import PREEMPTED, SLURM_TIME_LIMIT, Evidence, judge, judge_unseen, log_outcome
from ddpjobs.launch.restart_policy import (
    AttemptEnd,
    RestartFacts,
    decide_restart,
    not_requeued,
    out_of_attempts,
    with_note,
)
from ddpjobs.launch.snapshot.links import completed_snapshot
from ddpjobs.launch.supervisor.hang_inquiry import HangInquiry
from ddpjobs.launch.supervisor.job_control import USER_SIGNALS, JobControl, argument_parser, exit_code_of
from ddpjobs.launch.supervisor.mpi_failure import forget_launch, mpi_failure
from ddpjobs.launch.supervisor.requeue import is_superseded
from ddpjobs.launch.supervisor.restarts import Restarts, find_fault
from ddpjobs.launch.supervisor.worker_group import WorkerGroup
from ddpjobs.store import control_files
from ddpjobs.store.attempts import CANCELLED, begin_attempt, end_attempt, finalise, restart_attempt
from ddpjobs.store.checkpoints import latest_checkpoint, list_checkpoints
from ddpjobs.store.manifest import Fault, Manifest, Slot, read_manifest
from ddpjobs.store.own_checkpoints.script_resume import ScriptResume
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import pack_of
from ddpjobs.util.durations import format_duration
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import cannot_write, is_disk_full
from ddpjobs.util.log import log, suppress_and_log
from ddpjobs.util.process import GRACE_SECONDS, adopt_orphans, heartbeat_seconds, process_age

POLL_SECONDS = 0.25


class SlotAssignment(msgspec.Struct, frozen=True, kw_only=True):
    """What a pack tells the supervisor of one of its runs."""

    slot: Slot
    spent: float
    """The seconds of `time` that the pack has used."""
    is_late: bool


class Supervisor:
    def __init__(self, folder: RunFolder, parent: int | None, assignment: SlotAssignment | None = None) -> None:
        self._folder = folder
        self._is_late = bool(assignment and assignment.is_late)
        self._control = JobControl(
            folder, lambda: self._evidence().from_outside(), parent=parent, spent=assignment.spent if assignment else 0
        )
        self._begin(begin_attempt(folder, slot=assignment.slot if assignment else None, judge_last=self._judge_last))
        self._pack = pack_of(folder, self._manifest)
        self._restarts = Restarts(folder, self._manifest)
        self._checkpoints_at_start = list_checkpoints(folder)

    def _judge_last(self, manifest: Manifest) -> Outcome:
        """The outcome of an attempt whose supervisor Slurm killed before it requeued the job."""
        evidence = Evidence.gather(self._folder, len(manifest.attempts) - 1, pack_of(self._folder, manifest))
        return judge_unseen(evidence, started=True, slurm_state=None)

    def _begin(self, manifest: Manifest) -> None:
        self._manifest, self._attempt = manifest, len(manifest.attempts) - 1
        self._fault: Fault | None = None
        self._silence: float | None = None
        """The seconds since a rank last showed progress. None until the first monitor reports."""
        self._next_work_report = 0.0
        self._inquiry = HangInquiry(self._folder, self._attempt, manifest)

    def run(self) -> State:
        folder = self._folder
        try:
            end = AttemptEnd(CANCELLED) if control_files.cancel_requested(folder) else self._run_in_snapshot()
        except UsageError as error:
            end = AttemptEnd(Outcome(State.FAILED, str(error)))
        action, outcome, by_slurm = decide_restart(end, self._facts(end))
        control_files.release_reserved_space(folder)
        log_outcome(self._attempt, outcome)
        end_attempt(folder, outcome, requeued=self._control.requeued or action == "requeue", fault=self._fault)
        if end.interruption == "slurm" and action != "requeue":
            self._withdraw_from_queue()
        if action != "requeue" or self._pack:  # A pack requeues all its runs.
            return outcome.state
        if not (why_not := self._control.requeue_if_slurm_will_not() if by_slurm else self._control.requeue()):
            return outcome.state if by_slurm else State.PAUSED
        outcome = CANCELLED if control_files.cancel_requested(folder) else not_requeued(outcome, why_not)
        finalise(folder, read_manifest(folder), outcome)
        return outcome.state

    def _withdraw_from_queue(self) -> None:
        """Slurm has requeued a job that must not start again. If it starts all the same, it ends at once."""
        if self._manifest.launcher == "sbatch" and not self._pack and (job_id := slurm.batch_job_id()):
            with suppress_and_log(slurm.SlurmError):
                slurm.cancel_job(job_id)

    def _facts(self, end: AttemptEnd) -> RestartFacts:
        manifest, first = self._manifest, self._restarts.first_attempt
        newest = latest_checkpoint(self._folder)
        own = ScriptResume(self._folder, manifest)
        stop = control_files.read_stop(self._folder, self._attempt)
        stopped_at_limit = end.outcome.state is State.STOPPED and stop is not None and stop.cause == "limit"
        has_saved = any(map(own.history.has_saved_in, range(first, self._attempt + 1)))
        return RestartFacts(
            queued=manifest.launcher == "sbatch",
            on_limit=manifest.settings.on_limit,
            has_checkpoint=newest is not None or (manifest.settings.resumes_script and own.saved is not None),
            advanced=newest not in self._checkpoints_at_start if newest else has_saved,
            failed_before=first > 0 and manifest.attempts[first - 1].state is State.FAILED,
            out_of_attempts=out_of_attempts(manifest),
            cut_short=self._is_late and (end.interruption == "limit" or stopped_at_limit),
            has_resume_args=bool(manifest.settings.resume_args),
            refusal=own.refusal(),
            after_fault=self._restarts.facts(manifest, self._fault, own) if self._fault else None,
        )

    def _evidence(self) -> Evidence:
        return Evidence.gather(self._folder, self._attempt, self._pack)

    def _requeues_at_limit(self) -> bool:
        end = AttemptEnd(SLURM_TIME_LIMIT, "limit")
        return not self._pack and decide_restart(end, self._facts(end)).action == "requeue"

    def _run_in_snapshot(self) -> AttemptEnd:
        """The job sees the code that was written since its setup lines began, or by a job that it depends on."""
        began = float(os.environ.get(BEGAN) or time.time() - process_age())
        since = 0.0 if self._manifest.settings.dependency else began
        os.environ[BEGAN] = str(since)
        with completed_snapshot(self._folder, self._manifest, since=since):
            return self._run_attempts()

    def _run_attempts(self) -> AttemptEnd:
        adopt_orphans()  # Those of a killed launcher or monitor, so that they can be ended.
        self._launch(None)
        importlib.import_module("ddpjobs.store.hdf5.write")  # While the ranks start, and not after they end.
        end = self._watch()
        try:
            while self._fault and self._restart(end):
                end = self._watch()
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._fault = None
            end = AttemptEnd(with_note(end.outcome, f"The restart failed: {cannot_write(self._folder.path, error)}"))
        if self._ranks.code is None:
            self._ranks.kill()
        if self._ranks.was_killed:
            kill_descendants()
        return end

    def _launch(self, no_mpi: str | None) -> None:
        self._control.tick()
        self._ranks = WorkerGroup(self._folder, self._manifest, self._seconds_left(), no_mpi)

    def _restart(self, end: AttemptEnd) -> bool:
        """Returns whether the policy allows it. The monitors start the new ranks if they are still there."""
        facts = self._facts(end)
        if not facts.after_fault or decide_restart(end, facts).action != "restart":
            return False
        self._restarts.count(facts.after_fault)
        log_outcome(self._attempt, end.outcome)
        self._control.tick()
        self._begin(restart_attempt(self._folder, end.outcome, facts.after_fault.fault, self._seconds_left()))
        if self._ranks.can_restart:
            self._ranks.restart(self._attempt, self._seconds_left())
        else:
            self._ranks.kill()
            self._launch(self._ranks.no_mpi)
        return True

    def _watch(self) -> AttemptEnd:
        """Returns when the attempt's ranks have ended, and notes the fault that has ended them, if any."""
        ranks, stop = self._ranks, None
        while self._poll(ranks) and not (stop := self._reason_to_stop()):
            if self._hangs():
                return self._note_fault(self._end_hang(ranks), hung=True)
        if stop:
            self._stop(ranks)
        elif ranks.waiting_monitors:
            ranks.end_ranks(self._control.tick)
        elif ranks.code:
            ranks.kill()
            if why := self._mpi_failure(ranks):
                forget_launch(self._folder, self._attempt, self._manifest.ranks)
                self._launch(why)
                return self._watch()
        signalled = self._control.stop_signal or (not stop and self._evidence().ranks_were_signalled)
        if self._manifest.launcher != "mpiexec" and signalled:
            self._control.wait_for_notice()
        evidence = self._evidence()
        code = 1 if ranks.code is None else ranks.code
        end = judge(evidence, ranks=self._manifest.ranks, launcher=ranks.launcher, code=code, stop=stop)
        end = self._inquiry.blame_for_timeout(end)
        if signalled and not evidence.from_outside():
            end = self._if_preempted(end)
        return end if stop or self._control.stop_signal else self._note_fault(end, hung=False)

    def _note_fault(self, end: AttemptEnd, *, hung: bool) -> AttemptEnd:
        has_failed = end.outcome.state is State.FAILED and end.interruption in (None, "lost")
        evidence = self._evidence()
        if has_failed and not (evidence.from_outside() or evidence.step_was_cancelled):
            facts = {"has_connected": self._ranks.has_connected, "lost_monitor": bool(evidence.killed_monitor)}
            self._fault = find_fault(self._folder, self._manifest, hung=hung, **facts)
        return end

    def _mpi_failure(self, ranks: WorkerGroup) -> str | None:
        """Why MPI did not start, if the ranks should now be started without it."""
        ranks.listen(0)
        if not ranks.may_do_without_mpi or self._reason_to_stop():
            return None
        return mpi_failure(self._folder, self._attempt, self._manifest.ranks, self._evidence())

    def _if_preempted(self, end: AttemptEnd) -> AttemptEnd:
        """GraceTime begins with a SIGTERM and no notice. Before 24.05, Slurm does not requeue a job that ends in it."""
        state = end.outcome.state
        queued = self._manifest.launcher == "sbatch"
        if state is State.COMPLETED or not (queued and slurm.is_preempted(os.environ["SLURM_JOB_ID"])):
            return end
        return AttemptEnd(Outcome(state, PREEMPTED.reason) if state is State.PAUSED else PREEMPTED, "signal")

    def _poll(self, ranks: WorkerGroup) -> bool:
        """Waits a moment, and returns whether the ranks are still running."""
        while self._control.signals:
            if (number := self._control.signals.popleft()) in USER_SIGNALS:
                ranks.signal(number)
        alive = ranks.listen(min(POLL_SECONDS, max(self._seconds_left(), 0.05)))
        seconds = self._control.tick()
        if alive:
            self._silence = 0.0
        elif self._silence is not None:
            self._silence += seconds
        self._report_long_work(ranks)
        self._inquiry.ask_if_due(ranks)
        return ranks.code is None and not ranks.waiting_monitors

    def _report_long_work(self, ranks: WorkerGroup) -> None:
        """For `status`. Each monitor is heard at least once between two reports."""
        if time.monotonic() >= self._next_work_report:
            self._next_work_report = time.monotonic() + 2 * heartbeat_seconds(self._manifest.settings.hang_seconds)
            control_files.write_long_work(self._folder, self._attempt, ranks.take_long_work())

    def _hangs(self) -> bool:
        timeout = self._manifest.settings.hang_seconds
        return self._silence is not None and self._silence >= timeout + heartbeat_seconds(timeout)

    def _seconds_left(self) -> float:
        return self._manifest.settings.limit_seconds - self._control.time.spent

    def _reason_to_stop(self) -> Outcome | None:
        if control_files.cancel_requested(self._folder):
            return CANCELLED
        if self._control.stop_signal:
            return Outcome(State.CANCELLED, f"by {self._control.stop_signal.name}")
        if self._seconds_left() <= 0:
            limit = format_duration(self._manifest.settings.limit_seconds)
            return Outcome(State.TIMEOUT, f"the run reached its time limit of {limit}")
        if self._control.orphaned:
            return Outcome(State.FAILED, "the process that started the run was killed")
        return None

    def _stop(self, ranks: WorkerGroup) -> None:
        """Asks the ranks to end, and kills them after the grace period."""

        def must_kill() -> bool:
            return control_files.cancel_requested(self._folder) == "now" or self._hangs()

        slurm_signals_ranks = self._control.stop_signal and self._manifest.launcher == "sbatch" and not self._pack
        if not (must_kill() or ranks.signal(signal.SIGTERM) or slurm_signals_ranks):
            ranks.terminate_launcher()
        end = time.monotonic() + GRACE_SECONDS
        while not must_kill() and time.monotonic() < end and self._poll(ranks):
            self._control.requeue_before_kill(self._requeues_at_limit)
            progress = control_files.read_progress(self._folder, self._attempt)
            if progress and progress.will_save and self._seconds_left() > 0:  # A step or a save may be long.
                end = time.monotonic() + GRACE_SECONDS
        ranks.kill()

    def _end_hang(self, ranks: WorkerGroup) -> AttemptEnd:
        evidence, size = self._evidence(), self._manifest.ranks
        has_paused = evidence.finished_ranks and evidence.stop_record and evidence.stop_record.paused
        if evidence.finished_ranks < size and not has_paused:
            return self._inquiry.end_hang(ranks, lambda: self._poll(ranks))
        ended = "the job has paused" if has_paused else "every rank finished its script"
        log.warning(f"{ended}, but some ranks did not exit, so they are killed. The job has not failed.")
        ranks.kill()
        return judge(evidence, ranks=size, launcher=ranks.launcher, code=0, stop=None)


def _state_if_over(folder: RunFolder) -> State | None:
    """The state of a run that Slurm has started again, although it has finished or must not start again."""
    manifest = read_manifest(folder)
    if manifest.launcher != "sbatch" or not manifest.attempts:
        return None
    if manifest.state in (State.COMPLETED, State.STOPPED):
        return manifest.state
    own = ScriptResume(folder, manifest)
    if len(manifest.attempts) > manifest.resumed_at and (refusal := own.refusal()):
        return finalise(folder, manifest, Outcome(State.FAILED, f"the run was not started again: {refusal}")).state
    if reason := out_of_attempts(manifest):
        state = State.PAUSED if latest_checkpoint(folder) or own.saved else State.FAILED
        return finalise(folder, manifest, Outcome(state, reason)).state
    return None


def main() -> int:
    parser = argument_parser()
    parser.add_argument("--turn", dest="assignment", type=lambda text: msgspec.json.decode(text, type=SlotAssignment))
    options = parser.parse_args()
    folder = RunFolder.at(options.folder)

    def supervise() -> int:
        if not options.assignment and read_manifest(folder).launcher == "sbatch" and is_superseded(folder):
            return State.CANCELLED.exit_code
        return (_state_if_over(folder) or Supervisor(folder, options.parent, options.assignment).run()).exit_code

    return exit_code_of(supervise, folder.path)
