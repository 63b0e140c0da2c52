"""The `LoopDriver` of a script that trains with a framework. It numbers the script's calls of `train` or `fit`."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ddpjobs.integrations.call_history import OUTPUT, CallHistory, Match
from ddpjobs.integrations.checkpoints import FrameworkCheckpoint, FrameworkCheckpoints
from ddpjobs.integrations.rank_parts import RankParts
from ddpjobs.integrations.training_call import CallServices, Framework, TrainingCall
from ddpjobs.integrations.worker_states import WorkerStates
from ddpjobs.observe.metrics import Metrics
from ddpjobs.observe.torch import features
from ddpjobs.observe.torch.workers import STOP_SIGNALS, shield_workers
from ddpjobs.stopping.controller import StopController
from ddpjobs.store.control_files import Progress
from ddpjobs.store.schema import TRAINING
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import counted

_AS_BEFORE = "The script runs as it would under torchrun, but ddpjobs cannot save it at the time limit or resume it."


class FrameworkDriver:
    stop_controller: StopController
    """It exists from the first call that the driver takes."""
    _history: CallHistory

    def __init__(self, parts: RankParts) -> None:
        self.parts = parts
        self._pid = os.getpid()
        self._services: CallServices | None = None
        self._resumable: list[FrameworkCheckpoint] = []
        self._calls = 0
        self._current: TrainingCall | None = None
        self._owner: weakref.ref[object] | None = None
        self._settings: Mapping[str, object] = {}
        self._recorded: set[Framework] = set()

    def takes(
        self,
        framework: Framework,
        *,
        missing: Sequence[str] = (),
        world_size: int,
        size_fix: str = "Make the two numbers equal.",
    ) -> bool:
        """Whether to drive this call of `train` or `fit`. If not, the user has been told why, where that is news.

        `missing` are the hooks that this version of the framework lacks. `world_size` is the framework's own, and
        `size_fix` tells the user how to set it.
        """
        if self._current or os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return False
        parts = self.parts
        if framework not in self._recorded:
            self._recorded.add(framework)
            parts.recorder.add(TRAINING, ("framework", 0, 1, f"{framework.name} {framework.version}"))
        if not parts.is_free():
            return False
        if missing:
            self.decline(
                f"{framework.name} {framework.version} has no {', '.join(missing)}.",
                f"Upgrade {framework.name}, or ddpjobs if {framework.name} is the newer.",
            )
        elif not features.DATA_REPLAY.is_on:
            parts.warn_once(features.describe([features.DATA_REPLAY]))
        elif world_size != parts.group.size:
            self.decline(
                f"{framework.name} trains on {counted(world_size, 'rank')}, but the job has {parts.group.size}.",
                size_fix,
            )
        else:
            return True
        return False

    def decline(self, reason: str, fix: str) -> None:
        """The one line for a call that is left alone."""
        self.parts.warn_once(f"{reason} {_AS_BEFORE} {fix}")

    @contextmanager
    def call(self, framework: Framework, owner: object, settings: Mapping[str, object]) -> Iterator[TrainingCall]:
        """Every rank enters it around a call that the driver takes. `owner` is the framework's trainer.

        `settings` tell this training from the script's others, such as another fold's.
        """
        services = self._services or self._start()
        if self._owner is None or self._owner() is not owner:
            self._owner = weakref.ref(owner)
            services.workers.patches.undo()
            services.workers = WorkerStates()
            self._settings = settings  # Training fills some in, differently in each attempt.
        match = self.parts.group.broadcast(lambda: self._history.begin(self._calls, self._settings))
        number = match.number
        if number > self._calls:
            services.step = self._resumable[-1].record.step
        self._calls = number + 1
        is_latest = not self._resumable or self._resumable[-1].contents.call <= number
        checkpoint = self._checkpoint_for(framework, number)
        self._warn_of_changes(match, checkpoint)
        if is_latest and not checkpoint:
            self._stop_between_calls(services)
        with self.parts.heartbeat.saving():
            self._current = call = TrainingCall(services, framework, number, checkpoint, is_latest=is_latest)
        try:
            yield call
        finally:
            self._current = None
            call.data.close()

    def is_in_call(self) -> bool:
        return self._current is not None

    def hand_over(self) -> None:
        """Every rank calls it if the script calls `ddpjobs.init()` after all. Its `Job` drives from then on."""
        if services := self._services:
            if self._current:
                self._current.can_save = False
            self.stop_controller.at_boundary(services.step, 0, continues=False)  # It reads a vote that is under way.
            self.stop_controller.requests.release_signals()

    @property
    def step(self) -> int:
        assert self._services
        return self._services.step

    @property
    def will_save(self) -> bool:
        return bool((call := self._current) and call.can_save)

    def progress(self) -> Progress:
        assert self._services
        services = self._services
        metrics = services.metrics.latest.copy()
        return Progress(
            attempt=self.parts.attempt,
            step=services.step,
            total_steps=services.total_steps,
            epoch=services.epoch,
            metrics={name: value if math.isfinite(value) else None for name, value in metrics.items()},
            will_save=self.will_save,
        )

    def script_returned(self) -> bool:
        return self.stop_controller.requests.ignore_signals()

    def _start(self) -> CallServices:
        parts = self.parts
        checkpoints = FrameworkCheckpoints(parts.folder, parts.group, parts.start_state)
        self._resumable = checkpoints.resumable()
        self._history = CallHistory(parts.folder, is_resuming=bool(self._resumable) and parts.group.rank == 0)
        step = self._resumable[-1].record.step if self._resumable else 0
        services = CallServices(parts, checkpoints, WorkerStates(), Metrics(parts.recorder), step)
        self.stop_controller = services.controller = parts.make_stop_controller(lambda: services.step, lambda: True)
        if self.stop_controller.requests.catch_signals(STOP_SIGNALS):
            shield_workers()
        if self._resumable and self._resumable[-1].contents.call:
            services.step = 0  # The earlier calls count up to it again.
        self._services = services
        parts.on_start()
        return services

    def _checkpoint_for(self, framework: Framework, number: int) -> FrameworkCheckpoint | None:
        checkpoint = next((one for one in reversed(self._resumable) if one.contents.call == number), None)
        if checkpoint is None:
            return None
        record, ranks = checkpoint.record, checkpoint.contents.ranks
        if record.backend != framework.name:
            raise UsageError(
                f"the checkpoint {record.path} is from {record.backend}, but the script now trains with"
                f" {framework.name}. Start a new run for this script."
            )
        if ranks != self.parts.group.size:
            raise UsageError(
                f"the checkpoint {record.path} is from {counted(ranks, 'rank')}, and {framework.name} would divide the"
                f" data differently among {self.parts.group.size}. Resume with -n {ranks}."
            )
        return checkpoint

    def _warn_of_changes(self, match: Match, checkpoint: FrameworkCheckpoint | None) -> None:
        changed = ", ".join(match.changed)
        if match.is_extra:
            self.parts.warn_once(
                f"this training differs from the one that an earlier attempt finished here ({changed}), so it starts"
                " from the beginning. For a script that trains several times to resume, its settings and output"
                " directories must be the same in each attempt."
            )
        elif checkpoint and changed and (match.changed != [OUTPUT] or checkpoint.contents.is_finished):
            self.parts.warn_once(
                f"this training differs from the one in the checkpoint ({changed}). The run uses the checkpoint's"
                " weights and optimizer, with its learning rate. To train from the beginning, start a new run."
            )

    def _stop_between_calls(self, services: CallServices) -> None:
        """A script of many short calls may never vote inside one. It can stop here if the last call's end is saved."""
        controller = self.stop_controller
        if self._calls > 1 and not controller.stopped:
            decision = controller.at_boundary(services.step, 0, continues=True)
            if decision.stop and not decision.save:
                self.parts.exit_if_paused(controller.confirm_stop())
