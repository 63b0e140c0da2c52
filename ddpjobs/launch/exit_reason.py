"""Works out why a run ended, from Slurm's notices in its log, a cancel request, and the ranks' failures."""

import re
from dataclasses import dataclass
from pathlib import Path

from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.commands.shell import SETUP_FAILED
from ddpjobs.launch.container.failures import start_failure
from ddpjobs.launch.restart_policy import AttemptEnd
from ddpjobs.store.attempts import CANCELLED, UNSEEN_END
from ddpjobs.store.control_files import Failures, StopRecord, cancel_requested, read_stop
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import PackFolder
from ddpjobs.util.log import log
from ddpjobs.util.process import describe_exit

# These start lines of the launcher's log, and are read back from there.
_PREFIX = "ddpjobs: "
ATTEMPT_BEGINS = f"{_PREFIX}starting attempt"
RESUMED = f"{_PREFIX}resumed"
PACK_BEGINS = f"{_PREFIX}starting the pack"
PACK_NEWS = f"{_PREFIX}pack:"
PACK_WARNS = f"{PACK_NEWS} warning: "
CANNOT_PACK = f"{_PREFIX}cannot start the pack: "

SCANCEL = Outcome(State.CANCELLED, "by scancel")
SLURM_TIME_LIMIT = Outcome(State.TIMEOUT, "the job reached Slurm's time limit")
PREEMPTED = Outcome(State.FAILED, "Slurm preempted the job")
_REQUEUED = Outcome(State.FAILED, "Slurm requeued the job")
_NODE_FAILURE = Outcome(State.FAILED, "one of the job's nodes failed")
_NO_MEMORY = Outcome(State.FAILED, "Slurm killed the job because it ran out of memory. Raise --mem.")
REQUEUED_BY_SLURM = (PREEMPTED, _REQUEUED, _NODE_FAILURE)

_LOG_TAIL_BYTES = 1 << 20
_NOTICE = re.compile(r"\*\*\* (?P<what>JOB|STEP) \S+ ON \S+ CANCELLED AT (?P<why>.*?)\*\*\*")
_SRUN_ENDS = re.compile(
    r"srun: (?:error: (?:(?P<host>\S+): tasks? (?P<killed>\d+)\S*: Killed)?|forcing job termination"
    r"|(?P<aborted>Job step aborted))"
)
_OVER_MEMORY = re.compile("Exceeded (job|step) memory limit")
_NOT_A_CAUSE = re.compile(f"This typically refers to a problem with.*|Please see the FAQ page.*|{_PREFIX}debug: .*")
"""mpiexec's standard advice, and the DEBUG messages."""
_BY_NOTICE = {
    "TIME LIMIT": SLURM_TIME_LIMIT,
    "PREEMPTION": PREEMPTED,
    "REQUEUE": _REQUEUED,
    "NODE FAILURE": _NODE_FAILURE,
}
_BY_SLURM_STATE = {
    "TIMEOUT": SLURM_TIME_LIMIT,
    "DEADLINE": Outcome(State.TIMEOUT, "the job reached its Slurm deadline"),
    "PREEMPTED": PREEMPTED,
    "NODE_FAIL": _NODE_FAILURE,
    "BOOT_FAIL": _NODE_FAILURE,
    "OUT_OF_MEMORY": _NO_MEMORY,
}


@dataclass(frozen=True)
class Evidence:
    log: str | None
    """The launcher's log, from the start of the last attempt. None if it was never opened."""
    cancel_requested: bool
    blame: str | None
    ranks_were_told: bool = False
    """Whether the launcher ended the ranks, though none had failed."""
    peer_vanished: bool = False
    stop_record: StopRecord | None = None
    finished_ranks: int = 0
    pack_log: str = ""
    """For a packed run, its pack's log, where Slurm's notices go."""
    attempt: int = -1

    @classmethod
    def of_pack(cls, pack: PackFolder, *, cancel_requested: bool = False) -> "Evidence":
        return cls(_log_since(pack.launcher_log, PACK_BEGINS), cancel_requested, None)

    @classmethod
    def gather(cls, folder: RunFolder, attempt: int, pack: PackFolder | None = None) -> "Evidence":
        failures = Failures(folder, attempt)
        return cls(
            _log_since(folder.launcher_log, ATTEMPT_BEGINS),
            cancel_requested(folder) is not None,
            failures.blame(),
            failures.ranks_were_told,
            failures.peer_vanished,
            read_stop(folder, attempt),
            len(folder.marked_ranks(attempt, "finished")),
            (pack and cls.of_pack(pack).log) or "",
            attempt,
        )

    @property
    def ranks_were_signalled(self) -> bool:
        return self.ranks_were_told or bool(self.stop_record and self.stop_record.cause == "signal")

    @property
    def step_was_cancelled(self) -> bool:
        """As by `scancel JOB.STEP`. srun then reports the abort before any failed task, or any signal to itself."""
        first = _SRUN_ENDS.search(self.log or "")
        return bool(first and first["aborted"])

    @property
    def killed_monitor(self) -> str | None:
        """What happened, if srun has ended the step because a monitor was killed. The others then get SIGTERM."""
        first = _SRUN_ENDS.search(self.log or "")
        if first and first["killed"] and (self.ranks_were_told or self.peer_vanished or not self.blame):
            return f"the monitor of rank {first['killed']} on {first['host']} was killed by SIGKILL (signal 9)"
        return None

    def from_outside(self) -> Outcome | None:
        """The outcome, if Slurm or the user ended the run. Its ranks then fail as well, which means nothing."""
        if self.cancel_requested:
            return CANCELLED
        text = f"{self.log or ''}\n{self.pack_log}"
        if _OVER_MEMORY.search(text):  # From a site that polls for it, and has no cgroups.
            return _NO_MEMORY
        notices = list(_NOTICE.finditer(text))
        for phrase, outcome in _BY_NOTICE.items():
            if any(phrase in notice["why"] for notice in notices):
                return outcome
        # A step gets the plain notice whenever one of its tasks fails.
        return SCANCEL if any(notice["what"] == "JOB" for notice in notices) else None

    def logged_outcome(self) -> Outcome | None:
        """The supervisor's outcome, which is in the log even if a kill or a full disk kept it out of run.json."""
        endings = "|".join(state for state in State if not state.active)
        found = re.search(rf"(?m)^ddpjobs: attempt {self.attempt} ({endings})(?:: (.*))?\n", self.log or "")
        return Outcome(State(found[1]), found[2] or "") if found else None

    def last_line(self) -> str:
        lines = [line.strip() for line in _NOT_A_CAUSE.sub("", self.log or "").splitlines() if line.strip("=- \t")]
        return lines[-1][:300] if lines else ""


def log_marked(line: str) -> None:
    """Logs a line that starts with one of the markers above."""
    log.info(line.removeprefix(_PREFIX))


def log_outcome(attempt: int, outcome: Outcome) -> None:
    log.info(f"attempt {attempt} {outcome.state}" + (f": {outcome.reason}" if outcome.reason else ""))


def _log_since(path: Path, beginning: str) -> str | None:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            since_resume = file.read().decode(errors="replace").rpartition(RESUMED)[2]
    except OSError:
        return None
    _, begins, after = since_resume.rpartition(beginning)
    return after.partition("\n")[2] if begins else after


def judge(evidence: Evidence, *, ranks: int, launcher: str, code: int, stop: Outcome | None) -> AttemptEnd:
    """The outcome of an attempt whose launcher has exited. `stop` is the supervisor's reason, if it ended the ranks."""
    outside, stop_record = evidence.from_outside(), evidence.stop_record
    clean = code == 0 and not evidence.blame and (not stop or evidence.finished_ranks >= ranks)
    if outside and outside.state is State.CANCELLED:
        saved = f"; saved at step {stop_record.step}" if stop_record and stop_record.paused else ""
        return AttemptEnd(Outcome(outside.state, outside.reason + saved))
    slurm_requeues = outside in REQUEUED_BY_SLURM
    if stop_record and stop_record.paused:  # What happens to the ranks after their save costs nothing.
        if outside and slurm_requeues:
            return AttemptEnd(Outcome(State.PAUSED, outside.reason), "slurm")
        return AttemptEnd(
            stop_record.outcome, "limit" if stop_record.cause == "limit" or outside == SLURM_TIME_LIMIT else "signal"
        )
    if clean and not (stop_record and stop_record.cause == "signal" and (outside or stop)):
        return AttemptEnd(stop_record.outcome if stop_record else Outcome(State.COMPLETED))
    if outcome := outside or stop:
        return AttemptEnd(outcome, "slurm" if slurm_requeues else "limit" if outcome.state is State.TIMEOUT else None)
    if evidence.killed_monitor:  # Its node is still there.
        return AttemptEnd(Outcome(State.FAILED, evidence.killed_monitor))
    reason = evidence.blame or start_failure(evidence.log or "")
    if not reason and evidence.step_was_cancelled:
        reason = "the job step of the ranks was cancelled, as by scancel"
    reason = reason or _with_detail(f"{launcher} {describe_exit(code)}", evidence.last_line())
    return AttemptEnd(Outcome(State.FAILED, reason), "lost" if evidence.peer_vanished else None)


def judge_unseen(evidence: Evidence, *, started: bool, slurm_state: str | None) -> Outcome:
    """The outcome of a run whose supervisor is gone and recorded none."""
    if started and (outcome := evidence.logged_outcome()):
        return outcome
    if started and evidence.stop_record and evidence.stop_record.paused and slurm_state != "CANCELLED":
        return judge(evidence, ranks=0, launcher="", code=0, stop=None).outcome  # The ranks had saved.
    if outcome := _BY_SLURM_STATE.get(slurm_state or ""):
        return outcome
    last_line = evidence.last_line()
    if not evidence.cancel_requested:  # These two are newer than any notice from before a requeue.
        if slurm_state == "CANCELLED":
            return SCANCEL
        if not started and last_line.startswith(SETUP_FAILED):
            return Outcome(State.FAILED, last_line.removeprefix(_PREFIX))
    if outcome := evidence.from_outside():
        return outcome
    if started:
        return Outcome(State.FAILED, UNSEEN_END if evidence.ranks_were_told else evidence.blame or UNSEEN_END)
    if evidence.log is None and slurm_state is None:
        return Outcome(
            State.CANCELLED,
            "the job left the queue without writing a log. Either scancel removed the job, or its node cannot see the"
            " run directory.",
        )
    if evidence.log is None:
        return Outcome(State.FAILED, "Slurm could not write the job's log. Choose a --dir that all nodes share.")
    if reason := start_failure(evidence.log):
        return Outcome(State.FAILED, reason)
    if last_line.startswith(PACK_NEWS):
        return Outcome(State.FAILED, "the pack was killed before this run got a slot")
    return Outcome(State.FAILED, _with_detail("the run ended before its ranks started", last_line))


def _with_detail(problem: str, detail: str) -> str:
    return f"{problem}: {detail}" if detail else problem
