"""Why a run ended, from the evidence that it left: Slurm's notices, a wish to cancel, and the ranks' failures."""

import re
from dataclasses import dataclass
from pathlib import Path

from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.commands.shell import SETUP_FAILED
from ddpjobs.launch.restart_policy import AttemptEnd
from ddpjobs.store.attempts import CANCELLED, UNSEEN_END
from ddpjobs.store.control_files import Failures, StopRecord, cancel_requested, read_halt
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.store.sweep_dir import PackFolder
from ddpjobs.util.process import describe_exit

ATTEMPT_BEGINS = "ddpjobs: starting attempt"
RESUMED = "ddpjobs: resumed"
PACK_BEGINS = "ddpjobs: starting the pack"
PACK_TELLS = "ddpjobs: pack:"
PACK_WARNS = f"{PACK_TELLS} warning: "
PREEMPTED = Outcome(State.FAILED, "Slurm preempted it")
REQUEUED = Outcome(State.FAILED, "Slurm requeued it")

_LOG_TAIL_BYTES = 1 << 20
_NOTICE = re.compile(r"\*\*\* (?P<what>JOB|STEP) \S+ ON \S+ CANCELLED AT (?P<why>.*?)\*\*\*")
SCANCEL = Outcome(State.CANCELLED, "by scancel")
SLURMS_LIMIT = Outcome(State.TIMEOUT, "it reached Slurm's time limit")
_NODE_FAILURE = Outcome(State.FAILED, "one of its nodes failed")
_OVER_MEMORY = re.compile("Exceeded (job|step) memory limit")
_HYDRAS_ADVICE = re.compile("This typically refers to a problem with.*|Please see the FAQ page.*")
TAKEN_AWAY = (PREEMPTED, REQUEUED, _NODE_FAILURE)
"""After these, Slurm requeues the job by itself."""
_NO_MEMORY = Outcome(State.FAILED, "Slurm killed it for lack of memory. Raise mem.")
_BY_NOTICE = {"TIME LIMIT": SLURMS_LIMIT, "PREEMPTION": PREEMPTED, "REQUEUE": REQUEUED, "NODE FAILURE": _NODE_FAILURE}
_BY_SLURM_STATE = {
    "TIMEOUT": SLURMS_LIMIT,
    "DEADLINE": Outcome(State.TIMEOUT, "it reached its deadline in Slurm"),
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
    halt: StopRecord | None = None
    finished_ranks: int = 0
    jobs_log: str = ""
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
            read_halt(folder, attempt),
            len(folder.marked_ranks(attempt, "finished")),
            (pack and cls.of_pack(pack).log) or "",
            attempt,
        )

    @property
    def ranks_were_signalled(self) -> bool:
        return self.ranks_were_told or bool(self.halt and self.halt.cause == "signal")

    def from_outside(self) -> Outcome | None:
        """The verdict, if Slurm or the user ended the run. Its ranks then fail as well, which means nothing."""
        if self.cancel_requested:
            return CANCELLED
        log = f"{self.log or ''}\n{self.jobs_log}"
        if _OVER_MEMORY.search(log):  # From a site that polls for it, and has no cgroups.
            return _NO_MEMORY
        notices = list(_NOTICE.finditer(log))
        for phrase, verdict in _BY_NOTICE.items():
            if any(phrase in notice["why"] for notice in notices):
                return verdict
        # A step gets the plain notice whenever one of its tasks fails.
        return SCANCEL if any(notice["what"] == "JOB" for notice in notices) else None

    def announced(self) -> Outcome | None:
        """The supervisor's verdict, which is in the log even if a kill or a full disk kept it out of run.json."""
        endings = "|".join(state for state in State if not state.active)
        found = re.search(rf"(?m)^ddpjobs: attempt {self.attempt} ({endings})(?:: (.*))?\n", self.log or "")
        return Outcome(State(found[1]), found[2] or "") if found else None

    def last_words(self) -> str:
        lines = [line.strip() for line in _HYDRAS_ADVICE.sub("", self.log or "").splitlines() if line.strip("=- \t")]
        return lines[-1][:300] if lines else ""


def announcement(attempt: int, verdict: Outcome) -> str:
    return f"ddpjobs: attempt {attempt} {verdict.state}" + (f": {verdict.reason}" if verdict.reason else "")


def _log_since(path: Path, beginning: str) -> str | None:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            since_resume = file.read().decode(errors="replace").rpartition(RESUMED)[2]
    except OSError:
        return None
    before, begins, after = since_resume.rpartition(beginning)
    return after.partition("\n")[2] if begins else before + after


def judge(evidence: Evidence, *, ranks: int, launcher: str, code: int, stop: Outcome | None) -> AttemptEnd:
    """The verdict on an attempt whose launcher has exited. `stop` is the supervisor's reason, if it ended the ranks."""
    outside, halt = evidence.from_outside(), evidence.halt
    clean = code == 0 and not evidence.blame and (not stop or evidence.finished_ranks >= ranks)
    if outside in (CANCELLED, SCANCEL):
        assert outside
        saved = f"; saved at step {halt.step}" if halt and halt.paused else ""
        return AttemptEnd(Outcome(outside.state, outside.reason + saved))
    taken_away = outside in TAKEN_AWAY
    if halt and halt.paused:  # What happens to the ranks after their save costs nothing.
        if outside and taken_away:
            return AttemptEnd(Outcome(State.PAUSED, outside.reason), "slurm")
        return AttemptEnd(halt.verdict, "limit" if halt.cause == "limit" or outside == SLURMS_LIMIT else "signal")
    if clean and not (halt and halt.cause == "signal" and (outside or stop)):
        return AttemptEnd(halt.verdict if halt else Outcome(State.COMPLETED))
    if verdict := outside or stop:
        return AttemptEnd(verdict, "slurm" if taken_away else "limit" if verdict.state is State.TIMEOUT else None)
    words = evidence.last_words()
    reason = evidence.blame or f"{launcher} {describe_exit(code)}{': ' * bool(words)}{words}"
    return AttemptEnd(Outcome(State.FAILED, reason), "lost" if evidence.peer_vanished else None)


def judge_unseen(evidence: Evidence, *, started: bool, slurm_state: str | None) -> Outcome:
    """The verdict on a run whose supervisor is gone and recorded none."""
    if started and (verdict := evidence.announced()):
        return verdict
    if verdict := _BY_SLURM_STATE.get(slurm_state or ""):
        return verdict
    words = evidence.last_words()
    if not evidence.cancel_requested:  # These two are newer than any notice from before a requeue.
        if slurm_state == "CANCELLED":
            return SCANCEL
        if not started and words.startswith(SETUP_FAILED):
            return Outcome(State.FAILED, words.removeprefix("ddpjobs: "))
    if verdict := evidence.from_outside():
        return verdict
    if started:
        return Outcome(State.FAILED, UNSEEN_END if evidence.ranks_were_told else evidence.blame or UNSEEN_END)
    if evidence.log is None and slurm_state is None:
        return Outcome(State.CANCELLED, "it left the queue without a trace: by scancel, or its node lacks this folder")
    if evidence.log is None:
        return Outcome(State.FAILED, "Slurm could not write its log. Choose a --dir that the nodes share.")
    if words.startswith(PACK_TELLS):
        return Outcome(State.FAILED, "its pack was killed before its turn came")
    return Outcome(State.FAILED, f"it ended before its ranks began{': ' * bool(words)}{words}")
