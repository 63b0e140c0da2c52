"""non-finite: the weights or the loss have become NaN, so the run's result is unusable."""

import numpy as np

from ddpjobs.analysis.findings.fixes import how_to
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.util import units

MIN_BAD_STEPS = 3
"""At the end of a run whose weights are finite. A GradScaler, or the script, may skip a bad step."""
RISE = 10.0
"""A loss that grew by this factor before it became NaN has diverged."""
_RECENT_STEPS = 50
_LAST_ROWS = 100_000
"""They hold every rank's last step. A long run's other rows need not be read."""


def non_finite(run: RunData) -> Finding | None:
    sums, logged = run.rows("checksums"), _logged_losses(run)
    losses = _with_samples(run.rows("losses"))
    if not (len(sums.where(name="weights")) or logged or len(losses)):
        raise NotCheckable("no weight checksums or logged loss")
    # Only the last attempt counts, because it may have resumed from before the fault.
    sums = sums.where(attempt=sums["attempt"].max(initial=0))
    weights, bad_losses = sums.where(name="nan weights"), _bad_end(losses)
    if not len(weights) and not _is_lasting(losses, bad_losses):
        bad_losses = bad_losses.take(np.s_[:0])
    exact = {"loss": bad_losses}
    if len(weights):
        exact["gradients"] = _last_bad_gradients(sums)
    signs = {"The weights contained NaN by": weights}
    for name, rows in logged.items():
        signs[f"The logged metric {name!r} has been NaN or infinite since"] = _bad_end(rows)
    exact, signs = ({text: rows for text, rows in each.items() if len(rows)} for each in (exact, signs))
    if not (exact or signs):
        return None

    step = min(int(rows["step"].min()) for rows in (*exact.values(), *signs.values()))
    first = next((name for name, rows in exact.items() if rows["step"].min() == step), None)
    seen = [exact[first]] if first else signs.values()
    ranks = sorted({rank for rows in seen for rank in rows.where(step=step)["rank"].tolist()})
    evidence = [f"{text} step {rows['step'].min()}." for text, rows in signs.items()][: 1 if first else 2]
    where = f" on {'all ranks' if len(ranks) == run.ranks else units.ranks(ranks)}" if run.ranks > 1 else ""
    if first:
        finite = ", while the loss was still finite" if first == "gradients" and len(losses) else ""
        evidence.insert(0, f"The {first} became NaN or infinite in step {step}{where}{finite}.")
    elif where:
        evidence.append(f"This was first seen{where}.")
    if has_risen := _has_risen(losses, step):
        evidence.append(f"The loss had grown more than {RISE:.0f} times over the steps before.")

    checkpoint, sentence = _last_good_checkpoint(run, _good_steps(sums, exact, first, step, len(ranks) == run.ranks))
    fix = _fix(run, None if has_risen else first, ranks, step)
    if len(weights) and len(zero := run.rows("symptoms").where(attempt=sums["attempt"][0], name="zero eps")):
        evidence.append(
            f"{zero.first('subject')} updates float16 weights, in which its eps of {zero.first('detail')} rounds to 0."
        )
        fix = "Keep the weights in float32 and use torch.autocast with a GradScaler, or use bfloat16"
    restart = f"restart from {checkpoint}" if checkpoint else f"restart from before step {step}"
    return Finding(
        ranks=ranks,
        evidence=" ".join(filter(None, [*evidence, sentence])),
        fix=f"{fix}, then {restart}",
        figures={"step": step}
        | ({"first": first} if first else {})
        | ({"checkpoint": checkpoint} if checkpoint else {}),
    )


def _fix(run: RunData, first: str | None, ranks: list[int], step: int) -> str:
    if first == "gradients":
        return (
            "Look for an operation whose gradient is not finite, such as sqrt or a norm at 0, or a NaN in the unused"
            " branch of torch.where. torch.autograd.set_detect_anomaly(True) names it. Fix that"
        )
    if first and len(ranks) < run.ranks:
        return (
            f"Check the batch of {units.ranks(ranks)} in step {step} for a NaN input, or for a division by zero, as"
            " when no label counts. Filter such samples or guard the division"
        )
    return f"{units.sentence(how_to(run, 'stabilize'))} or look for a bad sample"


def _logged_losses(run: RunData) -> dict[str, Rows]:
    """Each logged loss, without the rows of a rank that had no samples in the step, whose mean may be NaN."""
    logged = run.rows("metrics")
    names = [name for name in logged.distinct("name") if "loss" in name.lower() and "best" not in name.lower()]
    return {name: _with_samples(logged.where(name=name)) for name in sorted(names)}


def _with_samples(rows: Rows) -> Rows:
    return rows.passing("count", lambda counts: counts != 0)


def _bad_end(losses: Rows) -> Rows:
    """The rows after the last step in which all were finite. A script may skip one bad step and recover."""
    if np.isfinite(losses.take(np.s_[-_LAST_ROWS:]).read("value")).all():
        return losses.take(np.s_[:0])
    steps, is_bad = losses["step"], ~np.isfinite(losses["value"])
    return losses.take(is_bad & (steps > steps[~np.isin(steps, steps[is_bad])].max(initial=-1)))


def _is_lasting(losses: Rows, bad_end: Rows) -> bool:
    """Whether the bad steps at the end are clearly more than any from which the run has recovered."""
    if not len(bad_end) or (length := len(np.unique(bad_end["step"]))) < MIN_BAD_STEPS:
        return False
    earlier = np.unique(losses["step"][~np.isfinite(losses["value"])])[:-length]
    spells = np.unique(earlier - np.arange(len(earlier)), return_counts=True)[1]
    return bool(length > 2 * spells.max(initial=0))


def _last_bad_gradients(sums: Rows) -> Rows:
    """Those since the last checksum that found the weights finite. Earlier ones were skipped or repaired."""
    rows, spoiled = sums.where(name="nan gradients"), sums.where(name="nan weights")["step"].min()
    checked = sums.where(name="weights")["step"]
    return rows.take(rows["step"] > checked[checked < spoiled].max(initial=-1))


def _has_risen(losses: Rows, step: int) -> bool:
    recent = losses.take((losses["step"] < step) & (losses["step"] >= step - _RECENT_STEPS))
    steps, values = recent["step"], np.abs(recent["value"])
    if len(np.unique(steps)) < 2:
        return False
    return bool(values[steps == steps.max()].mean() > RISE * values[steps <= np.quantile(steps, 0.1)].mean() > 0)


def _good_steps(sums: Rows, exact: dict[str, Rows], first: str | None, step: int, is_everywhere: bool) -> int:
    """How many steps a checkpoint may have, if its weights are to be finite."""
    if first == "loss" and is_everywhere and "gradients" not in exact:
        return step - 1  # The step before may have spoiled the weights.
    if first:
        return step
    checked = sums.where(name="weights")["step"]
    return int(checked[checked < step].max(initial=-1)) + 1


def _last_good_checkpoint(run: RunData, steps: int) -> tuple[str | None, str]:
    """Its name, and a sentence."""
    saves = run.saves.take(run.saves["detail"] != "")
    latest = dict(zip(saves["detail"].tolist(), saves["step"].tolist(), strict=True))
    good = [name for name, step in latest.items() if step <= steps and not _is_pruned(run, name)]
    if good:
        name = max(good, key=latest.__getitem__)
        return name, f"The last good checkpoint is {name}, saved after {latest[name]:,} steps."
    if np.any(saves["step"] <= steps):
        return None, "Every checkpoint from before then has since been overwritten or deleted."
    return None, "No checkpoint was saved before then." if len(saves) else ""


def _is_pruned(run: RunData, name: str) -> bool:
    folder = RunFolder(run.results.path.parent) if run.results.path else None
    return bool(
        folder and folder.holds_run() and name.startswith("resume-") and not (folder.checkpoints / name).exists()
    )
