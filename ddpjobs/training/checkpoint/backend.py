"""The interface of a checkpoint back end: the part that decides how a checkpoint lies on disk."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ddpjobs.store.checkpoints import Checkpoint


class CheckpointBackend(Protocol):
    """Every rank makes every call. All get the same result, or the same UsageError."""

    def save(self, step: int, contents: Callable[[], Mapping[str, Any]]) -> Checkpoint:
        """Writes a checkpoint, and then commits it with `store.checkpoints.commit`.

        Only the ranks that write call `contents`, which copies the state to the CPU.
        """

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is not damaged. Raises if the run has checkpoints and all are damaged."""

    def load(self, path: Path) -> dict[str, Any]: ...

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints."""
