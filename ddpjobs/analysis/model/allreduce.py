"""How long the all-reduce of the gradients takes, and how much of it overlaps the backward pass."""

from dataclasses import dataclass

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats
from ddpjobs.analysis.model.types import NotCheckable

PAYLOAD_SHARE = 0.956
"""The share of Ethernet's bit rate that TCP leaves for data."""
PROBE_MARGIN = 1.4
"""An all-reduce may take this many times what the short probe predicts. The link is not blamed for more."""
OVERLAP = 0.8
"""The share of the backward pass during which the first buckets can be sent."""
FIRST_BUCKET = 2**20
LATER_BUCKETS = 25 * 2**20


@dataclass(frozen=True, kw_only=True)
class AllReduceModel:
    gradient_bytes: float
    """Per step."""
    wire_bytes: float
    """What each rank sends per step."""
    is_compressed: bool
    exchanges: float
    probed: float
    """The bandwidth that the probe measured, in bytes per second."""
    latency: float
    last_share: float
    """The share of the bytes that are ready only after the backward pass."""
    overlap: Floats
    """For each step, the seconds in which sending overlaps the backward pass."""
    network: Floats

    @property
    def expected_seconds(self) -> float:
        """How long a step's all-reduces should take, according to the probe."""
        return self.wire_bytes / self.probed + self.latency * self.exchanges

    @property
    def seconds(self) -> float:
        """How long they take according to the recorded steps, limited by what the probe supports."""
        exposed = float(np.median(self.network))
        return min(
            exposed + float(np.median(self.overlap)), exposed / self.last_share, PROBE_MARGIN * self.expected_seconds
        )

    def exposed(self, seconds: float) -> Floats:
        return np.maximum(seconds - self.overlap, seconds * self.last_share)

    def replay(self, seconds: float) -> Floats:
        """Each step's `network`, if its all-reduces took `seconds`."""
        if seconds <= self.seconds:
            residue = max(0.0, float(np.median(self.network - self.exposed(self.seconds))))
            kept = (residue + self.exposed(seconds).mean()) / (residue + self.exposed(self.seconds).mean() or 1)
            return self.network * float(kept)
        return self.network + self.exposed(seconds) - self.exposed(self.seconds)


def ring_share(ranks: int) -> float:
    """What each rank sends in an all-reduce, for each byte of the message."""
    return 2 * (ranks - 1) / ranks


def fit_allreduce(run: RunData) -> AllReduceModel:
    run.require_multiple_ranks()
    steps, probe = run.steps, run.latest("network")
    rates, latencies = (probe.where(name=name)["value"] for name in ("bandwidth", "latency"))
    if not (size := run.usual("gradient_bytes", table="network")) or not len(rates):
        raise NotCheckable("gradient size and link speed were not recorded; that needs a watched DDP model")
    exchanges = run.usual("exchanges") or 1
    hooks = " ".join(run.latest("training").where(name="hook")["detail"].tolist()).lower()
    is_halved = "16" in hooks and "compress" in hooks
    each = size / exchanges
    # Job records gradient bytes after compression. DDP records its buckets before any hook.
    last = run.usual("last_bucket") or (each if each <= FIRST_BUCKET else min(each - FIRST_BUCKET, LATER_BUCKETS))
    is_from_job = "_exchange.compressed" in hooks
    return AllReduceModel(
        gradient_bytes=size,
        wire_bytes=size * ring_share(steps.ranks) / (2 if is_halved else 1),
        is_compressed=is_halved or is_from_job,
        exchanges=exchanges,
        probed=float(np.median(rates)),
        latency=float(np.median(latencies)) if len(latencies) else 0.0,
        last_share=min(1.0, last / (2 if is_from_job else 1) / each),
        overlap=OVERLAP * steps["backward"].mean(axis=0) * min(1, exchanges / (run.usual("passes") or 1)),
        network=steps.network,
    )
