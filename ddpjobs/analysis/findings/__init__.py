"""The causes that `explain` checks.

To add a finding:

1. Write a module in this folder; slow_checkpoint.py is a short one to copy. Its check is a function
   `(run: RunData) -> Finding | None`, with its thresholds as named constants above it. It returns None if the run does
   not have the problem, and raises `NotCheckable("reason")` if the run did not record enough to tell. `run.steps` and
   its phases, such as `run.steps["backward"]`, raise that by themselves. `run.latest("gpus")` gives any other table.
2. Add the function to CAUSES below, under the cause's name. If it makes the result wrong, add the name to WRONG too.
3. Test it in tests/analysis/test_findings.py, on a run made with tests/analysis/synthetic.py. No rank has to start.
4. Add a row to the table of findings in docs/explain.md.

The text output, `--json`, `compare` and the HTML report need no change.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ddpjobs.analysis.findings.cpu_oversubscribed import cpu_oversubscribed
from ddpjobs.analysis.findings.died import why_it_died
from ddpjobs.analysis.findings.gpus import gpu_throttled, host_sync, shared_gpu
from ddpjobs.analysis.findings.imported import imported_findings
from ddpjobs.analysis.findings.memory_growth import memory_growth
from ddpjobs.analysis.findings.slow_checkpoint import slow_checkpoint
from ddpjobs.analysis.findings.slow_input import slow_input
from ddpjobs.analysis.findings.slow_network import MIN_SHARE as MIN_NETWORK_SHARE
from ddpjobs.analysis.findings.slow_network import slow_network
from ddpjobs.analysis.findings.slowdowns.debug_mode import debug_mode
from ddpjobs.analysis.findings.slowdowns.gc_pauses import gc_pauses
from ddpjobs.analysis.findings.slowdowns.missing_no_sync import missing_no_sync
from ddpjobs.analysis.findings.slowdowns.recompiling import recompiling
from ddpjobs.analysis.findings.slowdowns.slow_loop import slow_loop
from ddpjobs.analysis.findings.straggler import straggler
from ddpjobs.analysis.findings.uneven_data import uneven_data
from ddpjobs.analysis.findings.wrong.checksums import duplicated_data, replicas_diverged
from ddpjobs.analysis.findings.wrong.non_finite import non_finite
from ddpjobs.analysis.findings.wrong.repeated_data import repeated_data
from ddpjobs.analysis.model.overlap import gain_of_a_faster_host
from ddpjobs.analysis.model.processes import cpu_usage
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding, NotCheckable

CAUSES: dict[str, Callable[[RunData], Finding | None]] = {
    "non-finite": non_finite,
    "memory-growth": memory_growth,
    "slow-network": slow_network,
    "missing-no-sync": missing_no_sync,
    "slow-input": slow_input,
    "straggler": straggler,
    "uneven-data": uneven_data,
    "duplicated-data": duplicated_data,
    "replicas-diverged": replicas_diverged,
    "repeated-data": repeated_data,
    "cpu-oversubscribed": cpu_oversubscribed,
    "host-sync": host_sync,
    "shared-gpu": shared_gpu,
    "gpu-throttled": gpu_throttled,
    "slow-checkpoint": slow_checkpoint,
    "slow-loop": slow_loop,
    "recompiling": recompiling,
    "gc-pauses": gc_pauses,
    "debug-mode": debug_mode,
}
DEATHS = "crash", "hang", "collective-mismatch", "out-of-memory", "rendezvous", "gpu-fault", "time-limit", "preempted"
"""A run that died has one of these, from the package `died`."""
WRONG = "non-finite", "replicas-diverged", "duplicated-data", "repeated-data"
"""These spoil the result, the first one most."""
MIN_LOST_SECONDS = 0.2
"""Over the whole run, for the causes whose only evidence is timing."""
_TIMING_ONLY = "slow-network", "slow-input", "straggler", "slow-checkpoint", "gc-pauses"
MIN_EXPLAINED = 0.6
"""A cause that slows one rank replaces `straggler` on that rank if it accounts for this share of the loss."""
_SLOW_ONE_RANK = "cpu-oversubscribed", "host-sync", "shared-gpu", "gpu-throttled", "gc-pauses", "recompiling"
_STALL_THE_LOOP = "host-sync", "gc-pauses", "recompiling"
_ON_THE_HOST = "slow-input", "cpu-oversubscribed", "host-sync", "gc-pauses"
"""These cost only the time in which the GPU idles."""
MIN_IDLE_SHARE = 0.05
"""Of a step. With less, a slow CPU is no finding."""


def find_causes(run: RunData) -> tuple[list[Finding], dict[str, str]]:
    """The findings in their order, and the reason for each cause that was not checked."""
    found, not_checked = {}, {}
    for cause, check in CAUSES.items():
        try:
            finding = check(run)
            if finding and cause in _ON_THE_HOST:
                finding = _within_idle_time(run, finding, is_counted=cause == "host-sync")
            if finding:
                if cause in _TIMING_ONLY and not run.is_imported and (finding.lost_seconds or 0) < MIN_LOST_SECONDS:
                    raise NotCheckable("too short: the time lost is small enough to be noise")
                found[cause] = replace(finding, cause=cause, ranks=run.rank_numbers(finding.ranks))
        except NotCheckable as why:
            not_checked[cause] = str(why)
    _drop_symptoms(run, found)
    logged = {finding.cause: finding for finding in imported_findings(run)}
    found |= logged
    not_checked = {cause: why for cause, why in not_checked.items() if cause not in logged}
    if not logged.keys() & {*DEATHS, "non-finite"} and (death := why_it_died(run)):
        found.setdefault(death.cause, death)
    return in_order(found.values()), not_checked


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Why the run died, why its result is wrong, what will end it, and then why it is slow, costliest first.

    Other processes' load comes after the script's own faults, and so does a link that was timed under that load.
    """
    findings = list(findings)
    is_loaded = any(one.figures.get("other_processes") for one in findings)
    last = {"cpu-oversubscribed", "slow-network"} if is_loaded else set()
    places = {cause: place for place, cause in enumerate([*DEATHS, *WRONG, "memory-growth"])}
    return sorted(
        findings, key=lambda one: (places.get(one.cause, len(places)), one.cause in last, -(one.lost_seconds or 0))
    )


def _within_idle_time(run: RunData, finding: Finding, *, is_counted: bool) -> Finding | None:
    """A cause that was counted is there even if it costs little."""
    if (idle := gain_of_a_faster_host(run)) is None:
        return finding
    is_negligible = idle < MIN_IDLE_SHARE * run.steps.mean
    if is_negligible and not is_counted:
        return None
    lost, speedup = finding.lost_seconds, None if is_negligible else finding.predicted_speedup
    return replace(
        finding,
        lost_seconds=lost and min(lost, run.steps.run_total(idle)),
        predicted_speedup=speedup and min(speedup, run.speedup(idle)),
        figures=finding.figures | {"gpu_idle_seconds": idle},
    )


def _drop_symptoms(run: RunData, found: dict[str, Finding]) -> None:
    """A finding that only follows from another finding would send the user after the wrong fix."""
    if late := found.get("straggler"):
        causes = [found[name] for name in _SLOW_ONE_RANK if name in found and set(found[name].ranks) & set(late.ranks)]
        is_explained = any(_explains(run, cause, late) for cause in causes)
        waits_for_data = late.figures.get("in_turns") and late.figures["phase"] == "data" and "slow-input" in found
        if is_explained or waits_for_data:
            del found["straggler"]
    # gloo's threads need cores too.
    if "cpu-oversubscribed" in found and (link := found.get("slow-network")) and not link.figures["borne_out"]:
        del found["slow-network"]
    if (needless := found.get("missing-no-sync")) and (link := found.pop("slow-network", None)):
        saved = needless.lost_seconds or 0
        left = (link.lost_seconds or 0) - saved
        if link.figures["borne_out"] and left >= MIN_NETWORK_SHARE * (run.steps.run_total(run.steps.mean) - saved):
            found["slow-network"] = replace(link, lost_seconds=left)
    if loop := found.get("slow-loop"):
        causes = [found[name] for name in _STALL_THE_LOOP if name in found]
        if any((cause.lost_seconds or 0) >= MIN_EXPLAINED * (loop.lost_seconds or 0) for cause in causes):
            del found["slow-loop"]


def _explains(run: RunData, cause: Finding, late: Finding) -> bool:
    """Other processes that slow all ranks alike make none of them late."""
    lost, waited = cause.lost_seconds or 0, late.lost_seconds or 0
    if not cause.figures.get("other_processes"):
        return lost >= MIN_EXPLAINED * waited
    if late.figures.get("in_turns"):
        return lost >= waited
    queued = {rank: usage.queued for rank, usage in run.once(cpu_usage).items()}
    others = [share for rank, share in queued.items() if rank not in late.ranks]
    more = max(queued.get(rank, 0) for rank in late.ranks) - min(others, default=0)
    return run.steps.run_total(more * run.steps.mean) >= MIN_EXPLAINED * waited
