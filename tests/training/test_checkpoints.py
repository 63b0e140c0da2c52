import errno
import io
import itertools
import json
import re
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ddpjobs import UsageError
from ddpjobs.rank.job.registry import Saved, StateRegistry
from ddpjobs.store.checkpoints import Checkpoint, commit, latest_checkpoint, list_checkpoints, next_number
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.training.checkpoint.rank_states import pack
from ddpjobs.training.checkpoint.run_checkpoints import RunCheckpoints
from ddpjobs.training.checkpoint.single_file import read_checkpoint
from ddpjobs.training.checkpoint.state_dict import check_loadable, from_bytes, load_state, state_of, to_bytes

CPU = torch.device("cpu")


class OneRank:
    broadcast = agree = staticmethod(lambda work: work())


def backend(folder):
    return RunCheckpoints(folder, OneRank())


def save(folder, step, keep=9):
    contents = {"weights": torch.arange(300.0) + step, "ddpjobs": {"format": 1}}
    checkpoint = backend(folder).single_file.save(OneRank(), next_number(folder), step, lambda: contents)
    backend(folder).prune(OneRank(), keep)
    return checkpoint.path


def steps(folder):
    return [checkpoint.step for checkpoint in list_checkpoints(folder)]


def names(folder):
    return sorted(path.name for path in folder.checkpoints.iterdir())


def test_each_checkpoint_has_a_record_and_one_from_before_records_is_resumed_and_pruned():
    folder = RunFolder.at("run")
    folder.path.mkdir()
    old = save(folder, 5)
    old.with_suffix(".json").unlink()
    assert backend(folder).latest() == latest_checkpoint(folder) == Checkpoint(1, 5, old)
    new = save(folder, 6, keep=1)
    assert names(folder) == ["resume-000002-step-6.json", "resume-000002-step-6.pt"]
    record = json.loads(new.with_suffix(".json").read_text())
    assert (record["step"], record["path"], record["backend"]) == (6, new.name, "single-file")
    moved = RunFolder.at(folder.path.rename("moved"))
    assert latest_checkpoint(moved).path == moved.checkpoints / new.name


def test_files_that_a_user_deletes_copies_or_renames_count_as_they_are():
    folder = RunFolder.at(".")
    first, second, third = (save(folder, step) for step in (10, 20, 30))
    third.unlink()
    assert steps(folder) == [10, 20]
    for suffix in (".pt", ".json"):
        shutil.copy(first.with_suffix(suffix), folder.checkpoint(7, 10).with_suffix(suffix))
    assert backend(folder).latest() == Checkpoint(7, 10, folder.checkpoint(7, 10))
    second.with_suffix(".json").write_text("{")
    assert steps(folder) == [10, 20, 10]
    for path in folder.checkpoints.glob("*.pt"):
        path.unlink()
    with pytest.raises(UsageError, match=r"step-20\.json is damaged"):  # It may be the record of another back end.
        backend(folder).latest()
    save(folder, 1)
    assert names(folder) == ["resume-000002-step-20.json", "resume-000003-step-1.json", "resume-000003-step-1.pt"]


@pytest.mark.parametrize("writes", range(9))
def test_a_kill_between_any_two_writes_loses_nothing(monkeypatch, writes):
    folder, calls = RunFolder.at("."), itertools.count()
    save(folder, 1)

    def until_the_kill(change):
        def call(*args, **kwargs):
            if next(calls) >= writes:
                raise KeyboardInterrupt
            return change(*args, **kwargs)

        return call

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        for name in ("touch", "replace", "unlink"):
            patch.setattr(Path, name, until_the_kill(getattr(Path, name)))
        save(folder, 2, keep=1)
        assert writes == next(calls)  # The last case is the save that is not killed.
    latest = backend(folder).latest()
    assert latest.step == (2 if writes else 1)  # A whole file that only lacks its name is recovered.
    assert backend(folder).load(latest.path)["weights"][0] == latest.step
    newest = save(folder, 3, keep=1)
    assert names(folder) == [newest.with_suffix(".json").name, newest.name]


def test_a_disk_that_fills_between_the_file_and_its_record_loses_nothing(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = RunFolder.at(".")
    save(folder, 1)
    monkeypatch.setattr(Path, "write_bytes", no_space)
    newest = save(folder, 2, keep=1)
    assert names(folder) == [newest.name]
    assert backend(folder).latest() == Checkpoint(2, 2, newest)


def test_another_back_ends_checkpoint_counts_once_it_is_committed_and_is_left_alone():
    folder = RunFolder.at(".")
    save(folder, 1)
    (shards := folder.checkpoints / "shards").mkdir()
    assert steps(folder) == [1]
    commit(folder, sharded := Checkpoint(2, 8, shards, "remote"))
    assert latest_checkpoint(folder) == sharded
    with pytest.raises(UsageError, match="'remote'"):
        backend(folder).latest()
    save(folder, 9, keep=1)
    assert steps(folder) == [8, 9]


@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["cut", "flip", "zeros"]))
def test_a_damaged_checkpoint_is_never_trusted(place, damage):
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.at(scratch)
        older, newer = save(folder, 1), save(folder, 2)
        data = bytearray(newer.read_bytes())
        at = int(place * len(data))
        data[at:] = {"cut": b"", "flip": bytes([data[at] ^ 16]) + data[at + 1 :], "zeros": bytes(len(data) - at)}[
            damage
        ]
        newer.write_bytes(data)
        chosen = backend(folder).latest().path
        assert Path(f"{newer}.damaged").exists() == (chosen == older)  # A flip in the padding harms nothing.
        assert torch.equal(read_checkpoint(chosen)["weights"], torch.arange(300.0) + 1 + (chosen == newer))


@pytest.mark.parametrize("failing_read", range(0, 24, 2))
def test_one_failed_read_sets_no_checkpoint_aside(monkeypatch, failing_read):
    folder, reads = RunFolder.at("."), itertools.count()
    _, newest = save(folder, 1), save(folder, 2)

    class Flaky(io.FileIO):
        def read(self, *size):
            if next(reads) == failing_read:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*size)

    monkeypatch.setattr(Path, "open", lambda path, mode: Flaky(path))
    with suppress(UsageError):
        assert backend(folder).latest().path == newest
    monkeypatch.undo()
    assert latest_checkpoint(folder).path == newest


def test_with_no_whole_checkpoint_the_run_does_not_start_again_in_silence():
    folder = RunFolder.at(".")
    assert backend(folder).latest() is None
    (only := save(folder, 1)).write_bytes(b"")
    with pytest.raises(UsageError, match="no intact older one"):
        backend(folder).latest()
    assert only.exists()


@pytest.mark.parametrize("name", ["", "a/b", "../x", ".hidden", "resume-1-step-2", "a\n", 3, "x" * 300])
def test_a_name_that_is_no_plain_file_name_is_refused(name):
    with pytest.raises(UsageError, match="not a valid checkpoint name"):
        RunFolder.at(".").named_checkpoint(name)


class Compiled(nn.Module):
    """As torch.compile wraps a module."""

    def __init__(self, inner):
        super().__init__()
        self._orig_mod = inner


def test_keys_carry_no_wrappers_prefix_and_load_with_wrappers_or_without():
    def make(wrap):
        inner = nn.ModuleDict({"module": wrap(nn.BatchNorm1d(2)), "head": wrap(nn.Linear(2, 2))})
        return wrap(nn.DataParallel(inner)) if wrap is Compiled else inner

    wrapped, bare, again = make(Compiled), make(lambda module: module), make(Compiled)
    state = from_bytes(to_bytes(state_of(wrapped)))
    bare.load_state_dict(state)
    load_state(again, state)
    for model in (bare, again):
        assert all(map(torch.equal, model.parameters(), wrapped.parameters()))


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ({"a": [1, np.float64(2)]}, "x['a'][1] is a numpy.float64"),
        ({"f": print}, "x['f']"),
        ({Path(): 1}, "the key"),
        ({"d": defaultdict(list)}, "x['d']"),
    ],
)
def test_what_could_not_be_read_back_is_named_by_its_key(value, place):
    with pytest.raises(UsageError, match=re.escape(place)):
        check_loadable(value, "x")


def resuming(**things):
    registry = StateRegistry(CPU, 0, "", print)
    named = {name: pack(state_of(thing)) for name, thing in things.items()}
    registry.resume_from(Saved(Path("x.pt"), named, {}, pack({}), {}, None))
    return registry


def test_another_kind_of_optimizer_and_a_forgotten_object_are_refused():
    model = nn.Linear(1, 1)
    registry = resuming(model=model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(UsageError, match=r"does not fit optimizer: .* no betas"):
        registry.add({"optimizer": torch.optim.Adam(model.parameters())}, 0)
    registry = resuming(model=model)
    assert registry.add({"net": model}, 0) == ["net"]
    with pytest.raises(UsageError, match=r"has model, .* passes"):
        registry.check_all_claimed()
    with pytest.raises(UsageError, match="best: its type, float"):
        registry.add({"best": 1.0}, 0)


def test_a_change_before_the_loops_stays_and_one_on_the_way_to_the_position_is_undone():
    model = nn.Linear(1, 1)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=1), model.weight.item()
    registry = resuming(model=nn.Linear(1, 1), optimizer=optimizer)
    registry.add({"model": model, "optimizer": optimizer}, 0)
    restored, optimizer.param_groups[0]["lr"] = model.weight.item(), 0.5
    registry.begin(0)
    optimizer.param_groups[0]["lr"], registry.state["new"] = 0.25, 1
    model.weight.data.zero_()
    registry.finish_restoring()
    assert (optimizer.param_groups[0]["lr"], model.weight.item(), registry.state) == (0.5, restored, {})
    assert restored != weight
