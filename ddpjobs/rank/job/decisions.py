"""Carries out the `StopController`'s decisions for `Job`: it saves, and then ends the loops or exits the script."""

import time

from ddpjobs.observe.recorder import Recorder
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.checkpointer import Checkpointer, NonFiniteWeights, ResumeState
from ddpjobs.rank.job.registry import Captured
from ddpjobs.rank.stop_setup import exit_if_paused
from ddpjobs.stopping.controller import StopController
from ddpjobs.stopping.vote import Decision, StopReason
from ddpjobs.util.errors import UsageError

_EMPTY_LOOPS_TO_WARN = 3
_MAX_EMPTY_LOOPS = 100_000
_STOPPED = (
    "training has stopped, so job.epochs and job.steps yield nothing, but the script keeps calling them."
    " Add this line to the loop around them: if job.stop_reason: break"
)


class DecisionHandler:
    def __init__(
        self, context: RankContext, recorder: Recorder, controller: StopController, checkpointer: Checkpointer
    ) -> None:
        self._context, self._recorder = context, recorder
        self._controller, self._checkpointer = controller, checkpointer
        self._empty_loops = 0
        self._has_checked = False

    def check_once(self, source: object = None) -> None:
        """After the attempt's first step or epoch, refuses what a later save would refuse."""
        if not self._has_checked:
            self._has_checked, controller = True, self._controller
            self._checkpointer.registry.check_all_claimed()
            if controller.can_save() and not (controller.has_timed_a_save or controller.a_rank_has_exited):
                self._checkpointer.check(source)

    def capture(self, decision: Decision, source: object) -> Captured | UsageError | None:
        """The state for `carry_out`. An error is returned, to be raised when the ranks are together."""
        try:
            with self._context.heartbeat.saving():
                return self._checkpointer.registry.capture(source) if decision.save else None
        except UsageError as error:
            return error

    def carry_out(self, decision: Decision, resume_state: ResumeState, captured: Captured | UsageError | None) -> bool:
        """Returns whether the loops continue."""
        if decision.save:
            self._has_checked = True
            decision = self._controller.saved(self._save(resume_state, captured, decision.stop))
        if decision.stop:
            self._controller.confirm_stop()
        return self.may_continue()

    def save_after_break(self, resume_state: ResumeState) -> None:
        if not self._controller.stopped and self._controller.should_save_after_break(resume_state.position.step):
            try:
                self._checkpointer.save(self._with_stop_request(resume_state))
            except UsageError as error:  # A generator is being closed, so Python would only print the error.
                self._context.log_on_main(str(error))

    def may_begin_loop(self) -> bool:
        """Around the loop may be one of the script's own, which waits for a step that will never come."""
        if self.may_continue():
            return True
        self._empty_loops += 1
        if self._empty_loops == _EMPTY_LOOPS_TO_WARN:
            self._context.log_on_main(_STOPPED)
        if self._empty_loops > _MAX_EMPTY_LOOPS:
            raise UsageError(_STOPPED)
        return False

    def may_continue(self) -> bool:
        if stop := self._controller.stopped:
            exit_if_paused(stop, self._context.group.rank)
        return stop is None

    def _save(self, resume_state: ResumeState, captured: Captured | UsageError | None, reason: StopReason) -> float:
        """A run with non-finite weights continues, since the script may recover. But it is not requeued."""
        start = time.monotonic()
        try:
            return self._checkpointer.save(self._with_stop_request(resume_state), captured=captured)
        except NonFiniteWeights as error:
            if self._controller.would_pause() and reason is not StopReason.CANCEL:
                raise
            if self._context.group.rank == 0:
                self._recorder.warn_once("not finite", str(error))
            return time.monotonic() - start

    def _with_stop_request(self, resume_state: ResumeState) -> ResumeState:
        return resume_state._replace(stop_message=self._controller.requests.messages.get(StopReason.SCRIPT))
