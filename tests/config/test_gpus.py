import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.cuda import _parse_visible_devices

from ddpjobs import UsageError
from ddpjobs.cluster.gpu_binding import Grant, choose_gpu
from ddpjobs.cluster.gpu_vendors.nvidia import Nvidia


def parse_visible(value):
    return Nvidia().visible({"CUDA_VISIBLE_DEVICES": value})


@pytest.mark.parametrize(
    ("value", "gpus"),
    [
        ("4,6", ("4", "6")),
        ("GPU-8f6e,MIG-12ab", ("GPU-8f6e", "MIG-12ab")),
        ("0,2,-1,1", ("0", "2")),
        (" 4, GPU-8f6e \r", ("4", "GPU-8f6e")),
        ("0,00,0", ("0",)),
        *[(none, ()) for none in ("", "-1", "NoDevFiles")],
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(value, gpus):
    assert parse_visible(value) == gpus


@given(
    st.lists(st.integers(0, 15), unique=True),
    st.sampled_from(["{}", " {} ", "0{}", "+{}", "{}gpu2", "{} 1", "{};1"]),
    st.sampled_from(["", ",", ",-1,20", ",,20", ",NoDevFiles,20", ',"20"']),
)
def test_a_list_of_numbers_is_read_as_torch_reads_it(numbers, form, ending):
    value = ",".join(map(form.format, numbers)) + ending
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=value):
        assert [*map(int, parse_visible(value))] == _parse_visible_devices() == numbers


@given(st.lists(st.sampled_from(["0", "12", "GPU-8f6e", "MIG-GPU-8f6e/1/0", "GPU-", "-", " ", ",", ","]) | st.text()))
def test_what_a_rank_is_given_of_any_value_reads_back_the_same(pieces):
    gpus = parse_visible("".join(pieces))
    assert parse_visible(",".join(gpus)) == gpus
    assert len(set(gpus)) == len(gpus)


@given(st.lists(st.integers(0, 15).map(str), min_size=1, unique=True), st.data(), st.sampled_from(["node", "rank"]))
def test_each_rank_gets_another_granted_gpu(gpus, data, pin):
    ranks = data.draw(st.integers(1, len(gpus)))
    pins = [choose_gpu([Grant(tuple(gpus))] * ranks, rank, pin=pin, share_gpus=False) for rank in range(ranks)]
    assert [p.gpu for p in pins] == [p.visible[p.ordinal] for p in pins] == gpus[:ranks]
    assert {len(p.visible) for p in pins} == {len(gpus) if pin == "node" else 1}


@pytest.mark.parametrize("entries", ["23", "00"], ids=["plain", "cgroup"])
def test_a_gpu_that_slurm_bound_to_the_task_is_used_as_it_is(entries):
    granted = [Grant((entry,), number) for entry, number in zip(entries, "23", strict=True)]
    pins = [choose_gpu(granted, rank, pin="node", share_gpus=False) for rank in range(2)]
    assert [(pin.gpu, pin.ordinal, pin.shared) for pin in pins] == [(entry, 0, False) for entry in entries]


def test_more_ranks_than_gpus_must_ask_to_share():
    granted = [Grant(("4", "6"))] * 3
    with pytest.raises(UsageError, match=r"3 ranks .* 2 GPUs.*--share-gpus"):
        choose_gpu(granted, 0, pin="node", share_gpus=False)
    assert [choose_gpu(granted, rank, pin="rank", share_gpus=True).gpu for rank in range(3)] == ["4", "6", "4"]
