"""Carries out what the vote decides: it saves, and then ends the loops or leaves the script."""

import math
import os
import time
from collections.abc import Callable
from typing import Literal

from ddpjobs.config.states import State
from ddpjobs.rank.context import Session
from ddpjobs.rank.job.checkpointer import Bookmark, NotFinite, Saver
from ddpjobs.rank.runtime.errors import Paused
from ddpjobs.rank.stop_requests import Wishes
from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.forecast import Policy, Timings
from ddpjobs.stopping.vote import Cause, Decision, Voter
from ddpjobs.store import control_files
from ddpjobs.store.manifest import read_manifest
from ddpjobs.training.checkpoint.registry import Captured
from ddpjobs.util.durations import format_duration
from ddpjobs.util.errors import UsageError

_CAUSES: dict[Cause, Literal["limit", "asked", "signal", "cancel"]] = {
    Cause.LIMIT: "limit",
    Cause.ASKED: "asked",
    Cause.SIGNAL: "signal",
    Cause.CANCEL: "cancel",
}
_SLOWEST_SHUTDOWN_SECONDS = 120.0
_EMPTY_LOOPS_TO_WARN, _MOST_EMPTY_LOOPS = 3, 100_000


class Pilot:
    def __init__(self, session: Session, saver: Saver, step: Callable[[], int]) -> None:
        self._session, self._saver = session, saver
        self.wishes = Wishes(session.world.rank, lambda name: session.recorder.event("signal", step(), name))
        self.halt: control_files.Halt | None = None
        self._empty_loops = 0
        self._work_saved, self._checked = (step(), 0), False

        session.clock.notice_suspensions()
        session.recorder.after_flush.append(session.clock.tick)
        self.deadline: Deadline = session.deadline
        limit, measured, shutdown = session.world.from_main(self._survey)
        if session.world.rank:
            self.deadline.follow(limit)
        else:
            session.recorder.after_flush.append(self._look_for_cancel)
        self.voter = Voter(
            session.world.ballot_box,
            Policy.of(session.settings, limit, shutdown),
            Timings(measured.save, measured.gap),
            clock=session.clock,
            time_left=self._time_left_to_declare,
            wish=self.wishes.strongest,
            step=step(),
        )
        self._followed = self.voter.tally

    def _survey(self) -> tuple[float, control_files.Measured, float]:
        """The time left, what earlier attempts measured, and how long a shut-down takes."""
        session = self._session
        if job_id := os.environ.get("SLURM_JOB_ID"):
            self.deadline.watch_slurm(job_id, just_asked=session.is_packed)
        shutdown = session.startup_seconds  # It unloads the same libraries, on the same machine.
        if session.attempt and (halt := control_files.read_halt(session.folder, session.attempt - 1)) and halt.paused:
            end = read_manifest(session.folder).attempts[session.attempt - 1].end
            if end and end - halt.time < _SLOWEST_SHUTDOWN_SECONDS:
                shutdown = max(shutdown, end - halt.time)
        return self.deadline.left(), control_files.read_measured(session.folder), shutdown

    def _time_left_to_declare(self) -> float:
        return math.inf if self._session.world.rank else self.deadline.left()

    def time_left(self) -> float:
        if self._session.world.rank and (tally := self.voter.tally) is not self._followed and not tally.gone:
            self._followed = tally
            self.deadline.follow(-tally.lateness - (self._session.clock() - self.voter.tallied_at))
        return max(0.0, self.deadline.left())

    def _look_for_cancel(self) -> None:
        if control_files.cancel_requested(self._session.folder):
            self.wishes.add(Cause.CANCEL, "it was cancelled")

    def check_once(self, source: object = None) -> None:
        """After the attempt's first step or epoch, whether or not a save is due there."""
        if not self._checked:
            self._checked = True
            self._saver.tracked.check_all_claimed()
            if self.voter.tracking and not self.voter.tally.costs.save and not self.voter.tally.gone:
                self._saver.check(source)

    def capture(self, source: object) -> Captured | UsageError:
        """For `obey`. A refusal waits until the ranks are together."""
        try:
            with self._session.pulse.saving():
                return self._saver.tracked.capture(source)
        except UsageError as error:
            return error

    def save_after_break(self, bookmark: Bookmark) -> None:
        """Python would only print an error that is raised here."""
        if not self.halt and self.voter.after_break(bookmark.position.step):
            try:
                self._saver.save(bookmark._replace(asked=self.wishes.reasons.get(Cause.ASKED)))
            except UsageError as error:
                self._session.say(str(error))

    def _save(self, bookmark: Bookmark, captured: Captured | UsageError | None, halt: Cause) -> float:
        """A run whose weights are not finite goes on, since the script may mend that. But it is not requeued."""
        start = time.monotonic()
        try:
            return self._saver.save(bookmark._replace(asked=self.wishes.reasons.get(Cause.ASKED)), None, captured)
        except NotFinite as error:
            if halt is Cause.SIGNAL or (halt is Cause.LIMIT and self.voter.policy.pauses(True)):
                raise
            if not self._session.world.rank:
                self._session.recorder.warn_once("not finite", str(error))
            return time.monotonic() - start

    def obey(
        self,
        decision: Decision | None,
        bookmark: Bookmark,
        epochs: int,
        vote_again: Callable[[], Decision | None],
        captured: Captured | UsageError | None,
    ) -> bool:
        """Returns whether the loops go on. `epochs` counts those that this attempt has finished."""
        work = bookmark.position.step, epochs
        while decision:
            saves = decision.save and work != self._work_saved
            if saves:
                self._work_saved, self._checked = work, True
                self.voter.saved(work[0], seconds := self._save(bookmark, captured, decision.halt))
                if not self._session.world.rank:
                    control_files.write_measured(
                        self._session.folder, control_files.Measured(save=seconds, gap=self.voter.tally.costs.gap)
                    )
            if decision.halt:
                self._halt(decision.halt, work[0])
                return self.may_go_on()
            decision = vote_again() if saves else None  # The save may have taken longer than was thought.
        return True

    def may_begin(self) -> bool:
        """For a new loop. Around it may be one of the script's own, which waits for a step that will never come."""
        if self.may_go_on():
            return True
        self._empty_loops += 1
        advice = "the job has stopped, and its loops yield nothing. Leave yours with: if job.stop_reason: break"
        if self._empty_loops == _EMPTY_LOOPS_TO_WARN:
            self._session.say(advice)
        if self._empty_loops > _MOST_EMPTY_LOOPS:
            raise UsageError(advice)
        return False

    def may_go_on(self) -> bool:
        if self.halt and self.halt.paused:
            # Bare srun and mpiexec report one rank's code, and might kill rank 0 for another's before it has finalised.
            raise Paused(0 if self._session.world.rank else self.halt.verdict.state.exit_code)
        return self.halt is None

    def _halt(self, cause: Cause, step: int) -> None:
        session, tracking = self._session, self.voter.tracking
        reasons = session.world.gather(self.wishes.reasons.get(cause))
        reason = next(filter(None, reasons), "it reached its time limit")
        paused = self.voter.policy.pauses(tracking) if cause is Cause.LIMIT else tracking and cause is not Cause.ASKED
        halt = control_files.Halt(cause=_CAUSES[cause], reason=reason, paused=paused, step=step)
        session.world.from_main(lambda: self._announce(halt))
        session.recorder.event("halt", step, reason)
        self.halt = halt

    def _announce(self, halt: control_files.Halt) -> None:
        session = self._session
        try:
            control_files.write_halt(session.folder, session.attempt, halt)
        except OSError as error:  # Without the note, the run would count as completed.
            raise UsageError(
                f"cannot write in {session.folder.logs}: {error.strerror}. Mend that, and resume."
            ) from None
        left = f", with {format_duration(self.time_left())} left" if self.time_left() < math.inf else ""
        what = State.PAUSED if halt.paused else "the loops end"
        session.say(f"{what} at step {halt.step}{left}: {halt.reason}")
