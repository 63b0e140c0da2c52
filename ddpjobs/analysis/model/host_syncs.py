"""Evidence of host syncs, for both `explain` and `compare`: how often and where the CPU waits for the GPU."""

from typing import NamedTuple

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.util import units

MANY_SYNCS = 10
"""Per forward and backward pass. Any loop has a few: copying the batch, and reading the loss for the log."""
FEW_SYNCS = 3
CLOSE_SECONDS = 0.002
"""Even FEW_SYNCS matter if they come this close together."""
MAX_UTILIZATION = 0.97
"""A GPU that is busier than this is not slowed by its syncs, unless they come close together."""


class SyncCounts(NamedTuple):
    """One rank's syncs per step."""

    by_line: dict[str, float]
    """The most frequent first."""

    @property
    def total(self) -> float:
        return sum(self.by_line.values())

    def are_many(self, run: RunData) -> bool:
        per_pass = self.total / (run.usual("passes") or 1)
        return per_pass >= MANY_SYNCS or (per_pass >= FEW_SYNCS and self.are_close(run))

    def are_close(self, run: RunData) -> bool:
        return bool(run.steady and run.steady.mean / self.total < CLOSE_SECONDS)

    def describe(self, run: RunData) -> str:
        count = f"{units.figure(self.total)} {'time' if self.total == 1 else 'times'}"
        lines = [f"{line} ({units.figure(syncs)})" for line, syncs in self.by_line.items()]
        where = units.listed(lines, 4) if len(lines) > 1 else next(iter(self.by_line))
        return f"The CPU waited for the GPU {count} {'per step' if run.steady else 'in the trace'}, at {where}."

    @property
    def fix(self) -> str:
        return (
            f"At {next(iter(self.by_line))}, keep tensors on the GPU: avoid .item(), .cpu() and `if tensor` during a"
            " step. Copy batches from pinned memory with .to(device, non_blocking=True)"
        )


def host_syncs(run: RunData) -> dict[int, SyncCounts]:
    """For each rank that counted its syncs."""
    rows = run.latest("host_syncs")
    columns = {name: rows[name] for name in ("rank", "attempt", "name")}
    rates = Rows(columns | {"rate": rows["count"] / rows["steps"].clip(1)})
    return {rank: SyncCounts(own.sums("rate", "name")) for (rank,), own in rates.groups("rank")}
