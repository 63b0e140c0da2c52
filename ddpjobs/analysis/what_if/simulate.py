"""What if: the recorded steps again, with something changed.

Each replay runs three times: with the likeliest values for what the run cannot tell, with bad luck, and with good.
The interval joins their spread with the drift of a machine's pace from one run to the next.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.allreduce import PAYLOAD_SHARE, find_link, ring_share
from ddpjobs.analysis.model.dataloader import LoaderModel, find_loading
from ddpjobs.analysis.model.duplicates import is_duplicated
from ddpjobs.analysis.model.run_data import NotCheckable, RunData
from ddpjobs.analysis.model.steady_steps import deviation
from ddpjobs.analysis.model.stragglers import has_uneven_shares, stragglers
from ddpjobs.analysis.model.table import Floats
from ddpjobs.analysis.model.types import WhatIf
from ddpjobs.analysis.what_if.parse import Changes
from ddpjobs.util import units

MIN_DRIFT, MAX_DRIFT = 0.16, 0.25
"""Of the time for computing, between two runs. Within these bounds, the run's own wandering decides."""
MODEL_DOUBT = 0.07
RATE_DOUBT = 0.06
GLOO_BYTES_A_SECOND = 6e8
"""What gloo moves where no link holds it back."""
NVLINK_BYTES_A_SECOND = 3e10
USUAL_LINK_BYTES_A_SECOND = 3e9
"""Between nodes, where the run had one node and so cannot tell. It may be ten times as fast or as slow."""
PACKING_SECONDS_A_BYTE = {"cpu": 3.5e-10, "gpu": 1e-11}
"""To 16 bits and back. It varies threefold either way."""
QUICK_STEPS, MAX_DISTURBED = 0.1, 0.15
MAX_GROUPS = 4
CHECKED_RANKS, CHECKED_WORKERS, CHECKED_PASSES, CHECKED_RATES = 2, 6, 8, (280e6 / 8, 700e6 / 8)


def predict(record: RunData, changes: Changes, typed: dict[str, str] | None = None) -> WhatIf:
    """Raises Undecided where the run's data cannot answer."""
    replay = _Replay(record, changes)
    before = _Replay(record, Changes(), like=replay).step(0).seconds
    (worst, _), (likely, _), (best, own_work) = (replay.step(luck) for luck in (-1, 0, 1))
    # The new run's time for the samples of a recorded step. Evaluations and saves stay as they are.
    between, scale = sum(record.steps.between.values()), record.steps.mean / before / replay.step_ratio
    bad, usual, good = (step * scale + between for step in (max(worst, best), likely, min(worst, best)))
    doubt = math.hypot(_drift(record) * min(1, (own_work * scale + between) / usual), MODEL_DOUBT)
    longer, shorter = (math.hypot(math.log(seconds / usual), doubt) for seconds in (bad, good))
    speedup = (record.steps.mean + between) / usual
    return WhatIf(
        changes=typed or {},
        speedup=speedup,
        low=speedup * math.exp(-longer),
        high=speedup * math.exp(shorter),
        step_seconds=record.steps.mean * likely / before * replay.merged,
        extrapolates=bool(beyond := replay.beyond_the_checks()),
        notes=[*replay.caveats(), *[f"It extrapolates: {'; '.join(beyond)}."] * bool(beyond)],
    )


def speedup_if(record: RunData, changes: Changes) -> float | None:
    try:
        return predict(record, changes).speedup
    except NotCheckable:
        return None


def _drift(record: RunData) -> float:
    work = record.steps.compute.mean(axis=0)
    if len(work) < 10 or not work.any():
        return MAX_DRIFT
    blocks = [block.mean() for block in np.array_split(work, 5)]
    return float(np.clip(1.5 * np.std(blocks, ddof=1) / work.mean(), MIN_DRIFT, MAX_DRIFT))


class _Step(NamedTuple):
    seconds: float
    own_work: float
    """The part that depends on the machine's pace."""


class _Replay:
    """Its steps keep the recorded ones' samples for each rank. `merged` of them make one of the new run."""

    def __init__(self, record: RunData, changes: Changes, like: "_Replay | None" = None) -> None:
        self._record, self._steps, self._changes, self._like = record, record.steps, changes, like
        self._nodes = len(record.hosts)
        self.ranks = self._steps.ranks
        if changes.nodes:
            if not self._nodes:
                raise NotCheckable("the ranks' nodes are not on record")
            self.ranks = max(1, round(self._steps.ranks / self._nodes * changes.nodes))
        self.rank_ratio = self.ranks / self._steps.ranks
        self.step_ratio = 1.0 if changes.nodes and is_duplicated(record) else self.rank_ratio
        """By so much an epoch has fewer steps."""
        self._passes = record.habit("passes") or 1
        self.merged = (changes.accumulate or self._passes) / self._passes

    def step(self, luck: float) -> _Step:
        """The mean. `luck` is from -1 to 1."""
        steps, changes = self._steps, self._changes
        has_fewer = (self._like or self).ranks < steps.ranks
        work = steps.seconds - steps.sync if has_fewer else steps.period - steps.network - steps.wait
        if changes.stragglers and steps.ranks > 1:
            work = work - stragglers(self._record).saved
        data = np.minimum(steps.data, np.maximum(work - steps.compute, 0)) if changes.stragglers else steps.data
        rest = self._accumulated(work - data - self._undisturbed(), luck) + self._packing(luck)
        network = self._network(luck)
        own_work = float(rest.mean())
        rest = rest + self._further_waiting(luck)
        means = []
        for group in self._groups():
            if loading := self._loading:
                workers = loading.workers if changes.workers is None else changes.workers
                means.append(loading.replay(rest[group].max(axis=0) + network, workers, luck))
            else:
                means.append(float((self._smoothed(rest + data)[group].max(axis=0) + network).mean()))
        return _Step(max(float(np.mean(means)), 1e-9), own_work)

    @cached_property
    def _loading(self) -> LoaderModel | None:
        """Workers that keep up with the recorded steps may not keep up with shorter ones."""
        changes = (self._like or self)._changes
        if changes.workers is not None or changes.servers:
            loading = find_loading(self._record)
            if changes.servers and not loading.servers:
                raise NotCheckable("no process was seen to serve the loaders; mark its work with ddpjobs.span")
            return replace(loading, servers=self._changes.servers or loading.servers)
        if changes.stragglers or self._record.is_imported or not self._record.habit("workers"):
            return None
        return find_loading(self._record)

    def _undisturbed(self) -> Floats | float:
        """On CPUs, an exchange also slows the computing: it takes the cores, and leaves the caches cold.

        A rank that is left alone is taken to compute as it did in its quickest steps.
        """
        steps = self._steps
        if self.ranks > 1 or steps.ranks == 1 or self._record.is_on_gpus or not steps.compute.any():
            return 0.0
        share = 1 - float(np.quantile(steps.compute, QUICK_STEPS)) / float(steps.compute.mean())
        return steps.compute * float(np.clip(share, 0, MAX_DISTURBED))

    def _further_waiting(self, luck: float) -> float:
        """The last of n ranks comes about sqrt(2 ln n) deviations after their mean."""
        if self.ranks <= (steps := self._steps).ranks:
            return 0.0
        by_chance = deviation(steps.compute)
        return by_chance * 2**-luck * (math.sqrt(2 * math.log(self.ranks)) - math.sqrt(2 * math.log(steps.ranks)))

    def _groups(self) -> list[slice]:
        """With fewer ranks, those that stay could be any of the recorded ones."""
        size = min(self.ranks, self._steps.ranks)
        return [np.s_[first : first + size] for first in range(0, self._steps.ranks - size + 1, size)][:MAX_GROUPS]

    def _accumulated(self, rest: Floats, luck: float) -> Floats:
        """The optimizer steps more rarely. Of `other`, the run cannot tell what belongs to it, such as clipping."""
        steps = self._steps
        once = steps.optimizer + np.minimum(steps.other, np.median(steps.other) * 2) * (1 + luck) / 2
        return self._smoothed(np.maximum(rest - once * (1 - 1 / self.merged), 0))

    def _smoothed(self, work: Floats) -> Floats:
        """Ranks wait for each other only at an exchange, so their chance delays in between even out."""
        if (size := round(self.merged)) < 2:
            return work
        firsts = np.arange(0, work.shape[1], size)
        lengths = np.diff(firsts, append=work.shape[1])
        return np.repeat(np.add.reduceat(work, firsts, axis=1) / lengths, lengths, axis=1)

    def _packing(self, luck: float) -> float:
        if not self._changes.compress or self.ranks == 1 or (link := self._record.once(find_link)).is_compressed:
            return 0.0
        rate = PACKING_SECONDS_A_BYTE["gpu" if self._record.is_on_gpus else "cpu"]
        return float(link.gradient_bytes * rate * 3**-luck * self._exchange_ratio)

    @property
    def _exchange_ratio(self) -> float:
        """With `accumulate`, a step has one exchange, however many it had."""
        return 1 / self.merged / (self._record.habit("exchanges") or 1) if self._changes.accumulate else 1.0

    def _network(self, luck: float) -> Floats:
        steps, changes, record = self._steps, self._changes, self._record
        if self.ranks == 1:
            return np.zeros_like(steps.network)
        if steps.ranks == 1:
            raise NotCheckable("one rank tells nothing of the link between nodes; run a few steps on two nodes")
        if not (changes.bandwidth or changes.compress or self.ranks != steps.ranks):
            return steps.network * self._exchange_ratio
        link = record.once(find_link)
        delay = link.latency * link.exchanges
        rate = link.wire_bytes / max(link.seconds - delay, link.seconds / 10, 1e-9)
        ceiling = (NVLINK_BYTES_A_SECOND if record.is_on_gpus else GLOO_BYTES_A_SECOND) * 2**luck
        if changes.nodes == 1 and self._nodes > 1:
            rate = max(rate, ceiling)
        elif changes.bandwidth:
            wanted = changes.bandwidth * PAYLOAD_SHARE * (1 + RATE_DOUBT * luck)
            rate = wanted if record.is_on_gpus else min(wanted, max(rate, ceiling))
        elif changes.nodes and self._nodes == 1:
            rate = min(rate, USUAL_LINK_BYTES_A_SECOND * 10**luck)
        size = link.wire_bytes * ring_share(self.ranks) / ring_share(steps.ranks)
        size /= 2 if changes.compress and not link.is_compressed else 1
        return link.replay(size / rate + delay * (self.ranks - 1) / (steps.ranks - 1)) * self._exchange_ratio

    def caveats(self) -> list[str]:
        changes, notes = self._changes, []
        if (batch := self.merged * self.rank_ratio) != 1:
            notes.append(f"A step would have {units.figure(batch)} times the samples: mind the learning rate.")
        if changes.compress and self._steps.ranks > 1 and self.ranks > 1 and self._record.once(find_link).is_compressed:
            notes.append("The gradients travel in 16 bits already.")
        if (changes.nodes or 0) > 1 == self._nodes and not changes.bandwidth:
            notes.append("The link between nodes is a guess; give yours as bandwidth=100Gbit.")
        if (changes.compress or changes.bandwidth) and self.ranks == 1:
            notes.append("One rank exchanges nothing.")
        return notes

    def beyond_the_checks(self) -> list[str]:
        """What docs/benchmarks.md has not compared with reruns."""
        record, changes, loading = self._record, self._changes, self._loading
        asked = [value for value in vars(changes).values() if value is not None]
        is_busy = bool(loading and changes.workers and loading.busy > loading.load.mean() / 2)
        reasons = {
            "no run on GPUs was checked": record.is_on_gpus,
            "a trace does not tell how much loading the GPU's work hid": record.is_imported,
            f"no run of more than {CHECKED_RANKS} ranks was checked": max(self.ranks, record.ranks) > CHECKED_RANKS,
            "the changes were checked only one at a time": len(asked) > 1,
            "only links from 280 to 700 Mbit/s were checked": bool(changes.bandwidth)
            and not CHECKED_RATES[0] <= (changes.bandwidth or 0) <= CHECKED_RATES[1],
            "the run had no link between nodes": bool(changes.bandwidth or (changes.nodes or 0) > 1)
            and self._nodes < 2,
            f"no more than {CHECKED_PASSES} passes a step were checked": (changes.accumulate or 0) > CHECKED_PASSES,
            "fewer passes a step were not checked": self.merged < 1,
            f"no more than {CHECKED_WORKERS} workers were checked": (changes.workers or 0) > CHECKED_WORKERS,
            "this loading keeps cores busy, and only loading that waits was checked": is_busy,
            "fewer workers than the run had were not checked": changes.workers is not None
            and changes.workers < (loading.workers if loading else 0),
            "other numbers of servers were not checked": bool(changes.servers),
            "the ranks' shares are uneven": self.ranks != record.ranks and has_uneven_shares(record),
        }
        return [reason for reason, holds in reasons.items() if holds]
