"""Runs that take several allocations, on the test cluster."""

import ddpjobs
from tests.support import NO_POLL, outcome, wait_until


def test_a_job_that_needs_three_allocations_finishes_untouched(login, unbroken):
    """Its own limit ends the first, and Slurm's end, brought forward, the second."""
    shorten = '[ "$SLURM_RESTART_COUNT" != 1 ] || scontrol update JobId=$SLURM_JOB_ID EndTime=now+30'
    options = "-N", 2, "-t", "40s", "--setup", shorten, "--dir", "run", "--wait"
    login.ddpjobs("submit", login.resumable(), *options, "--", "limit@1", "limit@12")
    attempts = ddpjobs.load("run").attempts
    assert attempts["state"].tolist() == ["paused", "paused", "completed"]
    assert attempts["job_id"].nunique() == 1
    assert attempts["end"][1] - attempts["start"][1] < 36
    assert outcome("run") == unbroken(2)


def test_a_job_outlives_preemption_a_lost_node_and_scancel_with_identical_weights(login, unbroken):
    mishaps = "wait@1", "wait@8", "wait@18"
    login.ddpjobs("submit", login.resumable(), "-N", 2, "-p", "preemptible", *NO_POLL, "--dir", "run", "--", *mishaps)
    wait_until((login.folder / "run/waiting-0").exists)
    login.run("srun", "-N", 2, "--exclusive", "true")
    wait_until((login.folder / "run/waiting-1").exists)
    try:
        login.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    finally:
        login.run("scontrol", "update", "NodeName=node2", "State=RESUME", code=None)
    wait_until((login.folder / "run/waiting-2").exists)
    login.run("scancel", first_job := login.status()["job_id"])
    assert login.final_status()["reason"].startswith("by scancel; saved at step")

    login.ddpjobs("resume", first_job, "--wait")
    attempts = ddpjobs.load("run").attempts
    assert attempts["reason"].tolist()[:2] == ["Slurm preempted the job", "one of the job's nodes failed"]
    assert attempts["state"].tolist()[2:] == ["cancelled", "completed"]
    assert attempts["state"][0] == "paused"
    assert outcome("run") == unbroken(2)


def test_a_resume_that_sbatch_refuses_leaves_the_run_as_it_was(login):
    options = "--max-attempts", 1, "--dir", "run", "--wait"
    login.ddpjobs("submit", login.resumable(), *options, "--", "warning@0", code=75)
    before = login.status()
    assert before["reason"].endswith("1 attempt (max_attempts)")
    assert "invalid partition" in login.ddpjobs("resume", "run", "-p", "nope", "--refresh-code", code=2).stderr
    assert login.status() == before
    assert (login.folder / "run/code/resumable.py").exists()
