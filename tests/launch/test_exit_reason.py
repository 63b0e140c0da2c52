import pytest

from ddpjobs.launch.exit_reason import Evidence, judge_unseen

NOTICE = "slurmstepd-node1: error: *** {} 7 ON node1 CANCELLED AT 2026-01-01T00:00:00 {}***"


@pytest.mark.parametrize(
    ("log", "started", "slurm_state", "state", "reason"),
    [
        (NOTICE.format("JOB", "DUE TO TIME LIMIT "), True, None, "timeout", "time limit"),
        (NOTICE.format("STEP", "DUE TO PREEMPTION "), True, None, "failed", "preempted"),
        (NOTICE.format("JOB", "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS "), True, None, "failed", "nodes"),
        (NOTICE.format("JOB", ""), True, None, "cancelled", "scancel"),
        (NOTICE.format("STEP", ""), True, None, "failed", "killed before"),
        (
            NOTICE.format("JOB", "DUE TO JOB REQUEUE ") + "\nddpjobs: a setup line failed",
            False,
            None,
            "failed",
            "setup",
        ),
        ("", True, "COMPLETED", "failed", "killed before"),
        ("", True, "OUT_OF_MEMORY", "failed", "--mem"),
        (None, False, "CANCELLED", "cancelled", "scancel"),
        (None, False, None, "cancelled", "without writing a log"),
        (None, False, "FAILED", "failed", "--dir"),
        ("python: No such file or directory", False, "FAILED", "failed", "No such file"),
    ],
)
def test_a_run_that_gave_no_outcome_is_judged_by_what_it_left(log, started, slurm_state, state, reason):
    outcome = judge_unseen(Evidence(log, False, None), started=started, slurm_state=slurm_state)
    assert outcome.state == state
    assert reason in outcome.reason
