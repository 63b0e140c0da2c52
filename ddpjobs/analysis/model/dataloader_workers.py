"""How the processes that load batches spend their time, from their spans, and which processes serve them."""

from typing import NamedTuple

import numpy as np

from ddpjobs.analysis.model.intervals import Intervals, innermost
from ddpjobs.analysis.model.overlap import hidden_loading
from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Integers, Mask, Rows, largest_first, summed

MAX_SPANS = 100_000
"""Only the latest spans are read."""
MIN_SERVED_SHARE = 0.85
"""A process is a server if this share of its spans lie inside worker spans of one name."""


class WorkerUsage(NamedTuple):
    """Seconds for one step of one rank."""

    parts: dict[str, float]
    """By span, the largest first. A span's time excludes nested spans, and waiting for a server."""
    serving: float = 0.0
    """The servers' own work."""
    queueing: float = 0.0
    """The wait for a server that was busy with another request. `parts` counts it under the server's span."""
    servers: int = 0
    server_span: str = ""

    @property
    def alone(self) -> float:
        """The loading time without queueing behind other workers."""
        return sum(self.parts.values()) - self.queueing


def worker_usage(run: RunData, workers: int) -> WorkerUsage | None:
    steps, spans = run.steps, run.latest("spans").where(barrier=0)
    spans = run.in_training(spans.take(spans["name"] != "evaluate"), "start")
    spans = spans.take(~run.evaluations.cover.holds(spans["start"]))
    spans = spans.take(np.argsort(spans["start"], kind="stable")[-MAX_SPANS:])
    if run.is_imported or not len(spans):
        return None
    since = spans["start"][0] if len(spans) == MAX_SPANS else steps.windows[run.attempt][0]
    rank_steps = max(1, int((steps.starts >= since).sum())) * steps.ranks

    is_rank = spans["pid"] == np.array(run.per_rank("pid"))[spans["rank"]]
    is_child = _has_role(run, spans, "child") & ~_has_role(run, spans, "worker")
    if workers:
        loading, others = spans.take(~is_rank & ~is_child), spans.take(~is_rank & is_child)
    else:
        own, others = spans.take(is_rank), spans.take(~is_rank)
        data_ends = steps.start + steps["data"]  # A step begins with the wait for its first batch.
        data_starts = steps.start - run.once(hidden_loading)[:, None]
        loading = own.take(own.inside(lambda rank, at: Intervals.union(data_starts[rank], data_ends[rank]).holds(at)))
    if not len(loading):  # The script may load in its own process pool.
        loading, others = others, others.take(np.s_[:0])
    if not len(loading):
        return None
    parts = {name: seconds / rank_steps for name, seconds in _own_seconds(loading).items()}
    for name, total in summed(others["seconds"], by=others["name"]).items():
        if asking := _asking_span(loading, served := others.where(name=name)):
            serving, servers = total / rank_steps, _most_at_once(served)
            held = _held_up(loading.where(name=asking), served) / rank_steps
            # A saturated server is also busy while a request is in transit. The fastest request met no queue.
            everyone = run.latest("spans").where(name=asking)
            unqueued = float(everyone["seconds"].min()) * len(loading.where(name=asking)) / rank_steps
            held = min(held, parts[asking] - unqueued + serving, serving * max(workers, 1) / servers)
            held = min(max(held, serving), parts[asking])
            parts[asking] -= held
            parts[name] = parts.get(name, 0.0) + held
            queueing = max(0.0, held - serving)
            return WorkerUsage(largest_first(parts), serving, queueing, servers, server_span=name)
    return WorkerUsage(largest_first(parts))


def _has_role(run: RunData, spans: Rows, role: str) -> Mask:
    seen = [run.latest(table).where(role=role) for table in ("processes", "lines")]
    return np.isin(_process(spans), np.concatenate([_process(rows) for rows in seen]))


def _process(rows: Rows) -> Integers:
    return np.asarray(rows["rank"].astype(np.int64) << 32 | rows["pid"], np.int64)


def _own_seconds(spans: Rows) -> dict[str, float]:
    span, start, end = innermost(np.unique(_process(spans), return_inverse=True)[1], spans["start"], spans.ends)
    return summed(np.bincount(span, end - start, len(spans)), by=spans["name"])


def _asking_span(loading: Rows, served: Rows) -> str | None:
    """The name of the shortest worker span that contains nearly all of the server's spans."""
    middles: Floats = (served["start"] + served.ends) / 2
    longest = list(summed(loading["seconds"], by=loading["name"]))[:8]
    covers = {name: loading.where(name=name).cover for name in longest}
    fits = {name: cover.holds(middles).mean() for name, cover in covers.items()}
    best = [name for name, fit in fits.items() if fit >= max(MIN_SERVED_SHARE, max(fits.values()) - 0.01)]
    return min(best, key=lambda name: covers[name].seconds, default=None)


def _held_up(asking: Rows, served: Rows) -> float:
    """How long workers' requests overlapped a busy server: another rank's server, if there is one."""
    total = 0.0
    for (rank,), own in asking.groups("rank"):
        others = served.take(served["rank"] != rank)
        total += float((others if len(others) else served).cover.within(own["start"], own.ends).sum())
    return total


def _most_at_once(served: Rows) -> int:
    """The number of servers per rank: its serving processes, or their threads if spans overlap."""
    own = served.where(rank=served["rank"][0])
    middles = np.sort((own["start"] + own.ends) / 2)
    at_once = np.searchsorted(np.sort(own["start"]), middles, "right") - np.searchsorted(np.sort(own.ends), middles)
    return max(int(at_once.max()), len(np.unique(own["pid"])))
