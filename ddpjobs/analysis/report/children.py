"""Builds the timeline lanes below a rank: its spans, its DataLoader workers and its other child processes."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ddpjobs.analysis.model.intervals import innermost
from ddpjobs.analysis.model.table import Floats, Rows
from ddpjobs.analysis.report.charts import Lane, LegendEntry
from ddpjobs.analysis.report.clock import RunClock, filled
from ddpjobs.store.results import Results

NAMED_SPANS = 6
MAX_LANES = 24
"""With more, a rank's workers share one lane, and so do its other children."""

_PROCESS = ["attempt", "rank", "pid"]
_ROLES = {"spans": "spans", "worker": "workers", "child": "children"}
"""The label of one process's lane and of a shared lane. The rank's own process has the role `spans`."""


class Children:
    """A process's lane shows its spans, or its CPU use if it has no spans."""

    def __init__(self, results: Results, clock: RunClock) -> None:
        spans = results.spans
        spans = spans[(spans["barrier"] != 1) & (spans["name"] != "evaluate") & (spans["rank"] >= 0)]
        spans = spans.assign(start=clock(spans["start"], spans["attempt"])).dropna(subset=["start", "seconds"])
        spans = spans.assign(end=spans["start"] + spans["seconds"])
        rows = Rows(results.arrays("processes")).passing("role", lambda role: role != "rank").measured("rank")
        samples = pd.DataFrame({name: rows[name] for name in (*_PROCESS, "role", "time", "cpu_seconds")})
        samples = samples.assign(end=clock(samples["time"], samples["attempt"])).dropna(subset="end")

        spanned, self.keys = _span_pieces(spans)
        pieces = pd.concat([spanned, _cpu_pieces(samples, spans, len(self.keys))])
        self.keys.append(LegendEntry("cpu", "CPU use of a child process"))
        processes = _processes(pieces, samples, results.ranks)
        self._pieces = pieces.merge(processes, on=_PROCESS)
        self._slots = processes[["rank", "role", "slot"]].drop_duplicates()
        self.exist = bool((processes["role"] != "spans").any())

    def fit_apart(self, groups: list[range]) -> bool:
        """Whether each process below these groups of ranks can have a lane of its own."""
        are_single = all(len(ranks) == 1 for ranks in groups)
        return are_single and self._slots["rank"].isin([ranks[0] for ranks in groups]).sum() <= MAX_LANES

    def lanes(self, ranks: range, edges: Floats, apart: bool) -> Iterator[tuple[Lane, Floats]]:
        """The lanes below that of `ranks`, each with its kind x bin. An idle process gets no lane."""
        slots = self._slots[self._slots["rank"].between(ranks[0], ranks[-1])]
        pieces = self._pieces[self._pieces["rank"].between(ranks[0], ranks[-1])]
        for role, plural in _ROLES.items():
            own = pieces[pieces["role"] == role]
            count = (slots["role"] == role).sum()
            if apart and count > 1:
                lanes = {f"{role} {slot}": part for slot, part in own.groupby("slot")}
            else:
                label = f"{count:,} {plural}" if count > 1 and role != "spans" else role
                lanes = {label: own.assign(weight=own["weight"] / count)}
            for label, part in lanes.items():
                kind, start, end, weight = (part[name].to_numpy() for name in ("kind", "start", "end", "weight"))
                shares = filled(kind, start, end, weight, len(self.keys), edges)
                if shares.max() > 1e-6:
                    yield Lane(label, minor=True), shares


def _span_pieces(spans: pd.DataFrame) -> tuple[pd.DataFrame, list[LegendEntry]]:
    owner = spans.groupby(_PROCESS).ngroup().to_numpy()
    span, start, end = innermost(owner, spans["start"].to_numpy(), spans["end"].to_numpy())
    number, names = pd.factorize(spans["name"])
    longest_first = np.argsort(-np.bincount(number[span], end - start, len(names)), kind="stable")
    keys = [LegendEntry(f"span-{n}", names[name], is_span=True) for n, name in enumerate(longest_first[:NAMED_SPANS])]
    if rest := len(names) - len(keys):
        label = f"{rest:,} other spans" if rest > 1 else names[longest_first[-1]]
        keys.append(LegendEntry("span-rest", label, is_span=True))
    kind = np.minimum(np.argsort(longest_first), NAMED_SPANS)[number[span]]
    return spans[_PROCESS].iloc[span].assign(start=start, end=end, kind=kind, weight=1.0), keys


def _cpu_pieces(samples: pd.DataFrame, spans: pd.DataFrame, kind: int) -> pd.DataFrame:
    found = samples.merge(spans[_PROCESS].drop_duplicates(), how="left", on=_PROCESS, indicator=True)
    samples = found[found["_merge"] == "left_only"]
    before = samples.groupby(_PROCESS)[["end", "cpu_seconds"]].shift()
    # A first sample gives the CPU time so far, but not when it was used. Assume just before the sample.
    start = before["end"].fillna(samples["end"] - samples["cpu_seconds"].fillna(0))
    busy = (samples["cpu_seconds"] - before["cpu_seconds"].fillna(0)) / (samples["end"] - start)
    return samples[[*_PROCESS, "end"]].assign(start=start, kind=kind, weight=busy.clip(0, 1))


def _processes(pieces: pd.DataFrame, samples: pd.DataFrame, ranks: pd.DataFrame) -> pd.DataFrame:
    """The role of each process, and its slot: an epoch's new workers take the slots of the last epoch's."""
    lives = pieces.groupby(_PROCESS).agg(start=("start", "min"), end=("end", "max"), kind=("kind", "first"))
    lives = lives.join(samples.groupby(_PROCESS)["role"].last()).reset_index()
    # A process that no sample saw counts as a worker if its first span is one that workers start with.
    is_worker = lives["role"] == "worker"
    is_worker |= lives["role"].isna() & lives["kind"].isin(lives["kind"][is_worker])
    ranks = ranks[_PROCESS].rename(columns={"pid": "pid_of_rank"})
    lives = lives.merge(ranks, how="left", on=["attempt", "rank"])
    is_rank = (lives["pid"] == lives["pid_of_rank"]) | (lives["pid"] < 0) | ~(lives["pid_of_rank"] >= 0)
    lives["role"] = np.where(is_rank, "spans", np.where(is_worker, "worker", "child"))
    lives = lives.sort_values("start")
    busy_until: defaultdict[tuple[int, str], list[tuple[float, int]]] = defaultdict(list)
    slots = []
    for rank, role, start, end in lives[["rank", "role", "start", "end"]].itertuples(index=False):
        taken = busy_until[rank, role]
        slots.append(heapq.heappop(taken)[1] if taken and (taken[0][0] <= start or role == "spans") else len(taken))
        heapq.heappush(taken, (end, slots[-1]))
    return lives[[*_PROCESS, "role"]].assign(slot=np.array(slots, int))
