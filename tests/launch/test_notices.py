"""What Slurm writes in a job's log when it ends the job, in the forms of the releases 22.05 to 26.05."""

from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.launch.exit_reason import Evidence

CAUSES = {
    "DUE TO TIME LIMIT ": "the job reached Slurm's time limit",
    "DUE TO PREEMPTION ": "Slurm preempted the job",
    "DUE TO JOB REQUEUE ": "Slurm requeued the job",
    "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ": "one of the job's nodes failed",
}
PLAIN = "", "DUE to SIGNAL Terminated ", "DUE to SIGNAL Killed ", "DUE TO TASK FAILURE "


@given(
    st.sampled_from(["slurmstepd:", "slurmstepd-gpu-a7:", "[2026-01-01T00:00:00.981]"]),
    st.sampled_from(["JOB 7", "STEP 7.0", "STEP 7.0+1"]),
    st.sampled_from([*CAUSES, *PLAIN]),
    st.sampled_from(["2026-01-01T00:00:00", "1767225600", "Thu 00:00"]),  # By SLURM_TIME_FORMAT.
    st.text(),
    st.text(),
)
def test_a_notice_gives_its_cause_among_any_other_output(speaker, what, why, when, before, after):
    log = f"{before}{speaker} error: *** {what} ON gpu-a7 CANCELLED AT {when} {why}***\n{after}"
    outcome = Evidence(log, False, None).from_outside()
    assert (outcome and outcome.reason) == CAUSES.get(why, "by scancel" if "JOB" in what else None)
