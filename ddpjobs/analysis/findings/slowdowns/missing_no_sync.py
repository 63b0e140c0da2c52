"""missing-no-sync: a script accumulates gradients, but DDP averages them after every backward pass."""

import numpy as np

from ddpjobs.analysis.findings.fixes import how_to
from ddpjobs.analysis.model import overlap
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding
from ddpjobs.util import units

MIN_SHARE = 0.03
"""Of a step. The exchanges are counted, so a small loss is enough."""
MIN_BYTES_PER_WEIGHT = 6
"""Sent in a step. One exchange of float32 gradients sends 4."""


def missing_no_sync(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps = run.steps
    if not (rounds := _needless_rounds(run)):
        return None
    lost = float(steps.network.mean()) * overlap.gradient_share(run) * rounds / (rounds + 1)
    if lost < MIN_SHARE * steps.mean:
        return None
    return Finding(
        ranks=list(range(steps.ranks)),
        lost_seconds=steps.run_total(lost),
        evidence=f"{_describe_rounds(run, rounds)} The needless exchanges take {units.part_of_step(lost, steps.mean)}.",
        fix=_no_sync_fix(run),
        figures={"passes": int(run.usual("passes") or 0), "needless_exchanges": rounds},
        predicted_speedup=run.speedup(lost),
    )


def note_on_no_sync(run: RunData) -> str | None:
    """For a run without the finding. A larger model or more nodes would make the same mistake costly."""
    if not (rounds := _needless_rounds(run)):
        return None
    return f"{_describe_rounds(run, rounds)} {_no_sync_fix(run)}."


def _needless_rounds(run: RunData) -> int:
    """How often a step averages the same gradients before its last backward pass.

    FSDP does so to save memory. A GAN has a backward pass for each optimizer, and two models may each have their own.
    """
    exchanges, last = run.usual("exchanges"), run.usual("last_exchanges")
    if not (exchanges and last) or run.ranks < 2 or overlap.strategy(run) not in ("DDP", "ZeRO"):
        return 0
    weights = run.latest("checksums").where(name="weights")
    sent = run.usual("gradient_bytes", table="network") or 0
    if not len(weights) or np.ptp(weights["source"]) or sent < MIN_BYTES_PER_WEIGHT * weights["total"][-1]:
        return 0
    return int(exchanges // last) - 1


def _describe_rounds(run: RunData, rounds: int) -> str:
    return (
        f"Each step accumulates {run.usual('passes')} backward passes, and DDP averages the gradients {rounds + 1}"
        " times. Averaging them only after the last pass gives the same result, unless the script reads them between"
        " the passes, as SAM does."
    )


def _no_sync_fix(run: RunData) -> str:
    return f"Exchange gradients once per step: {how_to(run, 'no_sync', run.usual('passes'))}"
