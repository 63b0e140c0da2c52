"""Work that numpy, ISA-L and the disk can do on several cores at once."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 4

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def each(work: Callable[[_Item], _Result], items: Sequence[_Item], *, ahead: int) -> Iterator[_Result]:
    """As `map`, with at most so many results under way or waiting to be taken."""
    if min(len(items), ahead) <= 1:
        yield from map(work, items)
        return
    begun: deque[Future[_Result]] = deque()
    rest: Sequence[_Item] = ()
    with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        for place, item in enumerate(items):
            if len(begun) == ahead:
                yield begun.popleft().result()
            try:
                begun.append(pool.submit(work, item))
            except RuntimeError:  # No thread can start, as while Python exits.
                rest = items[place:]
                break
        while begun:
            yield begun.popleft().result()
    yield from map(work, rest)
