import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs import UsageError
from ddpjobs.config.gpus import choose_gpu, parse_visible


@pytest.mark.parametrize(
    ("value", "gpus"),
    [
        ("4,6", ("4", "6")),
        ("GPU-8f6e,MIG-12ab", ("GPU-8f6e", "MIG-12ab")),
        ("0,2,-1,1", ("0", "2")),
        *[(none, ()) for none in ("", "-1", "NoDevFiles")],
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(value, gpus):
    assert parse_visible(value) == gpus


@given(st.lists(st.integers(0, 15).map(str), min_size=1, unique=True), st.data(), st.sampled_from(["node", "rank"]))
def test_each_rank_gets_another_granted_gpu(gpus, data, pin):
    ranks = data.draw(st.integers(1, len(gpus)))
    pins = [choose_gpu([tuple(gpus)] * ranks, rank, pin=pin, share_gpus=False) for rank in range(ranks)]
    assert [p.gpu for p in pins] == [p.visible[p.ordinal] for p in pins] == gpus[:ranks]
    assert {len(p.visible) for p in pins} == {len(gpus) if pin == "node" else 1}


def test_a_gpu_that_slurm_bound_to_the_task_is_used_as_it_is():
    pins = [choose_gpu([("2",), ("3",)], rank, pin="node", share_gpus=False) for rank in range(2)]
    assert [(pin.gpu, pin.ordinal, pin.shared) for pin in pins] == [("2", 0, False), ("3", 0, False)]


def test_more_ranks_than_gpus_must_ask_to_share():
    granted = [("4", "6")] * 3
    with pytest.raises(UsageError, match=r"3 ranks .* 2 GPUs.*--share-gpus"):
        choose_gpu(granted, 0, pin="node", share_gpus=False)
    assert [choose_gpu(granted, rank, pin="rank", share_gpus=True).gpu for rank in range(3)] == ["4", "6", "4"]
