"""The findings that rest on /symptoms and /losses, and the fixes that other processes' load must not bend."""

import numpy as np
import pytest

import ddpjobs
from tests.analysis.synthetic import GPUS, Made, sampled, with_link, with_queues, with_weights
from tests.analysis.test_findings import found, only


def watched(**given):
    return Made("run").attempt(**given).add("symptoms", name="watched")


def with_losses(run, *bad_steps, values=1.0):
    for rank, bad in enumerate(bad_steps):
        losses = np.where(np.isin(np.arange(50), bad), np.nan, values)
        run.add("losses", rank, step=np.arange(50), value=losses, count=8)
    return run


def test_nan_is_traced_to_its_rank_and_step_and_to_a_checkpoint_that_was_not_overwritten():
    run = with_losses(watched(), range(31, 50), [7, *range(30, 50)])
    run.add("events", name="save", step=[10, 20, 30, 31, 40], seconds=0.01, detail=["a", "b", "last", "c", "last"])
    finding = only(run, "non-finite", [1])
    assert finding.figures == {"step": 30, "first": "loss", "checkpoint": "b"}
    assert "batch of rank 1 in step 30" in finding.fix


def test_gradients_that_go_before_the_loss_are_named():
    run = with_losses(watched(), range(31, 50), range(31, 50))
    run.add("checksums", 1, name=["nan gradients", "weights", "nan gradients", "nan weights"], step=[3, 27, 30, 31])
    finding = only(run, "non-finite", [1])
    assert (finding.figures["step"], "sqrt" in finding.fix) == (30, True)


def test_a_loss_that_explodes_is_not_blamed_on_a_batch():
    run = with_losses(watched(), range(31, 50), range(30, 50), values=2.0 ** np.arange(50))
    assert only(run, "non-finite", [1]).fix.startswith("Lower the learning rate")


def test_float16_weights_under_adam_are_not_blamed_on_the_learning_rate():
    run = with_losses(watched(), range(1, 50), range(1, 50)).add("checksums", name="nan weights", step=1)
    run.add("symptoms", name="zero eps", subject="Adam", detail="1e-08")
    assert only(run, "non-finite", [0, 1]).fix.startswith("Keep the weights in float32")


@pytest.mark.parametrize("skipped", [[0, 1, 2, 3, 20], [49], [10, 11, 47, 48, 49]])
def test_steps_that_were_skipped_are_normal(skipped):
    assert found(with_losses(watched(), [], skipped).add("checksums", name="nan gradients", step=skipped)) == []


def test_a_no_sync_that_is_off_by_one_is_named():
    run = with_weights(with_link(watched(), 1e6, 1e9), [1, 2], [3, 4])
    run.add("training", name=["passes", "exchanges", "last_exchanges"], step=0, value=[4, 1, 0])
    assert "last backward pass before optimizer.step()" in only(run, "replicas-diverged", [1]).fix


def accumulating(*, exchanges=4, last=1, sent=4, strategy="DDP", optimizers=1, network=0.03, bandwidth=1e9, hosts="aa"):
    """Four backward passes a step, which send the gradients of a million weights `sent` times."""
    run = with_link(watched(network=network, hosts=hosts), sent * 4e6, bandwidth)
    run.add("training", name=["passes", "exchanges", "last_exchanges"], step=0, value=[4, exchanges, last])
    run.add("training", name="strategy", step=0, detail=strategy)
    return run.add("checksums", name="weights", source=np.arange(optimizers), step=0, value=1, total=10**6)


def test_accumulating_without_no_sync_is_named_although_the_link_is_fast():
    finding = only(accumulating(), "missing-no-sync", [0, 1])
    assert ("model.no_sync()" in finding.fix, finding.lost_seconds) == (True, pytest.approx(50 * 0.03 * 3 / 4))


@pytest.mark.parametrize(("network", "rest"), [(0.06, []), (0.4, ["slow-network"])])
def test_a_slow_link_is_named_only_if_it_is_still_slow_with_no_sync(network, rest):
    run = accumulating(network=network, bandwidth=16e6 / network, hosts="ab")
    assert [cause for cause, _ in found(run)] == ["missing-no-sync", *rest]


def test_a_missing_no_sync_that_costs_nothing_yet_is_a_note():
    explanation = ddpjobs.explain(accumulating(network=0.001).dir)
    assert (explanation.healthy, "model.no_sync()" in explanation.notes[0]) == (True, True)


RIGHTLY_EXCHANGED = {
    "no_sync": {"exchanges": 1, "sent": 1},
    "two models under no_sync": {"exchanges": 2, "last": 2, "sent": 1},
    "models with a backward pass each": {"sent": 1},
    "a GAN": {"optimizers": 2},
    "FSDP, which saves memory so": {"strategy": "FSDP2", "network": 0.01},
}


@pytest.mark.parametrize("case", RIGHTLY_EXCHANGED)
def test_several_exchanges_in_a_step_need_not_be_a_mistake(case):
    explanation = ddpjobs.explain(accumulating(**RIGHTLY_EXCHANGED[case]).dir)
    assert (explanation.findings, explanation.notes) == ([], [])


def looping(*, awake, other=0.08, steps=100, **given):
    """`awake` is the seconds of each step in which a rank runs."""
    run = watched(steps=steps, other=other, **given)
    share = awake / np.mean(run.ends - run.starts)
    for rank in range(len(run.starts)):
        times = {"running_seconds": lambda so_far: share * so_far, "queued_seconds": 0.0}
        sampled(run, "processes", rank, pid=100 + rank, role="rank", **times)
        run.add("lines", rank, name="train.py:40", role="rank", phase="other", samples=9)
    return run


@pytest.mark.parametrize(("ranks", "every"), [(1, 1), (2, 1), (2, 10)])
def test_a_call_that_blocks_every_rank_is_named_with_its_line(ranks, every):
    run = looping(awake=0.095, other=0.08 * every * (np.arange(100) % every == 0), ranks=ranks)
    finding = only(run, "slow-loop", list(range(ranks)))
    assert finding.fix.startswith("Run train.py:40 less often")
    assert finding.lost_seconds == pytest.approx(8, rel=0.1)


NOT_BLOCKED = {
    "a teacher computes": {"awake": 0.175},
    "a teacher computes, and the rank waits for batches": {"awake": 0.175, "data": 0.02, "network": 0.03},
    "one stall": {"awake": 0.095, "other": 8.0 * (np.arange(100) == 50)},
    "a second in all": {"awake": 0.002, "other": 0.012, "forward": 0.001, "backward": 0.001, "optimizer": 0},
}


@pytest.mark.parametrize("case", NOT_BLOCKED)
def test_time_outside_the_model_need_not_be_a_mistake(case):
    assert found(looping(**NOT_BLOCKED[case])) == []


@pytest.mark.parametrize(("idle", "awake", "expected"), [(0.08, 0.175, ["slow-loop"]), (0.002, 0.01, [])])
def test_on_a_gpu_the_loop_is_slow_only_if_the_gpu_idles(idle, awake, expected):
    run = looping(awake=awake, gpus=GPUS)
    for rank in range(2):
        run.add("overlap", rank, step=np.arange(100), gpu_idle=idle)
    assert [cause for cause, _ in found(run)] == expected


@pytest.mark.parametrize("phase", ["forward", "sync"])
def test_a_gpu_that_idles_while_the_host_is_in_another_phase_is_not_blamed_on_a_heavy_loss(phase):
    run = looping(awake=0.175, gpus=GPUS)
    for rank in range(2):
        run.add("overlap", rank, step=np.arange(100), gpu_idle=0.08)
        run.add("lines", rank, name="train.py:30", role="rank", phase=phase, samples=200)
    assert found(run) == []


@pytest.mark.parametrize(("repeats", "expected"), [([1, 2, 3], [("repeated-data", [0])]), ([1, 1, 1], [])])
def test_an_order_counts_as_repeated_if_most_epochs_have_it(repeats, expected):
    run = watched().add("symptoms", name="same order", count=repeats, total=[1, 2, 3], subject="S", detail="set_epoch")
    assert found(run) == expected


@pytest.mark.parametrize(
    ("name", "advice"), [("same samples in workers", "Fix the repeated-data"), ("own generator", "worker_init_fn")]
)
def test_workers_that_would_repeat_are_not_simply_advised(name, advice):
    run = with_queues(watched(data=0.3), 0, 0).add("symptoms", name=name, count=1, total=1, subject="the generator")
    run.add("training", name="workers", step=0, value=0)
    assert advice in ddpjobs.explain(run.dir).findings[-1].fix


@pytest.mark.parametrize(("detail", "fix"), [("", "gc.freeze()"), ("gc.collect", "Take gc.collect() out")])
def test_collections_are_blamed_and_not_the_straggling_that_they_cause(detail, fix):
    pauses = 0.3 * (np.arange(50) % 4 == [[0], [2]])
    run = watched(other=0.001 + pauses)
    for rank in range(2):
        run.add("symptoms", rank, name="gc", start=run.starts[rank, pauses[rank] > 0], seconds=0.3, detail=detail)
    finding = only(run, "gc-pauses", [0, 1])
    assert (fix in finding.fix, finding.lost_seconds) == (True, pytest.approx(7.5, rel=0.1))


@pytest.mark.parametrize(
    ("steps", "reason", "fix"),
    [
        ([1, 1, 1, 20, 30], "size mismatch", None),
        ([5, 10, 20, 30], "size mismatch", "Pad"),
        (range(8), "n == 3", "Keep"),
    ],
)
def test_a_few_recompilations_are_normal_and_more_get_the_fix_for_their_reason(steps, reason, fix):
    run = watched()
    run.add("symptoms", name="recompile", start=run.starts[0, steps] + 0.01, seconds=0.09, subject="f", detail=reason)
    assert [one.fix.split()[0] for one in ddpjobs.explain(run.dir).findings] == ([fix] if fix else [])


@pytest.mark.parametrize(("count", "expected"), [(16, [("debug-mode", [0])]), (4, [])])
def test_a_profiler_that_stops_is_no_finding(count, expected):
    assert (
        found(watched().add("symptoms", name="debug", subject="profiler", count=[4, count], total=[4, 16])) == expected
    )


@pytest.mark.parametrize(
    ("given", "queues", "causes"),
    [
        ({"other": [[0.08], [0.001]]}, (0.5, 0.5), ["straggler", "cpu-oversubscribed"]),
        ({"other": [[0.08], [0.001]]}, (0.5, 0.05), ["cpu-oversubscribed"]),
        ({"forward": 0.03 + 0.055 * (np.arange(50) % 2 == [[0], [1]])}, (0.2, 0.2), ["straggler"]),
        ({"data": 0.025}, (0.6, 0.6), ["cpu-oversubscribed"]),
        ({"data": 0.2}, (0.6, 0.6), ["slow-input", "cpu-oversubscribed"]),
    ],
)
def test_other_processes_neither_hide_a_cause_nor_make_one(given, queues, causes):
    assert [cause for cause, _ in found(with_queues(watched(**given), *queues))] == causes
