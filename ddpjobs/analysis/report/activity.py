"""Works out what each rank was doing in each time bin of a timeline."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ddpjobs.analysis.model.run_data import RunData
from ddpjobs.analysis.model.table import Floats, Rows
from ddpjobs.analysis.model.time_breakdown import attempt_times
from ddpjobs.analysis.report.charts import LegendEntry
from ddpjobs.analysis.report.children import Children
from ddpjobs.analysis.report.clock import BINS, RunClock, filled
from ddpjobs.store.hdf5.read import rank_blocks, rows_of
from ddpjobs.store.schema import PHASES

KEYS = (
    LegendEntry("startup", "start-up and exit"),
    LegendEntry("compute", "compute"),
    LegendEntry("forward", "forward"),
    LegendEntry("backward", "backward"),
    LegendEntry("optimizer", "optimizer"),
    LegendEntry("data", "data loading"),
    LegendEntry("network", "network"),
    LegendEntry("wait", "waiting for other ranks"),
    LegendEntry("eval", "evaluation"),
    LegendEntry("checkpoint", "checkpoint save"),
    LegendEntry("redone", "redone after a restart"),
    LegendEntry("other", "other"),
    LegendEntry("unsplit", "unmeasured phases"),
)
_ORDER = ("data", "forward", "backward", "wait", "network", "optimizer", "other")
_COLUMNS = ("start", "seconds", *(phase.name for phase in PHASES))

Shares = dict[str, Floats]
"""For each kind of activity, the share of each bin that it fills, as rank x bin."""


class Activity:
    def __init__(self, run: RunData) -> None:
        self._run = run
        self.results = run.results
        self.clock = RunClock(run.results)
        self.children = Children(run.results, self.clock)
        self.steps = run.results.dense_steps
        self.ranks = len(self.steps["rank"])
        self.edges = np.linspace(0, self.clock.seconds, BINS + 1)
        self._network = np.fmin.reduce(self.steps["sync"], axis=0, initial=np.nan)
        self._is_alone = (self.steps["world_size"] == 1) & (not run.is_imported)
        self._stepping: Shares = defaultdict(lambda: np.zeros((self.ranks, BINS), np.float32))
        counts = Counter[str]()
        for ranks in rank_blocks(self.steps):
            for rank, own in enumerate(self._records(ranks, slice(None)), ranks.start):
                counts.update({name: np.count_nonzero(np.isfinite(own[name])) for name in _COLUMNS[1:-1]})
                if self.clock.seconds > 0:
                    self._spread(rank, *self._steps_of(own, slice(None)))
        recorded = counts.pop("seconds", 0)
        self.measured = [name for name, count in counts.items() if count]
        """The phases that were measured in any step."""
        self.unmeasured = [name for name, count in counts.items() if count < recorded]
        """The phases that are missing from any recorded step."""

    def whole_run(self) -> Shares:
        """Spreads a step's phases evenly over the step, which assumes nothing about their order."""
        outside = {} if self._run.is_imported else self._outside_steps()
        return self._layered(range(self.ranks), self.edges, outside, self._stepping)

    def _spread(self, rank: int, start: Floats, seconds: Floats, phases: dict[str, Floats]) -> None:
        if not len(start):
            return
        phases["compute"] = phases.pop("forward") + phases.pop("backward") + phases.pop("optimizer")
        phases = _with_unsplit(phases, seconds)
        latest = np.maximum(np.searchsorted(start, self.edges, side="right") - 1, 0)
        at_edges = {kind: spent[latest] for kind, spent in phases.items()}
        ahead = 1 - np.clip((self.edges - start[latest]) / np.maximum(sum(at_edges.values()), 1e-12), 0, 1)
        for kind, spent in phases.items():
            self._stepping[kind][rank] = np.diff(spent.cumsum()[latest] - ahead * at_edges[kind]) / self.edges[1]

    def close_up(self, ranks: list[int], steps: slice, edges: Floats) -> Shares:
        """Lays out a step's phases in their usual order. The result has a row for each of `ranks`."""
        stepping: Shares = defaultdict(lambda: np.zeros((len(ranks), len(edges) - 1), np.float32))
        for row, rank in enumerate(ranks):
            (own,) = self._records(slice(rank, rank + 1), steps)
            start, seconds, phases = self._steps_of(own, steps)
            for kind, spent in _with_unsplit(phases, seconds).items():
                stepping[kind][row] = filled(np.zeros(len(start), int), start, start + spent, 1.0, 1, edges)[0]
                start = start + spent
        return self._layered(ranks, edges, stepping)

    def _records(self, ranks: slice, steps: slice) -> Iterator[dict[str, Floats]]:
        """The columns of each of these ranks."""
        for row in zip(*(rows_of(self.steps, name, ranks)[:, steps] for name in _COLUMNS), strict=True):
            yield dict(zip(_COLUMNS, row, strict=True))

    def _steps_of(self, own: dict[str, Floats], steps: slice) -> tuple[Floats, Floats, dict[str, Floats]]:
        """The start, duration and phases of a rank's recorded steps. An unmeasured phase is NaN."""
        start = self.clock(own["start"], self.steps["attempt"][steps])
        known = np.flatnonzero(np.isfinite(start + own["seconds"]))
        known = known[np.argsort(start[known], kind="stable")]
        own["wait"] = own["sync"] - self._network[steps]
        own["network"] = np.minimum(own["sync"], self._network[steps])
        alone = own["network"] * self._is_alone[steps]  # A single rank uses no network.
        own |= {"network": own["network"] - alone, "other": own["other"] + alone}
        return start[known], own["seconds"][known], {name: own[name][known] for name in _ORDER}

    def _layered(self, ranks: Sequence[int], edges: Floats, *layers: Shares) -> Shares:
        """Fills each bin with saves and evaluations, then `layers`, then barriers. So a save during start-up shows."""

        def covered(rows: Rows) -> Floats:
            own = rows.take(np.isin(rows["rank"], ranks))
            start = self.clock(own["start"], own["attempt"])
            return filled(np.searchsorted(ranks, own["rank"]), start, start + own["seconds"], 1.0, len(ranks), edges)

        between_steps = {"checkpoint": covered(self._run.saves), "eval": covered(self._run.evaluations)}
        shares: Shares = {}
        room: Floats = np.ones(())
        for layer in (between_steps, *layers, {"wait": covered(self._run.barriers)}):
            wanted = sum(layer.values(), np.zeros(()))
            granted = np.minimum(wanted, room)
            scale = (granted / np.maximum(wanted, 1e-12)).astype(np.float32)
            room = room - granted
            for kind, share in layer.items():
                shares[kind] = shares.get(kind, 0) + share.astype(np.float32) * scale
        return shares

    def _outside_steps(self) -> Shares:
        """As in the time breakdown, but stretched to the axis, since the launcher's clock may differ from rank 0's."""
        shares: Shares = {kind: np.zeros((self.ranks, BINS)) for kind in ("startup", "redone")}
        for attempt, ranks in enumerate(self._run.attempts["world_size"].tolist()):
            times = self._run.once(attempt_times, attempt)
            first, last = self.clock.starts[attempt], self.clock.ends[attempt]
            start, began, left, kept_until, _ = np.nan_to_num(self.clock(times, attempt)).clip(first, last)
            starts = np.array([first if began > start else began, left, kept_until])
            ends = np.array([began, kept_until, last if times.end > times.kept_until else kept_until])
            starting, exiting, redone = filled(np.arange(3), starts, ends, 1.0, 3, self.edges)
            shares["startup"][:ranks] += starting + exiting
            shares["redone"][:ranks] += redone
        return shares


def _with_unsplit(phases: dict[str, Floats], seconds: Floats) -> dict[str, Floats]:
    """Adds the kind `unsplit`: the part of each step that no measured phase covers."""
    measured = {kind: np.fmax(spent, 0) for kind, spent in phases.items()}
    return measured | {"unsplit": (seconds - sum(measured.values())).clip(0)}
