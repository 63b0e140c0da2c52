"""Run folders with steps that a test dictates, so that the right answer is known and no rank need start."""

import msgspec
import numpy as np

from ddpjobs.config.settings import Settings
from ddpjobs.config.states import State
from ddpjobs.store.journal import JournalWriter, missing
from ddpjobs.store.manifest import Attempt, read_manifest, write_manifest
from ddpjobs.store.schema import RANKS, RECORDED, STEPS
from tests.support import made_run

BEGINNING = 1_800_000_000.0
TABLES = {table.name: table for table in RECORDED}


class Made:
    """Add attempts, then rows, and give `dir` to ddpjobs. After `attempt`, `starts` and `ends` are its steps'."""

    def __init__(self, path, **fields):
        settings = Settings(**fields.pop("settings", {}))
        self.folder = made_run(path, settings=settings, **fields)
        self.dir, self._now, self._rows = self.folder.path, BEGINNING, {}

    def attempt(self, steps=50, ranks=2, *, first=0, hosts=None, state="completed", startup=2.0, gpus=None, **given):
        """Each phase, `network`, `samples`, `epoch` and `gap` is a number, or broadcasts to rank x step.

        As in DDP, every rank waits for the last. `gap` is time before a step, outside all steps.
        """
        usual = {"data": 0.001, "forward": 0.03, "backward": 0.06, "optimizer": 0.005, "other": 0.001, "network": 0.002}
        usual |= {"samples": 32, "epoch": 0, "gap": 0.0}
        v = {name: np.broadcast_to(value, (ranks, steps)) for name, value in (usual | given).items()}
        work = sum(v[name] for name in ("data", "forward", "backward", "optimizer", "other")) + v["gap"]
        sync = work.max(axis=0, initial=0) - work + v["network"] * (ranks > 1)
        seconds, began = work + sync - v["gap"], self._now
        self.ends = began + startup + np.cumsum(seconds + v["gap"], axis=1)
        self.starts = self.ends - seconds
        end = float(self.ends.max(initial=began + startup)) + 0.5
        self._now = end + 100

        manifest, state = read_manifest(self.folder), State(state)
        self.number = len(manifest.attempts)
        attempt = Attempt(job_id=None, world_size=ranks, start=began, end=None if state.active else end, state=state)
        ended = State.FAILED if state.active else state
        write_manifest(
            self.folder, msgspec.structs.replace(manifest, state=ended, attempts=[*manifest.attempts, attempt])
        )
        for rank in range(ranks):
            host, uuid = (hosts or [f"node{rank}" for rank in range(ranks)])[rank], gpus[rank] if gpus else ""
            place = host, 100 + rank, 0, uuid, uuid, "cuda:0" if gpus else "cpu", 1, 8, uuid
            phases = [v[n][rank] if n != "sync" else sync[rank] for n in [c.name for c in STEPS.columns[5:]]]
            columns = (
                range(first, first + steps),
                v["epoch"][rank],
                self.starts[rank],
                seconds[rank],
                v["samples"][rank],
            )
            self._write(rank, {RANKS: [place], STEPS: list(zip(*columns, *phases, strict=True))})
        return self

    def add(self, table, rank=0, **columns):
        """Rows of the latest attempt. The columns broadcast, and those that are left out are not measured."""
        table = TABLES[table]
        if "rank" in table:
            columns, rank = {"rank": rank} | columns, max(rank, 0)
        values = np.broadcast_arrays(
            *(np.atleast_1d(columns.pop(column.name, missing(column.kind, 1))) for column in table.columns)
        )
        assert not columns
        self._write(rank, {table: list(zip(*(value.tolist() for value in values), strict=True))})
        return self

    def _write(self, rank, tables):
        kept = self._rows.setdefault((self.number, rank), [])
        kept.append(tables)
        (path := self.folder.journal(self.number, rank, 100 + rank)).unlink(missing_ok=True)
        writer = JournalWriter(path)
        for each in kept:
            writer.append(each)
        writer.close()
