"""The generators behind `job.evaluate`. They may overlap, as under `zip`, and be left at any point."""

import gc
import inspect
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from ddpjobs.observe.spans import Span
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.rank.job.fsdp_support import require_fsdp_support
from ddpjobs.rank.job.loop_state import LoopState
from ddpjobs.rank.runtime.control_plane import ControlPlane
from ddpjobs.training.data.loader import Loader
from ddpjobs.training.ddp.local_sgd import LocalRounds
from ddpjobs.training.ddp.models import DdpModels, broadcast_buffers, evaluating
from ddpjobs.training.sharding import fsdp1, fsdp2
from ddpjobs.training.state.frames import is_closed_by_break
from ddpjobs.util.errors import UsageError


class Evaluations:
    def __init__(self, loop_state: LoopState, timeline: Timeline, group: ControlPlane, rounds: LocalRounds) -> None:
        self._rounds = rounds
        self._loop_state, self._timeline, self._group = loop_state, timeline, group
        self.models = DdpModels()
        """Those from `job.ddp`."""
        self._loops: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._open = 0
        self._modes = ExitStack()
        self._gathers = fsdp2.SharedGathers((), group.size, group.announce_unshard)

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        require_fsdp_support()
        if fsdp1.wrappers() or len(fsdp2.roots()) > 1:
            gc.collect()  # Or only some ranks may still have a model that the script has let go.
        if isinstance(batches, Loader) and fsdp1.wrappers():
            counts = self._group.all_gather(sum(bool(own.size) for own in batches.slices_of(self._group.rank, 0)))
            if min(counts) < max(counts):
                raise UsageError(
                    f"job.evaluate would give the ranks from {min(counts)} to {max(counts)} batches, and FSDP1 needs"
                    " every rank in every forward pass. Choose another global_batch_size, or use FSDP2 (fully_shard)."
                )
        self._loops.add(loop := self._loop(batches))
        return loop

    def close_abandoned(self) -> None:
        """A loop that was left by `break`, and that the script still holds, keeps gradients off."""
        for loop in list(self._loops):
            if inspect.getgeneratorstate(loop) == inspect.GEN_SUSPENDED:
                loop.close()

    def _loop(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        models, group = self.models.live(), self._group
        on_all_ranks, means = isinstance(batches, Loader), group.means_taken
        if not self._open:
            if on_all_ranks:
                broadcast_buffers(models)
            self._modes.enter_context(Span("evaluate", self._loop_state.step))
            self._modes.enter_context(self._timeline.paused())
            self._modes.callback(setattr, self._loop_state, "current", self._loop_state.current)
            self._loop_state.current = None  # An evaluation may interrupt a step, and has samples of its own.
            self._modes.enter_context(self._rounds.shared_weights())
            sharded = fsdp2.roots()
            self._modes.enter_context(evaluating(models, [*sharded, *fsdp1.wrappers()]))
            self._gathers = fsdp2.SharedGathers(sharded, group.size, group.announce_unshard)
            self._modes.enter_context(self._gathers.announcing())
        gathers = self._gathers
        self._open += 1
        try:
            yield from batches.without_filler() if isinstance(batches, Loader) else batches
            if on_all_ranks or group.means_taken > means or gathers.count:
                group.join(gathers.take_part)
        except GeneratorExit:  # `break`, or an exception in the loop's body, which must not wait for the others.
            if gathers.count and is_closed_by_break():  # Only this thread may all-gather.
                group.join(gathers.take_part)
            elif on_all_ranks or group.means_taken > means:
                group.join_in_background()
            raise
        finally:
            self._open -= 1
            if not self._open:
                self._modes.close()
