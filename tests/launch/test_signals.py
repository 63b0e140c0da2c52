"""Slurm's signals, under both kinds of process tracking, and with no other way to learn of the end."""

import shutil

import pytest

import ddpjobs
from ddpjobs.store.checkpoints import latest_checkpoint
from tests.support import CLUSTER, NO_POLL, outcome, wait_until, write


@pytest.fixture(params=["cgroup", "linuxproc"])
def tracked(login, request):
    login.run(CLUSTER, "proctrack", request.param)
    yield login
    login.run(CLUSTER, "proctrack", "cgroup")


def test_a_preempted_job_saves_at_once_and_ends_on_the_unbroken_weights(login, unbroken):
    """Under cgroups, test_requeue.py does the same."""
    login.run(CLUSTER, "proctrack", "linuxproc")
    try:
        options = "-N", 2, "-p", "preemptible", *NO_POLL, "--dir", "run"
        login.ddpjobs("submit", login.resumable(), *options, "--", "wait@9")
        wait_until((login.folder / "run/waiting-0").exists)
        login.run("srun", "-N", 2, "--exclusive", "true")
        assert latest_checkpoint(ddpjobs.Run("run").folder).step >= 9
        assert login.final_status()["state"] == "completed"
    finally:
        login.run(CLUSTER, "proctrack", "cgroup")
    assert ddpjobs.load("run").attempts["state"].tolist() == ["paused", "completed"]
    assert outcome("run") == unbroken(2)


COUNTING = """
    import signal, time
    got = []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda number, _: (got.append(signal.Signals(number).name), report(got=got)))
    report(got=got)
    while "SIGTERM" not in got:
        time.sleep(0.05)
    time.sleep(1)
    open(f"saved-{os.environ['RANK']}", "w").close()
"""


def test_a_plain_script_gets_each_signal_once_and_has_time_to_save(tracked):
    tracked.ddpjobs("submit", tracked.script(COUNTING), "-N", 2, *NO_POLL, "--dir", "run")
    tracked.reports(2)
    job = tracked.status()["job_id"]
    for name in ("USR1", "USR2"):
        tracked.run("scancel", f"--signal={name}", job)
        wait_until(lambda name=name: all(f"SIG{name}" in rank["got"] for rank in tracked.reports(2)))
    tracked.run("scancel", job)
    assert tracked.final_status()["state"] == "cancelled"
    assert len(list(tracked.folder.glob("saved-*"))) == 2
    # Slurm itself sends SIGTERM twice.
    assert [list(dict.fromkeys(rank["got"][2:])) for rank in tracked.reports(2)] == [["SIGTERM"]] * 2
    assert [rank["got"][:2] for rank in tracked.reports(2)] == [["SIGUSR1", "SIGUSR2"]] * 2


def test_a_running_job_and_the_command_that_waits_for_it_leave_slurm_alone(login):
    calls = login.folder / "calls"
    shim = f'#!/bin/sh\n[ -e {login.folder}/began ] && echo "$*" >>{calls}\nexec {shutil.which("squeue")} "$@"'
    write("site/squeue", shim).chmod(0o755)
    body = """
        import time, ddpjobs
        for step in ddpjobs.init().steps(range(80)):
            open("began", "w").close() if step == 1 else time.sleep(0.1)
        os.remove("began")
    """
    login.run("sh", "-c", f"PATH=$PWD/site:$PATH ddpjobs submit {login.script(body)} -t 5m --wait")
    assert not calls.exists()


def test_mpi_between_two_nodes_crosses_the_link(login):
    body = """
        import psutil, ddpjobs
        job = ddpjobs.init()
        def received():
            return sum(card.bytes_recv for name, card in psutil.net_io_counters(True).items() if name != "lo")
        before = received()
        job.comm.Barrier()
        job.comm.Bcast(bytearray(20_000_000))
        report(received=received() - before)
    """
    login.ddpjobs("submit", login.script(body), "-N", 2, "--wait")
    assert login.reports(2)[1]["received"] >= 20_000_000
