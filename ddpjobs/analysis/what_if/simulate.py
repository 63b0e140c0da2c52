"""Predicts a what-if by replaying the recorded steps with the change applied.

Each replay runs three times, with pessimistic, likely and optimistic values for what the run does not show. The
interval combines that spread with the drift in a machine's speed from one run to the next.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ddpjobs.analysis.model import overlap
from ddpjobs.analysis.model.allreduce import PAYLOAD_SHARE, AllReduceModel, ring_share
from ddpjobs.analysis.model.dataloader import LoaderModel
from ddpjobs.analysis.model.duplicates import is_duplicated
from ddpjobs.analysis.model.local_sgd import uses_local_sgd
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import deviation
from ddpjobs.analysis.model.stragglers import has_uneven_shards, stragglers
from ddpjobs.analysis.model.table import Floats
from ddpjobs.analysis.model.types import NotCheckable, WhatIf
from ddpjobs.analysis.what_if.fsdp import FsdpModel
from ddpjobs.analysis.what_if.parse import WhatIfChanges
from ddpjobs.util import units
from ddpjobs.util.comm_hooks import overlapped_steps

MIN_DRIFT = 0.16
MAX_DRIFT = 0.25
"""Of the compute time, between two runs. Within these bounds, the drift within the recorded run is used."""
MODEL_ERROR = 0.07
RATE_ERROR = 0.06
GLOO_BYTES_PER_SECOND = 6e8
"""gloo's throughput when the link is not the limit."""
NVLINK_BYTES_PER_SECOND = 3e10
USUAL_LINK_BYTES_PER_SECOND = 3e9
"""Assumed between nodes if the run had one node. The real link may be ten times faster or slower."""
CAST_SECONDS_PER_BYTE = {"cpu": 3.5e-10, "gpu": 1e-11}
"""Casting gradients to 16 bits and back. It varies threefold either way."""
QUICK_QUANTILE = 0.1
MAX_DISTURBED = 0.15
MAX_GROUPS = 4
TESTED_RANKS = 2
TESTED_WORKERS = 6
TESTED_PASSES = 8
TESTED_PERIODS = 4, 64
TESTED_COMPUTE_SECONDS = 0.01
"""A CPU that has waited for the network computes a millisecond longer, and the run does not show that."""
TESTED_RATES = 280e6 / 8, 700e6 / 8


def predict(run: RunData, changes: WhatIfChanges, typed: dict[str, str]) -> WhatIf:
    """Raises NotCheckable if the run did not record what the prediction needs."""
    replay = _Replay(run, changes)
    before, _ = _Replay(run, WhatIfChanges(), like=replay).step(0)
    (worst, _), (likely, _), (best, own_work) = (replay.step(optimism) for optimism in (-1, 0, 1))
    # The new run's time for the samples of a recorded step. Evaluations and saves stay as they are.
    between, scale = sum(run.between_steps.values()), run.steps.mean / before / replay.step_ratio
    limits = [replay.shortest_step(optimism) / replay.step_ratio for optimism in (-1, 0, 1)]
    steps = max(worst, best), likely, min(worst, best)
    bad, usual, good = (max(step * scale, limit) + between for step, limit in zip(steps, limits, strict=True))
    highest = (run.steps.mean + between) / max(min(limits) + between, 1e-9)
    error = math.hypot(_drift(run) * min(1, (own_work * scale + between) / usual), MODEL_ERROR)
    longer, shorter = (math.hypot(math.log(seconds / usual), error) for seconds in (bad, good))
    speedup = (run.steps.mean + between) / usual
    notes = replay.caveats()
    if untested := replay.extrapolations():
        notes.append(f"This prediction is an extrapolation: what-ifs were not validated {', or '.join(untested)}.")
    return WhatIf(
        changes=typed,
        speedup=speedup,
        low=speedup * math.exp(-longer),
        high=min(speedup * math.exp(shorter), highest),
        step_seconds=(usual - between) * replay.step_ratio * replay.merged,
        extrapolates=bool(untested),
        notes=notes,
    )


def speedup_if(run: RunData, **changes: Any) -> float | None:
    try:
        return predict(run, WhatIfChanges(**changes), typed={}).speedup
    except NotCheckable:
        return None


def _drift(run: RunData) -> float:
    work = run.steps.compute.mean(axis=0)
    if len(work) < 10 or not work.any():
        return MAX_DRIFT
    blocks = [block.mean() for block in np.array_split(work, 5)]
    return float(np.clip(1.5 * np.std(blocks, ddof=1) / work.mean(), MIN_DRIFT, MAX_DRIFT))


class _Replay:
    """A replayed step has the recorded step's samples per rank. `merged` of them make one step of the new run."""

    def __init__(self, run: RunData, changes: WhatIfChanges, like: "_Replay | None" = None) -> None:
        self._run, self._steps, self._changes, self._like = run, run.steps, changes, like
        self._nodes = len(run.hosts)
        self.ranks = self._steps.ranks
        if changes.nodes:
            if not self._nodes:
                raise NotCheckable("the ranks' nodes were not recorded")
            self.ranks = max(1, round(self._steps.ranks / self._nodes * changes.nodes))
        self.rank_ratio = self.ranks / self._steps.ranks
        self.step_ratio = 1.0 if changes.nodes and is_duplicated(run) else self.rank_ratio
        """An epoch has this many times fewer steps."""
        self._is_fsdp = overlap.strategy(run) in overlap.FSDP
        if changes.reshard and not self._is_fsdp:
            raise NotCheckable("its model was not sharded with FSDP")
        if changes.sync_every and overlap.strategy(run) != "DDP":
            raise NotCheckable("sync_every needs DDP, without a sharded model or optimizer")
        if changes.sync_every and (changes.nodes or self._nodes) == 1:
            raise NotCheckable("sync_every changes only the traffic between nodes, so it needs at least two")
        self._passes = run.usual("passes") or 1
        self.merged = (changes.accumulate or self._passes) / self._passes

    def step(self, optimism: float) -> tuple[float, float]:
        """The mean step, and the part of it that depends on the machine's speed. `optimism` is from -1 to 1."""
        steps, changes = self._steps, self._changes
        has_fewer = (self._like or self).ranks < steps.ranks
        work = steps.seconds - steps["sync"] if has_fewer else steps.period - steps.network - steps.wait
        if changes.stragglers and steps.ranks > 1:
            work = work - self._run.once(stragglers).saved
        data = np.minimum(steps["data"], np.maximum(work - steps.compute, 0)) if changes.stragglers else steps["data"]
        rest = self._accumulated(work - data - self._undisturbed(), optimism) + self._cast_seconds(optimism)
        network = self._network(optimism)
        own_work = float(rest.mean())
        rest = rest + self._further_waiting(optimism)
        means = []
        for group in self._groups():
            if loading := self._loading:
                workers = loading.workers if changes.workers is None else changes.workers
                means.append(loading.replay(rest[group].max(axis=0) + network, workers, optimism, changes.servers))
            else:
                means.append(float((self._smoothed(rest + data)[group].max(axis=0) + network).mean()))
        return max(float(np.mean(means)), 1e-9), own_work

    def shortest_step(self, optimism: float) -> float:
        """No change takes away the GPU's own work, or the loading that this work has hidden. 0 without a GPU."""
        steps, changes = self._steps, self._changes
        if (busy := self._run.once(overlap.gpu_busy_seconds)) is None:
            return 0.0
        of_ranks = np.min if changes.stragglers or self.ranks < steps.ranks else np.max
        once = (steps["optimizer"] + steps["other"]).mean(axis=1) * max(1 - 1 / self.merged, 0)
        shortest = float(of_ranks(busy - once) + self._network(optimism).mean())
        if self._loading:
            return shortest
        return max(shortest, float(of_ranks(steps["data"].mean(axis=1) + self._run.once(overlap.hidden_loading))))

    @cached_property
    def _loading(self) -> LoaderModel | None:
        """Workers that keep up with the recorded steps may not keep up with shorter ones."""
        changes = (self._like or self)._changes
        if changes.workers is not None or changes.servers:
            loading = LoaderModel(self._run)
            if changes.servers and not loading.servers:
                raise NotCheckable("no server process was seen. Mark the servers' work with ddpjobs.span")
            return loading
        if changes.stragglers or self._run.is_imported or not self._run.usual("workers"):
            return None
        return LoaderModel(self._run)

    def _undisturbed(self) -> Floats | float:
        """The compute time that a CPU rank would save without each step's all-reduce, which uses its cores and caches.

        The rank is assumed to compute as fast as in its quickest recorded steps.
        """
        steps = self._steps
        is_alone = self.ranks == 1 or (self._changes.sync_every and self._nodes == steps.ranks)
        if not is_alone or steps.ranks == 1 or self._run.is_on_gpus or not steps.compute.any():
            return 0.0
        share = 1 - float(np.quantile(steps.compute, QUICK_QUANTILE)) / float(steps.compute.mean())
        return steps.compute * float(np.clip(share, 0, MAX_DISTURBED))

    def _further_waiting(self, optimism: float) -> float:
        """The last of n ranks comes about sqrt(2 ln n) deviations after their mean."""
        if self.ranks <= (steps := self._steps).ranks:
            return 0.0
        by_chance = deviation(steps.compute)
        return by_chance * 2**-optimism * (math.sqrt(2 * math.log(self.ranks)) - math.sqrt(2 * math.log(steps.ranks)))

    def _groups(self) -> list[slice]:
        """With fewer ranks, the remaining ranks could be any of the recorded ones."""
        size = min(self.ranks, self._steps.ranks)
        return [np.s_[first : first + size] for first in range(0, self._steps.ranks - size + 1, size)][:MAX_GROUPS]

    def _accumulated(self, rest: Floats, optimism: float) -> Floats:
        """The optimizer steps less often. An unknown part of `other`, such as clipping, goes with it."""
        steps = self._steps
        once = steps["optimizer"] + np.minimum(steps["other"], np.median(steps["other"]) * 2) * (1 + optimism) / 2
        return self._smoothed(np.maximum(rest - once * (1 - 1 / self.merged), 0))

    def _smoothed(self, work: Floats) -> Floats:
        """Random delays average out between two exchanges. FSDP has one in every pass."""
        if (size := round(self.merged * (self._changes.sync_every or 1))) < 2 or self._is_fsdp:
            return work
        firsts = np.arange(0, work.shape[1], size)
        lengths = np.diff(firsts, append=work.shape[1])
        return np.repeat(np.add.reduceat(work, firsts, axis=1) / lengths, lengths, axis=1)

    def _cast_seconds(self, optimism: float) -> float:
        if not self._changes.compress or self.ranks == 1 or self._is_fsdp or self._gradients.is_compressed:
            return 0.0
        rate = CAST_SECONDS_PER_BYTE["gpu" if self._run.is_on_gpus else "cpu"]
        return float(
            self._gradients.gradient_bytes
            * rate
            * 3**-optimism
            * self._exchange_ratio
            / (self._changes.sync_every or 1)
        )

    @property
    def _gradients(self) -> AllReduceModel | FsdpModel:
        return self._run.once(FsdpModel) if self._is_fsdp else self._run.once(AllReduceModel)

    @property
    def _exchange_ratio(self) -> float:
        """With `accumulate`, a step has one exchange, however many it had."""
        return 1 / self.merged / (self._run.usual("exchanges") or 1) if self._changes.accumulate else 1.0

    def _network(self, optimism: float) -> Floats:
        steps, changes, run = self._steps, self._changes, self._run
        if self.ranks == 1:
            return np.zeros_like(steps.network)
        if steps.ranks == 1:
            raise NotCheckable("it had one rank, so the network was not measured. Run a few steps on two nodes")
        is_resized = bool(changes.bandwidth or changes.compress or self.ranks != steps.ranks)
        if self._is_fsdp:
            return (
                self._fsdp_network(optimism) if is_resized or changes.accumulate or changes.reshard else steps.network
            )
        gradients = steps.network * overlap.gradient_share(run)
        # ZeRO broadcasts the weights once in each optimizer step. The script's own collectives stay as they are.
        weights = np.minimum(
            steps.network * (run.once(overlap.network_share, "optimizer_sync") or 0), steps.network - gradients
        )
        others = steps.network - gradients - weights
        if is_resized or changes.sync_every or (changes.accumulate and uses_local_sgd(run)):
            link = run.once(AllReduceModel)
            delay = link.latency * link.exchanges
            recorded = link.wire_bytes / max(link.seconds - delay, link.seconds / 10, 1e-9)
            rate = self._rate(recorded, optimism)
            size = link.wire_bytes * ring_share(self.ranks) / ring_share(steps.ranks)
            size /= 2 if changes.compress and not link.is_compressed else 1
            seconds = size / rate + delay * (self.ranks - 1) / (steps.ranks - 1)
            if changes.sync_every:  # The next few steps hide the exchange of the weights, or a part of it.
                within = self._within_a_node(link, optimism) * self._exchange_ratio + others
                step = float((steps.compute + steps["data"] + within).mean()) * self.merged
                between = max(seconds / link.exchanges - overlapped_steps(changes.sync_every) * step, 0)
                return np.asarray(between / changes.sync_every / self.merged + within)
            gradients = link.replay(seconds)
            weights = weights * recorded / rate
        return np.asarray(gradients * self._exchange_ratio + weights / self.merged + others)

    def _within_a_node(self, link: AllReduceModel, optimism: float) -> Floats | float:
        """The time for averaging the gradients of one node's ranks."""
        if (ranks := self._steps.ranks / max(self._nodes, 1)) <= 1:
            return 0.0
        return link.replay(link.gradient_bytes * ring_share(round(ranks)) / self._ceiling(optimism))

    def _ceiling(self, optimism: float) -> float:
        return (NVLINK_BYTES_PER_SECOND if self._run.is_on_gpus else GLOO_BYTES_PER_SECOND) * 2**optimism

    def _fsdp_network(self, optimism: float) -> Floats:
        model, changes, network = self._run.once(FsdpModel), self._changes, self._steps.network
        growth = ring_share(self.ranks) / ring_share(self._steps.ranks)
        added = model.added_seconds(
            slowdown=growth * model.bytes_per_second / self._rate(model.bytes_per_second, optimism),
            compress=bool(changes.compress),
            accumulate=changes.accumulate,
            reshards=not changes.reshard,
        )
        return network + added if added >= 0 else network * max(1 + added / float(network.mean()), 0)

    def _rate(self, recorded: float, optimism: float) -> float:
        """The link's bytes per second after the change."""
        changes, run = self._changes, self._run
        ceiling = self._ceiling(optimism)
        if changes.nodes == 1 and self._nodes > 1:
            return max(recorded, ceiling)
        if changes.bandwidth:
            wanted = changes.bandwidth * PAYLOAD_SHARE * (1 + RATE_ERROR * optimism)
            return wanted if run.is_on_gpus else min(wanted, max(recorded, ceiling))
        if changes.nodes and self._nodes == 1:
            return min(recorded, USUAL_LINK_BYTES_PER_SECOND * 10**optimism)
        return recorded

    def caveats(self) -> list[str]:
        changes, notes = self._changes, []
        if (batch := self.merged * self.rank_ratio) != 1:
            notes.append(f"The global batch would be {units.figure(batch)}x as large, so check the learning rate.")
        if changes.sync_every:
            notes.append("This counts samples per second. sync_every changes the training, so check the held-out loss.")
        if changes.compress and min(self._steps.ranks, self.ranks) > 1 and self._gradients.is_compressed:
            notes.append("The gradients are already sent in 16 bits.")
        if (changes.nodes or 0) > 1 == self._nodes and not changes.bandwidth:
            notes.append("The link speed between nodes is a guess. Give the real one, as in bandwidth=100Gbit.")
        if (changes.compress or changes.bandwidth) and self.ranks == 1:
            notes.append("A single rank sends no gradients, so bandwidth and compression have no effect.")
        if self._is_fsdp and (changes.reshard or changes.accumulate or self.ranks < self._steps.ranks):
            notes.append("Each GPU would need more memory, because FSDP would keep more of the model on it.")
        return notes

    def extrapolations(self) -> list[str]:
        """The ways in which this question goes beyond the reruns in docs/benchmarks.md."""
        run, changes, loading = self._run, self._changes, self._loading
        asked = {name for name, value in vars(changes).items() if value is not None}
        is_busy = bool(loading and changes.workers and loading.busy > loading.load.mean() / 2)
        workers = loading.workers if loading else 0
        reasons = {
            "on GPUs": run.is_on_gpus,
            "on imported traces": run.is_imported,
            f"with more than {TESTED_RANKS} ranks": max(self.ranks, run.ranks) > TESTED_RANKS,
            "with several changes at once": len(asked) > 1 and asked != {"sync_every", "compress"},
            "outside 280 to 700 Mbit/s": changes.bandwidth
            and not TESTED_RATES[0] <= changes.bandwidth <= TESTED_RATES[1],
            "from a run on one node": (changes.bandwidth or (changes.nodes or 0) > 1) and self._nodes < 2,
            f"with accumulate above {TESTED_PASSES}": (changes.accumulate or 0) > TESTED_PASSES,
            "with sync_every outside 4 to 64": changes.sync_every
            and not TESTED_PERIODS[0] <= changes.sync_every <= TESTED_PERIODS[1],
            "with sync_every on steps that compute for under 10 ms": changes.sync_every
            and self._steps.compute.mean() < TESTED_COMPUTE_SECONDS,
            "with less accumulation than the run had": self.merged < 1,
            f"with more than {TESTED_WORKERS} workers": (changes.workers or 0) > TESTED_WORKERS,
            "with CPU-bound loading": is_busy,
            "with fewer workers than the run had": changes.workers is not None and changes.workers < workers,
            "with a changed number of servers": changes.servers,
            "with uneven shards": self.ranks != run.ranks and has_uneven_shards(run),
        }
        return [reason for reason, holds in reasons.items() if holds]
