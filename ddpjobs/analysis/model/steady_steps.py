"""The steps that a run is judged by: after warm-up, recorded on every rank, and from attempts with equal settings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

import numpy as np

from ddpjobs.analysis.model.table import Floats, Integers, Mask
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.store.hdf5.read import rank_blocks, rows_of
from ddpjobs.store.journal import ColumnsView
from ddpjobs.util import units

Setup = Mapping[str, Hashable]

PHASES = "data", "forward", "backward", "sync", "optimizer", "other"
OWN_PHASES = tuple(phase for phase in PHASES if phase != "sync")
"""The phases in which a rank does not wait for other ranks."""
PHASE_WORDS = {
    "data": "waiting for batches",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "other": "outside the model, optimizer and DataLoader",
    "compute": "computing",
    "network": "in communication between ranks",
    "wait": "waiting for other ranks",
    "eval": "evaluating",
    "checkpoint": "saving checkpoints",
    "copies": "on duplicated samples",
    "between steps": "between steps",
}
"""Each completes the sentence: Rank 3 spends 2 s ..."""
MIN_STEPS = 5
WARM_UP_STEPS = 3
"""Per attempt: DDP rebuilds its buckets, and caches fill. Slow steps that follow, as under torch.compile, count too."""
MAX_CELLS = 1_000_000
BLOCKS = 20
"""A run with more than MAX_CELLS ranks x steps is sampled in this many evenly spaced blocks of steps."""

# How large a loss must be to become a finding. Thresholds that only one cause uses are in that cause's module.
MIN_SHARE = 0.10
"""Of a step."""
MIN_SHARE_OF_A_SHORT_RUN = 0.15
"""Over a few seconds, two identical CPUs can differ by more than MIN_SHARE."""
SHORT_RUN_SECONDS = 30.0
MIN_SHARE_OF_A_FEW_STEPS = 0.2
"""For a trace of one or two steps, where noise does not average out."""
MIN_SECONDS = 0.002
"""Per step. Any DataLoader or all-reduce costs up to this much."""


class PhaseTimes:
    """Reads the phases of /steps. A long run's do not all fit in memory, so each is summed while it is sampled."""

    def __init__(self, dense: ColumnsView) -> None:
        self._dense = dense
        self._sums: dict[str, dict[int, Floats]] = {}
        self.steps_of: dict[int, slice] = {}
        """Where each attempt's steps are in the file. An attempt that kept none is absent."""
        for attempt in np.unique(dense["attempt"]).tolist():
            first, last = np.flatnonzero(dense["attempt"] == attempt)[[0, -1]].tolist()
            self.steps_of[attempt] = slice(first, last + 1)

    def sums(self, phase: str, attempt: int) -> Floats:
        """The seconds that each rank spent in the phase."""
        if phase not in self._sums:
            self.sample(phase, np.array([], np.int64))
        return self._sums[phase][attempt]

    def sample(self, phase: str, indices: Integers) -> Floats:
        """Rank x step, for these steps."""
        # The energy of each GPU needs all of `data` and `sync` afterwards.
        parts = (
            [self._dense[phase]]
            if phase in ("data", "sync")
            else (rows_of(self._dense, phase, ranks) for ranks in rank_blocks(self._dense))
        )
        sample, sums = [], defaultdict(list)
        for part in parts:
            sample.append(part[:, indices])
            for attempt, steps in self.steps_of.items():
                sums[attempt].append(_nansum_by_rank(part[:, steps]))
        self._sums[phase] = {attempt: np.concatenate(each) for attempt, each in sums.items()}
        return np.concatenate(sample, dtype=np.float64)


def _nansum_by_rank(seconds: Floats) -> Floats:
    sums: Floats = seconds.sum(axis=1)
    for rank in np.flatnonzero(np.isnan(sums)):  # np.nansum would copy them all.
        sums[rank] = np.nansum(seconds[rank])
    return sums


class SteadySteps:
    """Times are in seconds. Arrays are rank x step, or have one value per step.

    `steps["backward"]` is the time in a phase. Reading a phase that was not measured raises NotCheckable, and so does
    everything derived from that phase, so no NaN reaches a finding.
    """

    def __init__(self, dense: ColumnsView, indices: Integers, phases: PhaseTimes) -> None:
        """`indices` selects the steps in `dense`."""
        self.ranks = ranks = int(dense["world_size"][indices[0]])
        self.all_periods: Floats = dense["seconds"][:ranks].mean(axis=0)
        """The duration of every step in the file. NaN if a rank did not record the step."""
        self.indices, self.count = indices, len(indices)
        self.are_few = self.count < MIN_STEPS
        self.mean = float(self.all_periods[indices].mean())
        self.total = self.mean * self.count
        self.in_judged_attempts: Mask = np.isin(dense["attempt"], dense["attempt"][indices])
        """For every step in the file."""
        self.count_with_warm_up = int((self.in_judged_attempts & np.isfinite(self.all_periods)).sum())
        self.starts: Floats = dense["start"][0, indices]
        self.windows: dict[int, tuple[float, float]] = {}
        """For each attempt, the start of its first steady step and the end of its last."""
        for attempt in np.unique(dense["attempt"][indices]).tolist():
            first, last = indices[dense["attempt"][indices] == attempt][[0, -1]]
            ends = dense["start"][:ranks, last] + dense["seconds"][:ranks, last]
            self.windows[attempt] = float(dense["start"][:ranks, first].min()), float(ends.max())
        counted = dense["samples"][:ranks].min(axis=0)[indices] >= 0
        samples = dense["samples"][:ranks].sum(axis=0)[indices]
        self.mean_samples = float(samples[counted].mean()) if counted.mean() > 0.9 else None
        """Per step, summed over the ranks."""
        self.all_samples = int(dense["samples"].sum(where=dense["samples"] > 0))
        """Of every step and rank in the file."""

        kept = _subsample(indices, MAX_CELLS // ranks)
        self.numbers: Integers = dense["step"][kept]
        self.attempt: Integers = dense["attempt"][kept]
        self.opens_epoch: Mask = np.r_[False, np.diff(dense["epoch"]) != 0][kept]
        self.samples: Integers = dense["samples"][:ranks, kept]
        self.period: Floats = self.all_periods[kept]
        self._phases = {name: phases.sample(name, kept)[:ranks] for name in PHASES}
        self.start = np.asarray(dense["start"][:ranks, kept], np.float64)
        self.seconds = np.asarray(dense["seconds"][:ranks, kept], np.float64)
        self.unmeasured = [name for name in PHASES if not np.isfinite(self._phases[name]).all()]
        self.is_watched = len(self.unmeasured) < len(PHASES)

    def __getitem__(self, phase: str) -> Floats:
        if phase in self.unmeasured:
            raise NotCheckable(why_unmeasured(self.unmeasured))
        return self._phases[phase]

    @cached_property
    def compute(self) -> Floats:
        return self["forward"] + self["backward"] + self["optimizer"]

    @cached_property
    def network(self) -> Floats:
        """The last rank to arrive waits for no other, so the smallest `sync` is the all-reduce itself."""
        return np.asarray(self["sync"].min(axis=0))

    @cached_property
    def wait(self) -> Floats:
        return self["sync"] - self.network

    def gain(self, saved: Floats) -> Floats:
        """How much shorter each step gets if each rank saves this much work. The ranks still wait for the slowest."""
        return np.asarray((self.wait + saved).min(axis=0))

    def run_total(self, seconds_per_step: float) -> float:
        return float(seconds_per_step * self.count_with_warm_up)

    @property
    def min_share(self) -> float:
        if self.are_few:
            return MIN_SHARE_OF_A_FEW_STEPS
        return MIN_SHARE_OF_A_SHORT_RUN if self.total < SHORT_RUN_SECONDS else MIN_SHARE

    def often_lose(self, losses: Floats, share: float) -> bool:
        """Whether the steps lose `share` of their time, and not only because of one stall."""
        limit = max(share * self.mean, MIN_SECONDS)
        others = np.sort(losses)[:-1] if len(losses) > 2 else losses
        return bool(losses.mean() >= limit and others.mean() >= limit / 2)


def why_unmeasured(phases: list[str]) -> str:
    if len(phases) == len(PHASES):
        return "step phases were not measured, perhaps because of --no-watch"
    phases = [phase for phase in phases if phase != "other"] or phases  # `other` is NaN whenever another phase is.
    return f"the {units.listed(phases)} {'phase was' if len(phases) == 1 else 'phases were'} not measured"


def deviation(seconds: Floats) -> float:
    """The standard deviation of a rank's step times, ignoring drift and stalls. 0 for a single step."""
    # The median absolute difference of two normal draws is 0.954 standard deviations.
    return float(np.median(np.abs(np.diff(seconds, axis=1)))) / 0.954 if seconds.shape[1] > 1 else 0.0


def choose_steps(
    dense: ColumnsView, phases: PhaseTimes, setup_of: Callable[[int], Setup], *, skip_warm_up: bool
) -> SteadySteps | None:
    """Groups the attempts by `setup_of`, and takes the latest group that has enough steps."""
    by_setup: dict[Hashable, Integers] = {}
    for attempt, steps in phases.steps_of.items():
        ranks = int(dense["world_size"][steps.start])
        periods = dense["seconds"][:ranks, steps].mean(axis=0)
        if len(complete := np.flatnonzero(periods > 0)):
            steady = steps.start + complete[_warm_up_steps(periods[complete]) if skip_warm_up else 0 :]
            setup = ranks, *setup_of(attempt).values()
            by_setup[setup] = np.r_[by_setup.pop(setup, steady[:0]), steady]
    choices = [indices for indices in by_setup.values() if len(indices) >= MIN_STEPS] or list(by_setup.values())
    return SteadySteps(dense, choices[-1], phases) if choices else None


def _warm_up_steps(periods: Floats) -> int:
    count = min(WARM_UP_STEPS, max(1, len(periods) // 4), len(periods) - 1)
    slow = 3 * periods[count:].mean()
    while count < len(periods) // 10 and periods[count] > slow:
        count += 1
    return count


def _subsample(indices: Integers, limit: int) -> Integers:
    if len(indices) <= (limit := max(limit, 10 * BLOCKS)):
        return indices
    firsts = np.linspace(0, len(indices) - limit // BLOCKS, BLOCKS).astype(int)
    return np.concatenate([indices[first : first + limit // BLOCKS] for first in firsts])
