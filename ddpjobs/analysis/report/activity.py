"""What each rank did when."""

from collections.abc import Iterator, Sequence

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.steady_steps import OWN_PHASES
from ddpjobs.analysis.model.time_breakdown import course_of
from ddpjobs.analysis.report.bins import BINS, filled
from ddpjobs.analysis.report.charts import Floats, Integers, LegendEntry
from ddpjobs.analysis.report.clock import RunClock
from ddpjobs.store.results import Results

ACCOUNT = (
    LegendEntry("startup", "start-up and exit"),
    LegendEntry("compute", "compute"),
    LegendEntry("data", "data"),
    LegendEntry("network", "network"),
    LegendEntry("wait", "wait for other ranks"),
    LegendEntry("eval", "evaluation"),
    LegendEntry("checkpoint", "save"),
    LegendEntry("redone", "redone"),
    LegendEntry("other", "other"),
)
"""The fields of a TimeAccount."""
KEYS = (
    *ACCOUNT[:2],
    LegendEntry("forward", "forward"),
    LegendEntry("backward", "backward"),
    LegendEntry("optimizer", "optimizer"),
    *ACCOUNT[2:],
    LegendEntry("unsplit", "step, phases not measured"),
)
WAITING = ("data", "network", "wait")
_ORDER = ("data", "forward", "backward", "wait", "network", "optimizer", "other")

Shares = dict[str, Floats]
"""For each kind, rank x bin."""


class Activity:
    def __init__(self, results: Results, record: RunData | None = None) -> None:
        self.results, self._record = results, record or RunData(results)
        self.clock = RunClock(results)
        self.steps = results.dense_steps
        self.ranks = len(self.steps["seconds"])
        self.edges = np.linspace(0, self.clock.seconds, BINS + 1)
        self._network = np.fmin.reduce(self.steps["sync"], axis=0, initial=np.nan)

    @property
    def has_phases(self) -> bool:
        return bool(np.isfinite(self._network).any())

    def whole_run(self) -> Shares:
        """A step's phases are spread evenly over it, which assumes nothing of their order."""
        stepping: Shares = {}
        for rank, (start, phases) in enumerate(self._steps_of(slice(None), slice(None))):
            phases["compute"] = phases.pop("forward") + phases.pop("backward") + phases.pop("optimizer")
            if len(start):
                latest = np.maximum(np.searchsorted(start, self.edges, side="right") - 1, 0)
                seconds = np.maximum(np.sum(list(phases.values()), axis=0), 1e-12)
                ahead = 1 - np.clip((self.edges - start[latest]) / seconds[latest], 0, 1)
                for kind, spent in phases.items():
                    if kind not in stepping:
                        stepping[kind] = np.zeros((self.ranks, BINS), np.float32)
                    stepping[kind][rank] = np.diff(spent.cumsum()[latest] - ahead * spent[latest]) / self.edges[1]
        between = self._between_steps(range(self.ranks), self.edges)
        barriers = between.pop("wait")
        outside = {} if self._record.is_imported else self._outside_steps()
        return _first_come([between, outside, stepping, {"wait": barriers}])

    def close_up(self, ranks: list[int], steps: slice, edges: Floats) -> Shares:
        """A step's phases follow each other in their usual order. There is a row for each of `ranks`."""
        stepping: Shares = {}
        for row, (start, phases) in enumerate(self._steps_of(ranks, steps)):
            for kind, spent in phases.items():
                if kind not in stepping:
                    stepping[kind] = np.zeros((len(ranks), len(edges) - 1), np.float32)
                stepping[kind][row] = filled(np.zeros(len(start), int), start, start + spent, 1.0, 1, edges)[0]
                start = start + spent
        between = self._between_steps(ranks, edges)
        barriers = between.pop("wait")
        return _first_come([between, stepping, {"wait": barriers}])

    def _steps_of(self, ranks: list[int] | slice, steps: slice) -> Iterator[tuple[Floats, dict[str, Floats]]]:
        """For each rank, the starts of the steps that it recorded, and their phases in the usual order."""
        names = "start", "seconds", "sync", *OWN_PHASES
        for row in zip(*(self.steps[name][ranks, steps] for name in names), strict=True):
            own = dict(zip(names, row, strict=True))
            start = self.clock(own["start"], self.steps["attempt"][steps])
            known = np.flatnonzero(np.isfinite(start + own["seconds"]))
            known = known[np.argsort(start[known], kind="stable")]
            network = self._network[steps]
            own |= {"wait": own["sync"] - network, "network": np.minimum(own["sync"], network)}
            phases = {name: np.fmax(own[name][known], 0) for name in _ORDER}
            unsplit = (own["seconds"][known] - np.sum(list(phases.values()), axis=0)).clip(0)
            yield start[known], phases | {"unsplit": unsplit}

    def _between_steps(self, ranks: Sequence[int], edges: Floats) -> Shares:
        shares = {}
        record = self._record
        for kind, rows in (("checkpoint", record.saves), ("eval", record.evaluations), ("wait", record.barriers)):
            own = rows.take(np.isin(rows["rank"], ranks))
            row, start = np.searchsorted(ranks, own["rank"]), self.clock(own["start"], own["attempt"])
            shares[kind] = filled(row, start, start + own["seconds"], 1.0, len(ranks), edges)
        return shares

    def _outside_steps(self) -> Shares:
        shares = {kind: np.zeros((self.ranks, BINS)) for kind in ("startup", "redone")}
        for kind, ranks, start, end in self._stretches_outside_steps():
            row: Integers = np.zeros(1, int)
            shares[kind][:ranks] += filled(row, np.array([start]), np.array([end]), 1.0, 1, self.edges)
        return dict(shares)

    def _stretches_outside_steps(self) -> Iterator[tuple[str, int, float, float]]:
        """As the accounts have them. The axis reaches further where the launcher's clock is not rank 0's."""
        for attempt, ranks in enumerate(self._record.attempts["world_size"].tolist()):
            course = self._record.once(course_of, attempt)
            first, last = self.clock.starts[attempt], self.clock.ends[attempt]
            start, began, left, stands_until, _ = np.nan_to_num(self.clock(course, attempt)).clip(first, last)
            yield "startup", ranks, first if began > start else began, began
            yield "startup", ranks, left, stands_until
            yield "redone", ranks, stands_until, last if course.end > course.stands_until else stands_until


def _first_come(claims: list[Shares]) -> Shares:
    """Each claim gets of a bin what the earlier ones have left, so that a save during start-up shows as a save."""
    shares: Shares = {}
    room: Floats = np.ones(())
    for claim in filter(None, claims):
        wanted = sum(claim.values(), np.zeros(()))
        granted = np.minimum(wanted, room)
        scale = (granted / np.maximum(wanted, 1e-12)).astype(np.float32)
        room = room - granted
        for kind, share in claim.items():
            shares[kind] = shares.get(kind, 0) + share.astype(np.float32) * scale
    return shares
