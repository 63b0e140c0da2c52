"""Saving and restoring, which all ranks do together. Rank 0 writes the one file."""

import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ddpjobs.config.states import State
from ddpjobs.rank.context import RankContext
from ddpjobs.store.manifest import read_manifest
from ddpjobs.training.checkpoint import single_file
from ddpjobs.training.checkpoint.digests import digest, is_finite, memory_of
from ddpjobs.training.checkpoint.rank_states import Copies, Digests, Part, completed, differences, pack
from ddpjobs.training.checkpoint.registry import Captured, Saved, StateRegistry
from ddpjobs.training.checkpoint.single_file import OWN_KEY
from ddpjobs.training.checkpoint.state_dict import from_bytes, tensors_in, to_bytes
from ddpjobs.training.position import Position
from ddpjobs.training.rng import RandomState
from ddpjobs.training.state.variables import Entries
from ddpjobs.util.errors import UsageError
from ddpjobs.util.text import counted

_FOUND, _GLANCE, _START_UP = "found ", "glance ", "start-up "
"""What stands before the names of a checkpoint's parts that the script has not named."""
_MAX_LISTED = 12


class ResumeState(NamedTuple):
    """What one rank needs to go on, beside its tracked state."""

    position: Position
    random: RandomState | None
    """None for a rank that the saved run did not have."""
    trail: dict[str, RandomState]
    glances: dict[str, dict[str, Any]]
    """What the script saw at the places of that trail."""
    asked: str | None = None
    """The reason, if the script had called `job.stop`."""
    on_other_ranks: int | None = None
    """The number of ranks that saved it, if that is not the present one."""


class NotFinite(UsageError):
    pass


class Checkpointer:
    def __init__(self, context: RankContext) -> None:
        self._context, self._world = context, context.world
        request = digest([context.request, context.world.size])
        self.tracked = StateRegistry(torch.device(context.info.device), context.world.rank, request, context.say)
        self._has_listed = False
        self._last: tuple[Position, Path] | None = None

    def restore(self) -> ResumeState | None:
        """Finds the checkpoint to go on from. Each tracked object gets its state when the script hands it in."""
        context, world = self._context, self._world
        with context.heartbeat.saving():
            path = world.broadcast(lambda: single_file.newest_whole(context.folder, context.say))
            if path is None:
                return None
            contents = world.agree(lambda: single_file.read_checkpoint(path))
            own = contents[OWN_KEY]
            if own["format"] == 1:
                world.broadcast(lambda: _refuse_nan(path, contents))
        position, ranks = msgspec.convert(own["position"], Position), own["ranks"]
        same_ranks = len(ranks) == world.size
        mine = ranks[world.rank if same_ranks else 0]
        if same_ranks and "position" in mine:  # The ranks' iterables may differ in length.
            position = msgspec.convert(mine["position"], Position)
        if position.parts is not None and not same_ranks:
            raise UsageError(
                f"the checkpoint was saved at {position}, inside a pass over a sharded job.loader, which only the same"
                f" {counted(len(ranks), 'rank')} can finish. Resume on those. A job that is to change its ranks needs"
                " job.epochs(n, interruptible=False)."
            )
        if own.get("own_weights") and not same_ranks:
            raise UsageError(
                f"the checkpoint was saved on {counted(len(ranks), 'rank')}, and {own['own_weights']} is not the same"
                " on all of them. Resume on as many, since no other number could be given those weights."
            )
        saved, glances = self._own_share(path, contents)
        self.tracked.resume_from(saved)
        self._last = position, path
        context.recorder.event("resume", position.step, path.name)
        others = "" if same_ranks else f" It was saved on {len(ranks)}, and every rank gets rank 0's job.state."
        context.say(f"going on from {position}, on {counted(world.size, 'rank')}.{others}")
        randoms = ranks[world.rank] if world.rank < len(ranks) else {"random": None, "trail": {}}
        # A stop stands until the run has ended by it. Whoever resumes it after that wants it to go on.
        since = world.broadcast(lambda: read_manifest(context.folder).attempts[own["attempt"] :])
        stands = all(attempt.state is not State.STOPPED for attempt in since)
        asked = next(filter(None, (rank["asked"] for rank in ranks)), None) if stands else None
        if any(attempt.state is State.COMPLETED for attempt in since):  # So it is with the end by max_steps or break.
            epoch = None if position.epoch is None else position.epoch + position.by_break
            position = msgspec.structs.replace(position, is_end=False, by_break=False, epoch=epoch)
        return ResumeState(
            position, randoms["random"], randoms["trail"], glances, asked, None if same_ranks else len(ranks)
        )

    def _own_share(self, path: Path, contents: dict[str, Any]) -> tuple[Saved, dict[str, dict[str, Any]]]:
        own, rank = contents.pop(OWN_KEY), self._world.rank
        same_ranks = len(own["ranks"]) == self._world.size
        mine = own["ranks"][rank if same_ranks else 0]
        mains = {name: {"value": contents[name], "on_gpu": on_gpu} for name, on_gpu in own["on_gpu"].items()}
        mains |= own.get("unnamed", {})
        parts = {name: part for name, part in mains.items() if name not in mine.get("lacks", ())}
        parts |= {name: completed(part, mains.get(name)) for name, part in mine["differing"].items()}
        found, glances = (
            {name.removeprefix(prefix): parts.pop(name)["value"] for name in list(parts) if name.startswith(prefix)}
            for prefix in (_FOUND, _GLANCE)
        )
        if not same_ranks:  # Each rank draws its own numbers, and the data are shared out anew.
            found = _for_other_ranks(found, rank)
            glances = {name: one | {"found": _for_other_ranks(one["found"], rank)} for name, one in glances.items()}
        start_up = parts.pop(_START_UP, {}).get("value")
        return Saved(path, parts, own["since"], mine["state"], found, start_up), glances

    def read_after(self, loop: int) -> Saved:
        path = self._context.folder.checkpoint_after(loop)
        if not path.exists():
            raise UsageError(
                f"{path} is gone, and the code after the script's loop needs it. Restore it from a backup."
            )
        with self._context.heartbeat.saving():
            return self._own_share(path, single_file.read_checkpoint(path))[0]

    def keep_after(self, loop: int, resume_state: ResumeState, *, was_read: bool) -> bool:
        """For the start of the next outermost loop. Returns whether a checkpoint now holds the end of this one."""
        target, world = self._context.folder.checkpoint_after(loop), self._world
        position, last = self._last or (Position(outer=-1), target)
        is_at_its_end = (position.outer, position.step) == (loop, resume_state.position.step)
        if not any(world.all_gather(was_read)):
            return False
        if not (is_at_its_end and world.broadcast(lambda: single_file.link_checkpoint(last, target))):
            self.save(resume_state, target)
        return True

    def check(self, source: object = None) -> None:
        """Refuses now what a save would refuse later."""
        self._world.before_save()
        with self._context.heartbeat.saving():
            self._list(self._world.agree(lambda: self.tracked.capture(source)))

    def save(
        self, resume_state: ResumeState, path: Path | None = None, captured: Captured | UsageError | None = None
    ) -> float:
        """Returns the seconds that it took. Without a `path`, it is a checkpoint for the run to go on from."""
        context, world = self._context, self._world
        world.before_save()  # Waiting for a rank that hangs must not count as saving.
        with context.heartbeat.saving(), context.watch.timeline.paused():
            start = time.perf_counter()
            taken = world.agree(lambda: _unless_refused(captured or self.tracked.capture()))
            self._list(taken)
            states = taken.named | {_FOUND + key: entry for key, entry in taken.found.items()}
            states |= {_GLANCE + name: glance for name, glance in resume_state.glances.items() if not path}
            states[_START_UP] = self.tracked.start_up.record
            digests = Digests(states if world.size > 1 else {})
            mains = world.broadcast(lambda: digests)
            differing = differences(states, digests, mains) if world.rank else {}
            own_weights = self._check_weights(taken, states, differing, resume_state.position, must_be_finite=not path)
            mine = {
                "state": pack(self.tracked.state),
                "differing": differing,
                "lacks": [name for name in mains.frames if name not in states],
                "position": msgspec.to_builtins(resume_state.position),
                "random": resume_state.random,
                "trail": resume_state.trail,
                "asked": resume_state.asked,
            }
            context.recorder.catch_up()  # A step that a checkpoint holds is never done, or recorded, again.
            ranks = world.gather(to_bytes(mine))
            written = world.broadcast(lambda: self._write(path, states, resume_state.position, ranks, own_weights))
        seconds = time.perf_counter() - start
        self._last = self._last if path else (resume_state.position, written)
        context.recorder.event("save", resume_state.position.step, written.name, seconds)
        return seconds

    def _check_weights(
        self,
        taken: Captured,
        states: dict[str, Any],
        differing: dict[str, Part],
        position: Position,
        must_be_finite: bool,
    ) -> str | None:
        """Returns the name of a weight that is not the same on all ranks. They share the look at the others."""
        world = self._world
        unshared = {
            memory_of(tensor)
            for name, part in differing.items()
            for number, tensor in enumerate(tensors_in(states[name]))
            if number not in part["same"]
        }
        own = [name for name, weight in taken.weights.items() if memory_of(weight) in unshared]
        answers = world.all_gather(own)
        # By size, or one rank would get all the matrices and the other their biases.
        by_size = sorted(taken.weights.items(), key=lambda pair: -pair[1].numel())
        mine = by_size if any(answers) else by_size[world.rank :: world.size]
        bad = next((name for name, weight in mine if must_be_finite and not is_finite(weight)), None)
        for name in filter(None, world.all_gather(bad)):
            kept = self._context.folder.list_checkpoints()
            back = f" A resume goes on from step {kept[-1][1]}." if kept else ""
            raise NotFinite(
                f"at step {position.step}, {_spelled(name)} is not finite, so no checkpoint is written.{back}"
            )
        return next((_spelled(names[0]) for names in answers if names), None)

    def _list(self, captured: Captured) -> None:
        if not self._has_listed:
            self._has_listed = True
            if names := self.tracked.found.names_for_log(captured.found):
                more = f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
                self._context.say(f"found and saved without a name: {', '.join(names[:_MAX_LISTED])}{more}.")

    def _write(
        self,
        named: Path | None,
        states: dict[str, Any],
        position: Position,
        ranks: list[bytes],
        own_weights: str | None,
    ) -> Path:
        folder, copies = self._context.folder, Copies()
        parts = {name: pack(state, copies) for name, state in states.items()}
        tops = {name: parts.pop(name) for name in self.tracked.things}
        own = {
            "format": single_file.FORMAT,
            "attempt": self._context.attempt,
            "position": msgspec.to_builtins(position),
            "since": self.tracked.since,
            "on_gpu": {name: part["on_gpu"] for name, part in tops.items()},
            "unnamed": parts,
            "own_weights": own_weights,
            "ranks": list(map(from_bytes, ranks)),
        }
        if named and named != folder.checkpoint_after(position.outer):
            tops = {name: pack(state, copies) for name, state in self.tracked.found.full_state_dicts().items()} | tops
        path = named or single_file.next_checkpoint(folder, position.step)
        single_file.write_checkpoint(folder, path, {name: p["value"] for name, p in tops.items()} | {OWN_KEY: own})
        single_file.prune(folder, self._context.settings.keep_checkpoints)
        return path


def _unless_refused(captured: Captured | UsageError) -> Captured:
    if isinstance(captured, UsageError):
        raise captured
    return captured


def _spelled(weight: str) -> str:
    return re.sub(r"^job\.track\((.*?)\)", r"\1", weight).replace("/", ".")


def _for_other_ranks(entries: Entries, rank: int) -> Entries:
    left_out = ("iterator", "passes", *["generator"] * bool(rank))
    return {key: entry for key, entry in entries.items() if entry["kind"] not in left_out}


def _refuse_nan(path: Path, contents: dict[str, Any]) -> None:
    """0.1.0 saved whatever the weights were."""
    for name in contents.keys() - {OWN_KEY}:
        if any(tensor.is_floating_point() and tensor.isnan().any() for tensor in tensors_in(contents[name])):
            raise UsageError(f"the checkpoint {path} has NaN in {name}. Move it away to go on from the one before it.")
