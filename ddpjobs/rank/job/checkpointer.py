"""Saves and restores a `Job`'s state, on all ranks together. A `CheckpointBackend` does the writing and reading."""

import math
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ddpjobs.config.states import State
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features
from ddpjobs.rank.context import RankContext
from ddpjobs.rank.job.async_save import AsyncSaver, WriteTimeout
from ddpjobs.rank.job.checkpoint_writer import START_UP, CheckpointWriter, NonFiniteWeights, StateToSave
from ddpjobs.rank.job.loop_state import Position
from ddpjobs.rank.job.registry import Captured, Saved, StateRegistry
from ddpjobs.rank.runtime.control_plane import Call
from ddpjobs.stopping.controller import FlushTimeouts
from ddpjobs.stopping.forecast import Flush, SavePurpose
from ddpjobs.store.checkpoints import SHARDED_SUFFIX, latest_checkpoint
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.schema import EVENTS
from ddpjobs.training.checkpoint.digests import digest
from ddpjobs.training.checkpoint.rank_states import completed, numbers_on_gpu, pack
from ddpjobs.training.checkpoint.run_checkpoints import RunCheckpoints
from ddpjobs.training.checkpoint.shard_table import empty_table, take_shards
from ddpjobs.training.checkpoint.single_file import OWN_KEY, THEN_RESUME, link_checkpoint
from ddpjobs.training.checkpoint.state_dict import tensors_in
from ddpjobs.training.rng import RandomState
from ddpjobs.training.sharding.tensors import loaded, local_part, map_stored
from ddpjobs.training.state.variables import Entries
from ddpjobs.util.errors import UsageError
from ddpjobs.util.log import log
from ddpjobs.util.text import counted

# In a checkpoint, the names of the parts that the script has not named begin with these.
_FOUND = "found "
_STATE_COPY = "glance "
_MAX_LISTED = 12


class ResumeState(NamedTuple):
    """What one rank needs to resume, beside its tracked state."""

    position: Position
    random: RandomState | None
    """None for a rank that the saved run did not have."""
    rng_history: dict[str, RandomState]
    state_copies: dict[str, dict[str, Any]]
    """What the script saw at each point of `rng_history`."""
    stop_message: str | None = None
    """Set if the script had called `job.stop`."""
    world_size_changed: bool = False


class Checkpointer:
    def __init__(self, context: RankContext, timeline: Timeline) -> None:
        self._context, self._group = context, context.group
        self._checkpoints, self._timeline = RunCheckpoints(context.folder, context.group), timeline
        self._device, request = torch.device(context.info.device), digest([context.request, context.group.size])
        self.registry = StateRegistry(self._device, context.group.rank, request, context.log_on_main)
        self._writer = CheckpointWriter(context, self._checkpoints)
        self._async = AsyncSaver(context, self._writer)
        self._writing = Position(outer=-1)
        """The position of the last asynchronous save."""
        self.flush_timeouts: Callable[[], FlushTimeouts] = FlushTimeouts
        """The `StopController`'s, once there is one."""
        self._has_failed = False
        self._capture_seconds = 0.0
        self._has_listed = False
        self._latest: tuple[Position, Path] | None = None

    def restore(self) -> ResumeState | None:
        """Loads the run's latest checkpoint, if any. Each object gets its state when the script tracks it."""
        context, group = self._context, self._group
        with context.heartbeat.saving():
            if not features.EXACT_RESUME.is_on and latest_checkpoint(context.folder):
                features.EXACT_RESUME.require()
            if not (checkpoint := self._checkpoints.latest()):
                return None
            path = checkpoint.path
            contents = self._checkpoints.load(path)
            own = contents[OWN_KEY]
            if own["format"] == 1:
                group.broadcast(lambda: _refuse_nan(path, contents))
        position, ranks = msgspec.convert(own["position"], Position), own["ranks"]
        world_size_changed = len(ranks) != group.size
        if world_size_changed:
            _check_world_size_may_change(position, own)
        elif "position" in ranks[group.rank]:  # The ranks' iterables may differ in length.
            position = msgspec.convert(ranks[group.rank]["position"], Position)
        saved, state_copies = self._own_share(path, contents)
        self.registry.resume_from(saved)
        self._latest = position, path
        context.recorder.event("resume", position.step, path.name)
        message = f"resuming from {position}, on {counted(group.size, 'rank')}."
        if world_size_changed:
            message += f" The run had {len(ranks)} before, so every rank now gets rank 0's variables and job.state."
        context.log_on_main(message)

        # `job.stop` holds until an attempt has ended by it. Whoever resumes the run after that wants more training.
        attempts = group.broadcast(lambda: read_manifest(context.folder).attempts[own["attempt"] :])
        endings = {attempt.state for attempt in attempts}
        stop = None if State.STOPPED in endings else next(filter(None, (rank["asked"] for rank in ranks)), None)
        if State.COMPLETED in endings:  # The same goes for an end by max_steps or break.
            epoch = None if position.epoch is None else position.epoch + position.by_break
            position = msgspec.structs.replace(position, is_end=False, by_break=False, epoch=epoch)
        mine = ranks[group.rank] if group.rank < len(ranks) else {"random": None, "trail": {}}
        return ResumeState(position, mine["random"], mine["trail"], state_copies, stop, world_size_changed)

    def _own_share(self, path: Path, contents: dict[str, Any]) -> tuple[Saved, dict[str, dict[str, Any]]]:
        """This rank's part of a checkpoint, and its `ResumeState.state_copies`."""
        own, rank = contents.pop(OWN_KEY), self._group.rank
        same_ranks = len(own["ranks"]) == self._group.size
        mine = own["ranks"][rank if same_ranks else 0]
        of_main = {name: {"value": contents[name], "on_gpu": on_gpu} for name, on_gpu in own["on_gpu"].items()}
        of_main |= own.get("unnamed", {})
        parts = {name: part for name, part in of_main.items() if name not in mine.get("lacks", ())}
        parts |= {name: completed(part, of_main.get(name)) for name, part in mine["differing"].items()}
        found, copies = (
            {name.removeprefix(prefix): parts.pop(name)["value"] for name in list(parts) if name.startswith(prefix)}
            for prefix in (_FOUND, _STATE_COPY)
        )
        if not same_ranks:
            found = _for_other_world_size(found, rank)
            copies = {name: one | {"found": _for_other_world_size(one["found"], rank)} for name, one in copies.items()}
        start_up = parts.pop(START_UP, {}).get("value")
        return Saved(path, parts, own["since"], mine["state"], found, start_up), copies

    def load_loop_end(self, loop: int) -> Saved:
        file = self._context.folder.checkpoint_after(loop)
        directory = file.with_suffix(SHARDED_SUFFIX)
        with self._context.heartbeat.saving():  # Every later checkpoint needs this one, and no other can stand in.
            self._checkpoints.check_only_copy(path := directory if self._group.broadcast(directory.is_dir) else file)
            return self._own_share(path, self._checkpoints.load(path))[0]

    def keep_loop_end(self, loop: int, resume_state: ResumeState, *, weights_were_read: bool) -> bool:
        """Saves the end of an outermost loop, if the code after it read the weights. Returns whether it did."""
        if not any(self._group.all_gather(weights_were_read)):
            return False
        self.wait()
        target = self._context.folder.checkpoint_after(loop)
        position, latest = self._latest or (Position(outer=-1), target)
        is_at_loop_end = (position.outer, position.step) == (loop, resume_state.position.step)
        link = target.with_suffix(latest.suffix)
        if not (is_at_loop_end and self._group.broadcast(lambda: link_checkpoint(latest, link))):
            self.save(resume_state, target)
        return True

    def capture(self, source: object) -> Captured | UsageError:
        """The state for a `save` that follows. An error is returned, to be raised when the ranks are together."""
        if self._device.type == "cuda":  # The steps that the GPU has yet to run are no cost of the save.
            torch.cuda.synchronize(self._device)
        start = time.perf_counter()
        try:
            with self._context.heartbeat.saving():
                return self.registry.capture(source)
        except UsageError as error:
            return error
        finally:
            self._capture_seconds = time.perf_counter() - start

    def check(self, source: object) -> None:
        """Refuses now what a save would refuse later."""
        self._group.barrier(Call.SAVE)
        with self._context.heartbeat.saving():
            self._log_found(self._group.agree(lambda: self.registry.capture(source)))

    def save(
        self,
        resume_state: ResumeState,
        path: Path | None = None,
        captured: Captured | UsageError | None = None,
        purpose: SavePurpose = SavePurpose.LAST,
    ) -> tuple[float, Future[Flush] | None]:
        """Writes a checkpoint to resume from, or else one file at `path`.

        Returns the seconds that such a save stalls training, and its flush if it is asynchronous. That begins at
        `writer_thread.release`.
        """
        context, position = self._context, resume_state.position
        self._group.barrier(Call.SAVE)  # Waiting for a rank that hangs must not count as saving.
        with context.heartbeat.saving(), self._timeline.paused():
            capture_seconds = self._capture_seconds if captured else 0.0
            start = time.perf_counter() - capture_seconds
            has_failed = not path and not self._wait()  # Then this save blocks, and fails the run if it fails too.
            resumed = time.perf_counter() - capture_seconds
            state = self._state_to_save(resume_state, captured, path)
            timeout = math.inf if purpose is SavePurpose.FIRST else self.flush_timeouts().write
            flush = None if has_failed or purpose is SavePurpose.LAST else self._async.start(state, timeout)
            if path and state["shards"] and path == context.folder.checkpoint_after(position.outer):
                self._writer.write_directory(state, path := path.with_suffix(SHARDED_SUFFIX))
            elif path:
                self._writer.write_file(state, path)
            elif not flush:
                path = self._writer.write(self._group, state)
                self._latest, self._has_failed = (position, path), False
            stall = time.perf_counter() - resumed - (self._async.setup_seconds if flush else 0.0)
            if flush and purpose is SavePurpose.FIRST and (path := self._async.wait(timeout)):
                self._latest = position, path
        seconds = time.perf_counter() - start
        if path:
            context.recorder.event("save", position.step, path.name, seconds)
        else:
            self._writing = position
            self._async.when_done(partial(self._report, position.step, time.time() - seconds, seconds))
        return stall, flush

    @property
    def is_writing(self) -> bool:
        """Whether there is an asynchronous save that no one has waited for. It is the same on all ranks."""
        return self._async.is_started

    def wait(self) -> bool:
        """Waits for the asynchronous save that is under way, if any. Returns False if the last save has failed."""
        self._group.barrier(Call.SAVE)
        with self._context.heartbeat.saving(), self._timeline.paused():
            return self._wait()

    def _wait(self) -> bool:
        try:
            if written := self._async.wait(self.flush_timeouts().wait):
                self._latest = self._writing, written
        except UsageError:  # It was reported when it happened.
            self._has_failed = True
        return not self._has_failed

    def _report(self, step: int, start: float, stall: float, outcome: Future[Path]) -> None:
        """Runs as soon as an asynchronous save has ended, usually on the writer thread."""
        context, error = self._context, outcome.exception()
        if not error:
            context.recorder.add(EVENTS, ("save", step, start, stall, outcome.result().name))
        elif context.group.rank == 0 and isinstance(error, NonFiniteWeights):
            context.recorder.warn_once("not finite", str(error))
        elif context.group.rank == 0 and isinstance(error, WriteTimeout):
            log.warning(
                f"the background save of step {step} may hang: {error}. Until it ends, training waits for each"
                f" new save. Check the file system of {context.folder.checkpoints}."
            )
        elif context.group.rank == 0:
            cause = str(error).removesuffix(THEN_RESUME).removesuffix(".")
            log.warning(
                f"the background save of step {step} failed: {cause}."
                " Training continues, but the run will fail if its next save fails too."
            )

    def _state_to_save(
        self, resume_state: ResumeState, captured: Captured | UsageError | None, path: Path | None
    ) -> StateToSave:
        def take() -> Captured:
            features.EXACT_RESUME.require()  # A fault in one of its hooks can turn it off in mid-run.
            if isinstance(captured, UsageError):
                raise captured
            return captured or self.registry.capture()

        taken = self._group.agree(take)
        self._log_found(taken)
        states = taken.named | {_FOUND + key: entry for key, entry in taken.found.items()}
        more = {}
        if not path:
            # Those of a resumed run may still refer to its checkpoint's shards, which this save may delete.
            copies = resume_state.state_copies
            copies.update(map_stored(copies, loaded))
            states |= {_STATE_COPY + name: copy for name, copy in copies.items()}
        elif path != self._context.folder.checkpoint_after(resume_state.position.outer):
            more = self.registry.found.full_state_dicts()
        shards = empty_table()
        without_shards = take_shards(states | {OWN_KEY: more}, shards)
        if is_sharded := any(self._group.all_gather(any(shards.values()))):
            more, states = without_shards.pop(OWN_KEY), without_shards
        return StateToSave(
            position=resume_state.position,
            states=states,
            start_up=pickle.dumps(self.registry.start_up.record),
            shards=shards if is_sharded else None,
            more=more,
            on_gpu={name: numbers_on_gpu(state) for name, state in states.items()},
            named=list(self.registry.named),
            since=self.registry.since,
            weights={name: local_part(weight) for name, weight in taken.weights.items()},
            non_finite=None,
            own={
                "state": pack(self.registry.state),
                "random": resume_state.random,
                "trail": resume_state.rng_history,
                "asked": resume_state.stop_message,
            },
        )

    def _log_found(self, captured: Captured) -> None:
        if not self._has_listed:
            self._has_listed = True
            if names := self.registry.found.names_for_log(captured.found):
                more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
                self._context.log_on_main(f"job.track found and will save: {', '.join(names[:_MAX_LISTED])}{more}.")


def _check_world_size_may_change(position: Position, own: dict[str, Any]) -> None:
    ranks = counted(len(own["ranks"]), "rank")
    if position.parts is not None:
        raise UsageError(
            f"the checkpoint was saved at {position}, partway through a sharded job.loader, so the run must resume"
            f" on {ranks} as before. In future runs, job.epochs(n, interruptible=False) avoids this limit."
        )
    if own.get("own_weights"):
        raise UsageError(
            f"each rank saved its own values of {own['own_weights']}, so the run must resume on {ranks} as before."
        )


def _for_other_world_size(entries: Entries, rank: int) -> Entries:
    """The data is divided anew, and every rank but 0 draws random numbers of its own."""
    left_out = ("iterator", "passes", "generator") if rank else ("iterator", "passes")
    return {key: entry for key, entry in entries.items() if entry["kind"] not in left_out}


def _refuse_nan(path: Path, contents: dict[str, Any]) -> None:
    """Format 1 was written without a check of the weights."""
    for name in contents.keys() - {OWN_KEY}:
        if any(tensor.is_floating_point() and tensor.isnan().any() for tensor in tensors_in(contents[name])):
            raise UsageError(f"the checkpoint {path} has NaN in {name}. Move the file away, then resume.")
