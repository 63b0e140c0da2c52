"""Handles `enumerate`, `zip` and the like around job.steps or job.epochs, where a resumed loop yields fewer items."""

import ctypes
import gc
import itertools
from types import GeneratorType

from ddpjobs.util.errors import UsageError

_COUNTING = zip, itertools.islice, itertools.zip_longest, itertools.accumulate, itertools.pairwise
_PASS_THROUGH = enumerate, map, itertools.chain


def refuse_counting_wrappers() -> None:
    """Call it inside the loop's generator."""
    for wrapper in _wrappers_of_running_loop(_COUNTING):
        name = type(wrapper).__name__
        raise UsageError(
            f"{name}() around job.steps or job.epochs cannot be resumed, because its position is not saved."
            f" Move it inside, as in job.steps({name}(...)). To limit the steps, use job.steps(loader, max_steps=N)."
        )


def advance_enumerates(count: int) -> None:
    """Call it inside the loop's generator, before its first item. `enumerate` reads its count once it has the item."""
    for counter in _wrappers_of_running_loop((enumerate,)) if count else ():
        index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)  # Python offers no way to set it.
        if index.value != counter.__reduce__()[1][1]:
            raise UsageError(
                "enumerate() around job.steps or job.epochs cannot be resumed on this version of Python."
                " Write job.steps(enumerate(loader)), or use the number that job.epochs yields."
            )
        index.value += count


def _wrappers_of_running_loop(kinds: tuple[type, ...]) -> list[object]:
    """The wrappers of the generator that is running now. An outer loop's generator is suspended meanwhile."""
    return [obj for obj in gc.get_objects() if type(obj) in kinds and _reads_a_running_generator(obj)]


def _reads_a_running_generator(wrapper: object) -> bool:
    held = [one for part in gc.get_referents(wrapper) for one in (part if type(part) is tuple else [part])]
    is_running = any(isinstance(one, GeneratorType) and one.gi_running for one in held)
    return is_running or any(isinstance(one, _PASS_THROUGH) and _reads_a_running_generator(one) for one in held)
