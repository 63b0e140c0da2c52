from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.observe.metrics import Metrics
from ddpjobs.observe.recorder import Recorder, seconds_to_next_flush
from ddpjobs.store.journal import read_journal
from ddpjobs.store.schema import METRICS
from tests.support import wait_until

JOURNAL = Path("journal")


def recorded():
    columns = read_journal(JOURNAL)["metrics"] if JOURNAL.exists() else {"name": [], "value": []}
    return dict(zip(columns["name"], columns["value"], strict=True))


@given(st.floats(1.7e9, 2e9), st.floats(0, 0.04))
def test_ranks_that_come_at_different_times_flush_together(now, later):
    mine, theirs = now + seconds_to_next_flush(now), now + later + seconds_to_next_flush(now + later)
    assert 0 < mine - now < 0.8
    assert abs(mine - theirs) < 1e-5 or mine - now < 0.1


def test_a_full_disk_costs_one_warning_and_never_the_job(capsys):
    recorder, flushes = Recorder(Path("/dev/full")), []
    recorder.start(after_flush=[lambda: flushes.append(recorder.add(METRICS, ("loss", 0, 1.0, 1)))])
    wait_until(lambda: len(flushes) >= 2)
    recorder.close()
    (warning,) = capsys.readouterr().err.splitlines()
    assert "No space left on device" in warning


def test_any_one_number_is_logged_and_anything_else_costs_one_warning(capsys):
    recorder = Recorder(JOURNAL)
    recorder.start()
    numbers = {"int": 1, "numpy": np.float32(2), "graph": torch.ones(1, requires_grad=True) * 3, "flag": True}
    metrics = Metrics(recorder)
    for step in range(2):
        metrics.log({"vector": torch.ones(3), "nothing": None, **numbers}, step, 1)
    recorder.close()
    assert recorded() == {"int": 1, "numpy": 2, "graph": 3, "flag": 1}
    vector, nothing = capsys.readouterr().err.splitlines()
    assert "'vector'" in vector
    assert "(3,)" in vector
    assert "nothing" in nothing


def test_a_value_on_a_gpu_is_read_only_once_it_has_arrived(monkeypatch):
    """Against a double of CUDA: the copy holds rubbish until its event has passed."""
    copy, asked, arrived = torch.tensor(-1.0), [], []

    class OnGpu(torch.Tensor):
        is_cuda = True

        def to(self, device, non_blocking=False):
            assert (device, non_blocking) == ("cpu", True)
            return copy

        def __float__(self):
            raise AssertionError("the host waited for the GPU")

    event = SimpleNamespace(query=lambda: asked.append(1) or bool(arrived))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    recorder = Recorder(JOURNAL)
    recorder.start()
    Metrics(recorder).log({"loss": torch.tensor(0.25).as_subclass(OnGpu)}, 0, 1)
    wait_until(lambda: asked)
    assert recorded() == {}
    arrived.append(copy.fill_(0.25))
    recorder.close()
    assert recorded() == {"loss": 0.25}
