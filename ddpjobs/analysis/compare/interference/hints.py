"""What else was seen of a slow-down. It proves no cause, but tells where to look, and where not to."""

from collections.abc import Iterator, Mapping

from ddpjobs.analysis.compare.interference.pair import RunPair, StepCost
from ddpjobs.analysis.model.processes import GPU_DRIVER, LOCAL_STORAGE, NO_STORAGE, REMOTE_STORAGE
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

MOSTLY = 0.5
"""Of the slow-down. Causes that have less of it together leave the rest unexplained."""


def hints(pair: RunPair, named: Mapping[str, StepCost]) -> Iterator[str]:
    explained = sum(cost.seconds for cost in named.values()) / pair.lost
    if named and explained < MOSTLY:
        yield f"That accounts for {units.share(explained)} of the slow-down. The rest is unexplained."
    if not pair.slower.steps.has_phases or not pair.baseline.steps.has_phases:
        return
    rank = min(range(pair.slower.steps.ranks), key=lambda rank: pair.growth("sync", rank=rank))
    with suppress_and_log(NotCheckable):
        if "disk-wait" not in named:
            yield from _state_d(pair, rank, is_told="host-sync" in named)
        if explained < MOSTLY and not pair.differs_in:
            yield from _slower_cores(pair, rank)
    if not named and not pair.differs_in and (line := pair.slower.run.busiest_line([rank], role="rank")):
        yield f"The busiest line is {line}."


def _state_d(pair: RunPair, rank: int, *, is_told: bool) -> Iterator[str]:
    main = pair.slower.main(rank)
    function = main.commonest(main.held)
    if not pair.matters(float(main.held.mean()) * pair.slower.period) or (is_told and GPU_DRIVER.match(function)):
        return
    text = f"{units.sentence(pair.who(rank))} is in state D in {main.held.sum():,} of {counted(len(main), 'sample')}"
    if GPU_DRIVER.match(function):
        yield f"{text}, inside the GPU driver, in {function}."
    elif NO_STORAGE.match(function):
        yield f"{text}, in the kernel's {function}, which is no wait for storage."
    elif LOCAL_STORAGE.match(function) or REMOTE_STORAGE.match(function):
        yield f"{text}, in the kernel's {function}. That is a wait for storage, but it was not shown to have grown."
    else:
        text += f", in the kernel's {function}" * bool(function)
        yield f"{text}. By itself that proves nothing: any driver or lock may hold a process so."


def _slower_cores(pair: RunPair, rank: int) -> Iterator[str]:
    old, new = (side.main(rank).rate("cpu_seconds") * side.period for side in (pair.baseline, pair.slower))
    if new - old >= MOSTLY * pair.lost:
        yield (
            f"A step takes {units.seconds(new)} of CPU time, against {units.seconds(old)}. Neighbours can do that"
            " through memory bandwidth, caches, hyperthreads or the CPU's clock, none of which is measured."
        )
