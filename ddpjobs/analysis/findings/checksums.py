"""duplicated-data and replicas-diverged: what the ranks' checksums show when they are laid side by side."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis import phrases
from ddpjobs.analysis.answers import Finding
from ddpjobs.analysis.findings.remedies import remedy
from ddpjobs.analysis.record import Record, Undecided
from ddpjobs.config.words import counted

WHOLE = 0.75
"""A rank that draws this share of a data set reads all but a dropped batch. A sampler leaves it half at most."""


class _Sum(NamedTuple):
    value: int
    items: int
    total: int


_Pass = dict[str, _Sum]


def duplicated_data(record: Record) -> Finding | None:
    record.needs_peers()
    rows, by_rank = record.latest("checksums"), defaultdict[int, dict[int, _Pass]](dict)
    rows = rows.take(rows["name"] != "weights")
    columns = (rows[name].tolist() for name in ("rank", "source", "name", "value", "count", "total"))
    for rank, source, name, *figures in zip(*columns, strict=True):
        by_rank[rank].setdefault(source, {})[name] = _Sum(*figures)
    if len(by_rank) < record.ranks:
        raise Undecided("no DataLoader was seen on every rank")
    # A rank that alone evaluates numbers its passes otherwise, so they are matched by their order.
    passes = list(zip(*([own[source] for source in sorted(own)] for own in by_rank.values()), strict=False))
    verdicts = [verdict for each in passes if (verdict := _is_duplicated(each)) is not None]
    if not verdicts or (not any(verdicts) and _has_random_contents(passes)):
        raise Undecided(
            "each rank draws all its indices, and their contents change from pass to pass"
            if verdicts
            else "no pass over the data can be compared"
        )
    if np.mean(verdicts) < 0.5:
        return None

    first = next(each for each in passes if _is_duplicated(each))
    drawn, in_step = first[0].get("indices"), _agree(first, "first batch")
    what = f"the same {drawn.items:,} samples of {drawn.total:,}" if drawn else "the same batches"
    steps, ranks = record.warm, record.ranks
    return Finding(
        cause="duplicated-data",
        ranks=list(range(ranks)),
        lost_seconds=steps.over_the_run(steps.mean * (1 - 1 / ranks)) if steps else None,
        evidence=f"Each of the {ranks} ranks reads {what}, so an epoch does its work {ranks} times."
        + " They even read them in the same order, so together they learn no more than one would." * in_step,
        fix=remedy(record, "split")
        if drawn
        else "give each rank its part: itertools.islice(stream, rank, None, world_size)",
        figures={"copies": ranks, "samples_each": drawn.items if drawn else None, "same_order": in_step},
        predicted_speedup=float(ranks),
    )


def _agree(passes: tuple[_Pass, ...], name: str) -> bool:
    return all(name in each for each in passes) and len({each[name] for each in passes}) == 1


def _reads_all(passes: tuple[_Pass, ...]) -> bool:
    drawn = [each.get("indices") for each in passes]
    return all(one and one.items >= WHOLE * one.total > 0 for one in drawn) and len({d and d.total for d in drawn}) == 1


def _is_duplicated(passes: tuple[_Pass, ...]) -> bool | None:
    """One pass on every rank. None if it cannot tell."""
    has_indices = all("indices" in each for each in passes)
    if _agree(passes, "first batch") and (not has_indices or _agree(passes, "indices")):
        return True
    if has_indices and _reads_all(passes):
        counts = {each["first samples"].items if "first samples" in each else 0 for each in passes}
        return _agree(passes, "first samples") if len(counts) == 1 and counts != {0} else None
    return False if has_indices or all("first batch" in each for each in passes) else None


def _has_random_contents(passes: list[tuple[_Pass, ...]]) -> bool:
    """As with augmentation. Equal parts of a rank's own then look no different from one data set."""
    firsts = [each[0]["first samples"] for each in passes if _reads_all(each) and "first samples" in each[0]]
    return len({first.value for first in firsts}) > len({first.items for first in firsts})


def replicas_diverged(record: Record) -> Finding | None:
    record.needs_peers()
    sums = record.latest("checksums").where(name="weights")
    compared = [
        (step, dict(zip(rows["rank"].tolist(), rows["value"].tolist(), strict=True)))
        for (step, *_), rows in sums.groups("step", "source", "count", "total")
        if len(set(rows["rank"].tolist())) > 1
    ]
    if not compared:
        raise Undecided("no two ranks' weights have checksums of the same step")
    differing = [(step, values) for step, values in compared if len(set(values.values())) > 1]
    if not differing or (len(differing) == 1 and differing[0][0] != compared[-1][0]):
        return None
    has_ddp = bool(len(record.latest("network").where(name="latency")))
    exchanges = record.habit("gradient_bytes", table="network") is not None
    steps = record.warm
    if not has_ddp and len(differing) == len(compared) and steps and steps.sync.mean() > steps.mean / 100:
        raise Undecided("without DDP, each rank may hold its own part of the model")

    (step, _), (_, values) = differing[0], differing[-1]
    usual = Counter(value for _, value in sorted(values.items())).most_common(1)[0][0]
    ranks = sorted(rank for rank, value in values.items() if value != usual)
    joined = np.flatnonzero((steps.samples == 0).any(axis=1)).tolist() if steps else []
    if 0 < len(joined) < record.ranks:
        ranks = joined
    equal = max((before for before, _ in compared if before < step), default=None)
    evidence = f"The weights of {phrases.ranks(ranks)} differ from the others' at step {step}"
    evidence += "" if equal is None else f", having been equal at step {equal}"
    evidence += f"; so it is in {len(differing)} of {counted(len(compared), 'checksum')}."
    lost = 0.0
    if not exchanges and (has_ddp or not steps or not steps.sync.mean() > steps.mean / 100):
        evidence += " No gradients are exchanged, so the rank that saves learns from its own samples alone."
        fix = "call the DDP model itself, not model.module, and let a step's last backward pass run outside no_sync()"
        fix = fix if has_ddp else "model = DistributedDataParallel(model)"
        lost = steps.over_the_run(steps.mean * (1 - 1 / record.ranks)) if steps else 0.0
    elif joined:
        evidence += (
            " A rank that waits in Join skips its optimizer's steps, and only the weights are copied afterwards."
        )
        fix = f"leave out Join: {remedy(record, 'even')}"
    else:
        fix = (
            "make every rank change its weights alike: the same learning rate, schedule and skipped steps,"
            " and no parameter that is added or set after DDP has wrapped the model"
        )
    return Finding(
        cause="replicas-diverged",
        ranks=ranks,
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={"first_step": step, "last_equal_step": equal, "checksums": len(compared), "differing": len(differing)},
        predicted_speedup=None,
    )
