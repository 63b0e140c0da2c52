"""duplicated-data and replicas-diverged: found by comparing the ranks' checksums."""

from collections import Counter

import numpy as np

from ddpjobs.analysis.findings.fixes import fix_for, how_to
from ddpjobs.analysis.model.duplicates import find_duplication
from ddpjobs.analysis.model.local_sgd import uses_local_sgd
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import why_unmeasured
from ddpjobs.analysis.model.types import Finding, NotCheckable
from ddpjobs.util import units
from ddpjobs.util.text import counted


def duplicated_data(run: RunData) -> Finding | None:
    if not (found := run.once(find_duplication)):
        return None
    steps, ranks = run.steady, run.ranks
    what = f"the same {found.samples:,} samples (of {found.total:,})" if found.samples else "the same batches"
    evidence = f"Every rank reads {what}, so each epoch does the same work {ranks} times."
    if found.same_order:
        evidence += " The order is also the same, so the model learns no more than on one rank."
    split_stream = (
        "Give each rank its own samples: itertools.islice(stream, rank, None, world_size). With DataLoader workers,"
        " split again using get_worker_info()"
    )
    wasted = steps.mean * (1 - 1 / ranks) if steps else 0.0
    return Finding(
        ranks=list(range(ranks)),
        lost_seconds=steps.run_total(wasted) if steps else None,
        evidence=evidence,
        fix=fix_for(run, "split") if found.samples else split_stream,
        figures={"copies": ranks, "samples_each": found.samples, "same_order": found.same_order},
        predicted_speedup=run.speedup(wasted) if steps else None,
    )


def replicas_diverged(run: RunData) -> Finding | None:
    run.require_multiple_ranks()
    if uses_local_sgd(run):
        raise NotCheckable("with local SGD, the nodes' weights differ by design")
    sums = run.latest("checksums").where(name="weights")
    compared = [
        (step, dict(zip(rows["rank"].tolist(), rows["value"].tolist(), strict=True)))
        for (step, *_), rows in sums.groups("step", "source", "count", "total")
        if len(set(rows["rank"].tolist())) > 1
    ]
    if not compared:
        raise NotCheckable("no step has weight checksums from two ranks")
    differing = [(step, values) for step, values in compared if len(set(values.values())) > 1]
    if not differing or (len(differing) == 1 and differing[0][0] != compared[-1][0]):
        return None
    has_ddp = bool(len(run.latest("network").where(name="latency")))
    steps = run.steady
    unmeasured = steps.unmeasured if steps else []
    communicates = bool(steps and "sync" not in unmeasured and steps["sync"].mean() > steps.mean / 100)
    if not has_ddp and len(differing) == len(compared):
        if communicates:
            raise NotCheckable("without DDP, each rank may hold a different part of the model")
        if "sync" in unmeasured:
            raise NotCheckable(why_unmeasured(unmeasured))
    # Gradient bytes are recorded by the hooks that time `backward` and `sync`.
    lacks_gradients = run.usual("gradient_bytes", table="network") is None and not {"backward", "sync"} & {*unmeasured}

    (step, _), (_, values) = differing[0], differing[-1]
    majority = Counter(value for _, value in sorted(values.items())).most_common(1)[0][0]
    ranks = sorted(rank for rank, value in values.items() if value != majority)
    joined = np.flatnonzero((steps.samples == 0).any(axis=1)).tolist() if steps else []
    if 0 < len(joined) < run.ranks:
        ranks = joined
    equal = max((before for before, _ in compared if before < step), default=None)
    evidence = f"At step {step}, the weights on {units.ranks(ranks)} differed from those on the other ranks."
    if equal is not None:
        evidence += f" They were still equal at step {equal}."
    evidence += f" The weights differed in {len(differing)} of {counted(len(compared), 'check')}."
    lost = 0.0
    if lacks_gradients and (has_ddp or not communicates):
        evidence += " The ranks never average their gradients, so each trains a separate model on its own samples."
        fix = units.sentence(how_to(run, "wrap"))
        if has_ddp:
            fix = units.sentence(how_to(run, "call_ddp"))
        lost = steps.run_total(steps.mean * (1 - 1 / run.ranks)) if steps else 0.0
    elif has_ddp and run.usual("last_exchanges") == 0 and run.usual("exchanges"):
        evidence += (
            f" The last of each step's {run.usual('passes')} backward passes ran under no_sync(), so its gradients"
            " were never averaged. An earlier pass exchanged instead."
        )
        fix = (
            "Run only the last backward pass before optimizer.step(), and its forward pass, outside no_sync(). Use the"
            " same condition for both, such as (i + 1) % accumulation == 0"
        )
    elif run.usual("job") and not run.framework and (run.usual("passes") or 1) > 1:
        fix = "Call optimizer.step() and zero_grad() only if job.sync_gradients is true, and on every rank"
    elif joined:
        evidence += " A rank that waits in Join skips optimizer steps, so its optimizer state falls behind."
        fix = f"Remove Join. {fix_for(run, 'even')}"
    else:
        fix = (
            "Use the same learning rate, schedule and skipped steps on every rank, and do not add or assign parameters"
            " after wrapping the model in DDP"
        )
    return Finding(
        ranks=ranks,
        lost_seconds=lost,
        evidence=evidence,
        fix=fix,
        figures={
            "step": step,
            "first_step": step,
            "last_equal_step": equal,
            "checksums": len(compared),
            "differing": len(differing),
        },
    )
