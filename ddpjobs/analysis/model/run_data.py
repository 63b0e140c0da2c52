"""A run's results, in the shapes that accounts, findings and replays ask for."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ddpjobs.analysis.model.intervals import Intervals
from ddpjobs.analysis.model.steady_steps import MIN_STEPS, SteadySteps, choose_steps
from ddpjobs.analysis.model.table import Floats, Mask, Rows
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.store.results import Results
from ddpjobs.util.text import counted

_T = TypeVar("_T")


class SampledLine(NamedTuple):
    name: str
    seen: int
    samples: int

    def __str__(self) -> str:
        return f"{self.name}, in {self.seen:,} of {counted(self.samples, 'stack sample')}"


class RunData:
    def __init__(self, results: Results) -> None:
        self.results = results
        self._done: dict[object, object] = {}
        self.is_imported = "imported_from" in results.attrs
        self.settings: dict[str, Any] = results.attrs.get("settings", {})
        self.dense, self.rank_table = results.dense_steps, results.arrays("ranks")
        self.attempts = Rows(results.arrays("attempts"))
        self.traced: list[int] | None = None
        """Where traces of only some ranks were imported, their numbers. Here they are then counted from 0."""
        traced = np.flatnonzero(np.isfinite(self.dense["seconds"]).any(axis=1)).tolist() if self.is_imported else []
        if 0 < len(traced) < len(self.dense["rank"]):
            self._keep_only(traced)
        self.steady = choose_steps(self.dense, self._kind_of, is_warm=self.is_imported)
        self.is_too_short = not self.steady or (self.steady.count < MIN_STEPS and not self.is_imported)
        self.attempt = max(self.steady.windows) if self.steady else len(self.attempts) - 1
        """The one whose places and habits stand for the run."""
        self.ranks = max(0, int(self.attempts["world_size"][self.attempt])) if len(self.attempts) else 0
        if steps := self.steady:
            for name, rows in (("eval", self.evaluations), ("checkpoint", self.saves)):
                steps.between[name] = float(self.by_rank(self.in_training(rows, "start")).mean()) / steps.count

    def _kind_of(self, attempt: int) -> Hashable:
        """A user may resume with other nodes, workers, passes or compression."""
        rows = self.rows("training").where(attempt=attempt, rank=0)
        firsts = [rows.where(name=name) for name in ("workers", "passes", "hook")]
        nodes = len(set(self.rank_table["host"][attempt].tolist()) - {""})
        return nodes, *((first["value"][0], first["detail"][0]) if len(first) else None for first in firsts)

    def _keep_only(self, ranks: list[int]) -> None:
        self.traced = ranks
        dense = {name: values[ranks] if values.ndim == 2 else values for name, values in self.dense.items()}
        self.dense = dense | {"world_size": np.full_like(dense["world_size"], len(ranks))}
        self.rank_table = {name: values[:, ranks] for name, values in self.rank_table.items() if values.ndim == 2}
        self.attempts = Rows({**self.results.arrays("attempts"), "world_size": np.array([len(ranks)])})

    def rank_numbers(self, ranks: list[int]) -> list[int]:
        """As the user knows them."""
        return [self.traced[rank] for rank in ranks] if self.traced else ranks

    @property
    def steps(self) -> SteadySteps:
        """For what needs their phases."""
        if not self.steady:
            raise NotCheckable("no step is on record")
        if self.is_too_short:
            raise NotCheckable(f"too short to judge: {counted(self.steady.count, 'step')} after warm-up")
        if not self.steady.has_phases:
            raise NotCheckable("watching was off")
        return self.steady

    def once(self, work: Callable[..., _T], *args: Hashable) -> _T:
        """For what several findings need."""
        if (key := (work, *args)) not in self._done:
            self._done[key] = work(self, *args)
        return cast(_T, self._done[key])

    def require_multiple_ranks(self) -> None:
        if self.ranks < 2:
            raise NotCheckable(
                "one rank" if self.ranks and not self.is_imported else "fewer than two ranks' steps are on record"
            )

    def rows(self, table: str) -> Rows:
        columns = self.results.arrays(table)
        if self.traced:
            ranks = columns["rank"]
            columns = {
                **columns,
                "rank": np.where(np.isin(ranks, self.traced), np.searchsorted(self.traced, ranks), -1),
            }
        return Rows(columns)

    def latest(self, table: str) -> Rows:
        return self.rows(table).where(attempt=self.attempt)

    def in_training(self, rows: Rows, time: str) -> Rows:
        """Those between the first and the last of the judged steps of an attempt."""
        inside: Mask = np.zeros(len(rows), bool)
        for attempt, (start, end) in self.steady.windows.items() if self.steady else ():
            inside |= (rows["attempt"] == attempt) & (rows[time] >= start) & (rows[time] <= end)
        return rows.take(inside)

    def per_rank(self, name: str, attempt: int | None = None) -> list[Any]:
        """A column of /ranks, by rank."""
        values = self.rank_table[name]
        return list(values[self.attempt if attempt is None else attempt, : self.ranks].tolist()) if len(values) else []

    @cached_property
    def hosts(self) -> dict[str, list[int]]:
        """The ranks of each. Empty if they are not known."""
        hosts: dict[str, list[int]] = {}
        for rank, host in enumerate(self.per_rank("host")):
            hosts.setdefault(host, []).append(rank)
        return {} if "" in hosts else hosts

    @property
    def is_on_gpus(self) -> bool:
        return any(device.startswith("cuda") for device in self.per_rank("device"))

    @cached_property
    def transports(self) -> list[str]:
        return list(dict.fromkeys(self.latest("network").where(name="transport")["detail"].tolist()))

    def usual(self, name: str, rank: int | None = None, table: str = "training") -> float | None:
        """The value that held for the most steps, on that rank or on the first that has any."""
        rows = self.latest(table).where(name=name).measured("value")
        if not len(rows := rows.where(rank=rows["rank"].min(initial=self.ranks) if rank is None else rank)):
            return None
        held: Counter[float] = Counter()
        lengths = np.diff(rows["step"], append=self.attempts["last_step"][self.attempt] + 1)
        for value, steps in zip(rows["value"].tolist(), lengths.tolist(), strict=True):
            held[value] += steps
        return held.most_common(1)[0][0]

    @cached_property
    def evaluations(self) -> Rows:
        spans = self.rows("spans").where(name="evaluate", barrier=0)
        return spans.take(spans["pid"] == self.rank_table["pid"][spans["attempt"], spans["rank"]])

    @cached_property
    def saves(self) -> Rows:
        return self.rows("events").where(name="save").measured("seconds")

    @cached_property
    def barriers(self) -> Rows:
        """Those between steps. One inside a step is part of its `sync`."""
        spans, dense = self.rows("spans").where(barrier=1), self.dense
        between = np.zeros(len(spans), bool)
        evaluating = {rank: own.cover for (rank,), own in self.evaluations.groups("rank")}
        for rank, mine, middles in spans.middles_by_rank():
            starts = dense["start"][rank]
            in_steps = Intervals.union(starts, starts + dense["seconds"][rank]).holds(middles)
            between[mine] = ~in_steps & ~(evaluating[rank].holds(middles) if rank in evaluating else np.False_)
        return spans.take(between)

    def by_rank(self, rows: Rows, ranks: int | None = None) -> Floats:
        """Their seconds."""
        ranks = self.ranks if ranks is None else ranks
        rows = rows.measured("rank")
        return np.bincount(rows["rank"], np.nan_to_num(rows["seconds"]), ranks)[:ranks].astype(np.float64)

    def busiest_line(self, ranks: list[int], **where: str) -> SampledLine | None:
        """Where the stack sampler saw these ranks' processes most."""
        lines = self.latest("lines").where(**where)
        lines = lines.take(~(lines["start"] > self.steady.windows[self.attempt][1])) if self.steady else lines
        lines = lines.take(np.isin(lines["rank"], ranks) & (lines["name"] != "(idle)"))
        if not (sums := lines.sums("samples", "name")):
            return None
        return SampledLine(next(iter(sums)), round(max(sums.values())), round(sum(sums.values())))
