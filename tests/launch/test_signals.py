"""Slurm's signals, under both kinds of process tracking, and with no other way to learn of the end."""

import pytest

import ddpjobs
from ddpjobs.store.checkpoints import latest_checkpoint
from tests.launch.helpers import ended, states, submit
from tests.support import CLUSTER, NO_POLL, outcome, wait_until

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


def check_that_a_plain_script_gets_each_signal_once_and_has_time_to_save(login):
    job = submit(login, login.script(COUNTING), "-N", 2, *NO_POLL, run="plain")
    login.reports(2)
    for name in ("USR1", "USR2"):
        login.run("scancel", f"--signal={name}", job)
        wait_until(lambda name=name: all(f"SIG{name}" in rank["got"] for rank in login.reports(2)))
    login.run("scancel", job)
    assert ended("plain").state == "cancelled"
    assert len(list(login.folder.glob("saved-*"))) == 2
    # Slurm itself sends SIGTERM twice.
    assert [list(dict.fromkeys(rank["got"][2:])) for rank in login.reports(2)] == [["SIGTERM"]] * 2
    assert [rank["got"][:2] for rank in login.reports(2)] == [["SIGUSR1", "SIGUSR2"]] * 2


def test_signals_reach_a_script_under_cgroups(login):
    check_that_a_plain_script_gets_each_signal_once_and_has_time_to_save(login)


@pytest.mark.release
def test_without_cgroups_signals_reach_a_script_and_a_preempted_job_ends_on_the_unbroken_weights(login, unbroken):
    login.run(CLUSTER, "proctrack", "linuxproc")
    try:
        submit(login, login.resumable(), "-N", 2, "-p", "preemptible", *NO_POLL, "--", "wait@9")
        check_that_a_plain_script_gets_each_signal_once_and_has_time_to_save(login)
        wait_until((login.folder / "run/waiting-0").exists)
        login.run("srun", "-N", 2, "--exclusive", "true")
        assert latest_checkpoint(ddpjobs.Run("run").folder).step >= 9
        ended()
        wait_until(lambda: not login.run("squeue", "--noheader").stdout)
    finally:
        login.run(CLUSTER, "proctrack", "cgroup")
    assert states() == ["paused", "completed"]
    assert outcome("run") == unbroken(2)
