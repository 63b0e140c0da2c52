"""The collective calls that training code needs. `rank.runtime.control_plane.ControlPlane` implements them."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

_T = TypeVar("_T")


class Collectives(Protocol):
    rank: int
    size: int

    def all_reduce(self, value: float) -> float: ...
    def all_gather(self, value: _T) -> list[_T]: ...
    def broadcast(self, compute: Callable[[], _T], root: int = 0) -> _T: ...
    def agree(self, compute: Callable[[], _T]) -> _T: ...
    def poll_active(self, count: float, details: object = None) -> tuple[float, list[Any]] | None: ...
