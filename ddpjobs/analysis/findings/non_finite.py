"""non-finite: the weights or the loss have become NaN, so the run's result is worthless."""

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.util import units


def non_finite(run: RunData) -> Finding | None:
    sums, losses = run.rows("checksums"), _losses(run)
    if not len(sums.where(name="weights")) and not losses:
        raise NotCheckable("neither weights nor a loss are on record")
    # A later attempt may have gone on from before the fault.
    weights = sums.where(name="nan weights", attempt=sums["attempt"].max(initial=0))
    callbacks = {f"The logged {name} is not finite from step {{}} on.": _bad_end(rows) for name, rows in losses.items()}
    callbacks = {
        text: rows for text, rows in {"Weights were NaN by step {}.": weights, **callbacks}.items() if len(rows)
    }
    if not callbacks:
        return None
    step = min(int(rows["step"].min()) for rows in callbacks.values())
    ranks = sorted({rank for rows in callbacks.values() for rank in rows.where(step=step)["rank"].tolist()})
    evidence = [text.replace("{}", str(rows["step"].min())) for text, rows in callbacks.items()][:2]
    return Finding(
        cause="non-finite",
        ranks=ranks,
        lost_seconds=None,
        evidence=f"{' '.join(evidence)} It shows first on {units.ranks(ranks)}.",
        fix=f"go back to a checkpoint from before step {step}, and lower the learning rate, clip the gradients,"
        " or look for a bad sample",
        figures={"step": step},
        predicted_speedup=None,
    )


def _losses(run: RunData) -> dict[str, Rows]:
    """A rank that had no samples in a step may log the mean of nothing."""
    logged = run.rows("metrics")
    names = [name for name in set(logged["name"].tolist()) if "loss" in name.lower() and "best" not in name.lower()]
    return {name: (rows := logged.where(name=name)).take(rows["count"] != 0) for name in sorted(names)}


def _bad_end(losses: Rows) -> Rows:
    """Those after the last step in which all were finite. A script may skip a bad step, and go on well."""
    steps, is_bad = losses["step"], ~np.isfinite(losses["value"])
    return losses.take(is_bad & (steps > np.setdiff1d(steps, steps[is_bad]).max(initial=-1)))
