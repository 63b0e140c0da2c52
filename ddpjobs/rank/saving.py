"""Saving and restoring, which all ranks do together. Rank 0 writes the one file."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ddpjobs.config.errors import UsageError
from ddpjobs.config.states import State
from ddpjobs.config.words import counted
from ddpjobs.rank.session import Session
from ddpjobs.store.manifest import FORMAT, read_manifest
from ddpjobs.training import checkpoints
from ddpjobs.training.checkpoints import OWN_KEY
from ddpjobs.training.position import Position
from ddpjobs.training.randomness import RandomState
from ddpjobs.training.states import from_bytes, to_bytes
from ddpjobs.training.tracked import Tracked, pack


class Bookmark(NamedTuple):
    """What one rank needs to go on, beside its tracked state."""

    position: Position
    random: RandomState | None
    """None for a rank that the saved run did not have."""
    trail: dict[str, RandomState]
    asked: str | None = None
    """The reason, if the script had called `job.stop`."""
    on_other_ranks: int | None = None
    """The number of ranks that saved it, if that is not the present one."""


class Saver:
    def __init__(self, session: Session) -> None:
        self._session, self._world = session, session.world
        self.tracked = Tracked(torch.device(session.facts.device))

    def restore(self) -> Bookmark | None:
        """Finds the checkpoint to go on from. Each tracked object gets its state when the script hands it in."""
        session, world = self._session, self._world
        with session.pulse.saving():
            path = world.from_main(lambda: checkpoints.newest_whole(session.folder, session.say))
            if path is None:
                return None
            contents = world.agree(lambda: checkpoints.read_checkpoint(path))
        own = contents.pop(OWN_KEY)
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
        parts = {name: {"value": state, "on_gpu": own["on_gpu"][name]} for name, state in contents.items()}
        self.tracked.resume_from(path, parts | mine["differing"], own["since"], mine["state"])
        session.recorder.event("resume", position.step, path.name)
        others = "" if same_ranks else f" It was saved on {len(ranks)}, and every rank gets rank 0's job.state."
        session.say(f"going on from {position}, on {counted(world.size, 'rank')}.{others}")
        randoms = ranks[world.rank] if world.rank < len(ranks) else {"random": None, "trail": {}}
        # A stop stands until the run has ended by it. Whoever resumes it after that wants it to go on.
        since = world.from_main(lambda: read_manifest(session.folder).attempts[own["attempt"] :])
        stands = all(attempt.state is not State.STOPPED for attempt in since)
        asked = next(filter(None, (rank["asked"] for rank in ranks)), None) if stands else None
        if any(attempt.state is State.COMPLETED for attempt in since):  # So it is with the end by max_steps.
            position = msgspec.structs.replace(position, is_end=False)
        return Bookmark(position, randoms["random"], randoms["trail"], asked, None if same_ranks else len(ranks))

    def check(self) -> None:
        """Refuses now what a save would refuse later."""
        self._world.before_save()
        with self._session.pulse.saving():
            self._world.agree(self.tracked.states)

    def save(self, bookmark: Bookmark, path: Path | None = None) -> float:
        """Returns the seconds that it took. Without a `path`, it is a checkpoint for the run to go on from."""
        session, world = self._session, self._world
        world.before_save()  # Waiting for a rank that hangs must not count as saving.
        with session.pulse.saving(), session.watch.timeline.paused():
            start = time.perf_counter()
            states = world.agree(self.tracked.states)
            digests = self.tracked.digests(states) if world.size > 1 else {}
            mains = world.from_main(lambda: digests)
            mine = {
                "state": pack(self.tracked.state),
                "differing": {name: pack(states[name]) for name in digests if digests[name] != mains.get(name)},
                "position": msgspec.to_builtins(bookmark.position),
                "random": bookmark.random,
                "trail": bookmark.trail,
                "asked": bookmark.asked,
            }
            session.recorder.catch_up()  # A step that a checkpoint holds is never done, or recorded, again.
            ranks = world.collect(to_bytes(mine))
            name = world.from_main(lambda: self._write(path, states, bookmark.position, ranks))
        seconds = time.perf_counter() - start
        session.recorder.event("save", bookmark.position.step, name, seconds)
        return seconds

    def _write(self, named: Path | None, states: dict[str, Any], position: Position, ranks: list[bytes]) -> str:
        folder = self._session.folder
        parts = {name: pack(state) for name, state in states.items()}
        own = {
            "format": FORMAT,
            "attempt": self._session.attempt,
            "position": msgspec.to_builtins(position),
            "since": self.tracked.since,
            "on_gpu": {name: part["on_gpu"] for name, part in parts.items()},
            "ranks": list(map(from_bytes, ranks)),
        }
        path = named or checkpoints.next_checkpoint(folder, position.step)
        checkpoints.write_checkpoint(folder, path, {name: p["value"] for name, p in parts.items()} | {OWN_KEY: own})
        checkpoints.prune(folder, self._session.settings.keep_checkpoints)
        return path.name
