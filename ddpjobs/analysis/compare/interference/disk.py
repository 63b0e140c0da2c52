"""disk-wait: the run or its loaders wait longer for storage.

State D is any wait in the kernel that a signal does not end, as for the GPU driver's locks. So it counts only where the
kernel names a function of storage, or names none that is known while the process really moves bytes.
"""

import math
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.compare.interference.pair import TOO_FEW_SAMPLES, PairedRun, RunPair, StepCost
from ddpjobs.analysis.model.processes import (
    GPU_DRIVER,
    LOCAL_STORAGE,
    NO_STORAGE,
    REMOTE_STORAGE,
    Processes,
)
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import units

MIN_BYTES_PER_SECOND = 5e5
"""Logs and ddpjobs's own journal stay below it."""
MAX_CHANCE = 0.15
"""That samples would show so much waiting if it had not grown."""
DEVIATIONS = 2.0
"""Samples are few. Where they come within so many standard errors of the counters' bound, that is the cost."""

_COPY = """copy the data to the node first, as with --setup 'cp -r DATA "$TMPDIR"', and write there too"""
_SPARE = "read the data from memory, as after --setup 'cp -r DATA /dev/shm'; write less often; or run fewer at a time"


class StorageWait(NamedTuple):
    """Of some processes, for storage."""

    share: float = 0.0
    """Of their time."""
    error: float = 0.0
    """The standard error of that share. The kernel's own count has none."""
    bytes_per_second: float = 0.0
    function: str = ""
    is_named: bool = True
    """Whether the kernel says that it is storage, by its count or by most of the functions."""


def disk_wait(pair: RunPair) -> StepCost | None:
    return pair.worst(_on_rank)


def _on_rank(pair: RunPair, rank: int) -> StepCost | None:
    main, loaders = pair.slower.main(rank), pair.slower.loaders(rank)
    groups: list[tuple[Processes | None, Processes, bool]] = [(pair.baseline.main(rank), main, False)]
    groups += [(pair.baseline.loaders(rank), loaders, True)] if loaders else []
    costs, error = [], None
    for before, after, are_loaders in groups:
        try:
            costs.append(_cost(pair, rank, before, after, are_loaders=are_loaders))
        except NotCheckable as why:
            error = why
    worst = max(filter(None, costs), key=lambda cost: cost.seconds, default=None)
    if error and not (worst and pair.matters(worst.seconds)):
        raise error
    return worst


def _wait(processes: Processes) -> StorageWait:
    moved = processes.rate("read_bytes") + processes.rate("written_bytes")
    named = processes.seen_in(LOCAL_STORAGE, REMOTE_STORAGE)
    seen = named | (processes.held & ~processes.seen_in(GPU_DRIVER, NO_STORAGE) & (moved >= MIN_BYTES_PER_SECOND))
    moved, function, count = moved * processes.at_once, processes.commonest(seen), len(processes)
    counted = processes.rate("disk_seconds")
    if counted <= 1 and counted >= named.mean() / 2:  # It leaves out most waits for a network file system.
        return StorageWait(counted, 0.0, moved, function)
    if named.any() and moved >= MIN_BYTES_PER_SECOND and (missed := processes.missed_sleep):
        return StorageWait(float(seen.mean()) + missed, 0.0, moved, function)
    likely = (seen.sum() + 0.5) / (count + 1)
    error = math.sqrt(likely * (1 - likely) / count)
    return StorageWait(float(seen.mean()), error, moved, function, is_named=bool(3 * named.sum() >= seen.sum()))


def _cost(
    pair: RunPair, rank: int, before: Processes | None, after: Processes, *, are_loaders: bool
) -> StepCost | None:
    old, new = _wait(before) if before else StorageWait(), _wait(after)
    # The counters bound what the samples estimate: a wait is time asleep, and loaders cost only what the rank waits.
    most = pair.growth("data", rank=rank) if are_loaders else pair.added(before.asleep if before else 0, after.asleep)
    outside_passes = pair.lost - pair.growth("compute", "sync", rank=rank)
    if not new.is_named and not are_loaders:
        most = min(most, outside_passes)
    if not pair.matters(most := pair.lost if math.isnan(most) else most):
        return None
    if not pair.matters(seconds := pair.added(old.share, new.share)):
        _raise_if_inconclusive(pair, rank, after, new)
        return None
    usual = old.share + old.error
    if not are_loaders and outside_passes >= pair.lost / 2:  # Then it cannot have waited longer than it spent there.
        usual = min(usual, 1 - pair.baseline.phase("compute", "sync", rank=rank) / pair.baseline.period)
    if new.error and _chance(new.share, len(after), -pair.added(usual, 0) / pair.slower.period) > MAX_CHANCE:
        raise NotCheckable(TOO_FEW_SAMPLES)
    if seconds + DEVIATIONS * new.error * pair.slower.period >= most:
        seconds = most
    return StepCost(
        seconds=seconds,
        ranks=[rank],
        evidence=_evidence(pair, rank, old, new, are_loaders=are_loaders),
        fix=_COPY if REMOTE_STORAGE.match(new.function) else _SPARE,
        figures={
            "waiting_share": new.share,
            "baseline_waiting_share": old.share,
            "bytes_per_second": None if math.isnan(new.bytes_per_second) else new.bytes_per_second,
            "waits_in": new.function or None,
            "in_loaders": are_loaders,
        },
        is_in_loading=are_loaders or pair.growth("data", rank=rank) >= seconds / 2,
    )


def _chance(share: float, samples: int, true_share: float) -> float:
    """That at least this share of the samples falls into a wait. It is the tail of the binomial distribution."""
    p = float(np.clip(true_share, 1e-9, 1 - 1e-9))
    seen = np.arange(samples + 1)
    ways = np.r_[0, np.log((samples - seen[:-1]) / seen[1:]).cumsum()]
    return float(np.exp(ways + seen * math.log(p) + (samples - seen) * math.log(1 - p))[round(share * samples) :].sum())


def _raise_if_inconclusive(pair: RunPair, rank: int, processes: Processes, wait: StorageWait) -> None:
    """It sleeps longer, and was not seen to wait for storage. That need not mean that it does not."""
    unnamed = processes.held & (processes.rows["waits_in"] == "")
    if pair.matters(float(unnamed.mean()) * pair.slower.period) and not wait.share:
        raise NotCheckable(
            "the kernel did not tell where it waits in state D, and a network file system need show no bytes"
        )
    is_elsewhere = np.any(processes.held & processes.seen_in(GPU_DRIVER, NO_STORAGE))
    if (
        wait.bytes_per_second >= MIN_BYTES_PER_SECOND
        and pair.matters(pair.growth("data", rank=rank))
        and not is_elsewhere
    ):
        raise NotCheckable(
            f"it moves {units.size(wait.bytes_per_second)} a second, but its main threads were not seen to wait"
            " longer for that, and other threads are not sampled"
        )


def _evidence(pair: RunPair, rank: int, old: StorageWait, new: StorageWait, *, are_loaders: bool) -> str:
    subject = f"the loaders of {pair.who(rank)} wait" if are_loaders else f"{pair.who(rank)} waits"
    where = "a network file system" if REMOTE_STORAGE.match(new.function) else "the disk"
    text = f"{units.sentence(subject)} for {where} in {units.share(new.share)} of"
    text += f" {'the samples' if new.error else 'the time'}, against {units.share(old.share)}"
    text += f", most often in the kernel's {new.function}." if new.function else "."
    if new.bytes_per_second >= MIN_BYTES_PER_SECOND and old.bytes_per_second >= 0:
        text += f" A step reads and writes {_a_step(pair.slower, new)} at {units.size(new.bytes_per_second)} a second,"
        text += f" against {_a_step(pair.baseline, old)} at {units.size(old.bytes_per_second)} a second."
    line = pair.slower.run.busiest_line([rank], role="worker" if are_loaders else "rank")
    return f"{text} The busiest line is {line}." if line else text


def _a_step(side: PairedRun, wait: StorageWait) -> str:
    return units.size(wait.bytes_per_second * side.period)
