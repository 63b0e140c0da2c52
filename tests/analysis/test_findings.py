from types import SimpleNamespace

import numpy as np
import pytest

import ddpjobs
from ddpjobs.analysis.findings import CAUSES
from tests.analysis.synthetic import (
    GPUS,
    Made,
    on_gpus,
    sampled,
    served,
    with_link,
    with_passes,
    with_queues,
    with_weights,
)


def found(run):
    return [(finding.cause, finding.ranks) for finding in ddpjobs.explain(run.dir).findings]


def only(run, cause, ranks):
    (finding,) = ddpjobs.explain(run.dir).findings
    assert (finding.cause, finding.ranks) == (cause, ranks)
    return finding


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_with_noise_and_one_stall_has_every_cause_checked_and_no_finding(seed):
    backward = np.random.default_rng(seed).gamma(30, 0.002, (2, 60))
    backward[1, 30] += 3
    run = with_link(Made("run").attempt(60, gpus=GPUS, backward=backward), 1e6, 1e9)
    with_queues(with_weights(with_passes(on_gpus(run, (1250, 1250), 0x4)), [1, 2], [1, 2]), 0.05, 0.1)
    run.add("host_syncs", name="train.py:9", steps=8, count=24).add("symptoms", name="watched")
    explanation = ddpjobs.explain(run.dir)
    assert (explanation.findings, explanation.not_checked) == ([], {})


def test_a_short_run_is_not_judged_for_speed_but_its_weights_are_compared():
    run = with_weights(Made("run").attempt(4, forward=[[0.03], [0.9]]), [1], [2])
    explanation = ddpjobs.explain(with_link(run, 1e6, 1e9).dir)
    assert explanation.too_short
    assert "too short" in explanation.not_checked["straggler"]
    assert [finding.cause for finding in explanation.findings] == ["replicas-diverged"]


def test_a_loss_of_a_moment_is_left_undecided():
    run = Made("run").attempt(12, forward=0.001, backward=0.002, other=[[0.01], [0]])
    assert "too short" in ddpjobs.explain(run.dir).not_checked["straggler"]


def test_without_watching_no_cause_is_called_absent():
    explanation = ddpjobs.explain(Made("run").attempt(watched=False).dir)
    assert explanation.not_checked.keys() == CAUSES.keys()


@pytest.mark.parametrize(("network", "is_faster"), [(0.2, True), (0.05, False)])
def test_a_slow_link_is_named_with_its_transport_and_whether_one_node_would_be_faster(network, is_faster):
    run = with_link(Made("run").attempt(network=network), 1e7, 1e7 / network, transport="NET/Socket")
    finding = only(run, "slow-network", [0, 1])
    assert finding.lost_seconds == pytest.approx(50 * network)
    assert (finding.figures["gradient_bytes"], finding.figures["one_node_is_faster"]) == (1e7, is_faster)
    assert "NET/Socket" in finding.evidence
    remedies = finding.fix.partition(". If the nodes")[0].split(". Or ")
    assert ("sync_every=32" if is_faster else "fp16_compress_hook") in remedies[0]
    assert ("-N 1" in finding.fix) == is_faster
    assert all("changes the training" in remedy for remedy in remedies)


@pytest.mark.parametrize("hook", ["LocalSgd.average_within_node", "post_localSGD_hook"])
def test_local_sgd_on_a_slow_link_is_told_to_share_less_often(hook):
    run = with_link(Made("run").attempt(network=0.4 * (np.arange(50) % 4 == 3)), 1e7, 2.5e7)
    run.add("training", name="hook", step=0, detail=hook)
    assert only(run, "slow-network", [0, 1]).fix.startswith("Share the weights less often")


def test_a_straggler_is_named_with_its_host_phase_and_line_and_not_those_that_wait():
    run = Made("run").attempt(50, 4, other=np.outer([0, 0, 1, 0], np.arange(50) % 5 == 0) * 0.25 + 0.001)
    run.add("lines", 2, name=["train.py:40", "train.py:31"], role="rank", phase=["other", "forward"], samples=[5, 9])
    finding = only(run, "straggler", [2])
    assert (finding.figures["phase"], finding.figures["hosts"]) == ("other", ["node2"])
    assert "train.py:40" in finding.fix
    assert (finding.lost_seconds, finding.predicted_speedup) == pytest.approx((2.5, 1.5), rel=0.06)


def test_a_slow_node_is_to_be_left_out():
    slower = np.array([[1], [1], [1.5], [1.5]])
    run = Made("run").attempt(50, 4, hosts=["a", "a", "b", "b"], forward=0.03 * slower, backward=0.06 * slower)
    assert 'exclude = "b"' in only(run, "straggler", [2, 3]).fix


def test_ranks_that_are_late_in_turn_are_all_named():
    run = Made("run").attempt(60, forward=0.03 + 0.2 * (np.arange(60) % 2 == [[0], [1]]))
    assert only(run, "straggler", [0, 1]).figures["in_turns"]


def test_one_ranks_slow_loader_makes_it_a_straggler_and_everyones_is_slow_input():
    assert only(Made("one").attempt(data=[[0.001], [0.1]]), "straggler", [1]).figures["phase"] == "data"
    assert only(Made("all").attempt(data=0.1), "slow-input", [0, 1]).lost_seconds == pytest.approx(5)
    assert found(Made("both").attempt(data=[[0.1], [0.4]])) == [("straggler", [1]), ("slow-input", [0, 1])]


@pytest.mark.parametrize(("idle", "expected"), [(5, ("slow-input", [0, 1])), (80, ("straggler", [1]))])
def test_the_only_rank_that_waits_for_its_workers_is_no_straggler_if_the_others_barely_keep_up(idle, expected):
    run = Made("run").attempt(data=[[0.001], [0.1]])
    for rank, samples in enumerate([[100 - idle, idle], [100, 0]]):
        run.add("training", rank, name="workers", step=0, value=1)
        run.add("lines", rank, name=["data.py:7", "(idle)"], role="worker", samples=samples)
    only(run, *expected)


def test_a_rank_that_evaluates_alone_holds_up_the_others():
    run = Made("run").attempt(50, gap=np.outer([1, 0], np.arange(50) % 10 == 9))
    run.add("spans", name="evaluate", barrier=0, start=run.starts[0, 9::10] - 1, seconds=1, pid=100)
    assert only(run, "straggler", [0]).figures["phase"] == "eval"


@pytest.mark.parametrize("plateau", [2, 4])
def test_slow_input_names_the_line_and_where_more_workers_stop_helping(plateau):
    run = Made("run", args=["--num-workers", "0"]).attempt(data=0.098 * plateau)
    for rank in range(2):
        run.add("training", rank, name="workers", step=0, value=0)
        run.add("lines", rank, name="data.py:7", role="rank", phase="data", samples=9)
    finding = only(with_queues(run, 0, 0), "slow-input", [0, 1])
    assert (finding.figures["line"], finding.figures["plateau"]) == ("data.py:7", plateau)
    assert finding.fix.endswith(f"--num-workers {plateau}")


@pytest.mark.parametrize(("fetch", "plateau"), [(0.09, 2), (0.29, 4)])
def test_the_wait_is_split_among_the_samplers_and_the_server_that_sets_their_plateau(fetch, plateau):
    finding = only(served(Made("run"), sampling=0.01, fetch=fetch, serving=0.1), "slow-input", [0, 1])
    split = finding.figures["wait_seconds_by_span"]
    shares = {name: seconds / sum(split.values()) * (0.11 + fetch) for name, seconds in split.items()}
    assert shares == pytest.approx({"sampling": 0.01, "remote fetch": fetch, "serving": 0.1}, rel=0.05)
    assert (finding.figures["plateau"], finding.figures["plateau_limit"]) == (plateau, "servers")


def test_workers_that_start_anew_in_each_epoch_are_to_persist():
    run = Made("run").attempt(60, data=0.001 + 0.8 * (np.arange(60) % 10 == 0), epoch=np.arange(60) // 10)
    run.add("training", name="workers", step=0, value=4)
    assert "persistent_workers=True" in only(run, "slow-input", [0, 1]).fix


def test_larger_batches_are_uneven_data_unless_that_rank_keeps_up():
    larger = np.array([[1], [3]])
    finding = only(Made("run").attempt(samples=16 * larger, backward=0.1 * larger), "uneven-data", [1])
    assert finding.lost_seconds == pytest.approx(5)
    assert found(Made("balanced").attempt(samples=16 * larger)) == []


@pytest.mark.parametrize(
    ("passes", "is_duplicated"),
    [
        ({"first_batches": (1, 1), "indices": (3, 3), "first_samples": (5, 5), "drawn": 1000}, True),
        ({"indices": (3, 3), "first_samples": (5, 5), "drawn": 1000}, True),
        ({"indices": (3, 3), "drawn": 1000}, False),  # Each has a part of its own.
        (
            {"first_batches": (1, 1), "first_samples": (5, 5)},
            False,
        ),  # All samples are alike, and a sampler splits them.
    ],
)
def test_duplicated_data_is_told_from_parts_of_equal_size(passes, is_duplicated):
    assert found(with_passes(Made("run").attempt(), **passes)) == [("duplicated-data", [0, 1])] * is_duplicated


def test_augmented_samples_leave_duplication_undecided():
    run = with_passes(Made("run").attempt(), drawn=1000)
    with_passes(run, first_samples=(7, 8), drawn=1000, source=1)
    assert "augmentation" in ddpjobs.explain(run.dir).not_checked["duplicated-data"]


def test_the_replica_that_strays_is_named_with_the_step():
    run = with_weights(with_link(Made("run").attempt(50, 3), 1e6, 1e9), [1, 2, 7, 8], [1, 2, 3, 4], [1, 2, 3, 4])
    figures = only(run, "replicas-diverged", [0]).figures
    assert (figures["last_equal_step"], figures["first_step"]) == (1, 2)


def test_too_many_threads_are_blamed_and_not_the_straggling_that_they_cause():
    run = with_queues(Made("run").attempt(hosts=["a", "a"], backward=[[0.06], [0.2]]), 0.3, 0.6)
    run.add("training", 1, name="threads", step=0, value=16)
    assert "torch.set_num_threads(4)" in only(run, "cpu-oversubscribed", [1]).fix


def test_starved_ranks_are_found_when_their_hosts_were_not_recorded():
    only(with_queues(Made("run").attempt(hosts=["", ""]), 0.6, 0.6), "cpu-oversubscribed", [0, 1])


def test_workers_that_are_already_enough_are_not_said_to_help():
    finding = only(served(Made("run"), sampling=0.001, fetch=0.001, serving=0.2), "slow-input", [0, 1])
    assert (finding.figures["plateau"], "would not help" in finding.evidence) == (1, True)


def test_host_syncs_are_named_by_line_and_priced_by_the_gpus_idling():
    run = on_gpus(Made("run").attempt(gpus=GPUS))
    for rank in range(2):
        run.add("host_syncs", rank, name=["train.py:9", "rnn.py:30"], steps=8, count=[8, 800])
    finding = only(run, "host-sync", [0, 1])
    assert finding.figures["lines"] == {"rnn.py:30": 100, "train.py:9": 1}
    assert finding.lost_seconds == pytest.approx(50 * (0.4 * 0.099 - 0.001))


def test_two_ranks_on_one_gpu_beside_an_idle_one_forgot_to_choose_theirs():
    run = on_gpus(Made("run").attempt(gpus=GPUS, hosts=["a", "a"]))
    for rank in range(2):
        sampled(run, "gpu_processes", rank, uuid="GPU-a", pid=100 + rank)
    finding = only(run, "shared-gpu", [0, 1])
    assert (finding.figures["idle"], finding.lost_joules) == (["GPU-b"], pytest.approx(1200))
    assert "set_device" in finding.fix


def test_another_jobs_process_shares_a_gpu_but_the_jobs_own_in_a_container_do_not():
    run = on_gpus(Made("run").attempt(gpus=GPUS))
    for pid, uuid in enumerate(GPUS):
        sampled(run, "gpu_processes", -1, uuid=uuid, pid=pid)
    assert found(run) == []
    only(sampled(run, "gpu_processes", -1, uuid="GPU-b", pid=7), "shared-gpu", [1])


@pytest.mark.parametrize(
    ("clock", "hot_samples", "fix"), [(1200, 1, None), (1000, 1, "power limit"), (1200, 600, "cooling")]
)
def test_a_stray_thermal_bit_does_not_turn_a_power_cap_into_a_fault(clock, hot_samples, fix):
    run = Made("run").attempt(gpus=GPUS, backward=12)
    on_gpus(run, (clock, clock), lambda seconds: np.where((seconds >= 200) & (seconds < 200 + hot_samples), 0x24, 0x4))
    if fix:
        finding = only(run, "gpu-throttled", [0, 1])
        assert (fix in finding.fix, "heat" in finding.evidence) == (True, fix == "cooling")
    else:
        assert found(run) == []


def test_a_hot_gpu_is_blamed_and_not_the_straggling_that_it_causes():
    run = Made("run").attempt(gpus=GPUS, forward=[[0.03], [0.06]], backward=[[0.06], [0.12]])
    finding = only(on_gpus(run, (1410, 705), 0x20), "gpu-throttled", [1])
    assert "heat" in finding.evidence
    assert finding.lost_seconds == pytest.approx(50 * 0.09, rel=0.01)


@pytest.mark.parametrize(
    ("file", "fix"), [("resume-1-step-9.pt", "--checkpoint-every 500steps"), ("a.pt", "once, at the end")]
)
def test_saves_on_one_rank_are_slow_checkpoints_and_no_straggler(file, fix):
    run = Made("run").attempt(50, gap=np.outer([1, 0], np.arange(50) % 10 == 9))
    run.add("events", name="save", step=np.arange(9, 50, 10), start=run.starts[0, 9::10] - 1, seconds=1, detail=file)
    finding = only(run, "slow-checkpoint", [0])
    assert finding.lost_seconds == pytest.approx(5)
    assert fix in finding.fix


def test_the_costliest_comes_first():
    run = with_link(Made("run").attempt(data=0.2, network=0.4, other=[[0.3], [0]]), 1e7, 2.5e7)
    assert [cause for cause, _ in found(run)] == ["slow-network", "straggler", "slow-input"]


def test_a_slow_majority_is_named():
    only(Made("run").attempt(50, 4, backward=[[0.06], [0.2], [0.2], [0.2]]), "straggler", [1, 2, 3])


def test_a_slow_rank_with_fewer_samples_is_a_straggler_and_is_not_to_be_given_more():
    only(Made("run").attempt(samples=[[16], [48]], backward=[[0.2], [0.06]]), "straggler", [0])


def test_what_was_fixed_before_resuming_is_not_found_again():
    run = Made("run").attempt(data=0.3, state="paused").add("training", name="workers", step=0, value=0)
    run.attempt(first=50).add("training", name="workers", step=50, value=4)
    explanation = ddpjobs.explain(run.dir)
    assert (explanation.findings, explanation.step_seconds) == ([], pytest.approx(0.099))
    assert any("attempt 0" in note and "num_workers" in note and "ranks" not in note for note in explanation.notes)


@pytest.mark.parametrize(
    ("phases", "words"),
    [
        ({"data": np.eye(50)[20] * 300}, "Step 20 stalled for 5m00s. Rank 0"),
        ({"startup": 1200}, "Start-up and exit took 100%"),
        ({"gap": 1}, "outside the model"),
    ],
)
def test_a_large_loss_of_no_known_cause_is_told_and_not_called_healthy(phases, words):
    explanation = ddpjobs.explain(Made("run").attempt(**phases).dir)
    assert (explanation.findings, explanation.healthy) == ([], False)
    assert words in explanation.notes[0]


def test_syncs_do_not_matter_to_a_gpu_that_stays_busy():
    run = Made("run").attempt(gpus=GPUS, backward=2).add("host_syncs", name="train.py:9", steps=8, count=96)
    assert found(sampled(run, "gpus", uuid="GPU-a", utilization=100)) == []


@pytest.mark.slow
def test_the_line_that_compresses_a_plain_scripts_gradients_can_be_pasted():
    fix = only(with_link(Made("run").attempt(network=0.05), 1e7, 2e8), "slow-network", [0, 1]).fix
    hooks = []
    exec(
        fix.split(". Or ")[0].partition(": ")[2],
        {"model": SimpleNamespace(register_comm_hook=lambda _, hook: hooks.append(hook))},
    )
    assert [hook.__name__ for hook in hooks] == ["fp16_compress_hook"]


@pytest.mark.parametrize("cause", ["slow-checkpoint", "duplicated-data"])
def test_compare_agrees_with_the_prediction_once_the_fix_is_made(cause):
    run = Made("run").attempt(100, gap=(np.arange(100) % 10 == 9) * (cause == "slow-checkpoint"))
    if cause == "duplicated-data":
        with_passes(run, indices=(3, 3), first_samples=(5, 5), drawn=1000)
    for rank in range(2 * (cause == "slow-checkpoint")):
        run.add("events", rank, name="save", step=np.arange(9, 100, 10), start=run.starts[0, 9::10] - 1, seconds=1)
    fixed = ddpjobs.compare(run.dir, Made("fixed").attempt().dir).runs[1]
    assert fixed.speedup == pytest.approx(only(run, cause, [0, 1]).predicted_speedup, rel=0.03)
    assert (fixed.speedup, fixed.phase.name) == (
        pytest.approx(2, rel=0.03),
        "checkpoint" if "slow" in cause else "copies",
    )


def test_without_nvml_a_granted_gpu_with_no_rank_is_idle():
    run = Made("run", settings={"gpus_per_node": "2"}).attempt(ranks=1)
    run.add("ranks", host="node0", pid=100, gpu="0", visible_gpus="0,1", device="cpu")
    assert only(run, "shared-gpu", []).figures["idle"] == ["GPU 1 of node0"]
