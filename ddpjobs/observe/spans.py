"""`ddpjobs.span`, for any process of a job. It loads neither torch nor numpy."""

import functools
import os
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ddpjobs.observe.record_pipe import RecordSender
from ddpjobs.store.schema import SPANS, Row, Table

_P = ParamSpec("_P")
_R = TypeVar("_R")

_sinks: dict[int, Callable[[Table, Row], None]] = {}
"""By process id, so that a forked child does not take its parent's."""


def record_here(add: Callable[[Table, Row], None]) -> None:
    """For a rank, whose spans need no pipe."""
    _sinks[os.getpid()] = add


def span(name: str) -> "Span":
    """Times a block, as `with ddpjobs.span("augment"):`, or each call of a function, as a decorator.

    It works in a rank and in all its child processes. Outside a job it does nothing.
    """
    return Span(name)


class Span:
    """Times a block on the host."""

    __slots__ = ("_began", "_fields", "_start")

    def __init__(self, name: str, step: int = -1, *, barrier: bool = False) -> None:
        """Without a `step`, it gets the one that its rank was in."""
        self._fields = str(name), int(barrier), step

    def __enter__(self) -> None:
        self._start, self._began = time.time(), time.perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds, pid = time.perf_counter() - self._began, os.getpid()
        if (add := _sinks.get(pid)) is None:
            add = _sinks[pid] = RecordSender().add
        add(SPANS, (*self._fields, self._start, seconds, pid))

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def timed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Span(self._fields[0]):
                return function(*args, **kwargs)

        return timed
