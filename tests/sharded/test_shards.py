"""Shards and exports, with no ranks."""

import math
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from ddpjobs import UsageError
from ddpjobs.cli.export import export
from ddpjobs.integrations.transformers.weights import _Shard
from ddpjobs.rank.job.registry import StateRegistry
from ddpjobs.store.checkpoints import (
    Checkpoint,
    CheckpointContents,
    commit,
    list_checkpoints,
    report_unreadable_records,
)
from ddpjobs.store.manifest import write_record
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.training.checkpoint.export import _OneProcess
from ddpjobs.training.checkpoint.run_checkpoints import RunCheckpoints
from ddpjobs.training.checkpoint.shard_table import empty_table, take_shards
from ddpjobs.training.checkpoint.sharded import ShardedBackend, read_sharded
from ddpjobs.training.checkpoint.single_file import SingleFileBackend
from ddpjobs.training.sharding.tensors import FlatShard, PartitionedState, box_in, chunks_of, fill
from tests.support import ROOT, made_run

WEIGHTS = {"layer.weight": torch.arange(6.0).view(3, 2).bfloat16()}


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_any_range_of_a_flattened_tensor_is_covered_by_its_chunks(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    shard = fill(FlatShard(torch.full([stop - start], -1), start, whole.shape, first_rank=0), whole)
    assert shard.values.tolist() == list(range(start, stop))
    assert all(torch.equal(box_in(whole, chunk), chunk.values) for chunk in chunks_of(shard))
    assert len(chunks_of(shard)) <= max(1, 2 * len(shape) - 1)


class OnGpu(torch.Tensor):
    """Stands for the step count of a fused optimizer."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol):
        raise AssertionError("A tensor was pickled while it was on the GPU.")


def save_shards(moments):
    table = empty_table()
    main = take_shards({"optimizer": PartitionedState({0: moments})}, table) | {"ddpjobs": {"format": 2, "ranks": []}}
    contents = {"shards": table, "differing": {}, "main": main}
    return ShardedBackend(RunFolder.at("run")).save(_OneProcess(), 1, 1, lambda: contents).path


def test_a_step_count_on_the_gpu_reaches_rank_0_on_the_cpu():
    path = save_shards({"step": torch.tensor(3.0).as_subclass(OnGpu)})
    assert read_sharded(path, range)["optimizer"][0]["step"].values == 3


def test_every_byte_of_a_sharded_checkpoint_has_been_synced(monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda file: synced.add((os.fstat(file).st_ino, os.fstat(file).st_size)))
    path = save_shards({"exp_avg": FlatShard(torch.ones(4), 0, torch.Size([4]), first_rank=0)})
    assert [file.name for file in path.iterdir() if (file.stat().st_ino, file.stat().st_size) not in synced] == []


def save_file_of(moments):
    contents = moments | {"ddpjobs": {"format": 2}}
    SingleFileBackend(RunFolder.at("run")).save(_OneProcess(), 1, 1, lambda: contents)


@pytest.mark.parametrize("save", [save_shards, save_file_of])
def test_a_checkpoint_that_the_disk_has_spoiled_never_counts(monkeypatch, save):
    def spoil(file, *_):
        path = Path(os.readlink(f"/proc/self/fd/{file}"))
        path.write_bytes(path.read_bytes().replace(struct.pack("f", 7), struct.pack("f", 8)))

    folder = made_run("run")
    monkeypatch.setattr(os, "posix_fadvise", spoil)
    with pytest.raises(UsageError, match="damaged when it was read back"):
        save({"step": torch.tensor(7.0)})
    assert not list(folder.checkpoints.iterdir())


@pytest.mark.parametrize("save", [save_shards, save_file_of])
@pytest.mark.parametrize(("call", "steps"), [("posix_fadvise", [1]), ("fsync", [])])
def test_a_kill_during_the_check_costs_no_checkpoint_and_a_torn_one_is_deleted(monkeypatch, save, call, steps):
    def copy_as_a_kill_leaves_it(*_):
        if not Path("killed").exists():
            shutil.copytree("run", "killed")

    made_run("run")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, copy_as_a_kill_leaves_it)
        save({"step": torch.tensor(7.0)})
    for torn in () if steps else Path("killed/checkpoints").glob(".*.pt.*"):
        os.truncate(torn, 500)
    folder = RunFolder.at("killed")
    assert not list_checkpoints(folder)
    RunCheckpoints(folder, _OneProcess()).latest()
    assert [one.step for one in list_checkpoints(folder)] == steps
    assert not list(folder.checkpoints.glob(".*"))


def test_a_second_write_of_a_checkpoint_deletes_the_first_only_once_it_has_taken_its_place(monkeypatch):
    path, rmtree, was_there = save_shards({"step": torch.tensor(7.0)}), shutil.rmtree, []
    monkeypatch.setattr(shutil, "rmtree", lambda one, **keys: was_there.append(path.exists()) or rmtree(one, **keys))
    save_shards({"step": torch.tensor(7.0)})
    assert set(was_there) == {True}
    assert not list(path.parent.glob(".*"))


def test_an_unnamed_module_is_exported_whole_or_the_export_says_why_not(caplog):
    masked, adapted, teacher = torch.nn.Linear(2, 2), torch.nn.Linear(300, 300), torch.nn.Linear(2, 2)
    masked.register_buffer("mask", torch.ones(2))
    masked.weight.requires_grad_(False), adapted.weight.requires_grad_(False), teacher.requires_grad_(False)
    found = StateRegistry(torch.device("cpu"), 0, "", print).found
    found.take_baseline()
    masked.bias.data += 1
    adapted.bias.data += 1
    unnamed = {f"found {key}": {"value": one} for key, one in found.capture().items()}
    SingleFileBackend(made_run("run")).save(_OneProcess(), 1, 1, lambda: {"ddpjobs": {"format": 2, "unnamed": unnamed}})
    export("run", "weights", "weights.pt")
    wanted = {"masked": dict(masked.state_dict()), "adapted": {"bias": adapted.bias}}
    torch.testing.assert_close(torch.load("weights.pt", weights_only=True), wanted)
    partial, absent = caplog.messages
    assert "adapted cannot be whole: they lack weight. Checkpoints leave out frozen weights" in partial
    assert "teacher, which training did not change" in absent


def framework_checkpoint(folder, number=1):
    (files := folder.checkpoints / f"resume-{number:06d}-step-5" / "files" / "checkpoint-5").mkdir(parents=True)
    write_record(files.parents[1] / "contents.json", CheckpointContents(call=0, is_finished=False, ranks=2))
    commit(folder, checkpoint := Checkpoint(number, 5, files.parents[1], "transformers"))
    return checkpoint, files


def sharded_by_the_script(files):
    whole = WEIGHTS["layer.weight"]
    for rank, rows in enumerate(whole.split(2)):
        torch.save({"layer.weight": _Shard(rows, (), whole.shape, (2, 1), (2 * rank, 0))}, files / f"weights-{rank}.pt")


@pytest.mark.parametrize(
    "write",
    [
        lambda files: save_file(WEIGHTS, files / "model-00001-of-00001.safetensors"),
        lambda files: torch.save(WEIGHTS, files / "pytorch_model.bin"),
        lambda files: torch.save({"state_dict": WEIGHTS, "hyper_parameters": print}, files.with_name("lightning.ckpt")),
        sharded_by_the_script,
    ],
)
def test_a_frameworks_weights_are_exported_under_the_key_model(write):
    write(framework_checkpoint(made_run("run"))[1])
    export("run", "weights", "new folder/out.pt")
    torch.testing.assert_close(torch.load("new folder/out.pt", weights_only=True), {"model": WEIGHTS})


def test_a_single_file_is_exported_without_its_optimizer():
    export(str(ROOT / "tests" / "data" / "format-1"), "weights", ".")
    saved = torch.load(ROOT / "tests" / "data" / "format-1" / "checkpoints" / "resume-000004-step-30.pt")
    torch.testing.assert_close(torch.load("weights.pt", weights_only=True), {"model": saved["model"]})


def test_an_export_that_cannot_be_made_is_refused(here):
    folder = made_run("run")
    assert "has no checkpoint to export" in here.refusal("export", "run", "--to", "weights")
    with pytest.raises(UsageError, match=r"one of: .*weights"):
        export("run", "wieghts")
    _, files = framework_checkpoint(folder)
    with pytest.raises(UsageError, match="has no weights"):
        export("run", "weights")
    with pytest.raises(UsageError, match="belongs to a checkpoint"):
        export("run", "weights", str(files / "weights.pt"))


def test_a_record_that_cannot_be_read_never_restarts_a_run_in_silence():
    folder = made_run("run")
    (older, _), (newer, _) = framework_checkpoint(folder, 1), framework_checkpoint(folder, 2)
    older.path.with_suffix(".json").write_text("{")
    report_unreadable_records(folder, newer)
    newer.path.with_suffix(".json").write_text("")
    with pytest.raises(UsageError, match=r"resume-000002-step-5\.json is damaged.* no intact older one"):
        report_unreadable_records(folder, None)
