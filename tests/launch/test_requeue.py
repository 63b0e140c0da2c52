"""Runs that take several allocations, on the test cluster."""

import pytest

import ddpjobs
from ddpjobs.config.settings import Settings
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.restart_policy import AttemptEnd, decide_restart
from ddpjobs.store.manifest import Attempt, Manifest, Script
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
    assert attempts["reason"].tolist()[:2] == ["Slurm preempted it", "one of its nodes failed"]
    assert attempts["state"].tolist()[2:] == ["cancelled", "completed"]
    assert attempts["state"][0] == "paused"
    assert outcome("run") == unbroken(2)


def test_a_resume_that_sbatch_refuses_leaves_the_run_as_it_was(login):
    options = "--max-attempts", 1, "--dir", "run", "--wait"
    login.ddpjobs("submit", login.resumable(), *options, "--", "warning@0", code=75)
    before = login.status()
    assert before["reason"].endswith("got SIGUSR1, and it has had its 1 attempt (max_attempts)")
    assert "invalid partition" in login.ddpjobs("resume", "run", "-p", "nope", "--refresh-code", code=2).stderr
    assert login.status() == before
    assert (login.folder / "run/code/resumable.py").exists()


PAUSED, TIMEOUT, FAILED = (Outcome(state, "why") for state in (State.PAUSED, State.TIMEOUT, State.FAILED))


@pytest.mark.parametrize(
    ("ending", "facts", "state", "requeue"),
    [
        (AttemptEnd(PAUSED, "limit"), {}, "paused", "by us"),
        (AttemptEnd(PAUSED, "limit"), {"launcher": "mpiexec"}, "paused", None),
        (AttemptEnd(PAUSED, "limit"), {"advanced": False}, "timeout", None),
        (AttemptEnd(PAUSED, "limit"), {"max_attempts": 2}, "paused", None),
        (AttemptEnd(PAUSED, "limit"), {"max_attempts": 2, "resumed_at": 1}, "paused", "by us"),
        (AttemptEnd(PAUSED, "signal"), {"advanced": False}, "paused", "by us"),
        (AttemptEnd(TIMEOUT, "limit"), {}, "timeout", "by us"),
        (AttemptEnd(TIMEOUT, "limit"), {"on_limit": "stop"}, "timeout", None),
        (AttemptEnd(TIMEOUT, "limit"), {"has_checkpoint": False, "advanced": False}, "timeout", None),
        (AttemptEnd(FAILED, "lost"), {"advanced": False}, "failed", "by us"),
        (AttemptEnd(FAILED, "lost"), {"advanced": False, "earlier": State.FAILED}, "failed", None),
        (AttemptEnd(FAILED, "slurm"), {"has_checkpoint": False}, "failed", "by slurm"),
        (AttemptEnd(FAILED), {}, "failed", None),
    ],
)
def test_a_run_is_requeued_only_while_that_can_get_it_further(ending, facts, state, requeue):
    earlier = Attempt(job_id="1", world_size=1, start=0, state=facts.get("earlier", State.PAUSED))
    manifest = Manifest(
        name="x",
        script=Script(given="x"),
        args=[],
        cwd="/",
        nodes=1,
        ranks=1,
        launcher=facts.get("launcher", "sbatch"),
        settings=Settings(on_limit=facts.get("on_limit"), max_attempts=facts.get("max_attempts", 9)),
        attempts=[earlier, Attempt(job_id="1", world_size=1, start=0)],
        resumed_at=facts.get("resumed_at", 0),
    )
    decision = decide_restart(
        ending, manifest, has_checkpoint=facts.get("has_checkpoint", True), advanced=facts.get("advanced", True)
    )
    assert (decision.verdict.state, decision.requeue) == (state, requeue)
