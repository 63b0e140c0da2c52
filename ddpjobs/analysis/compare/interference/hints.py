"""Observations about a slow-down that prove no cause, but tell the user where to look."""

from collections.abc import Iterator, Mapping

from ddpjobs.analysis.compare.interference.pair import RunPair, StepCost
from ddpjobs.analysis.model.processes import GPU_DRIVER, NO_STORAGE, STORAGE
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

MOSTLY = 0.5
"""Of the slow-down. If the causes together explain less, a note says so."""


def hints(pair: RunPair, named: Mapping[str, StepCost]) -> Iterator[str]:
    explained = sum(cost.seconds for cost in named.values()) / pair.lost
    if named and explained < MOSTLY:
        yield f"Only {units.share(explained)} of the slow-down is explained."
    with suppress_and_log(NotCheckable):
        rank = min(range(pair.slower.run.ranks), key=lambda rank: pair.growth("sync", rank=rank))
        if not named and not pair.differs_in and (line := pair.slower.run.busiest_line([rank], role="rank")):
            yield f"The slowest line is {line}."
        if "disk-wait" not in named:
            yield from _state_d(pair, rank, driver_is_named="host-sync" in named)
        if explained < MOSTLY and not pair.differs_in:
            yield from _slower_cores(pair, rank)


def _state_d(pair: RunPair, rank: int, *, driver_is_named: bool) -> Iterator[str]:
    main = pair.slower.main(rank)
    function = main.commonest(main.in_state_d)
    is_known = driver_is_named and GPU_DRIVER.match(function)
    if is_known or not pair.matters(float(main.in_state_d.mean()) * pair.slower.period):
        return
    state = f"state D, in {function}" if function else "state D"
    text = f"{units.sentence(pair.who(rank))} was blocked in the kernel ({state})"
    text += f" in {main.in_state_d.sum():,} of {counted(len(main), 'sample')}."
    if GPU_DRIVER.match(function):
        yield f"{text} That function is part of the GPU driver."
    elif NO_STORAGE.match(function):
        yield f"{text} That function does not wait for storage."
    elif STORAGE.match(function):
        yield f"{text} That function waits for storage, but the wait was not clearly longer than in the faster run."
    else:
        yield f"{text} Any driver or lock can cause that state, so storage is not necessarily to blame."


def _slower_cores(pair: RunPair, rank: int) -> Iterator[str]:
    old, new = (side.main(rank).rate("cpu_seconds") * side.period for side in (pair.baseline, pair.slower))
    if new - old >= MOSTLY * pair.lost:
        yield (
            f"A step uses {units.seconds(new)} of CPU time, instead of {units.seconds(old)}. Other jobs can cause this"
            " by competing for memory bandwidth, caches or hyperthreads, or by lowering the CPU's clock. ddpjobs"
            " measures none of these."
        )
