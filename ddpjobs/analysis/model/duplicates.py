"""Whether every rank reads the same samples, by their checksums."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util.log import suppress_and_log

WHOLE_DATASET = 0.75
"""A rank that draws this share of a data set reads all but a dropped batch. A sampler leaves it half at most."""


class _Checksum(NamedTuple):
    value: int
    items: int
    total: int


_Epoch = dict[str, _Checksum]


class Duplication(NamedTuple):
    samples: int | None
    """What each rank draws in a pass, and below of how many. None for a stream."""
    total: int | None
    same_order: bool


def is_duplicated(run: RunData) -> bool:
    with suppress_and_log(NotCheckable):
        return run.once(find_duplication) is not None
    return False


def find_duplication(run: RunData) -> Duplication | None:
    run.require_multiple_ranks()
    rows, by_rank = run.latest("checksums"), defaultdict[int, dict[int, _Epoch]](dict)
    rows = rows.take(rows["name"] != "weights")
    columns = (rows[name].tolist() for name in ("rank", "source", "name", "value", "count", "total"))
    for rank, source, name, *figures in zip(*columns, strict=True):
        by_rank[rank].setdefault(source, {})[name] = _Checksum(*figures)
    if len(by_rank) < run.ranks:
        raise NotCheckable("no DataLoader was seen on every rank")
    # A rank that alone evaluates numbers its passes otherwise, so they are matched by their order.
    passes = list(zip(*([own[source] for source in sorted(own)] for own in by_rank.values()), strict=False))
    verdicts = [verdict for each in passes if (verdict := _is_duplicated(each)) is not None]
    if not verdicts or (not any(verdicts) and _has_random_contents(passes)):
        raise NotCheckable(
            "each rank draws all its indices, and their contents change from pass to pass"
            if verdicts
            else "no pass over the data can be compared"
        )
    if np.mean(verdicts) < 0.5:
        return None

    first = next(each for each in passes if _is_duplicated(each))
    drawn = first[0].get("indices")
    return Duplication(drawn.items if drawn else None, drawn.total if drawn else None, _agree(first, "first batch"))


def _agree(passes: tuple[_Epoch, ...], name: str) -> bool:
    return all(name in each for each in passes) and len({each[name] for each in passes}) == 1


def _reads_all(passes: tuple[_Epoch, ...]) -> bool:
    drawn = [each.get("indices") for each in passes]
    return (
        all(one and one.items >= WHOLE_DATASET * one.total > 0 for one in drawn)
        and len({d and d.total for d in drawn}) == 1
    )


def _is_duplicated(passes: tuple[_Epoch, ...]) -> bool | None:
    """One pass on every rank. None if it cannot tell."""
    has_indices = all("indices" in each for each in passes)
    if _agree(passes, "first batch") and (not has_indices or _agree(passes, "indices")):
        return True
    if has_indices and _reads_all(passes):
        counts = {each["first samples"].items if "first samples" in each else 0 for each in passes}
        return _agree(passes, "first samples") if len(counts) == 1 and counts != {0} else None
    return False if has_indices or all("first batch" in each for each in passes) else None


def _has_random_contents(passes: list[tuple[_Epoch, ...]]) -> bool:
    """As with augmentation. Equal parts of a rank's own then look no different from one data set."""
    firsts = [each[0]["first samples"] for each in passes if _reads_all(each) and "first samples" in each[0]]
    return len({first.value for first in firsts}) > len({first.items for first in firsts})
