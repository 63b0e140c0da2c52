import math
import os
import signal
import socket
import time

import pytest

from ddpjobs.cluster import job_end, slurm
from ddpjobs.cluster.env import TIME_LEFT
from ddpjobs.stopping import deadline
from ddpjobs.stopping.deadline import Deadline, JobClock, seconds_left_at_start
from tests.support import write


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("7|1-02:00:00|N/A", 93600),
        ("7|0:00|N/A", 0),
        ("7|UNLIMITED|4000000000", math.inf),
        ("7|NOT_SET|N/A", None),
        ("7|INVALID|Unknown", None),
        ("7|Partition_Limit|N/A", None),
        ("8|5:00|N/A", None),
    ],
)
def test_slurms_words_for_the_time_left(monkeypatch, line, left):
    write("bin/squeue", f"#!/bin/sh\necho '{line}'").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    assert slurm.seconds_left("7") == left


@pytest.mark.parametrize(
    ("own", "slurms", "left"),
    [(100, 50, 49), (100, 500, 100), (math.inf, None, math.inf), (math.inf, 365 * 86400, math.inf)],
)
def test_the_deadline_is_the_earlier_of_the_two(monkeypatch, own, slurms, left):
    monkeypatch.setattr(slurm, "seconds_left", lambda job: slurms)
    monkeypatch.setattr(job_end, "ASK_SLURM_SECONDS", (1e6, 1e6))
    monkeypatch.setattr(deadline, "FIRST_ANSWER_SECONDS", 100)
    watched = Deadline(lambda: 0.0, own)
    watched.watch_slurm("7")
    assert watched.left() == left


def test_slurm_is_asked_seldom_and_more_often_near_an_end_that_may_move(monkeypatch):
    now, answers = [0.0], iter([86401, 241, 101, 3601])
    monkeypatch.setattr(slurm, "seconds_left", lambda job: next(answers))
    end, pauses = job_end.JobEnd("7", lambda: now[0]), []
    for _ in range(4):
        end.ask_slurm()
        pauses.append(end.seconds_to_next_question())
        now[0] += pauses[-1]
    assert (pauses, end.seconds_left()) == ([600, 120, 60, 600], 3000)


@pytest.mark.parametrize(("host", "skew", "spent"), [(socket.gethostname(), 9, 9), ("far", 3600, 2), ("far", -3600, 2)])
def test_another_hosts_clock_is_not_trusted_with_the_time_of_the_launch(monkeypatch, host, skew, spent):
    monkeypatch.setattr(deadline, "process_age", lambda: 2)
    monkeypatch.setattr(time, "time", lambda: 1000.0 + skew)
    assert seconds_left_at_start({TIME_LEFT: f"60 1000.0 {host}"}) == 60 - spent


def test_the_clock_leaves_out_a_suspension_and_not_a_call_that_holds_the_gil(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    clock = JobClock()
    clock.notice_suspensions()
    try:
        now[0] += 100
        clock.tick()
        assert clock() == 100
        now[0] += 3600
        signal.raise_signal(signal.SIGCONT)
        assert clock() == 101
    finally:
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
