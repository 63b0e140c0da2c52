"""slow-checkpoint: saves take a large share of the time."""

import math

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.util import units
from ddpjobs.util.text import counted

MIN_SHARE = 0.1
"""Of the time for steps and saves. A last save cannot be avoided, and does not count towards it."""
WANTED_SHARE = 0.02


def slow_checkpoint(run: RunData) -> Finding | None:
    if run.is_imported:
        raise NotCheckable("imported logs do not show saves")
    if run.is_too_short or not run.steady:
        raise NotCheckable("too short to judge" if run.steady else "no step is on record")
    steps, saves = run.steady, run.in_training(run.saves, "start")
    if not len(saves) and not steps.has_phases and not run.usual("job") and not len(run.saves):
        raise NotCheckable("watching was off")
    # The other ranks wait for one that saves, in their next step.
    saving, by_rank = saves.cover.seconds, run.by_rank(saves)
    stepping = steps.total - float(by_rank.max() - by_rank.mean())
    if not saving or (share := saving / (saving + max(stepping, 0))) < MIN_SHARE:
        return None

    ranks = np.flatnonzero(by_rank >= by_rank.max() / 2).tolist()
    count = len(np.unique(saves.where(rank=ranks[0])["step"]))
    is_from_job = np.mean([name.startswith("resume-") for name in saves["detail"]]) > 0.5
    if is_from_job or (run.usual("job") and len(set(saves["detail"].tolist())) <= count):
        ranks = [0]  # Every rank records a save of Job, and one writes it.
    each, step = saving / count, stepping / steps.count
    every = _round_up(each * (1 - WANTED_SHARE) / WANTED_SHARE / max(step, 1e-9))
    fix = f"--checkpoint-every {every}steps" if is_from_job else f"save if step % {every} == 0, and at the end"
    if every > steps.run_count and not is_from_job and run.results.state == "completed":
        fix = "save once, at the end: so short a run is cheaper to repeat than to save"
    everything = run.saves.take(np.isin(run.saves["attempt"], list(steps.windows)))
    return Finding(
        cause="slow-checkpoint",
        ranks=ranks,
        lost_seconds=everything.cover.seconds,
        evidence=f"{counted(count, 'save')} between steps, of {units.seconds(each)} each, took {units.share(share)}"
        f" of the training's time. That is one in {units.figure(steps.count / count)} steps,"
        f" by {units.ranks(ranks)}.",
        fix=fix,
        figures={"saves": count, "save_seconds": each, "share": share, "every_steps": every},
        predicted_speedup=steps.speedup(saving / steps.count - each / every),
    )


def _round_up(number: float) -> int:
    """To one digit."""
    unit = 10 ** max(0, math.floor(math.log10(max(number, 1))))
    return int(math.ceil(number / unit) * unit)
