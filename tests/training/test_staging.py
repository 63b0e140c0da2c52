"""The copy of the state that an asynchronous save writes, and whether there is memory for it."""

import os
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from ddpjobs.rank.job.async_save import MemoryNeed, short_host
from ddpjobs.training.checkpoint.digests import digest
from ddpjobs.training.checkpoint.staging import StagingBuffer, block_sizes
from ddpjobs.training.checkpoint.state_dict import from_bytes, tensors_in, to_bytes
from ddpjobs.util.cgroups import available_memory
from tests.support import write

CPU = torch.device("cpu")


def staged(buffer, state):
    buffer.resize(block_sizes(state))
    return buffer.stage(state)


@pytest.mark.parametrize("side", [2, 300])
def test_the_copy_keeps_every_kind_of_value_while_training_changes_the_original(side):
    matrix = torch.randn(side, side)
    state = {
        "module": nn.BatchNorm1d(side * side).state_dict(),
        "views": [matrix.t(), matrix[::2], matrix[1:, 1], matrix.bfloat16(), matrix > 0],
        "images": torch.randn(2, 3, side, side).to(memory_format=torch.channels_last),
        "complex": torch.randn(side, side, dtype=torch.cfloat).conj(),
        "trained": (nn.Parameter(matrix.clone()), matrix.clone().requires_grad_()),
        "odd": [torch.ones(()), torch.empty(0, 3), torch.eye(side).to_sparse()],
        "plain": {"losses": [1.0], "seen": {3}, "bytes": bytearray(b"a")},
    }
    before = from_bytes(to_bytes(state))
    copy = staged(StagingBuffer(CPU), state)
    for tensor in tensors_in(state):
        tensor.detach().zero_()
    state["plain"]["losses"].append(2.0), state["plain"]["seen"].add(4), state["plain"]["bytes"].extend(b"b")

    loaded = from_bytes(to_bytes(copy))
    assert loaded.pop("plain") == before.pop("plain")
    torch.testing.assert_close(loaded, before, rtol=0, atol=0)
    assert loaded["module"]._metadata == state["module"]._metadata
    assert loaded["images"].is_contiguous(memory_format=torch.channels_last)
    assert [(type(one), one.requires_grad) for one in loaded["trained"]] == [(nn.Parameter, True), (torch.Tensor, True)]


def test_tied_weights_are_copied_once_into_memory_that_is_used_again():
    model = nn.Sequential(nn.Embedding(500, 100), nn.Linear(100, 500, bias=False))
    model[1].weight = model[0].weight
    buffer = StagingBuffer(CPU)
    first = staged(buffer, [model.state_dict(), model[0].weight])
    assert buffer.nbytes == model[0].weight.nbytes
    assert len(to_bytes(first)) < 1.1 * buffer.nbytes
    model[0].weight.data += 1
    second = staged(buffer, [model.state_dict(), torch.ones(10**5)])
    assert second[0]["1.weight"].data_ptr() == first[1].data_ptr()
    assert digest(second[0]) == digest(model.state_dict())
    buffer.resize(Counter())
    assert buffer.nbytes == 0


def test_on_a_gpu_each_block_is_pinned_once_and_unpinned_before_it_is_freed(monkeypatch):
    calls = []
    driver = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: calls.append((address, size)) or 0,
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("wait for the copies"))
    buffer = StagingBuffer(torch.device("cuda:0"))
    for _ in range(2):
        address = staged(buffer, torch.ones(30_001)).data_ptr()
    buffer.resize(Counter())
    assert calls == [(address, 120_004), "wait for the copies", "wait for the copies", address]


def test_a_copy_from_another_device_than_the_ranks_is_complete_when_it_returns(monkeypatch):
    """Only the rank's own GPU is synchronized afterwards."""
    copy, non_blocking = torch.Tensor.copy_, []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, **how: non_blocking.append(how) or copy(*pair))
    for device in CPU, torch.device("meta"):
        staged(StagingBuffer(device), torch.ones(30_001))
    assert non_blocking == [{"non_blocking": True}, {"non_blocking": False}]


def test_the_copies_of_a_nodes_ranks_may_take_half_of_its_memory_and_are_given_up_when_it_runs_low():
    def needs(held, available):
        return [MemoryNeed("a", 10, held, 99), MemoryNeed("b", 10, held, available), MemoryNeed("b", 10, held, 99)]

    assert short_host(needs(held=0, available=40)) is None
    assert short_host(needs(held=0, available=39)) == MemoryNeed("b", 20, 0, 39)
    assert short_host(needs(held=10, available=20)) is None
    assert short_host(needs(held=10, available=19)).host == "b"


@pytest.mark.parametrize(
    ("group", "kind", "files", "prefix"),
    [
        ("0:", "cgroup2", ("memory.max", "memory.current"), ""),
        ("0:", "cgroup2", ("memory.high", "memory.current"), ""),
        ("4:memory", "cgroup", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_available_memory_is_what_the_jobs_cgroup_has_left_with_its_cached_files(tmp_path, group, kind, files, prefix):
    write("self/cgroup", f"{group}:/job/step\n")
    write("self/mountinfo", f"2 1 0:9 / {os.path.abspath('mount')} rw - {kind} cgroup rw,memory\n")
    limit, usage = files
    for folder, most in (("mount/job", "9000"), ("mount/job/step", "max")):
        write(f"{folder}/{limit}", most)
        write(f"{folder}/{usage}", "8000")
        write(f"{folder}/memory.stat", f"shmem 7\n{prefix}inactive_file 300\n{prefix}active_file 20\n")
    assert available_memory(tmp_path / "self") == 1320
    write(f"mount/job/{limit}", str(2**63))
    assert 1320 < available_memory(tmp_path / "self") <= psutil.virtual_memory().total
