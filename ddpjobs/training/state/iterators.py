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
from ddpjobs.training.state.dataloaders import EPOCH_COUNT, DataLoaderTracker, end_epoch, epoch_of, position_of
from ddpjobs.training.state.values import encode, plain_size
from ddpjobs.util.errors import UsageError

MAX_SKIPPED = 10_000_000

_WRAPPERS = GeneratorType, zip, map, filter, enumerate, itertools.islice, itertools.chain, itertools.repeat
_SIZED = tuple(map(type, map(iter, ([0], (), range(0), {0: 0}, "", {0: 0}.items(), {0: 0}.values()))))
_ADVICE = "Give it to job.steps, or read a DataLoader instead: by iter(loader), or by `while True: yield from loader`."


def nested_iterators(iterator: object, depth: int = 6) -> Iterator[Any]:
    """It, and the iterators that it reads from."""
    yield iterator
    if depth and not isinstance(iterator, (_BaseDataLoaderIter, *_SIZED)):
        for held in gc.get_referents(iterator):
            for part in held if type(held) is tuple and len(held) < 16 else [held]:
                if hasattr(type(part), "__next__") and not hasattr(part, "write"):
                    yield from nested_iterators(part, depth - 1)


def positions_of(iterator: object, key_of: Callable[[object], str | None], name: str) -> list[dict[str, Any]]:
    """One for each of its parts. `key_of` gives the key of a DataLoader."""
    positions: list[dict[str, Any]] = []
    for part in nested_iterators(iterator):
        if isinstance(part, _BaseDataLoaderIter):
            positions.append(
                {"loader": key_of(epoch.loader()) if (epoch := epoch_of(part)) else None, **position_of(part)}
            )
        elif isinstance(part, GeneratorType):
            frame = part.gi_frame if part.gi_suspended else None
            if frame and frame.f_globals.get("__name__", "").startswith("ddpjobs."):
                raise UsageError(
                    f"{name} reads a job.loader outside job.steps, where its place is not saved. Give the loader to"
                    " job.steps, or read a DataLoader of your own."
                )
            positions.append({"line": frame.f_lasti if frame else None})
        elif isinstance(part, _SIZED):
            positions.append({"left": operator.length_hint(part)})
        elif isinstance(part, itertools.count):
            positions.append({"count": repr(part)})
        elif not isinstance(part, _WRAPPERS):
            raise UsageError(
                f"the place of {name}, which reads from a {type(part).__name__}, cannot be saved. {_ADVICE}"
            )
    return positions


def contents_digest(iterator: object) -> str:
    """A digest of the lists that it is in the middle of. They may have been shuffled, and be held by no variable."""
    lists = [gc.get_referents(part) for part in nested_iterators(iterator) if isinstance(part, _SIZED[:2])]
    return digest([encode(one, lambda tensor: tensor) for one in lists if plain_size(one, MAX_SKIPPED)])


def advance(
    iterator: Any, positions: list[dict[str, Any]], loaders: dict[str, Any], tracker: DataLoaderTracker, name: str
) -> Any:
    """The iterator at the saved place. Of a DataLoader, no pass is read but the one that was under way."""
    loader_positions = [
        position for position in positions if isinstance(loaders.get(position.get("loader") or ""), DataLoader)
    ]
    is_bare = len(positions) == len(loader_positions) == 1

    def is_there(fields: tuple[str, ...] = ("line", "pass", "batches", "left", "count")) -> bool:
        now = positions_of(iterator, lambda _: None, name) if hasattr(iterator, "__next__") else []
        return len(now) == len(positions) and all(
            mine.get(field) == theirs.get(field)
            for mine, theirs in zip(now, positions, strict=True)
            for field in fields
        )

    if is_there():
        return iterator
    try:
        for loader_position in loader_positions:
            loader = loaders[loader_position["loader"]]
            is_open = False
            for part in nested_iterators(iterator):
                if (epoch := epoch_of(part)) and epoch.loader() is loader:
                    is_open = (
                        epoch.number == loader_position["pass"]
                        and not is_bare
                        and part._num_yielded <= loader_position["batches"]
                    )
                    if not (is_open or is_bare):
                        end_epoch(part)
            if not is_open:  # A wrapper is asked for the last batch itself, so that it stands where it stood.
                tracker.targets[id(loader)] = loader_position | {
                    "batches": max(0, loader_position["batches"] - (not is_bare))
                }
            if is_bare:
                vars(loader)[EPOCH_COUNT] = loader_position["pass"]
                return iter(loader)
        for _ in range(MAX_SKIPPED if hasattr(iterator, "__next__") else 0):
            has_ended = next(iterator, positions) is positions
            if loader_positions and is_there(
                ("line", "pass", "batches")
            ):  # The passes that were left out may be counted.
                _catch_up(iterator, positions)
            if is_there():
                return iterator
            if has_ended or any(_is_past(part, loader_positions, loaders) for part in nested_iterators(iterator)):
                break
    finally:
        tracker.targets.clear()
    raise cannot_advance_error(name)


def _catch_up(iterator: object, positions: list[dict[str, Any]]) -> None:
    for part, position in zip(list(nested_iterators(iterator)), positions, strict=True):
        for _ in range(MAX_SKIPPED):
            if (
                operator.length_hint(part) <= position["left"]
                if "left" in position
                else position.get("count") in (None, repr(part))
            ):
                break
            next(part)


def _is_past(part: object, loader_positions: list[dict[str, Any]], loaders: dict[str, Any]) -> bool:
    epoch = epoch_of(part)
    return bool(epoch) and any(
        epoch and epoch.loader() is loaders[one["loader"]] and epoch.number > one["pass"] for one in loader_positions
    )


def cannot_advance_error(name: str) -> UsageError:
    return UsageError(f"{name} cannot be brought back to the place at which it was saved. {_ADVICE}")
