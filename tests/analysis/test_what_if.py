import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ddpjobs
from ddpjobs.analysis.what_if.parse import as_typed, parse_changes
from tests.analysis.synthetic import Made, served, with_link


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Of its step of 0.3 s, 0.2 is the exchange of 10 MB in one bucket, and 0.01 the optimizer."""
    run = Made(tmp_path_factory.mktemp("slow") / "run").attempt(data=0, other=0, optimizer=0.01, network=0.2)
    return ddpjobs.load(with_link(run, 1e7, 5e7).dir)


@pytest.mark.parametrize(
    ("change", "speedup", "step"),
    [
        ("bandwidth=600Mbit", 1.25, 0.24),
        ("compress=fp16", 0.3 / 0.203, 0.203),
        ("accumulate=4", 1.2 / 0.57, 0.57),
        ("sync_every=2", 1.5, 0.2),
        ("sync_every=4", 0.3 / 0.125, 0.125),
        ("sync_every=20", 3, 0.1),
        ("sync_every=20 compress=fp16", 3, 0.1),
        ("nodes=1", 1.5, 0.1),
        ("nodes=4", 1.5, 0.4),
        ("stragglers=none", 1, 0.3),
        ("compress=fp16 accumulate=4", 1.2 / 0.48, 0.48),
    ],
)
def test_a_replay_gives_what_the_arithmetic_does(slow, change, speedup, step):
    answer = ddpjobs.explain(slow, change).what_if
    assert (answer.speedup, answer.step_seconds) == pytest.approx((speedup, step), rel=0.03)
    assert answer.low < answer.speedup < answer.high
    assert answer.extrapolates == (change in ("sync_every=2", "nodes=4", "compress=fp16 accumulate=4"))


def test_a_restart_has_the_link_that_was_measured_before_it():
    step = {"data": 0, "other": 0, "optimizer": 0.01, "network": 0.2}
    run = with_link(Made("run").attempt(state="failed", **step), 1e7, 5e7).attempt(first=50, **step)
    run.add("network", name=["gradient_bytes", "latency"], step=50, value=[1e7, 1e-4])
    assert ddpjobs.explain(run.dir, "nodes=4").what_if.step_seconds == pytest.approx(0.4, rel=0.03)


def test_a_faster_link_never_makes_it_slower_and_never_beats_no_exchange(slow):
    gains = [ddpjobs.explain(slow, {"bandwidth": f"{rate}Mbit"}).what_if.speedup for rate in 10 ** np.arange(1, 7)]
    assert gains == sorted(gains)
    assert gains[-1] < 3


def test_the_backward_pass_hides_the_first_buckets_on_a_slower_link():
    run = with_link(Made("run").attempt(network=0.001), 1e7, 1e9, last_bucket=10**6)
    assert ddpjobs.explain(run.dir, "bandwidth=2.1Gbit").what_if.step_seconds == pytest.approx(0.101, rel=0.02)


@pytest.mark.parametrize("hook", ["fp16_compress_hook", "_CompressionHook.compressed", "_Exchange.compressed"])
def test_gradients_that_travel_in_16_bits_gain_nothing_more(hook):
    run = with_link(Made("run").attempt(network=0.1), 1e7, 5e7)
    run.add("training", name="hook", step=0, detail=hook)
    explanation = ddpjobs.explain(run.dir, "compress=fp16")
    assert explanation.what_if.speedup == pytest.approx(1, abs=0.01)
    assert "Send the gradients in fp16" not in explanation.findings[0].fix


def test_without_stragglers_a_step_is_as_long_as_the_others_need():
    run = Made("run").attempt(50, 4, backward=[[0.06], [0.16], [0.06], [0.26]])
    assert ddpjobs.explain(run.dir, "stragglers=none").what_if.step_seconds == pytest.approx(0.099)


def test_workers_gain_until_the_server_is_their_limit():
    run = served(Made("run"), sampling=0.01, fetch=0.29, serving=0.1)
    asked = ["samplers=2", "workers=4", "workers=8", "workers=8,servers=2"]
    assert [ddpjobs.explain(run.dir, one).what_if.speedup for one in asked] == pytest.approx([2, 4, 4, 8], rel=0.03)


def test_a_shorter_step_uncovers_the_loading_that_a_worker_had_hidden():
    run = with_link(Made("run").attempt(network=0.3), 1e7, 1e7 / 0.3)
    run.add("training", name="workers", step=0, value=1)
    run.add("lines", name=["data.py:7", "(idle)"], role="worker", samples=[150, 50])
    assert ddpjobs.explain(run.dir, "bandwidth=4Gbit").what_if.step_seconds == pytest.approx(0.3, rel=0.03)


@pytest.mark.parametrize("text", ["400Mbit", "400mbit", "400 Mbit/s", "0.4Gbps", "50MB/s", "400Mb/s", "50000kB"])
def test_a_rate_is_read_as_people_write_it(text):
    assert parse_changes(as_typed(f"Bandwidth = {text}")).bandwidth == 5e7


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ("worker=4", "Did you mean workers?"),
        ("workers", "a whole number"),
        ("nodes=0", "from 1"),
        ("bandwidth=400", "400Mbit"),
        ("compress=int8", "fp16 or bf16"),
        ("workers=2 workers=4", "one at a time"),
        ("workers=4", "num_workers"),
    ],
)
def test_a_wrong_what_if_is_refused_with_the_fix(slow, change, fix):
    with pytest.raises(ddpjobs.UsageError, match=fix):
        ddpjobs.explain(slow, change)


@given(st.sampled_from(["bandwidth=", "workers=", "compress=", ""]), st.text(max_size=12))
def test_any_text_is_a_change_or_a_wrong_request(key, text):
    try:
        changes = parse_changes(as_typed(key + text))
    except ddpjobs.UsageError:
        return
    assert any(value is not None for value in vars(changes).values())
