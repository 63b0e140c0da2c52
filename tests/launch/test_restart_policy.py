import os

import pytest

from ddpjobs.config.settings import Settings
from ddpjobs.config.states import Outcome, State
from ddpjobs.launch.exit_reason import Evidence, judge
from ddpjobs.launch.restart_policy import AttemptEnd, FaultFacts, RestartFacts, decide_restart, out_of_attempts
from ddpjobs.launch.supervisor.failing_nodes import can_run_without, failing_nodes
from ddpjobs.rank.runtime.errors import failure_of
from ddpjobs.store.control_files import Failure
from ddpjobs.store.manifest import Attempt, Fault, read_manifest
from ddpjobs.store.restarts import fault_kind
from ddpjobs.util.errors import UsageError
from ddpjobs.util.faulthandler_dumps import Frame
from tests.support import made_run, write

PAUSED, TIMEOUT, FAILED = (Outcome(state, "why") for state in (State.PAUSED, State.TIMEOUT, State.FAILED))
USUAL = {"queued": True, "on_limit": None, "has_checkpoint": True, "advanced": True}


@pytest.mark.parametrize(
    ("end", "facts", "action", "state"),
    [
        (AttemptEnd(PAUSED, "limit"), {}, "requeue", "paused"),
        (AttemptEnd(PAUSED, "limit"), {"queued": False}, "pause", "paused"),
        (AttemptEnd(PAUSED, "limit"), {"advanced": False}, "finish", "timeout"),
        (AttemptEnd(PAUSED, "limit"), {"out_of_attempts": "no more"}, "pause", "paused"),
        (AttemptEnd(PAUSED, "signal"), {"advanced": False}, "requeue", "paused"),
        (AttemptEnd(TIMEOUT, "limit"), {}, "requeue", "timeout"),
        (AttemptEnd(TIMEOUT, "limit"), {"on_limit": "stop"}, "finish", "timeout"),
        (AttemptEnd(TIMEOUT, "limit"), {"has_checkpoint": False, "advanced": False}, "finish", "timeout"),
        (AttemptEnd(TIMEOUT, "limit"), {"advanced": False, "cut_short": True}, "requeue", "paused"),
        (AttemptEnd(TIMEOUT, "limit"), {"on_limit": "stop", "cut_short": True}, "finish", "timeout"),
        (AttemptEnd(FAILED, "lost"), {"advanced": False}, "requeue", "failed"),
        (AttemptEnd(FAILED, "lost"), {"advanced": False, "failed_before": True}, "finish", "failed"),
        (AttemptEnd(FAILED, "slurm"), {"has_checkpoint": False}, "requeue", "failed"),
        (AttemptEnd(FAILED, "slurm"), {"queued": False}, "finish", "failed"),
        (AttemptEnd(FAILED, "slurm"), {"refusal": "it would overwrite"}, "finish", "failed"),
        (AttemptEnd(TIMEOUT, "limit"), {"refusal": "it would overwrite", "cut_short": True}, "finish", "timeout"),
        (AttemptEnd(FAILED), {}, "finish", "failed"),
    ],
)
def test_a_job_is_requeued_only_while_that_can_get_it_further(end, facts, action, state):
    decision = decide_restart(end, RestartFacts(**USUAL | facts))
    assert (decision.action, decision.outcome.state) == (action, state)
    assert decision.by_slurm == (action == "requeue" and end.interruption == "slurm")


KILLED = Fault(kind="killed", host="node1", step=7)


@pytest.mark.parametrize(
    ("interruption", "after", "facts", "action", "note"),
    [
        (None, {}, {}, "restart", ""),
        (None, {}, {"queued": False, "out_of_attempts": "no more"}, "restart", ""),
        (None, {"can_resume": False}, {}, "finish", ""),
        (None, {"max_restarts": 0}, {}, "finish", ""),
        (None, {}, {"refusal": "it would overwrite."}, "finish", "it would overwrite."),
        (None, {"previous": Fault(kind="killed", host="node2", step=7)}, {}, "finish", "at step 7 twice"),
        (None, {"previous": Fault(kind="hang", step=7)}, {}, "restart", ""),
        (None, {"previous": Fault(kind="killed", step=6)}, {}, "restart", ""),
        (None, {"fault": Fault(kind="killed"), "previous": Fault(kind="killed")}, {}, "restart", ""),
        (None, {"restarts": 2}, {}, "restart", ""),
        (None, {"restarts": 3}, {}, "finish", "in 3 restarts (max_restarts)"),
        (None, {"restarts": 3, "can_leave_node": True}, {"advanced": False}, "requeue", ""),
        (None, {"restarts": 3, "can_leave_node": True}, {"advanced": False, "failed_before": True}, "finish", "max_r"),
        ("lost", {}, {}, "restart", ""),
        ("lost", {"spans_nodes": True}, {}, "requeue", ""),
        ("lost", {"spans_nodes": True}, {"queued": False}, "restart", ""),
    ],
)
def test_a_run_is_restarted_only_while_that_can_get_it_further(interruption, after, facts, action, note):
    after_fault = FaultFacts(**{"fault": KILLED, "max_restarts": 3} | after)
    decision = decide_restart(AttemptEnd(FAILED, interruption), RestartFacts(**USUAL | facts, after_fault=after_fault))
    assert decision.action == action
    assert note in decision.outcome.reason if note else decision.outcome == FAILED


@pytest.mark.parametrize(
    ("summary", "kind"),
    [
        ("was killed by SIGKILL (signal 9)", "killed"),
        ("ran out of memory, and was killed by SIGKILL (signal 9). Raise mem.", "killed"),
        ("was killed by SIGSEGV (signal 11)", "killed"),
        ("was killed by SIGTERM (signal 15)", None),
        ("was ended by NCCL's watchdog while it waited for other ranks in ALLREDUCE", "hang"),
        ("exited with code 1: torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered", "gpu-error"),
        ("exited with code 1: RuntimeError: CUDA error: unspecified launch failure", "gpu-error"),
        ("exited with code 1: RuntimeError: CUDA error: out of memory", None),
        ("exited with code 1: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", None),
        ("exited with code 1: torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77", "network"),
        ("exited with code 1: torch.distributed.DistBackendError: NCCL communicator was aborted on rank 3.", "network"),
        ("exited with code 1: RuntimeError: NCCL error: NET/IB : Got completion from peer with error 12", "network"),
        ("exited with code 1: ConnectionResetError: [Errno 104] Connection reset by peer", None),
        ("exited with code 1: RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "loader-worker"),
        ("exited with code 1: RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly", "loader-worker"),
        ("exited with code 1: KeyError: Caught KeyError in DataLoader worker process 0.", None),
        ("exited with code 1: BrokenPipeError: [Errno 32] Broken pipe", None),
        ("exited with code 1: ValueError: the rank was killed by SIGKILL", None),
        ("exited with code 3", None),
    ],
)
def test_only_a_failure_that_need_not_be_the_scripts_is_a_fault(summary, kind):
    assert fault_kind(Failure(rank=0, summary=summary)) == kind


@pytest.mark.parametrize(("function", "kind"), [("rebuild_storage_fd", "loader-worker"), ("load", None)])
def test_a_loader_worker_that_dies_while_it_hands_a_batch_over_is_a_fault(function, kind):
    stack = Frame("dataloader.py", 1, "_try_get_data"), Frame("other.py", 1, function)
    assert fault_kind(Failure(rank=0, summary="exited with code 1: EOFError", error="EOFError", stack=stack)) == kind


def test_a_loader_worker_that_dies_during_a_save_is_a_fault_and_a_full_disk_is_not():
    def failure(cause):
        return failure_of(0, UsageError(f"cannot save step-7.dcp: {cause}. The last checkpoint is intact."))

    dead = "DataLoader worker (pid 7) is killed by signal: Killed."
    assert failure(dead).summary == f"exited with code 1: RuntimeError: {dead}"
    assert [fault_kind(failure(cause)) for cause in (dead, "No space left on device")] == ["loader-worker", None]


@pytest.mark.parametrize(
    ("kind", "steps", "action"),
    [("gpu-error", (7, 40, 40), "finish"), ("gpu-error", (40, 40, 41), "restart"), ("killed", (40, 40), "restart")],
)
def test_a_script_that_redoes_an_epoch_and_fails_at_the_same_batch_is_not_restarted_for_ever(kind, steps, action):
    fault, previous = Fault(kind=kind, step=140), Fault(kind=kind, step=110)
    after = FaultFacts(fault=fault, previous=previous, steps_to_fault=steps, max_restarts=3)
    facts = RestartFacts(queued=False, on_limit=None, has_checkpoint=True, advanced=True, after_fault=after)
    assert decide_restart(AttemptEnd(Outcome(State.FAILED, "a rank failed")), facts).action == action


def test_a_step_that_scancel_ended_is_told_from_one_that_failed_or_that_the_supervisor_ended():
    aborted = "srun: Job step aborted: Waiting up to 12 seconds for job step to finish.\n"
    killed = "srun: error: node2: task 0: Killed\n"
    logs = aborted + killed, killed + aborted, f"srun: forcing job termination\n{aborted}", None
    assert [Evidence(log, False, None).step_was_cancelled for log in logs] == [True, False, False, False]
    end = judge(Evidence(logs[0], False, None), ranks=1, launcher="srun", code=137, stop=None)
    assert end.outcome.reason.endswith("was cancelled, as by scancel")


@pytest.mark.parametrize("others", [{"ranks_were_told": True}, {"peer_vanished": True}])
def test_a_monitor_that_is_killed_under_srun_is_the_cause_whatever_the_other_ranks_then_notice(others):
    def end_after(*lines):
        evidence = Evidence("".join(f"srun: {line}\n" for line in lines), False, "rank 0 noticed", **others)
        return judge(evidence, ranks=2, launcher="srun", code=137, stop=None)

    killed = "error: node2: task 1: Killed"
    reason = "the monitor of rank 1 on node2 was killed by SIGKILL (signal 9)"
    assert end_after(killed, "error: node1: task 0: Killed") == AttemptEnd(Outcome(State.FAILED, reason))
    for first in ("error: node1: task 0: Exited with exit code 143", "forcing job termination", "Job step aborted"):
        assert end_after(first, killed).outcome.reason == "rank 0 noticed"


def test_a_node_can_be_left_out_where_sbatch_refuses_the_requeue_option(monkeypatch):
    sbatch = """\
        #!/bin/sh
        case "$*" in *--requeue*) echo "sbatch: error: requeueing is not allowed here" >&2; exit 1 ;; esac
        case "$*" in *--exclude=node1,node2*) echo "sbatch: error: too few nodes" >&2; exit 1 ;; esac
    """
    write("site/sbatch", sbatch).chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/site:{os.environ['PATH']}")
    run = made_run("run", launcher="sbatch")
    assert can_run_without(run, ["node1"])
    assert not can_run_without(run, ["node1", "node2"])


def test_a_node_is_left_out_after_two_faults_that_the_script_does_not_explain():
    seen = [("old", 1), ("old", 2), ("a.site.org", 3), ("a.site.org", 9), ("b", 5), ("b", 5), ("c", None), ("c", None)]
    faults = [Fault(kind="killed", host=host, step=step) for host, step in [*seen, ("d", 1), (None, 1), (None, 2)]]
    attempts = [Attempt(job_id="1", world_size=1, start=0, fault=fault) for fault in faults]
    assert failing_nodes([read_manifest(made_run("run", attempts=attempts, resumed_at=2))]) == ["a", "c"]


def test_max_attempts_counts_from_the_last_resume_and_counts_no_restart():
    attempts = [Attempt(job_id="1", world_size=1, start=0, is_restart=one) for one in (False, False, True)]
    manifest = read_manifest(made_run("run", settings=Settings(max_attempts=2), attempts=attempts))
    assert "max_attempts" in out_of_attempts(manifest)
    manifest.resumed_at = 1
    assert out_of_attempts(manifest) is None
