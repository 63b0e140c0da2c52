"""Asynchronous saves: training stalls while each rank copies its state, and a thread on each rank writes the copy."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import torch

from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.checkpoint_writer import CheckpointWriter, NonFiniteWeights, StateToSave, first_non_finite
from ddpjobs.rank.runtime.writer_group import WriterGroup
from ddpjobs.stopping.forecast import Flush
from ddpjobs.training.checkpoint.digests import memory_of
from ddpjobs.training.checkpoint.staging import StagingBuffer, block_sizes
from ddpjobs.training.checkpoint.state_dict import tensors_in
from ddpjobs.util import units
from ddpjobs.util.cgroups import available_memory
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import suppress_and_log

MIN_BYTES = 1 << 20
"""A smaller state is written at once. The writer thread would cost training about as much."""
MEMORY_SHARE = 0.5
"""The most that a node's copies may take of its available memory. The script's own needs may yet grow."""


class MemoryNeed(NamedTuple):
    """One rank's, in bytes."""

    host: str
    needed: int
    held: int
    available: int


def short_host(needs: Sequence[MemoryNeed]) -> MemoryNeed | None:
    """The sums of the first host that has no room for its ranks' copies, if any."""
    by_host: dict[str, list[MemoryNeed]] = {}
    for need in needs:
        by_host.setdefault(need.host, []).append(need)
    for host, ranks in by_host.items():
        needed, held = sum(rank.needed for rank in ranks), sum(rank.held for rank in ranks)
        available = min(rank.available for rank in ranks) + held
        if needed > MEMORY_SHARE * available:
            return MemoryNeed(host, needed, held, available)
    return None


class WriteTimeout(UsageError):
    pass


class _Save:
    """It ends once: by its write, or by a timeout."""

    def __init__(self) -> None:
        self.outcome, self.flush = Future[Path](), Future[Flush]()
        self._began, self._has_ended = time.perf_counter(), threading.Lock()

    def end(self, result: Path | UsageError, slowdown: float = 0.0) -> None:
        if self._has_ended.acquire(blocking=False):
            self.flush.set_result(Flush(time.perf_counter() - self._began, slowdown))
            if isinstance(result, Path):
                self.outcome.set_result(result)
            else:
                self.outcome.set_exception(result)

    def give_up(self) -> None:
        self.end(WriteTimeout(f"the write has not finished after {units.seconds(time.perf_counter() - self._began)}"))


class AsyncSaver:
    """Every rank makes every call, on the training thread. One save is under way at most."""

    def __init__(self, context: RankContext, writer: CheckpointWriter) -> None:
        self._context, self._writer = context, writer
        self._device = torch.device(context.info.device)
        self._buffer = StagingBuffer(self._device)
        self._group: WriterGroup | None = None
        self._save: _Save | None = None
        self._is_left_behind = False
        self._available = available_memory()
        """As the last write found it. Reading it takes too long for training to wait."""
        self.setup_seconds = 0.0
        """What the last `start` spent on allocating memory, which later saves will not need to do."""

    @property
    def is_started(self) -> bool:
        return self._save is not None

    def start(self, state: StateToSave, timeout: float) -> Future[Flush] | None:
        """Returns once training may change the state. Returns None if the caller must write it itself.

        The write begins at `writer_thread.release`, and fails after `timeout`. Call `wait` before the next start.
        """
        context = self._context
        if self._is_left_behind and any(context.group.all_gather(context.writer_thread.is_alive)):
            return None  # It still reads the buffer, and may yet commit its checkpoint.
        self._is_left_behind = False
        saved = set(map(memory_of, tensors_in([state["states"], state["shards"]])))
        checked_later = {name: weight for name, weight in state["weights"].items() if memory_of(weight) in saved}
        others = {name: weight for name, weight in state["weights"].items() if name not in checked_later}
        state = state | {"weights": checked_later}
        if not self._make_room(block_sizes(state)):
            return None
        staged = self._buffer.stage(state | {"non_finite": first_non_finite(others)})
        if self._group is None:
            name, secret = context.group.broadcast(lambda: (f"ddpjobs-save/{os.urandom(6).hex()}", os.urandom(32)))
            self._group = WriterGroup(context.job_store, context.group.rank, name, secret)
        group, save = self._group, _Save()
        self._save = save

        def write() -> None:
            cpu_before = time.process_time()
            result = self._write(group, staged, save)
            save.end(result, self._slowdown(time.process_time() - cpu_before))

        context.writer_thread.start(write, timeout, save.give_up)
        return save.flush

    def when_done(self, report: Callable[[Future[Path]], None]) -> None:
        assert self._save
        self._save.outcome.add_done_callback(report)

    def wait(self, timeout: float) -> Path | None:
        """Returns the checkpoint of the save that was under way, if any. If that failed, all ranks raise its error."""
        save, self._save = self._save, None
        if save is None:
            return None
        self._context.writer_thread.join(timeout)
        save.give_up()
        error = save.outcome.exception()
        errors = list(filter(None, self._context.group.all_gather((type(error), str(error)) if error else None)))
        for kind, message in errors:
            self._group, self._is_left_behind = None, any(kind is WriteTimeout for kind, _ in errors)
            raise (NonFiniteWeights if kind is NonFiniteWeights else UsageError)(message)
        return save.outcome.result()

    def _write(self, group: WriterGroup, state: StateToSave, save: _Save) -> Path | UsageError:
        try:
            self._available = available_memory()
            return self._writer.write(group, state, is_given_up=save.outcome.done)
        except UsageError as error:
            return error
        except Exception as error:  # Only this rank knows of it.
            message = f"rank {group.rank} could not write its part of the checkpoint ({error!r})."
            with suppress_and_log(RuntimeError, OSError):
                group.abort(message)
            return UsageError(message)

    def _slowdown(self, process_cpu_seconds: float) -> float:
        """The seconds that the calling writer thread may have taken from training, with which it shares the cores."""
        if self._device.type != "cpu":
            return 0.0
        own = time.thread_time()
        return max(0.0, min(own, process_cpu_seconds - own)) / self._context.placement.threads

    def _make_room(self, sizes: Counter[int]) -> bool:
        """Sizes the buffer, or else frees it. All ranks get the same answer."""
        context, buffer = self._context, self._buffer
        needed = sum(size * count for size, count in sizes.items())
        fits = sizes == buffer.sizes
        available = self._available if fits else available_memory()
        own = MemoryNeed(context.placement.host, needed, buffer.nbytes, available)
        needs, each_fits = zip(*context.group.all_gather((own, fits)), strict=True)
        has_room: bool = max(need.needed for need in needs) >= MIN_BYTES
        if has_room and (short := short_host(needs)):
            has_room = False
            self._warn_of_memory(
                f"a copy of the state takes {units.size(short.needed)} on {short.host}, which is more than half of the"
                f" {units.size(short.available)} available"
            )
        began = time.perf_counter()
        if has_room and not all(each_fits) and not all(context.group.all_gather(self._resize(sizes))):
            has_room = False
            self._warn_of_memory("the system refused the memory for a copy of the state")
        self.setup_seconds = 0.0 if all(each_fits) else time.perf_counter() - began
        if not has_room:
            buffer.resize(Counter())
        return has_room

    def _resize(self, sizes: Counter[int]) -> bool:
        try:
            self._buffer.resize(sizes)
        except OSError:
            return False
        return True

    def _warn_of_memory(self, cause: str) -> None:
        if self._context.group.rank == 0:
            self._context.recorder.warn_once(
                "blocking saves",
                f"training waits while each checkpoint is written, because {cause}."
                " To have checkpoints written in the background, give the job more memory with --mem.",
            )
