"""Leaks are told from memory that settles or swings, both afterwards and while the job runs."""

import mmap
import os
import tempfile

import numpy as np
import pytest

import ddpjobs
from ddpjobs.observe.system.memory_watch import MemoryWatch
from ddpjobs.observe.system.node_memory import NodeMemory
from ddpjobs.observe.system.processes import ProcessTree
from ddpjobs.store.journal import missing
from ddpjobs.store.schema import GPUS, NODE_MEMORY, PROCESSES
from ddpjobs.util.growth import steady_growth
from tests.analysis.synthetic import Made, sampled

MB = 10**6
SHAPES = {
    "flat": (False, lambda part: 0 * part),
    "one jump": (False, lambda part: part > 0.5),
    "an allocator that settles": (False, lambda part: 1 - np.exp(-6 * part)),
    "a cache that is full after an epoch": (False, lambda part: np.minimum(2 * part, 1)),
    "freed after each epoch": (False, lambda part: 5.3 * part % 1),
    "a leak": (True, lambda part: part),
    "a leak in each epoch": (True, lambda part: np.floor(12 * part) / 12),
    "a leak that begins late": (True, lambda part: np.maximum(2 * part - 1, 0)),
    "a leak under swings": (True, lambda part: part + (40 * part % 1) / 4),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_only_memory_that_keeps_growing_is_a_leak(shape):
    is_leak, grown = SHAPES[shape]
    for seed, samples in enumerate([60, 333, 5000]):
        part = np.linspace(0, 1, samples)
        sizes = 2e9 + 1e9 * grown(part) + np.random.default_rng(seed).normal(0, 5 * MB, samples)
        assert bool(steady_growth(600 * part, sizes)) == is_leak


def test_memory_that_swings_within_steps_is_no_leak():
    draw = np.random.default_rng(0)
    assert not any(steady_growth(np.arange(n), draw.uniform(2e9, 4e9, n)) for n in range(9, 400))


def rising(first, rate):
    return lambda seconds: (first + rate * seconds).astype(int)


def with_memory(run, free=8000 * MB, shm_used=0, shm_total=10**10):
    return sampled(
        run, "node_memory", 1, host="node1", limit=16000 * MB, free=free, shm_used=shm_used, shm_total=shm_total
    )


LEAK, FLAT = rising(500 * MB, 20 * MB), 500 * MB


@pytest.mark.parametrize(
    ("role", "columns", "where", "advice", "seconds"),
    [
        ("rank", {"anonymous_memory": LEAK}, "rank", "loss.item()", 400),
        ("rank", {}, "rank", "loss.item()", 400),  # An older file has only the resident memory.
        ("worker", {"anonymous_memory": LEAK}, "worker", "cache", 400),
        ("worker", {"memory": FLAT, "anonymous_memory": FLAT, "private_memory": LEAK}, "worker", "NumPy", 200),
        ("rank", {"anonymous_memory": FLAT}, "shm", "clone()", 400),
        ("rank", {"memory": FLAT, "anonymous_memory": FLAT, "shm_memory": LEAK}, "shm", "clone()", 400),  # Never read.
    ],
)
def test_a_leak_is_named_with_its_process_and_the_time_that_is_left(role, columns, where, advice, seconds):
    run = with_memory(Made("run").attempt(300), shm_used=LEAK if where == "shm" else 0)
    run.add("training", 1, name="workers", step=0, value=2)
    sampled(run, "processes", 1, **{"pid": 7, "role": role, "memory": LEAK} | columns)
    explanation = ddpjobs.explain(run.dir)
    (finding,) = explanation.findings
    assert (finding.cause, finding.ranks, finding.figures["where"]) == ("memory-growth", [1], where)
    assert finding.figures["seconds_to_limit"] == pytest.approx(seconds, rel=0.01)
    assert advice in finding.fix
    assert not explanation.healthy


@pytest.mark.parametrize(("own", "expected"), [(rising(0, MB), [pytest.approx(35, abs=1)]), (5 * MB, [])])
def test_a_small_dev_shm_that_fills_is_blamed_on_a_rank_only_if_its_own_part_grows(own, expected):
    run = with_memory(Made("run").attempt(300), shm_used=rising(0, MB), shm_total=64 * MB)
    sampled(run, "processes", 1, pid=7, role="rank", memory=FLAT, anonymous_memory=FLAT, shm_memory=own)
    assert [one.figures["seconds_to_limit"] for one in ddpjobs.explain(run.dir).findings] == expected


def test_a_file_in_dev_shm_counts_for_the_rank_that_maps_it_without_reading_it():
    tree = ProcessTree({os.getpid(): 0}, {})
    before = tree._shm_bytes(os.getpid())
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(1 << 20)
        with mmap.mmap(file.fileno(), 0):
            assert tree._shm_bytes(os.getpid()) - before == 1 << 20


def test_reading_a_mapped_file_is_no_leak():
    run = with_memory(Made("run").attempt(300))
    sampled(run, "processes", 1, pid=7, role="rank", memory=LEAK, anonymous_memory=FLAT)
    assert ddpjobs.explain(run.dir).findings == []


def test_a_gpu_that_fills_up_is_named():
    run = sampled(Made("run").attempt(300), "gpus", 1, uuid="GPU-b", memory=LEAK, memory_total=2080 * MB)
    finding = ddpjobs.explain(run.dir).findings[0]
    assert (finding.figures["where"], finding.figures["seconds_to_limit"]) == ("gpu", pytest.approx(50, abs=1))


def test_workers_that_leak_are_not_answered_with_more_workers():
    run = Made("run").attempt(100, data=0.2).add("training", name="workers", step=0, value=1)
    sampled(run, "processes", pid=7, role="worker", memory=LEAK, anonymous_memory=LEAK)
    leak, slow = ddpjobs.explain(run.dir).findings
    assert (leak.cause, slow.cause) == ("memory-growth", "slow-input")
    assert "workers" not in slow.fix


def warnings_of(sample, seconds_left=3600.0, seconds=900):
    """The second and the text of each warning. `sample` gives the columns of a process or of a GPU."""

    def row(table, **columns):
        return tuple(columns.get(column.name, missing(column.kind, 1)[0]) for column in table.columns)

    said = []
    watch = MemoryWatch(lambda text: said.append((second, text)), lambda: seconds_left)
    for second in range(1, seconds):
        table = GPUS if "uuid" in (columns := sample(second)) else PROCESSES
        watch.take(table, row(table, time=second, rank=1, **columns))
        node = {"limit": 64000 * MB, "free": 6000 * MB, "shm_used": 10 * second * MB, "shm_total": 4000 * MB}
        watch.take(NODE_MEMORY, row(NODE_MEMORY, time=second + 0.01, host="node1", **node))
    return said


def test_a_job_is_warned_early_and_only_if_the_memory_runs_out_before_its_time():
    def leak(second):
        return {"pid": 7, "role": "rank", "anonymous_memory": (500 + 10 * second) * MB}

    second, text = warnings_of(leak)[0]
    assert second < 15
    assert "of rank 1" in text
    assert "64 GB on node1 in about 10m" in text
    assert warnings_of(leak, seconds_left=500) == []


def test_a_job_is_warned_if_it_fills_dev_shm_but_not_if_another_job_does():
    rank = {"pid": 7, "role": "rank", "anonymous_memory": FLAT}
    _, text = warnings_of(lambda second: rank | {"shm_memory": 10 * second * MB}, seconds=30)[0]
    assert ("rank 1 in /dev/shm" in text, "4 GB on node1 in about 6m" in text) == (True, True)
    assert warnings_of(lambda second: rank | {"shm_memory": second % 3 * 100 * MB}, seconds=100) == []


def test_a_job_is_warned_of_a_slow_leak_on_its_gpu():
    said = warnings_of(
        lambda second: {"uuid": "a", "memory": (9000 + second) * MB, "memory_total": 12000 * MB}, 9e9, 2000
    )
    assert "rank 1's GPU" in said[0][1]


def test_workers_that_start_anew_each_epoch_are_no_reason_to_warn_again():
    def epochs(second):
        return {"pid": second // 60, "role": "worker", "anonymous_memory": (500 + 10 * (second % 60)) * MB}

    assert max(second for second, _ in warnings_of(epochs)) < 60


def test_slurms_grant_is_the_limit_where_no_cgroup_enforces_it(monkeypatch):
    monkeypatch.setitem(os.environ, "SLURM_MEM_PER_NODE", "100")
    ((_, row),) = NodeMemory("node1", lambda: 60 << 20).sample()
    assert row[2:4] == (100 << 20, 40 << 20)
