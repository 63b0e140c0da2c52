"""job.ddp(sync_every=...) on two nodes of two ranks, in one launch of local_sgd_job.py."""

import json
import shutil
from pathlib import Path

import pytest

import ddpjobs
from tests.support import CLUSTER, Host


@pytest.fixture(scope="module")
def run(cluster, tmp_path_factory):
    with Host(tmp_path_factory.mktemp("local-sgd"), enter=[CLUSTER, "exec"]) as login:
        script = shutil.copy(Path(__file__).with_name("local_sgd_job.py"), login.folder)
        login.ddpjobs("submit", script, "-N", 2, "-n", 4, "--checkpoint-every", "3steps", "--dir", "run", "--wait")
    return login.folder / "run"


@pytest.fixture(scope="module")
def ranks(run):
    return [json.loads((run / f"end-{rank}.json").read_text()) for rank in range(4)]


def test_the_nodes_end_with_the_weights_of_an_outer_nesterov_step_over_their_own_rounds(ranks):
    main = ranks[0]
    assert len(set(main["hosts"])) == 2
    assert main["first"] == pytest.approx(main["rounds"]["24"], abs=1e-9)
    assert main["compressed"] == pytest.approx(main["first"], abs=1e-3)
    assert main["compressed"] != main["first"]
    for name in ("first", "compressed", "left"):  # The last was left by `break` in mid-round.
        assert [rank[name] for rank in ranks] == [main[name]] * 4


def test_a_break_shares_the_last_steps_even_if_a_variable_holds_the_loop(ranks):
    assert [rank["held"] for rank in ranks] == [ranks[0]["left"]] * 4


def test_buffers_cross_nodes_once_in_a_round_and_for_each_evaluation(ranks):
    owners = ranks[3]["owners"]
    assert [step for step, owner in enumerate(owners["trained"]) if owner == 0] == [0, 2, 10]
    assert owners["evaluated"] == [0] * 12


def test_a_model_whose_buffers_change_the_training_resumes_exactly(ranks):
    unbroken, resumed = zip(*(rank["with buffers"] for rank in ranks), strict=True)
    assert resumed == unbroken


def test_evaluation_leaves_alone_the_buffers_that_ddp_would_not_broadcast(ranks):
    assert [rank["cached"] for rank in ranks] == [0, 1, 2, 3]


def test_an_error_in_the_loop_starts_no_exchange(ranks):
    assert len({tuple(rank["after an error"]) for rank in ranks}) == 2


def test_a_run_that_was_evaluated_saved_and_killed_in_mid_round_ends_with_identical_weights(ranks):
    assert ranks[0]["checkpoint"]["step"] == 45, "one step after an exchange began, and one before it takes effect"
    assert [rank["second"] for rank in ranks] == [ranks[0]["first"]] * 4


def test_evaluations_and_checkpoints_in_mid_round_have_the_shared_weights(ranks):
    main, checkpoint = ranks[0], ranks[0]["checkpoint"]
    assert main["evaluated"] == main["saved"]["weights"] == pytest.approx(main["rounds"]["8"], abs=1e-9)
    last_round = max(end for end in map(int, main["rounds"]) if end <= checkpoint["step"] - 24)
    assert checkpoint["weights"] == pytest.approx(main["rounds"][str(last_round)], abs=1e-9)


def test_the_checkpoint_of_job_stop_has_the_weights_that_the_script_ends_with(ranks):
    ended, saved = ranks[0]["stopped"]
    assert ended == saved != ranks[0]["second"]


def test_the_nodes_are_not_reported_as_diverged_and_their_exchange_is_sync(run):
    assert "replicas-diverged" not in [finding.cause for finding in ddpjobs.explain(run).findings]
    assert "separate models" not in "".join(log.read_text() for log in run.glob("logs/*/rank-*.log"))
    assert ddpjobs.load(run).steps.query("rank == 0 and step == 7")["sync"].item() > 0.3


def test_what_cannot_be_combined_is_refused_by_name(ranks):
    causes = "sync_every", "process_group", "ZeroRedundancyOptimizer", "outside job.steps"
    for message, cause in zip(ranks[0]["refusals"], causes, strict=True):
        assert cause in message
