"""One preemption hits four kinds of job at once. The resumable one then loses a node, and is cancelled."""

import pytest

import ddpjobs
from tests.launch.helpers import TRACKED, ended, runs_of, shared_login, states, submit
from tests.support import NO_POLL, outcome, wait_until

UNTRACKED = """
    if os.environ.get("SLURM_RESTART_COUNT"):
        sys.exit()
    import itertools, time, ddpjobs
    job = ddpjobs.init()
    for _ in job.steps(itertools.count()):
        (job.dir / "waiting").touch()
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def preempted(cluster, tmp_path_factory):
    """The login host, once all four have been preempted, and all but `run` have ended."""
    with shared_login(tmp_path_factory) as login:
        login.run("scontrol", "create", "PartitionName=grace", "Nodes=ALL", "PriorityTier=1", "GraceTime=100")
        try:
            mishaps = "wait@1", "wait@8", "wait@18"
            submit(login, login.resumable(), "-N", 2, "-p", "preemptible", *NO_POLL, "--", *mishaps)
            options = "--grid", "mishap=wait,none", "--pack", "-p", "preemptible", "--dir", "pack"
            login.ddpjobs("sweep", login.script(TRACKED, name="tracked.py"), *options)
            untracked = login.script(UNTRACKED)
            submit(login, untracked, "--template", "preemptible", "-N", 1, "--gpus-per-node", 0, "-c", 1, run="abrupt")
            submit(login, untracked, "-p", "grace", run="graceful")
            for marker in ("run/waiting-0", "pack/0-mishap=wait/waiting", "abrupt/waiting", "graceful/waiting"):
                wait_until((login.folder / marker).exists)
            login.run("srun", "-N", 2, "--exclusive", "true")
            for run in (*runs_of(login.folder / "pack"), login.folder / "abrupt", login.folder / "graceful"):
                ended(run)
            yield login
        finally:
            login.run("scancel", "--partition=grace")
            wait_until(lambda: not login.run("scontrol", "delete", "PartitionName=grace", code=None).returncode)


@pytest.mark.parametrize("run", ["abrupt", "graceful"])
def test_a_job_without_checkpoints_starts_again_in_the_same_folder(preempted, run):
    """Under a GraceTime the job ends by itself, and Slurm does not requeue it."""
    attempts = ddpjobs.load(preempted.folder / run).attempts
    assert attempts["state"].tolist() == ["failed", "completed"]
    assert "preempted" in attempts["reason"][0]


def test_a_pack_saves_and_goes_on_by_itself(preempted):
    runs = runs_of(preempted.folder / "pack")
    assert list(map(states, runs)) == [["paused", "completed"], ["completed"]]
    assert "preempted" in ended(runs[0]).attempts[0].reason


def test_a_job_outlives_preemption_a_lost_node_and_scancel_with_identical_weights(preempted, unbroken):
    login, run = preempted, preempted.folder / "run"
    wait_until((run / "waiting-1").exists)
    try:
        login.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    finally:
        login.run("scontrol", "update", "NodeName=node2", "State=RESUME", code=None)
    wait_until((run / "waiting-2").exists)
    login.run("scancel", first_job := login.status()["job_id"])
    assert ended(run).reason.startswith("by scancel; saved at step")

    login.ddpjobs("resume", first_job)
    first, second, *_ = ended(run).attempts
    assert (first.state, "preempted" in first.reason, "nodes failed" in second.reason) == ("paused", True, True)
    assert states(run)[2:] == ["cancelled", "completed"]
    assert outcome(run) == unbroken(2)
