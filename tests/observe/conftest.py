import time
from collections import defaultdict

import pandas as pd
import pytest
import torch.distributed as dist

from ddpjobs.observe.heartbeat import Heartbeat
from ddpjobs.observe.steps import cuda_timer, timeline
from ddpjobs.observe.steps.step_rows import StepRows
from ddpjobs.observe.torch.callbacks import TorchCallbacks
from ddpjobs.observe.torch.patches import Patches
from ddpjobs.training.data.loader import count_samples


class Clock:
    """Time passes only when a test says so."""

    monotonic, sleep = staticmethod(time.monotonic), staticmethod(time.sleep)

    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def time(self):
        return 1000 + self.now

    def spend(self, seconds):
        self.now += seconds


class Watched:
    """This process, watched as a rank is."""

    def __init__(self, patches):
        self._rows, self.warnings, self.pulse = defaultdict(list), [], Heartbeat()
        self.timeline = timeline.Timeline(StepRows(lambda table, row: self._rows[table].append(row)))
        self.signs = TorchCallbacks(self.timeline, count_samples, lambda _, message: self.warnings.append(message))
        patches.watch_progress(self.pulse, self.signs)
        patches.watch_steps(self.signs)
        patches.watch_saves(self.signs)

    def so_far(self, table):
        self.timeline.collect(wait=False, last=False)
        assert not self.warnings
        return pd.DataFrame(self._rows[table], columns=[column.name for column in table.columns])

    def at_the_end(self, table):
        self.signs.finish()
        return self.so_far(table)


@pytest.fixture
def patches():
    yield (patches := Patches())
    patches.undo()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (timeline, cuda_timer):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def watched(patches, clock):
    return Watched(patches)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
