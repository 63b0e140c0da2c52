"""Carries out what the vote decides: it saves, and then ends the loops or leaves the script."""

import math
import os
import time
from collections.abc import Callable
from typing import Literal

from ddpjobs.config.states import State
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.checkpointer import Checkpointer, NotFinite, ResumeState
from ddpjobs.rank.runtime.errors import Paused
from ddpjobs.stopping.requests import StopRequests
from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.forecast import Policy, Timings
from ddpjobs.stopping.vote import Decision, StopReason, StopVoter
from ddpjobs.store import control_files
from ddpjobs.store.manifest import read_manifest
from ddpjobs.training.checkpoint.registry import Captured
from ddpjobs.util.durations import format_duration
from ddpjobs.util.errors import UsageError

_CAUSES: dict[StopReason, Literal["limit", "asked", "signal", "cancel"]] = {
    StopReason.LIMIT: "limit",
    StopReason.ASKED: "asked",
    StopReason.SIGNAL: "signal",
    StopReason.CANCEL: "cancel",
}
_SLOWEST_SHUTDOWN_SECONDS = 120.0
_EMPTY_LOOPS_TO_WARN, _MAX_EMPTY_LOOPS = 3, 100_000


class StopController:
    def __init__(self, context: RankContext, checkpointer: Checkpointer, step: Callable[[], int]) -> None:
        self._context, self._checkpointer = context, checkpointer
        self.stop_requests = StopRequests(
            context.world.rank, lambda name: context.recorder.event("signal", step(), name)
        )
        self.halt: control_files.StopRecord | None = None
        self._empty_loops = 0
        self._work_saved, self._checked = (step(), 0), False

        context.clock.notice_suspensions()
        context.recorder.after_flush.append(context.clock.tick)
        self.deadline: Deadline = context.deadline
        limit, measured, shutdown = context.world.broadcast(self._survey)
        if context.world.rank:
            self.deadline.follow(limit)
        else:
            context.recorder.after_flush.append(self._look_for_cancel)
        self.voter = StopVoter(
            context.world.vote_channel,
            Policy.of(context.settings, limit, shutdown),
            Timings(measured.save, measured.gap),
            clock=context.clock,
            time_left=self._time_left_to_declare,
            wish=self.stop_requests.strongest,
            step=step(),
        )
        self._followed = self.voter.totals

    def _survey(self) -> tuple[float, control_files.Measured, float]:
        """The time left, what earlier attempts measured, and how long a shut-down takes."""
        context = self._context
        if job_id := os.environ.get("SLURM_JOB_ID"):
            self.deadline.watch_slurm(job_id, just_asked=context.is_packed)
        shutdown = context.startup_seconds  # It unloads the same libraries, on the same machine.
        if context.attempt and (halt := control_files.read_halt(context.folder, context.attempt - 1)) and halt.paused:
            end = read_manifest(context.folder).attempts[context.attempt - 1].end
            if end and end - halt.time < _SLOWEST_SHUTDOWN_SECONDS:
                shutdown = max(shutdown, end - halt.time)
        return self.deadline.left(), control_files.read_measured(context.folder), shutdown

    def _time_left_to_declare(self) -> float:
        return math.inf if self._context.world.rank else self.deadline.left()

    def time_left(self) -> float:
        if self._context.world.rank and (totals := self.voter.totals) is not self._followed and not totals.gone:
            self._followed = totals
            self.deadline.follow(-totals.stragglers - (self._context.clock() - self.voter.tallied_at))
        return max(0.0, self.deadline.left())

    def _look_for_cancel(self) -> None:
        if control_files.cancel_requested(self._context.folder):
            self.stop_requests.add(StopReason.CANCEL, "it was cancelled")

    def check_once(self, source: object = None) -> None:
        """After the attempt's first step or epoch, whether or not a save is due there."""
        if not self._checked:
            self._checked = True
            self._checkpointer.tracked.check_all_claimed()
            if self.voter.tracking and not self.voter.totals.costs.save and not self.voter.totals.gone:
                self._checkpointer.check(source)

    def capture(self, source: object) -> Captured | UsageError:
        """For `obey`. A refusal waits until the ranks are together."""
        try:
            with self._context.heartbeat.saving():
                return self._checkpointer.tracked.capture(source)
        except UsageError as error:
            return error

    def save_after_break(self, resume_state: ResumeState) -> None:
        """Python would only print an error that is raised here."""
        if not self.halt and self.voter.after_break(resume_state.position.step):
            try:
                self._checkpointer.save(resume_state._replace(asked=self.stop_requests.reasons.get(StopReason.ASKED)))
            except UsageError as error:
                self._context.say(str(error))

    def _save(self, resume_state: ResumeState, captured: Captured | UsageError | None, halt: StopReason) -> float:
        """A run whose weights are not finite goes on, since the script may mend that. But it is not requeued."""
        start = time.monotonic()
        try:
            return self._checkpointer.save(
                resume_state._replace(asked=self.stop_requests.reasons.get(StopReason.ASKED)), None, captured
            )
        except NotFinite as error:
            if halt is StopReason.SIGNAL or (halt is StopReason.LIMIT and self.voter.policy.pauses(True)):
                raise
            if not self._context.world.rank:
                self._context.recorder.warn_once("not finite", str(error))
            return time.monotonic() - start

    def obey(
        self,
        decision: Decision | None,
        resume_state: ResumeState,
        epochs: int,
        vote_again: Callable[[], Decision | None],
        captured: Captured | UsageError | None,
    ) -> bool:
        """Returns whether the loops go on. `epochs` counts those that this attempt has finished."""
        work = resume_state.position.step, epochs
        while decision:
            saves = decision.save and work != self._work_saved
            if saves:
                self._work_saved, self._checked = work, True
                self.voter.saved(work[0], seconds := self._save(resume_state, captured, decision.halt))
                if not self._context.world.rank:
                    control_files.write_measured(
                        self._context.folder, control_files.Measured(save=seconds, gap=self.voter.totals.costs.gap)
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
            self._context.say(advice)
        if self._empty_loops > _MAX_EMPTY_LOOPS:
            raise UsageError(advice)
        return False

    def may_go_on(self) -> bool:
        if self.halt and self.halt.paused:
            # Bare srun and mpiexec report one rank's code, and might kill rank 0 for another's before it has finalised.
            raise Paused(0 if self._context.world.rank else self.halt.verdict.state.exit_code)
        return self.halt is None

    def _halt(self, cause: StopReason, step: int) -> None:
        context, tracking = self._context, self.voter.tracking
        reasons = context.world.all_gather(self.stop_requests.reasons.get(cause))
        reason = next(filter(None, reasons), "it reached its time limit")
        paused = (
            self.voter.policy.pauses(tracking)
            if cause is StopReason.LIMIT
            else tracking and cause is not StopReason.ASKED
        )
        halt = control_files.StopRecord(cause=_CAUSES[cause], reason=reason, paused=paused, step=step)
        context.world.broadcast(lambda: self._announce(halt))
        context.recorder.event("halt", step, reason)
        self.halt = halt

    def _announce(self, halt: control_files.StopRecord) -> None:
        context = self._context
        try:
            control_files.write_halt(context.folder, context.attempt, halt)
        except OSError as error:  # Without the note, the run would count as completed.
            raise UsageError(
                f"cannot write in {context.folder.logs}: {error.strerror}. Mend that, and resume."
            ) from None
        left = f", with {format_duration(self.time_left())} left" if self.time_left() < math.inf else ""
        what = State.PAUSED if halt.paused else "the loops end"
        context.say(f"{what} at step {halt.step}{left}: {halt.reason}")
