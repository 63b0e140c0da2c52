"""Builds the timeline lanes below a rank: its spans, its DataLoader workers and its other child processes."""

import heapq
from collections import defaultdict

import numpy as np
import pandas as pd

from ddpjobs.analysis.model.table import Rows
from ddpjobs.analysis.report.bins import filled, innermost
from ddpjobs.analysis.report.charts import Floats, Lane, LegendEntry
from ddpjobs.analysis.report.clock import RunClock
from ddpjobs.store.results import Results

NAMED_SPANS = 6
MAX_LANES = 24
"""With more, a rank's workers share one lane, and so do its other children."""

_PROCESS = ["attempt", "rank", "pid"]
_ROLES = {"rank": ("spans", "spans"), "worker": ("worker", "workers"), "child": ("child", "children")}


class Children:
    """A process's lane shows its spans, or its CPU use if it has no spans."""

    def __init__(self, results: Results, clock: RunClock) -> None:
        spans = results.spans
        spans = spans[(spans["barrier"] != 1) & (spans["name"] != "evaluate") & (spans["rank"] >= 0)]
        spans = spans.assign(start=clock(spans["start"], spans["attempt"])).dropna(subset=["start", "seconds"])
        spans = spans.assign(end=spans["start"] + spans["seconds"])
        rows = Rows(results.arrays("processes")).measured("rank")
        rows = rows.take(rows["role"] != "rank")
        samples = pd.DataFrame({name: rows[name] for name in (*_PROCESS, "role", "time", "cpu_seconds")})
        samples = samples.assign(end=clock(samples["time"], samples["attempt"])).dropna(subset="end")

        spanned, self.keys = _span_pieces(spans)
        pieces = pd.concat([spanned, _cpu_pieces(samples, spans, len(self.keys))])
        self.keys.append(LegendEntry("cpu", "CPU use of a child process"))
        processes = _processes(pieces, samples, results.ranks)
        self._pieces = pieces.merge(processes, on=_PROCESS)
        self._slots = processes[["rank", "role", "slot"]].drop_duplicates().sort_values(["rank", "slot"])
        self.exist = bool((processes["role"] != "rank").any())

    def lanes(self, groups: list[range], edges: Floats) -> list[list[tuple[Lane, Floats]]]:
        """For each group of ranks, the lanes below its own, each with its kind x bin."""
        slots = self._slots.assign(group=-1, lane=-1)
        for number, ranks in enumerate(groups):
            slots.loc[slots["rank"].between(ranks[0], ranks[-1]), "group"] = number
        slots = slots[slots["group"] >= 0].reset_index(drop=True)
        apart = len(slots) <= MAX_LANES and all(len(ranks) == 1 for ranks in groups)
        lanes: list[tuple[int, Lane]] = []
        for number in range(len(groups)):
            for role, (one, several) in _ROLES.items():
                own = slots.index[(slots["group"] == number) & (slots["role"] == role)]
                if apart or len(own) <= 1:
                    slots.loc[own, "lane"] = len(lanes) + np.arange(len(own))
                    labels = [f"{one} {n}" if len(own) > 1 else one for n in range(len(own))]
                else:
                    slots.loc[own, "lane"] = len(lanes)
                    labels = [several if role == "rank" else f"{len(own):,} {several}"]
                lanes += [(number, Lane(label, minor=True)) for label in labels]

        pieces = self._pieces[(self._pieces["end"] > edges[0]) & (self._pieces["start"] < edges[-1])]
        pieces = pieces.merge(slots, on=["rank", "role", "slot"])
        lane, kind, start, end, weight = (pieces[n].to_numpy() for n in ("lane", "kind", "start", "end", "weight"))
        kinds = len(self.keys)
        members = np.bincount(slots["lane"].to_numpy(int), minlength=len(lanes))
        shares = filled(lane * kinds + kind, start, end, weight / members[lane], len(lanes) * kinds, edges)
        below: list[list[tuple[Lane, Floats]]] = [[] for _ in groups]
        for (number, label), share in zip(lanes, shares.reshape(len(lanes), kinds, len(edges) - 1), strict=True):
            below[number].append((label, share))
        return below


def _span_pieces(spans: pd.DataFrame) -> tuple[pd.DataFrame, list[LegendEntry]]:
    owner = spans.groupby(_PROCESS).ngroup().to_numpy()
    span, start, end = innermost(owner, spans["start"].to_numpy(), spans["end"].to_numpy())
    number, names = pd.factorize(spans["name"])
    longest_first = np.argsort(-np.bincount(number[span], end - start, len(names)), kind="stable")
    keys = [LegendEntry(f"span-{place}", names[name]) for place, name in enumerate(longest_first[:NAMED_SPANS])]
    if rest := len(names) - len(keys):
        keys.append(LegendEntry("span-rest", f"{rest:,} other spans" if rest > 1 else names[longest_first[-1]]))
    kind = np.minimum(np.argsort(longest_first), NAMED_SPANS)[number[span]]
    return spans[_PROCESS].iloc[span].assign(start=start, end=end, kind=kind, weight=1.0), keys


def _cpu_pieces(samples: pd.DataFrame, spans: pd.DataFrame, kind: int) -> pd.DataFrame:
    found = samples.merge(spans[_PROCESS].drop_duplicates(), how="left", on=_PROCESS, indicator=True)
    samples = found[found["_merge"] == "left_only"]
    before = samples.groupby(_PROCESS)[["end", "cpu_seconds"]].shift()
    # A first sample tells how much the process has run, but not when. It is taken to have just done so.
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
    lives = lives.merge(
        ranks[["attempt", "rank", "pid"]], how="left", on=["attempt", "rank"], suffixes=("", "_of_rank")
    )
    is_rank = (lives["pid"] == lives["pid_of_rank"]) | (lives["pid"] < 0) | ~(lives["pid_of_rank"] >= 0)
    lives["role"] = np.where(is_rank, "rank", np.where(is_worker, "worker", "child"))
    lives = lives.sort_values("start")
    busy_until: defaultdict[tuple[int, str], list[tuple[float, int]]] = defaultdict(list)
    slots = []
    for rank, role, start, end in zip(
        *(lives[name].tolist() for name in ("rank", "role", "start", "end")), strict=True
    ):
        taken = busy_until[rank, role]
        slots.append(heapq.heappop(taken)[1] if taken and (taken[0][0] <= start or role == "rank") else len(taken))
        heapq.heappush(taken, (end, slots[-1]))
    return lives[[*_PROCESS, "role"]].assign(slot=np.array(slots, int))
