"""A run's checkpoints, whichever back end wrote each: which to resume from, and which to delete."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from ddpjobs.store import checkpoints
from ddpjobs.store.checkpoints import SHARDED, SINGLE_FILE, Checkpoint
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.training.checkpoint.backend import CheckpointBackend, SaveGroup
from ddpjobs.training.checkpoint.sharded import ShardedBackend
from ddpjobs.training.checkpoint.single_file import SingleFileBackend
from ddpjobs.util.errors import UsageError
from ddpjobs.util.files import remove_temporaries
from ddpjobs.util.log import log, suppress_and_log


class RunCheckpoints:
    """Every rank makes every call. All get the same result, or the same UsageError."""

    def __init__(self, folder: RunFolder, group: SaveGroup) -> None:
        self._folder, self._group = folder, group
        self.single_file, self.sharded = SingleFileBackend(folder), ShardedBackend(folder)
        self._backends: dict[str, CheckpointBackend] = {SINGLE_FILE: self.single_file, SHARDED: self.sharded}

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is not damaged. Raises if the run has checkpoints and all are damaged.

        Also renames the newer ones that are damaged, and recovers or deletes the temporary files that a kill left.
        """
        for temporary, checkpoint in self._group.broadcast(self._uncommitted).items():
            with suppress_and_log(UsageError):  # It cannot be read.
                if not self._backends[checkpoint.backend].damage(self._group, temporary):
                    self._group.broadcast(partial(self._recover, temporary, checkpoint))
        damaged: dict[Path, str] = {}
        intact = None
        for checkpoint in reversed(self._group.broadcast(self._candidates)):
            if checkpoint.backend not in self._backends:
                raise UsageError(
                    f"the checkpoint {checkpoint.path} was written by the back end {checkpoint.backend!r}, which this"
                    " version of ddpjobs does not have. Upgrade ddpjobs."
                )
            if not (damage := self._backends[checkpoint.backend].damage(self._group, checkpoint.path)):
                intact = checkpoint
                break
            damaged[checkpoint.path] = damage
        self._group.broadcast(lambda: self._report(damaged, intact))
        return intact

    def load(self, path: Path) -> dict[str, Any]:
        return self._backend_of(path).load(self._group, path)

    def check_only_copy(self, path: Path) -> None:
        """Raises if a checkpoint for which no older one can stand in is missing or damaged."""
        exists = self._group.broadcast(path.exists)
        if damage := self._backend_of(path).damage(self._group, path) if exists else "it is missing":
            raise UsageError(
                f"the checkpoint {path} is damaged ({damage}). Restore it from a backup, or start a new run."
            )

    def prune(self, group: SaveGroup, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints. It may run on a writer thread."""
        group.broadcast(lambda: self._prune(keep))

    def _backend_of(self, path: Path) -> CheckpointBackend:
        return self.sharded if path.suffix == checkpoints.SHARDED_SUFFIX else self.single_file

    def _uncommitted(self) -> dict[Path, Checkpoint]:
        """The save that a kill has cut short, by its temporary path. It may have lacked only its check."""
        number = max((one.number for one in checkpoints.list_checkpoints(self._folder)), default=0) + 1
        temporaries = self._folder.checkpoints.glob(f".resume-{number:06d}-*")
        found = {path: checkpoints.named_checkpoint(path.with_name(path.stem[1:])) for path in temporaries}
        return {path: checkpoint for path, checkpoint in found.items() if checkpoint}

    def _recover(self, temporary: Path, checkpoint: Checkpoint) -> None:
        with suppress_and_log(OSError):
            for path in temporary.iterdir() if temporary.is_dir() else [temporary]:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            temporary.rename(checkpoint.path)
            checkpoints.commit(self._folder, checkpoint)

    def _candidates(self) -> list[Checkpoint]:
        """Without a framework's: the script trained with one before it called ddpjobs.init."""
        self.sharded.remove_temporaries()
        for pattern in ("*.pt", "resume-*.json"):
            remove_temporaries(self._folder.checkpoints, pattern)
        return [one for one in checkpoints.list_checkpoints(self._folder) if not one.is_a_frameworks]

    def _report(self, damaged: dict[Path, str], intact: Checkpoint | None) -> None:
        for path, damage in damaged.items():
            if not intact:
                raise UsageError(
                    f"the checkpoint {path} is damaged ({damage}), and the run has no intact older one."
                    f" Restore it from a backup, or move resume-*{path.suffix} away to train from the start."
                )
            log.warning(f"the checkpoint {path.name} is damaged ({damage}). Using {intact.path.name} instead.")
            with suppress_and_log(OSError):
                path.rename(f"{path}.damaged")
        checkpoints.report_unreadable_records(self._folder, intact or checkpoints.latest_checkpoint(self._folder))

    def _prune(self, keep: int) -> None:
        for checkpoint in checkpoints.list_checkpoints(self._folder)[:-keep]:
            if backend := self._backends.get(checkpoint.backend):
                with suppress_and_log(OSError):
                    checkpoints.uncommit(self._folder, checkpoint)
                    backend.delete(checkpoint.path)
