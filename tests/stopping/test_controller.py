"""`StopController` in a plain loop with its own torch.save, and no `Job`."""

import math
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ddpjobs.config.settings import Settings
from ddpjobs.rank.stop_setup import starting_figures
from ddpjobs.stopping.controller import StopController
from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.forecast import Policy, Timings
from ddpjobs.stopping.requests import StopRequests
from ddpjobs.stopping.vote import StopReason
from ddpjobs.store.control_files import Measured, write_measured
from tests.doubles.one_rank import OneRank
from tests.support import made_run

STEPS = 40


def attempt(path, *, limit=math.inf, save_seconds=lambda step: 1, each_step=lambda step, requests: None, **keys):
    """Trains for a second a step. Returns the weight, the stop, the steps that were saved and the seconds used."""
    state = torch.load(path) if Path(path).exists() else {"step": 0, "weight": torch.ones(())}
    rank, requests, saves = OneRank(), StopRequests(0), []
    policy = Policy(Settings().overridden(keys), limit, shutdown=0)
    controller = StopController(rank, policy, Deadline(lambda: rank.now, limit), requests, step=state["step"])
    for step in range(state["step"] + 1, STEPS + 1):
        state = {"step": step, "weight": state["weight"].cos() + step}
        rank.now += 1
        each_step(step, requests)
        decision = controller.after_step(step)
        if decision.save:
            torch.save(state, path)
            saves.append(step)
            rank.now += save_seconds(step)
            decision = controller.saved(save_seconds(step))
        if decision.stop:
            controller.confirm_stop()
            break
    return state["weight"], controller.stopped, saves, rank.now


def test_a_plain_loop_saves_before_each_limit_and_ends_on_the_unbroken_runs_weight():
    stops = []
    while True:
        weight, stop, saves, seconds = attempt("a.pt", limit=20)
        assert seconds < 20
        if not stop:
            break
        assert (stop.reason, stop.pause, stop.step) == (StopReason.LIMIT, True, saves[-1])
        stops.append(stop)
    assert len(stops) == 2
    assert weight == attempt("unbroken.pt")[0]


@pytest.mark.parametrize(
    ("left", "startup", "measured", "is_kept"),
    [
        (12, 20, Measured(save=0.1), True),
        (3600, 5, Measured(save=600, gap=600), True),
        (3600, 5, Measured(save=3000), False),
        (3600, 5, Measured(save=1, gap=3000), False),
    ],
)
def test_an_attempt_trains_after_a_slow_start_or_an_earlier_attempts_stall(left, startup, measured, is_kept):
    write_measured(folder := made_run(Path("run")), measured)
    deadline = Deadline(lambda: 0.0, left)
    context = SimpleNamespace(folder=folder, attempt=0, deadline=deadline, settings=Settings(), startup_seconds=startup)
    limit, taken, shutdown = starting_figures(context)
    assert taken == (measured if is_kept else Measured())
    policy, timings = Policy(Settings(), limit, shutdown), Timings(taken.save, taken.gap)
    controller = StopController(OneRank(), policy, deadline, StopRequests(0), timings=timings)
    assert not controller.at_boundary(0, 0, continues=True).stop
    assert not controller.after_step(1).stop


def test_it_asks_for_periodic_saves_and_continues():
    assert attempt("a.pt", checkpoint_every="15steps")[1:3] == (None, [15, 30])


def test_a_save_that_uses_up_the_time_is_followed_by_a_stop_and_no_second_save():
    _, stop, saves, _ = attempt("a.pt", limit=100, checkpoint_every="5steps", save_seconds=lambda step: step**2 / 2)
    assert (stop.step, saves) == (10, [1, 5, 10])


@pytest.mark.parametrize(("reason", "pause"), [(StopReason.SCRIPT, False), (StopReason.CANCEL, True)])
def test_a_request_saves_and_stops_with_its_message(reason, pause):
    _, stop, saves, _ = attempt("a.pt", each_step=lambda step, requests: step == 7 and requests.add(reason, "why"))
    assert (stop, saves[-1]) == ((reason, "why", 7, pause), 7)


def test_sigterm_saves_and_pauses():
    def each_step(step, requests):
        requests.catch_signals([signal.SIGTERM])
        if step == 7:
            signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    try:
        _, stop, saves, _ = attempt("a.pt", each_step=each_step)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (stop.reason, stop.pause, saves[-1]) == (StopReason.SIGNAL, True, 7)


def test_the_controller_and_the_commit_records_load_neither_torch_nor_mpi():
    code = "import sys, ddpjobs.stopping.controller, ddpjobs.store.checkpoints\n"
    code += "print({'torch', 'mpi4py'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
