"""How long the all-reduce of the gradients takes, and how much of it overlaps the backward pass."""

import numpy as np

from ddpjobs.analysis.model import overlap
from ddpjobs.analysis.model.local_sgd import hook_names, uses_local_sgd
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.util import comm_hooks

PAYLOAD_SHARE = 0.956
"""The share of Ethernet's bit rate that TCP leaves for data."""
PROBE_MARGIN = 1.4
"""An all-reduce may take this many times what the short probe predicts. The link is not blamed for more."""
OVERLAP = 0.8
"""The share of the backward pass during which the first buckets can be sent."""
FIRST_BUCKET = 2**20
LATER_BUCKETS = 25 * 2**20


class AllReduceModel:
    """Fitted to a run. Sizes are per step."""

    def __init__(self, run: RunData) -> None:
        run.require_multiple_ranks()
        steps, probe = run.steps, run.rows("network")
        probed_in = probe.where(name="bandwidth")["attempt"]  # A restart does not measure the same link again.
        probe = probe.where(attempt=probed_in[probed_in <= run.attempt].max(initial=0))
        rates, latencies = (probe.where(name=name)["value"] for name in ("bandwidth", "latency"))
        if not (size := run.usual("gradient_bytes", table="network")) or not len(rates):
            raise NotCheckable("gradient size and link speed were not recorded, as without DDP or with --no-watch")
        if overlap.strategy(run) in overlap.FSDP:
            raise NotCheckable("FSDP does not all-reduce its gradients")
        if uses_local_sgd(run):
            raise NotCheckable("with local SGD, the nodes exchange no gradients")
        names = hook_names(run)
        hooks = " ".join(names).lower()
        is_halved = "16" in hooks and "compress" in hooks
        # Job records gradient bytes after compression. DDP records its buckets before any hook.
        is_from_job = not comm_hooks.JOB_COMPRESSION.isdisjoint(names)
        self.is_compressed = is_halved or is_from_job
        self.gradient_bytes = size
        self.wire_bytes = size * ring_share(steps.ranks) / (2 if is_halved else 1)
        """What each rank sends."""
        self.exchanges = run.usual("exchanges") or 1
        self.probed = float(np.median(rates))
        """The bandwidth that the probe measured, in bytes per second."""
        self.latency = float(np.median(latencies)) if len(latencies) else 0.0
        self.expected_seconds = self.wire_bytes / self.probed + self.latency * self.exchanges
        """How long a step's all-reduces should take, according to the probe."""

        each = size / self.exchanges
        last = run.usual("last_bucket") or (each if each <= FIRST_BUCKET else min(each - FIRST_BUCKET, LATER_BUCKETS))
        self._last_share = min(1.0, last / (2 if is_from_job else 1) / each)
        """The share of the bytes that are ready only after the backward pass."""
        self._overlap = OVERLAP * steps["backward"].mean(axis=0) * min(1, self.exchanges / (run.usual("passes") or 1))
        """For each step, the seconds in which sending overlaps the backward pass."""
        self._network = steps.network * overlap.gradient_share(run)
        exposed, hidden = float(np.median(self._network)), float(np.median(self._overlap))
        self.seconds = min(exposed + hidden, exposed / self._last_share, PROBE_MARGIN * self.expected_seconds)
        """How long a step's all-reduces take according to the recorded steps, limited by what the probe supports."""

    def replay(self, seconds: float) -> Floats:
        """The gradients' part of each step's `network`, if its all-reduces took `seconds`."""
        old, new = (np.maximum(total - self._overlap, total * self._last_share) for total in (self.seconds, seconds))
        if seconds > self.seconds:
            return np.asarray(self._network + new - old)
        residue = max(0.0, float(np.median(self._network - old)))
        return self._network * float((residue + new.mean()) / (residue + old.mean() or 1))


def ring_share(ranks: int) -> float:
    """What each rank sends in an all-reduce, for each byte of the message."""
    return 2 * (ranks - 1) / ranks
