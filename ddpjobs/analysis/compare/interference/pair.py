"""Two runs of the same work, of which the second is slower."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ddpjobs.analysis.model.processes import Processes
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import SteadySteps
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Figures, NotCheckable

MIN_PART = 0.2
"""Of the slow-down, for a cause to be named."""
PACK = "ddpjobs sweep SCRIPT --grid NAME=A,B --pack"
TOO_FEW_SAMPLES = "the processes were sampled too rarely during the steps; try --sample-every 200ms"


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """What a cause adds to a step."""

    seconds: float
    ranks: list[int]
    evidence: str
    fix: str
    figures: Figures
    is_in_loading: bool = False

    @property
    def on_gpu(self) -> float:
        """The part that could be mistaken for a slower GPU."""
        return 0.0 if self.is_in_loading else max(self.seconds, 0.0)


class PairedRun:
    def __init__(self, run: RunData, steps: SteadySteps, *, is_baseline: bool) -> None:
        self.run, self.steps, self._is_baseline = run, steps, is_baseline
        self.period = steps.mean + sum(steps.between.values())
        """A step, with the evaluations and saves between steps."""

    def phase(self, *names: str, rank: int | None = None) -> float:
        """The seconds of a step: on that rank, or as the mean over the ranks."""
        return sum(float(getattr(self.steps, name)[slice(None) if rank is None else rank].mean()) for name in names)

    def main(self, rank: int) -> Processes:
        rows = self._families.get(rank)
        if not (rows and (main := Processes(rows.where(role="rank"))).seconds):
            raise NotCheckable(TOO_FEW_SAMPLES if len(self.run.latest("processes")) else "no process is on record")
        return main

    def loaders(self, rank: int) -> Processes | None:
        """A DataLoader's workers, or else the rank's other children."""
        rows = self._families.get(rank)
        groups = (Processes(rows.where(role=role)) for role in ("worker", "child")) if rows else ()
        return next((group for group in groups if group.seconds), None)

    @cached_property
    def _families(self) -> dict[int, Rows]:
        """Where the faster run's steps were too brief to be sampled twice, the samples around them stand in."""
        rows, (start, end) = self.run.latest("processes"), self.steps.windows[self.run.attempt]
        families = {}
        for (rank,), family in rows.groups("rank"):
            times, first, last = family["time"][family["role"] == "rank"], start, end
            if self._is_baseline and np.count_nonzero((times >= start) & (times <= end)) < 2:
                first, last = times[times < start].max(initial=-np.inf), times[times > end].min(initial=np.inf)
            families[rank] = family.take((family["time"] >= first) & (family["time"] <= last))
        return families


@dataclass(frozen=True)
class RunPair:
    baseline: PairedRun
    slower: PairedRun
    differs_in: list[str]

    @property
    def lost(self) -> float:
        """The seconds by which a step has grown."""
        return self.slower.period - self.baseline.period

    @property
    def lost_on_gpu(self) -> float:
        """The part of that which is neither loading nor saving."""
        saving = self.slower.steps.between["checkpoint"] - self.baseline.steps.between["checkpoint"]
        return self.lost - max(self.growth("data"), 0) - max(saving, 0)

    def growth(self, *phases: str, rank: int | None = None) -> float:
        return self.slower.phase(*phases, rank=rank) - self.baseline.phase(*phases, rank=rank)

    def added(self, baseline: float, slower: float) -> float:
        """What a wait adds to a step, from its shares of the time.

        Where the work may differ, a longer step may wait longer by itself, so only a larger share counts.
        """
        return slower * self.slower.period - baseline * (self.slower if self.differs_in else self.baseline).period

    def matters(self, seconds: float) -> bool:
        return seconds >= MIN_PART * self.lost

    def who(self, rank: int) -> str:
        return f"rank {rank}" if self.slower.steps.ranks > 1 else "the run"

    def worst(self, cost_on: Callable[["RunPair", int], StepCost | None]) -> StepCost | None:
        """The ranks wait for the last, so the costliest stands for all. It is undecided if any is and none matters."""
        costs: list[StepCost] = []
        error = None
        for rank in range(self.slower.steps.ranks):
            try:
                costs += filter(None, [cost_on(self, rank)])
            except NotCheckable as why:
                error = why
        ranks = [rank for cost in costs if self.matters(cost.seconds) for rank in cost.ranks]
        if error and not ranks:
            raise error
        return replace(max(costs, key=lambda cost: cost.seconds), ranks=ranks) if costs else None
