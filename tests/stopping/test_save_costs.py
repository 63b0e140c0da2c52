"""The default interval between saves, and the forecast while checkpoints are written in the background."""

import math
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.config.settings import Settings
from ddpjobs.stopping.controller import StopController
from ddpjobs.stopping.deadline import Deadline
from ddpjobs.stopping.forecast import Costs, Flush, Policy, SavePurpose, Timings, default_interval
from ddpjobs.stopping.requests import StopRequests
from ddpjobs.stopping.vote import StopReason
from tests.doubles.one_rank import OneRank


class Loop(OneRank):
    """One rank on a made-up clock, which saves as `Job` does. With no `flush`, its saves block."""

    def __init__(self, stall, flush=0.0, *, limit=math.inf, timings=None, hangs_after=math.inf, **keys):
        super().__init__()
        self.stall, self.flush, self.hangs_after = stall, flush, hangs_after
        self.flush_end = self.stalled = 0.0
        self.future, self.saves, self.reported = None, [], None
        policy, deadline = Policy(Settings().overridden(keys), limit, shutdown=0), Deadline(lambda: self.now, limit)
        self.controller = StopController(
            self, policy, deadline, StopRequests(0), timings=timings, on_save=lambda one: setattr(self, "reported", one)
        )

    def advance(self, now):
        self.now = max(self.now, now)
        if self.future and not self.future.done() and self.now >= self.flush_end:
            self.future.set_result(Flush(self.flush))

    def wait(self):
        """Returns False if it has given up the flush that was under way."""
        self.advance(min(self.flush_end, self.now + self.controller.flush_timeouts().wait))
        return self.now >= self.flush_end

    def save(self):
        purpose, began = self.controller.save_purpose, self.now
        is_async = self.wait() and self.flush and purpose is not SavePurpose.LAST
        self.now += self.stall
        self.future = Future() if is_async else None
        self.flush_end = math.inf if is_async and began > self.hangs_after else self.now + self.flush
        self.advance(self.now if is_async and purpose is SavePurpose.PERIODIC else self.flush_end)
        self.saves.append((began, purpose))
        self.stalled += self.now - began
        return self.controller.saved(self.stall if self.future else self.stall + self.flush, self.future)

    def train(self, steps, step_seconds):
        for self.step in range(1, steps + 1):
            self.advance(self.now + step_seconds)
            decision = self.controller.after_step(self.step)
            if (self.save() if decision.save else decision).stop:
                break
        if not self.wait():
            self.now = self.flush_end = self.now + self.stall + self.flush
        return self


@given(st.floats(0.001, 15), st.sampled_from([0, 3, 20]))
def test_by_default_saves_come_as_often_as_half_a_percent_of_the_run_allows(stall, flush_per_stall):
    interval = max(5, 250 * stall)
    loop = Loop(stall, flush_per_stall * stall).train(steps=2000, step_seconds=min(interval, 3600) / 50)
    assert (loop.stalled - stall - loop.flush) / loop.now < 0.005  # The first save is awaited, to time it.
    assert len(loop.saves) >= 38


@pytest.mark.parametrize(
    ("costs", "seconds"),
    [
        (Costs(save=0.002, save_cost=0.002), 5),
        (Costs(save=0.7, save_cost=0.05, flush=0.65), 12.5),
        (Costs(save=30, save_cost=0.05, flush=30), 150),
        (Costs(save=60, save_cost=60), 3600),
        (Costs(save=600, save_cost=600), 12_000),
        (Costs(save=2), 500),
        (Costs(save=0.3, save_cost=0.0625, flush=0.25, seconds_per_fault=32), 2),
        (Costs(save=0.002, save_cost=0.002, seconds_per_fault=86_400), 5),
    ],
)
def test_the_default_interval_spares_the_file_system_and_risks_an_hour_at_most_if_it_can(costs, seconds):
    assert default_interval(costs) == seconds


@given(st.floats(0.01, 2), st.floats(0.1, 60), st.floats(300, 900), st.sampled_from([None, "10s", "7steps", "1step"]))
def test_the_last_checkpoint_is_complete_before_the_limit(stall, flush, limit, every):
    loop = Loop(stall, flush, limit=limit, checkpoint_every=every).train(steps=1000, step_seconds=1)
    assert limit - 15 - 2.5 * (stall + flush) < loop.now < limit - 1
    assert loop.saves[0][1] is SavePurpose.FIRST


def test_a_run_that_has_had_faults_saves_more_often_and_less_so_while_it_has_no_more():
    timings = Timings(save=1, save_cost=1)
    timings.note_faults(2, run_began=-400)
    times = [began for began, _ in Loop(1, timings=timings).train(steps=2000, step_seconds=1).saves]
    assert times[0] == pytest.approx(math.sqrt(2 * 1 * 420 / 2), abs=1)
    assert times[-1] - times[-2] == pytest.approx(math.sqrt(2 * 1 * (400 + times[-1]) / 2), abs=2.5)


def test_checkpoint_every_rules_over_the_cost():
    loop = Loop(1, 2, checkpoint_every="9s").train(steps=30, step_seconds=1)
    assert loop.saves == [(seconds, SavePurpose.PERIODIC) for seconds in (9, 19, 29)]


def test_a_flush_that_turns_slow_delays_the_next_save_and_brings_the_stop_forward():
    loop = Loop(0.01, 500, limit=1000, timings=Timings(save=1, save_cost=0.01, flush=1)).train(1000, 1)
    assert [purpose for _, purpose in loop.saves] == [SavePurpose.PERIODIC, SavePurpose.LAST]
    assert loop.step < 450
    assert loop.reported.save > 500


@given(st.floats(0.1, 5), st.floats(20, 60), st.floats(10, 300))
def test_a_flush_that_hangs_leaves_time_for_the_last_checkpoint(flush, hangs_after, more):
    loop = Loop(0.1, flush, limit=hangs_after + more, hangs_after=hangs_after).train(steps=1000, step_seconds=1)
    assert loop.flush_end <= loop.now < hangs_after + more - 0.5


@pytest.mark.parametrize("limit", range(900, 1500, 50))
def test_a_healthy_flush_is_not_given_up_near_the_limit(limit):
    """A second write of the same state would halve its speed, and neither might finish."""
    loop = Loop(1, 200, limit=limit, timings=Timings(save=201), checkpoint_every="600steps")
    waits, wait = [], loop.wait
    loop.wait = lambda: waits.append(wait()) or waits[-1]
    loop.train(steps=2000, step_seconds=1)
    assert all(waits)
    assert loop.now < limit


def test_after_preemption_a_flush_that_hangs_is_not_awaited_for_long():
    loop = Loop(0.1, 1, hangs_after=-1, timings=Timings(save=1), checkpoint_every="5steps")
    assert loop.controller.after_step(5).save
    loop.save()
    assert loop.controller.flush_timeouts() == (60, math.inf)
    loop.controller.requests.add(StopReason.SIGNAL, "preempted")
    assert loop.controller.at_boundary(6, 0, continues=True).stop
    assert loop.controller.flush_timeouts().wait == pytest.approx(10)


def test_the_next_attempt_gets_the_cost_of_a_periodic_save_and_not_of_the_last_one():
    costs = Loop(0.1, 2, limit=20).train(steps=100, step_seconds=1).reported
    assert (costs.save, costs.save_cost, costs.flush) == (2.1, 0.1, 2)
