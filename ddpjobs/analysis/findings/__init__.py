"""The causes. Each is a function from a record to a finding or None, or raises Undecided."""

from collections.abc import Callable

from msgspec.structs import replace

from ddpjobs.analysis.findings.checksums import duplicated_data, replicas_diverged
from ddpjobs.analysis.findings.cpu_oversubscribed import cpu_oversubscribed
from ddpjobs.analysis.findings.gpu_throttled import gpu_throttled
from ddpjobs.analysis.findings.host_sync import host_sync
from ddpjobs.analysis.findings.non_finite import non_finite
from ddpjobs.analysis.findings.shared_gpu import shared_gpu
from ddpjobs.analysis.findings.slow_checkpoint import slow_checkpoint
from ddpjobs.analysis.findings.slow_input import slow_input
from ddpjobs.analysis.findings.slow_network import slow_network
from ddpjobs.analysis.findings.straggler import straggler
from ddpjobs.analysis.findings.uneven_data import uneven_data
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding, NotCheckable

CAUSES: dict[str, Callable[[RunData], Finding | None]] = {
    "non-finite": non_finite,
    "slow-network": slow_network,
    "slow-input": slow_input,
    "straggler": straggler,
    "uneven-data": uneven_data,
    "duplicated-data": duplicated_data,
    "replicas-diverged": replicas_diverged,
    "cpu-oversubscribed": cpu_oversubscribed,
    "host-sync": host_sync,
    "shared-gpu": shared_gpu,
    "gpu-throttled": gpu_throttled,
    "slow-checkpoint": slow_checkpoint,
}
EXPLAINED = 0.6
"""A cause that loses this share of what a straggler does, on the same ranks, is why they straggle."""
MIN_LOST_SECONDS = 0.2
"""Of the whole run, for a cause that is known by its time alone."""

_TIMED = "slow-network", "slow-input", "straggler", "slow-checkpoint"
_SLOW_A_RANK = "cpu-oversubscribed", "host-sync", "shared-gpu", "gpu-throttled"


def find_causes(run: RunData) -> tuple[list[Finding], dict[str, str]]:
    """The findings, a ruined result first and then the costliest, and why the other causes could not be checked."""
    found, not_checked = {}, {}
    for cause, check in CAUSES.items():
        try:
            if finding := check(run):
                if cause in _TIMED and not run.is_imported and (finding.lost_seconds or 0) < MIN_LOST_SECONDS:
                    raise NotCheckable("too short to tell so small a loss from chance")
                found[cause] = replace(finding, ranks=run.rank_numbers(finding.ranks))
        except NotCheckable as why:
            not_checked[cause] = str(why)
    for cause in _symptoms(found):
        del found[cause]
    return sorted(found.values(), key=lambda one: (one.cause != "non-finite", -(one.lost_seconds or 0))), not_checked


def _symptoms(found: dict[str, Finding]) -> list[str]:
    """Findings that follow from another, and would send the user after the wrong thing."""
    symptoms = []
    if late := found.get("straggler"):
        causes = [found[name] for name in _SLOW_A_RANK if name in found and set(found[name].ranks) & set(late.ranks)]
        waits_for_data = late.figures.get("in_turns") and late.figures["phase"] == "data" and "slow-input" in found
        if waits_for_data or any((cause.lost_seconds or 0) >= EXPLAINED * (late.lost_seconds or 0) for cause in causes):
            symptoms.append("straggler")
    # gloo's threads need cores too.
    if "cpu-oversubscribed" in found and (link := found.get("slow-network")) and not link.figures["borne_out"]:
        symptoms.append("slow-network")
    return symptoms
