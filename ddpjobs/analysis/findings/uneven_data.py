"""uneven-data: some ranks have more samples than the others, which idle in the meantime."""

import numpy as np

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.model.energy import gpu_meters
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import SteadySteps
from ddpjobs.analysis.model.stragglers import UNEVEN_SHARE, has_uneven_shards
from ddpjobs.analysis.model.table import Floats
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.util import units

MIN_SHARE = 0.08
"""Of the steps' time. Lower than for other causes, because sample counts have no noise."""


def uneven_data(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    steps = run.steps
    if steps.mean_samples is None:
        raise NotCheckable("batch sizes were not recorded")
    if not has_uneven_shards(run) or (gain := _gain(steps)) < MIN_SHARE * steps.mean:
        return None

    totals = run.dense["samples"][: steps.ranks].clip(0).sum(axis=1, where=steps.in_judged_attempts)
    most, least = int(totals.argmax()), int(totals.argmin())
    idle = _idling(run, np.flatnonzero(totals < totals.mean()).tolist())
    figures: Figures = {"samples": totals.tolist(), "idle_rank": least, "idle_seconds": float(idle[least].sum())}
    joules = {
        rank: sum(meter.joules_in(meter.by_interval(rank, idle[rank])) for meter in own_meters)
        for rank in idle
        if (own_meters := [meter for meter in run.once(gpu_meters) if meter.ranks == [rank] and meter.waiting])
    }
    how = "runs out of batches early" if (steps.samples[least] == 0).any() else "has smaller batches"
    evidence = (
        f"Rank {run.rank_numbers([most])[0]} trained on {totals[most]:,} samples"
        f" ({units.share(totals[most] / totals.sum())}), but rank {(fewest := run.rank_numbers([least])[0])} on only"
        f" {totals[least]:,} ({units.share(totals[least] / totals.sum())}). Rank {fewest} {how}, so it waited"
        f" {units.seconds(figures['idle_seconds'])} in total"
    )
    if least in joules:
        evidence += f", during which its GPU drew about {units.joules(joules[least])}"
        figures["idle_joules"] = joules[least]
    return Finding(
        ranks=np.flatnonzero(totals > (1 + UNEVEN_SHARE / 2) * totals.mean()).tolist() or [most],
        lost_seconds=steps.run_total(gain),
        lost_joules=sum(joules.values()) if joules else None,
        evidence=f"{evidence}.",
        fix=fix_for(run, "even"),
        figures=figures,
        predicted_speedup=run.speedup(gain),
    )


def _gain(steps: SteadySteps) -> float:
    """What equal shards would save per step. Under `Join` they mean fewer steps, and otherwise shorter steps."""
    samples, work = steps.samples.clip(0), steps.seconds - steps["sync"]
    full = samples.min(axis=0) >= (1 - UNEVEN_SHARE) * samples.max(axis=0)
    if (samples == 0).any(axis=0).mean() > UNEVEN_SHARE / 2:
        usual = samples.max(axis=0) * steps.ranks
        # Ranks that all have batches wait a little for each other. It takes enough such steps to tell how much.
        pace = steps.period[full].sum() / usual[full].sum() if full.sum() >= 20 else 0.0
        pace = np.clip(pace, (alone := steps.period.sum() / usual.sum()), 1.15 * alone)
        return float(steps.period.mean() - pace * samples.sum(axis=0).mean())
    by_samples = work * (1 - samples.mean(axis=0) / samples.clip(1)).clip(0)
    return float(min(steps.gain(work - work.mean(axis=0)).mean(), steps.gain(by_samples).mean()))


def _idling(run: RunData, ranks: list[int]) -> dict[int, Floats]:
    """For each step of the file, a rank's `sync` if it had no samples, and its wait if it had fewer than another."""
    samples, sync = (run.dense[name][: run.steps.ranks] for name in ("samples", "sync"))
    enough, network = (1 - UNEVEN_SHARE) * samples.max(axis=0), sync.min(axis=0)
    idle = {}
    for rank in ranks:
        waits = np.select([samples[rank] == 0, samples[rank] < enough], [sync[rank], sync[rank] - network])
        idle[rank] = np.where(run.steps.in_judged_attempts, np.nan_to_num(waits), 0.0)
    return idle
