"""`RunData`: one run's results, with the queries that findings, what-ifs and reports share."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ddpjobs.analysis.model.steady_steps import PhaseTimes, Setup, SteadySteps, choose_steps, why_unmeasured
from ddpjobs.analysis.model.table import Floats, Mask, Rows, summed
from ddpjobs.analysis.model.types import NotCheckable
from ddpjobs.store.results import Results
from ddpjobs.util.text import counted

_T = TypeVar("_T")


class SampledLine(NamedTuple):
    name: str
    seen: int
    samples: int

    def __str__(self) -> str:
        return f"{self.name} ({self.seen:,} of {counted(self.samples, 'stack sample')})"


class RunData:
    def __init__(self, results: Results) -> None:
        self.results = results
        self._cache: dict[object, object] = {}
        self.is_imported = "imported_from" in results.attrs
        self.settings: dict[str, Any] = results.attrs.get("settings", {})
        self.dense = results.dense_steps
        self.rank_table = results.arrays("ranks")
        self.attempts = Rows(results.arrays("attempts"))
        self.traced: list[int] | None = None
        """If only some ranks' traces were imported, their real numbers. Arrays here index those ranks from 0."""
        traced = np.flatnonzero(np.isfinite(self.dense["seconds"]).any(axis=1)).tolist() if self.is_imported else []
        if 0 < len(traced) < len(self.dense["rank"]):
            self._keep_only(traced)
        self.phases = PhaseTimes(self.dense)
        self.steady = choose_steps(self.dense, self.phases, self.setup_of, skip_warm_up=not self.is_imported)
        self.is_too_short = not self.steady or (self.steady.are_few and not self.is_imported)
        self.attempt = max(self.steady.windows) if self.steady else len(self.attempts) - 1
        """The attempt that `latest`, `per_rank` and `usual` describe."""
        self.ranks = max(0, int(self.attempts["world_size"][self.attempt])) if len(self.attempts) else 0

    def setup_of(self, attempt: int) -> Setup:
        """What a user may change when resuming, and what changes the step time. None where it was not recorded."""
        rows = self.rows("training").where(attempt=attempt, rank=0)
        workers, passes, hook = (rows.where(name=name) for name in ("workers", "passes", "hook"))
        return {
            "number of ranks": int(self.attempts["world_size"][attempt]),
            "number of nodes": len(set(self.rank_table["host"][attempt].tolist()) - {""}) or None,
            "num_workers": workers["value"][0] if len(workers) else None,
            "gradient accumulation": passes["value"][0] if len(passes) else None,
            "DDP comm hook": hook["detail"][0] if len(hook) else "" if len(rows) else None,
        }

    def _keep_only(self, ranks: list[int]) -> None:
        self.traced = ranks
        dense = {name: values[ranks] if values.ndim == 2 else values for name, values in self.dense.items()}
        self.dense = dense | {"world_size": np.full_like(dense["world_size"], len(ranks))}
        self.rank_table = {name: values[:, ranks] for name, values in self.rank_table.items() if values.ndim == 2}
        self.attempts = Rows({**self.results.arrays("attempts"), "world_size": np.array([len(ranks)])})

    def rank_numbers(self, ranks: list[int]) -> list[int]:
        """The real numbers of these ranks, for showing to the user."""
        return [self.traced[rank] for rank in ranks] if self.traced else ranks

    @property
    def steps(self) -> SteadySteps:
        """The steady steps. Raises NotCheckable unless the run was watched and has enough of them."""
        if not self.steady:
            raise NotCheckable("no complete steps were recorded")
        if self.is_too_short:
            raise NotCheckable(f"too short: {counted(self.steady.count, 'step')} after warm-up")
        if not self.steady.is_watched:
            raise NotCheckable(why_unmeasured(self.steady.unmeasured))
        return self.steady

    @cached_property
    def between_steps(self) -> dict[str, float]:
        """The seconds per step that the mean rank spends on evaluations and on saves."""
        activities = {"eval": self.evaluations, "checkpoint": self.saves}
        return {name: float(self.per_step(rows).mean()) for name, rows in activities.items()}

    @property
    def cycle_seconds(self) -> float:
        """The mean steady step, with its share of evaluations and saves."""
        return self.steady.mean + sum(self.between_steps.values()) if self.steady else 0.0

    def speedup(self, gain_per_step: float) -> float:
        return float(self.cycle_seconds / max(self.cycle_seconds - gain_per_step, self.cycle_seconds / 100))

    def once(self, function: Callable[..., _T], *args: Hashable) -> _T:
        """`function(self, *args)`, cached for this run."""
        if (key := (function, *args)) not in self._cache:
            self._cache[key] = function(self, *args)
        return cast(_T, self._cache[key])

    def require_multiple_ranks(self) -> None:
        if self.ranks == 1 and not self.is_imported:
            raise NotCheckable("only one rank")
        if self.ranks < 2:
            raise NotCheckable("fewer than two ranks were recorded")

    def require_symptoms(self) -> None:
        if self.is_imported:
            raise NotCheckable("only a run under ddpjobs records that")
        if not len(self.rows("symptoms").where(name="watched")):
            raise NotCheckable("not recorded, because of --no-watch or an earlier ddpjobs")

    def rows(self, table: str) -> Rows:
        columns = self.results.arrays(table)
        if self.traced:
            ranks = columns["rank"]
            indices = np.where(np.isin(ranks, self.traced), np.searchsorted(self.traced, ranks), -1)
            columns = {**columns, "rank": indices}
        return Rows(columns)

    def latest(self, table: str) -> Rows:
        return self.rows(table).where(attempt=self.attempt)

    def in_training(self, rows: Rows, time: str) -> Rows:
        """The rows whose `time` column lies between an attempt's first and last steady step."""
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
        """The ranks on each host. Empty if the hosts were not recorded."""
        hosts: dict[str, list[int]] = {}
        for rank, host in enumerate(self.per_rank("host")):
            hosts.setdefault(host, []).append(rank)
        return {} if "" in hosts else hosts

    @property
    def is_on_gpus(self) -> bool:
        return any(device.startswith("cuda") for device in self.per_rank("device"))

    @cached_property
    def framework(self) -> str | None:
        """`transformers` for Hugging Face's Trainer, `lightning`, or None for a script with its own loop."""
        if not (recorded := self.latest("training").where(name="framework")["detail"].tolist()):
            return None
        return "lightning" if "lightning" in recorded[0].lower() else "transformers"

    @property
    def features_off(self) -> list[str]:
        """Why parts of the measurement were turned off, as the ranks reported it."""
        return list(dict.fromkeys(self.latest("events").where(name="feature_off")["detail"].tolist()))

    @cached_property
    def transports(self) -> list[str]:
        return list(dict.fromkeys(self.latest("network").where(name="transport")["detail"].tolist()))

    def usual(self, name: str, rank: int | None = None, table: str = "training") -> float | None:
        """The value, such as of "workers", that held for the most steps: on `rank`, or the first rank with one."""
        return self.once(RunData._usual, name, rank, table)

    def _usual(self, name: str, rank: int | None, table: str) -> float | None:
        rows = self.latest(table).where(name=name).measured("value")
        if not len(rows := rows.where(rank=rows["rank"].min(initial=self.ranks) if rank is None else rank)):
            return None
        lengths = np.diff(rows["step"], append=self.attempts["last_step"][self.attempt] + 1)
        held: dict[float, float] = summed(lengths, by=rows["value"])
        return next(iter(held))

    @cached_property
    def evaluations(self) -> Rows:
        spans = self.rows("spans").where(name="evaluate", barrier=0)
        return spans.take(spans["pid"] == self.rank_table["pid"][spans["attempt"], spans["rank"]])

    @cached_property
    def saves(self) -> Rows:
        return self.rows("events").where(name="save").measured("seconds")

    @cached_property
    def barriers(self) -> Rows:
        """The barriers between steps. A barrier inside a step is part of that step's `sync`."""
        spans, dense = self.rows("spans").where(barrier=1), self.dense
        evaluating = {rank: own.cover for (rank,), own in self.evaluations.groups("rank")}

        def busy(rank: int, times: Floats) -> Mask:
            """At a time inside a step, more steps have begun than have ended."""
            ends = dense["start"][rank] + dense["seconds"][rank]
            starts = np.where(np.isnan(ends), ends, dense["start"][rank])
            begun, ended = (np.sort(edges, kind="stable").searchsorted(times, "right") for edges in (starts, ends))
            return (begun > ended) | (rank in evaluating and evaluating[rank].holds(times))

        return spans.take(~spans.inside(busy))

    def by_rank(self, rows: Rows, ranks: int | None = None) -> Floats:
        """The total seconds of these rows on each rank."""
        ranks = self.ranks if ranks is None else ranks
        rows = rows.measured("rank")
        return np.bincount(rows["rank"], np.nan_to_num(rows["seconds"]), ranks)[:ranks].astype(np.float64)

    def per_step(self, rows: Rows) -> Floats:
        """For each rank, the seconds per steady step that these spans or events took."""
        return self.by_rank(self.in_training(rows, "start")) / (self.steady.count if self.steady else 1)

    def busiest_line(self, ranks: list[int], **where: str) -> SampledLine | None:
        """The source line at which the stack sampler saw these ranks' processes most often."""
        lines = self.latest("lines").passing("rank", lambda rank: np.isin(rank, ranks)).where(**where)
        lines = lines.take(~(lines["start"] > self.steady.windows[self.attempt][1])) if self.steady else lines
        lines = lines.passing("name", lambda name: name != "(idle)")
        if not (sums := summed(lines["samples"], by=lines["name"])):
            return None
        return SampledLine(next(iter(sums)), round(max(sums.values())), round(sum(sums.values())))
