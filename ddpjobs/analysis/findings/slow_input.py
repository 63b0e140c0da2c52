"""slow-input: the ranks wait for their batches."""

import numpy as np

from ddpjobs.analysis.findings.fixes import fix_for, loaders
from ddpjobs.analysis.model.dataloader import LoaderModel, fit_loader, steps_without_data_wait
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.stragglers import stragglers, workers_equally_busy
from ddpjobs.analysis.model.thresholds import min_share, recurs
from ddpjobs.analysis.model.types import Figures, Finding, NotCheckable
from ddpjobs.analysis.what_if.parse import Changes
from ddpjobs.analysis.what_if.simulate import speedup_if
from ddpjobs.util import units
from ddpjobs.util.log import suppress_and_log
from ddpjobs.util.text import counted

AT_EPOCH_STARTS = 0.6
"""With so much of the wait in the epochs' first steps, starting the workers is the cause."""
NOTABLE_SHARE = 0.02
MAX_PARTS = 4


def slow_input(run: RunData) -> Finding | None:
    """A rank whose loader alone is slow is a straggler."""
    steps = run.steps
    if run.is_imported and not steps.data.any():
        raise NotCheckable("the trace shows no DataLoader")
    least = min_share(steps)
    waits = steps.data.sum(axis=1) / np.maximum((steps.samples != 0).sum(axis=1), 1)
    usual = float(np.quantile(waits[waits > 0], 0.5, method="lower")) if waits.any() else 0.0
    is_late = np.isin(np.arange(steps.ranks), stragglers(run).late_ranks)
    common = steps.data * np.where(is_late, np.minimum(1, usual / np.maximum(waits, 1e-12)), 1)[:, None]
    losses = steps.gain(steps.data) - steps.gain(steps.data - common)
    if not recurs(losses, steps, least):
        return None

    ranks = np.flatnonzero(waits >= min(least * steps.mean, waits.max()) / 2).tolist()
    wait = float(waits[ranks].mean())
    if workers_equally_busy(run):
        ranks, wait = list(range(steps.ranks)), float(waits.max())
    where, figures = where_loading_goes(run, ranks)
    fix, advice, speedup, more = advise_on_workers(run, int(waits.argmax()))
    evidence = f"{units.seconds(wait)} of each {units.seconds(steps.mean)} step ({units.share(wait / steps.mean)})"
    return Finding(
        cause="slow-input",
        ranks=ranks,
        lost_seconds=steps.run_total(float(losses.mean())),
        evidence=" ".join(filter(None, [f"Waiting for batches takes {evidence}.", where, advice])),
        fix=fix,
        figures={"data_seconds": wait, "data_share": wait / steps.mean} | figures | more,
        predicted_speedup=speedup,
    )


def note_on_loading(run: RunData) -> str | None:
    """For a script that has marked its loading with spans, and waits too little for a finding."""
    with suppress_and_log(NotCheckable):
        steps = run.steps
        ranks, wait = list(range(steps.ranks)), float(steps.data.mean())
        if wait >= NOTABLE_SHARE * steps.mean and "span" in (split := where_loading_goes(run, ranks))[1]:
            advice = advise_on_workers(run, int(steps.data.sum(axis=1).argmax()))[1]
            return f"Waiting for batches takes {units.share(wait / steps.mean)} of a step. {split[0]} {advice}"
    return None


def where_loading_goes(run: RunData, ranks: list[int]) -> tuple[str, Figures]:
    """By the loaders' spans, else by their lines."""
    steps, loading = run.steps, None
    with suppress_and_log(NotCheckable):
        loading = fit_loader(run, ranks[0])
    if loading and loading.supply and (total := sum(loading.supply.parts.values())) > loading.load.mean() / 2:
        shares = {name: seconds / total for name, seconds in loading.supply.parts.items()}
        waited = float(steps.data[ranks].mean())
        parts = [f"{name} {units.share(share)}" for name, share in shares.items()]
        split = {name: steps.run_total(waited * share) for name, share in shares.items()}
        text = f"By the loaders' spans, that wait is {units.listed(parts, MAX_PARTS)}."
        return text, {"span": next(iter(shares)), "wait_seconds_by_span": split}
    where = {"role": "worker"} if loading and loading.workers else {"role": "rank", "phase": "data"}
    if line := run.busiest_line(ranks, **where):
        return f"Loading was seen at {line}.", {"line": line.name}
    return "", {}


def advise_on_workers(run: RunData, rank: int) -> tuple[str, str, float | None, Figures]:
    """The fix, a sentence on where more workers stop helping, the speed-up, and the figures."""
    steps = run.steps
    try:
        loading = fit_loader(run, rank)
    except NotCheckable:
        return "load batches ahead, in a DataLoader with more num_workers", "", None, {}
    enough, limit = loading.plateau(steps_without_data_wait(run))
    noun, data = loaders(run), steps.data[rank]
    figures: Figures = {"workers": loading.workers, "plateau": enough, "plateau_limit": limit}
    has = counted(loading.workers, noun) if loading.workers else f"no {noun}s"
    advice = f"It has {has}. More stop helping at {enough}, where {_limit(loading, limit)}."
    inside = float(np.median(data[~steps.opens_epoch])) if not steps.opens_epoch.all() else 0.0
    opening = float((data[steps.opens_epoch] - inside).sum())
    if loading.workers and opening > AT_EPOCH_STARTS * data.sum():
        advice = f"{units.share(opening / data.sum())} of it comes as an epoch begins, with no batch loaded ahead."
        across = "load across epochs, with one pass over a sampler that repeats"
        if run.usual("persistent"):
            return across, advice, steps.speedup(opening / len(data)), figures
        return f"persistent_workers=True in the DataLoader; or {across}", advice, None, figures
    if enough > loading.workers:
        return fix_for(run, "workers", enough), advice, speedup_if(run, Changes(workers=enough)), figures
    if limit == "servers":
        more = Changes(servers=2 * loading.servers, workers=max(loading.workers, 2 * enough))
        fix = f"{fix_for(run, 'servers', more.servers)} {fix_for(run, 'workers', more.workers)}"
        return fix, advice, speedup_if(run, more), figures
    if limit == "cores" and loading.cores:
        cores = int(np.ceil((loading.busy + (loading.own_work or 0)) / steps_without_data_wait(run).mean()))
        cores = max(cores, int(loading.cores) + 1)
        return f"--cpus-per-task {cores}, and {fix_for(run, 'workers', cores)}", advice, None, figures
    return "make a batch cheaper to load, or raise the DataLoader's prefetch_factor", advice, None, figures


def _limit(loading: LoaderModel, limit: str) -> str:
    if limit == "servers" and loading.supply:
        busy = f"{counted(loading.servers, 'server')} for each rank"
        return f"{loading.supply.server_span} sets the pace: {units.seconds(loading.serving)} a step, with {busy}"
    if limit == "cores":
        return f"a rank's {loading.cores:.3g} core{' is' if loading.cores == 1 else 's are'} full"
    return "loading keeps up with the training"
