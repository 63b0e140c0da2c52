"""The interface of a checkpoint back end: the part that decides how a checkpoint lies on disk."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ddpjobs.store.checkpoints import Checkpoint

_T = TypeVar("_T")


class SaveGroup(Protocol):
    """The ranks that write one checkpoint: the `ControlPlane`, or in an asynchronous save their writer threads."""

    rank: int
    size: int

    def all_gather(self, value: _T) -> list[_T]: ...
    def gather(self, value: _T) -> list[_T]: ...
    def broadcast(self, compute: Callable[[], _T], root: int = 0) -> _T: ...
    def agree(self, compute: Callable[[], _T]) -> _T: ...


class CheckpointBackend(Protocol):
    """Every rank makes every call. All get the same result, or the same UsageError.

    `save` may run on a writer thread while training goes on. So it communicates only through `group`, and uses
    neither a process group nor a GPU.
    """

    def save(self, group: SaveGroup, number: int, step: int, contents: Callable[[], Mapping[str, Any]]) -> Checkpoint:
        """Writes a checkpoint. Once every part has been read back from disk, commits it with `checkpoints.commit`.

        Only the ranks that write call `contents`.
        """

    def damage(self, group: SaveGroup, path: Path) -> str | None:
        """What is wrong with a checkpoint, if anything. Raises if it cannot be read, since it may then be intact."""

    def load(self, group: SaveGroup, path: Path) -> dict[str, Any]: ...

    def delete(self, path: Path) -> None:
        """Only rank 0 calls it."""
