"""duplicated-data and replicas-diverged: what the ranks' checksums show when they are laid side by side."""

from collections import Counter

import numpy as np

from ddpjobs.analysis.findings.fixes import fix_for
from ddpjobs.analysis.model.duplicates import find_duplication
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.util import units
from ddpjobs.util.text import counted


def duplicated_data(run: RunData) -> Finding | None:
    if not (found := run.once(find_duplication)):
        return None
    drawn, in_step = found.samples, found.same_order
    what = f"the same {drawn:,} samples of {found.total:,}" if drawn else "the same batches"
    steps, ranks = run.steady, run.ranks
    return Finding(
        cause="duplicated-data",
        ranks=list(range(ranks)),
        lost_seconds=steps.run_total(steps.mean * (1 - 1 / ranks)) if steps else None,
        evidence=f"Each of the {ranks} ranks reads {what}, so an epoch does its work {ranks} times."
        + " They even read them in the same order, so together they learn no more than one would." * in_step,
        fix=fix_for(run, "split")
        if drawn
        else "itertools.islice(stream, rank, None, world_size), split again among any workers by get_worker_info()",
        figures={"copies": ranks, "samples_each": drawn, "same_order": in_step},
        predicted_speedup=steps.speedup(steps.mean * (1 - 1 / ranks)) if steps else None,
    )


def replicas_diverged(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    sums = run.latest("checksums").where(name="weights")
    compared = [
        (step, dict(zip(rows["rank"].tolist(), rows["value"].tolist(), strict=True)))
        for (step, *_), rows in sums.groups("step", "source", "count", "total")
        if len(set(rows["rank"].tolist())) > 1
    ]
    if not compared:
        raise NotCheckable("no two ranks' weights have checksums of the same step")
    differing = [(step, values) for step, values in compared if len(set(values.values())) > 1]
    if not differing or (len(differing) == 1 and differing[0][0] != compared[-1][0]):
        return None
    has_ddp = bool(len(run.latest("network").where(name="latency")))
    exchanges = run.usual("gradient_bytes", table="network") is not None
    steps = run.steady
    if not has_ddp and len(differing) == len(compared) and steps and steps.sync.mean() > steps.mean / 100:
        raise NotCheckable("without DDP, each rank may hold its own part of the model")

    (step, _), (_, values) = differing[0], differing[-1]
    usual = Counter(value for _, value in sorted(values.items())).most_common(1)[0][0]
    ranks = sorted(rank for rank, value in values.items() if value != usual)
    joined = np.flatnonzero((steps.samples == 0).any(axis=1)).tolist() if steps else []
    if 0 < len(joined) < run.ranks:
        ranks = joined
    equal = max((before for before, _ in compared if before < step), default=None)
    evidence = f"The weights of {units.ranks(ranks)} differ from the others' at step {step}"
    evidence += "" if equal is None else f", having been equal at step {equal}"
    evidence += f"; so it is in {len(differing)} of {counted(len(compared), 'checksum')}."
    lost = 0.0
    if not exchanges and (has_ddp or not steps or not steps.sync.mean() > steps.mean / 100):
        evidence += " No gradients are exchanged, so the rank that saves learns from its own samples alone."
        fix = "call the DDP model itself, not model.module, and let a step's last backward pass run outside no_sync()"
        fix = fix if has_ddp else "model = DistributedDataParallel(model)"
        lost = steps.run_total(steps.mean * (1 - 1 / run.ranks)) if steps else 0.0
    elif run.usual("job") and (run.usual("passes") or 1) > 1:
        fix = "step and zero the optimizer only under if job.sync_gradients, and alike on every rank"
    elif joined:
        evidence += (
            " A rank that waits in Join skips its optimizer's steps, and only the weights are copied afterwards."
        )
        fix = f"leave out Join: {fix_for(run, 'even')}"
    else:
        fix = (
            "make every rank change its weights alike: the same learning rate, schedule and skipped steps,"
            " and no parameter that is added or set after DDP has wrapped the model"
        )
    return Finding(
        cause="replicas-diverged",
        ranks=ranks,
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={"first_step": step, "last_equal_step": equal, "checksums": len(compared), "differing": len(differing)},
        predicted_speedup=None,
    )
