"""The place of an iterator that the script reads by `next`, or that several of its loops share."""

import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddpjobs.training.checkpoint.digests import digest
from ddpjobs.training.state.dataloaders import PASSES, LoaderEpochs, end_pass, pass_of, place_of
from ddpjobs.training.state.values import encode, extent
from ddpjobs.util.errors import UsageError

MAX_SKIPPED = 10_000_000

_WRAPPERS = GeneratorType, zip, map, filter, enumerate, itertools.islice, itertools.chain, itertools.repeat
_COUNTED = tuple(map(type, map(iter, ([0], (), range(0), {0: 0}, "", {0: 0}.items(), {0: 0}.values()))))
_ADVICE = "Give it to job.steps, or read a DataLoader instead: by iter(loader), or by `while True: yield from loader`."


def parts_of(iterator: object, depth: int = 6) -> Iterator[Any]:
    """It, and the iterators that it reads from."""
    yield iterator
    if depth and not isinstance(iterator, (_BaseDataLoaderIter, *_COUNTED)):
        for held in gc.get_referents(iterator):
            for part in held if type(held) is tuple and len(held) < 16 else [held]:
                if hasattr(type(part), "__next__") and not hasattr(part, "write"):
                    yield from parts_of(part, depth - 1)


def marks_of(iterator: object, key_of: Callable[[object], str | None], name: str) -> list[dict[str, Any]]:
    """One for each of its parts. `key_of` gives the key of a DataLoader."""
    marks: list[dict[str, Any]] = []
    for part in parts_of(iterator):
        if isinstance(part, _BaseDataLoaderIter):
            marks.append({"loader": key_of(own.loader()) if (own := pass_of(part)) else None, **place_of(part)})
        elif isinstance(part, GeneratorType):
            frame = part.gi_frame if part.gi_suspended else None
            if frame and frame.f_globals.get("__name__", "").startswith("ddpjobs."):
                raise UsageError(
                    f"{name} reads a job.loader outside job.steps, where its place is not saved. Give the loader to"
                    " job.steps, or read a DataLoader of your own."
                )
            marks.append({"line": frame.f_lasti if frame else None})
        elif isinstance(part, _COUNTED):
            marks.append({"left": operator.length_hint(part)})
        elif isinstance(part, itertools.count):
            marks.append({"count": repr(part)})
        elif not isinstance(part, _WRAPPERS):
            raise UsageError(
                f"the place of {name}, which reads from a {type(part).__name__}, cannot be saved. {_ADVICE}"
            )
    return marks


def contents_of(iterator: object) -> str:
    """A digest of the lists that it is in the middle of. They may have been shuffled, and be held by no variable."""
    lists = [gc.get_referents(part) for part in parts_of(iterator) if isinstance(part, _COUNTED[:2])]
    return digest([encode(one, lambda tensor: tensor) for one in lists if extent(one, MAX_SKIPPED)])


def advanced(
    iterator: Any, marks: list[dict[str, Any]], loaders: dict[str, Any], passes: LoaderEpochs, name: str
) -> Any:
    """The iterator at the saved place. Of a DataLoader, no pass is read but the one that was under way."""
    places = [mark for mark in marks if isinstance(loaders.get(mark.get("loader") or ""), DataLoader)]
    is_bare = len(marks) == len(places) == 1

    def is_there(fields: tuple[str, ...] = ("line", "pass", "batches", "left", "count")) -> bool:
        now = marks_of(iterator, lambda _: None, name) if hasattr(iterator, "__next__") else []
        return len(now) == len(marks) and all(
            mine.get(field) == theirs.get(field) for mine, theirs in zip(now, marks, strict=True) for field in fields
        )

    if is_there():
        return iterator
    try:
        for place in places:
            loader = loaders[place["loader"]]
            is_open = False
            for part in parts_of(iterator):
                if (own := pass_of(part)) and own.loader() is loader:
                    is_open = own.number == place["pass"] and not is_bare and part._num_yielded <= place["batches"]
                    if not (is_open or is_bare):
                        end_pass(part)
            if not is_open:  # A wrapper is asked for the last batch itself, so that it stands where it stood.
                passes.goals[id(loader)] = place | {"batches": max(0, place["batches"] - (not is_bare))}
            if is_bare:
                vars(loader)[PASSES] = place["pass"]
                return iter(loader)
        for _ in range(MAX_SKIPPED if hasattr(iterator, "__next__") else 0):
            has_ended = next(iterator, marks) is marks
            if places and is_there(("line", "pass", "batches")):  # The passes that were left out may be counted.
                _catch_up(iterator, marks)
            if is_there():
                return iterator
            if has_ended or any(_is_past(part, places, loaders) for part in parts_of(iterator)):
                break
    finally:
        passes.goals.clear()
    raise cannot_reach(name)


def _catch_up(iterator: object, marks: list[dict[str, Any]]) -> None:
    for part, mark in zip(list(parts_of(iterator)), marks, strict=True):
        for _ in range(MAX_SKIPPED):
            if (
                operator.length_hint(part) <= mark["left"]
                if "left" in mark
                else mark.get("count") in (None, repr(part))
            ):
                break
            next(part)


def _is_past(part: object, places: list[dict[str, Any]], loaders: dict[str, Any]) -> bool:
    own = pass_of(part)
    return bool(own) and any(
        own and own.loader() is loaders[one["loader"]] and own.number > one["pass"] for one in places
    )


def cannot_reach(name: str) -> UsageError:
    return UsageError(f"{name} cannot be brought back to the place at which it was saved. {_ADVICE}")
