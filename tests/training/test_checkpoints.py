import errno
import io
import itertools
import re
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
from ddpjobs.store.run_dir import RunFolder
from ddpjobs.training.checkpoint.rank_states import pack
from ddpjobs.training.checkpoint.registry import Saved, StateRegistry
from ddpjobs.training.checkpoint.single_file import newest_whole, next_checkpoint, read_checkpoint, write_checkpoint
from ddpjobs.training.checkpoint.state_dict import check_loadable, from_bytes, load_state, state_of, to_bytes

CPU = torch.device("cpu")


def save(folder, step):
    path = next_checkpoint(folder, step)
    write_checkpoint(folder, path, {"weights": torch.arange(300.0) + step, "ddpjobs": {"format": 1}})
    return path


@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["cut", "flip", "zeros"]))
def test_a_damaged_checkpoint_is_never_trusted(place, damage):
    with tempfile.TemporaryDirectory() as scratch:
        folder, warnings = RunFolder.at(scratch), []
        older, newer = save(folder, 1), save(folder, 2)
        data = bytearray(newer.read_bytes())
        at = int(place * len(data))
        data[at:] = {"cut": b"", "flip": bytes([data[at] ^ 16]) + data[at + 1 :], "zeros": bytes(len(data) - at)}[
            damage
        ]
        newer.write_bytes(data)
        chosen = newest_whole(folder, warnings.append)
        assert len(warnings) == (chosen == older)  # A flip in the padding harms nothing.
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
        assert newest_whole(folder, pytest.fail) == newest
    monkeypatch.undo()
    assert folder.list_checkpoints()[-1][2] == newest


def test_with_no_whole_checkpoint_the_run_does_not_start_again_in_silence():
    folder = RunFolder.at(".")
    assert newest_whole(folder, print) is None
    (only := save(folder, 1)).write_bytes(b"")
    with pytest.raises(UsageError, match="no whole one before it"):
        newest_whole(folder, print)
    assert only.exists()


@pytest.mark.parametrize("name", ["", "a/b", "../x", ".hidden", "resume-1-step-2", "a\n", 3, "x" * 300])
def test_a_name_that_is_no_plain_file_name_is_refused(name):
    with pytest.raises(UsageError, match="cannot name a checkpoint"):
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
    tracked = StateRegistry(CPU)
    named = {name: pack(state_of(thing)) for name, thing in things.items()}
    tracked.resume_from(Saved(Path("x.pt"), named, {}, pack({}), {}, None))
    return tracked


def test_another_kind_of_optimizer_and_a_forgotten_object_are_refused():
    model = nn.Linear(1, 1)
    tracked = resuming(model=model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(UsageError, match=r"does not fit optimizer: .* no betas"):
        tracked.add({"optimizer": torch.optim.Adam(model.parameters())}, 0)
    tracked = resuming(model=model)
    assert tracked.add({"net": model}, 0) == ["net"]
    with pytest.raises(UsageError, match="holds model, which the script has not given"):
        tracked.check_all_claimed()
    with pytest.raises(UsageError, match="best is a float"):
        tracked.add({"best": 1.0}, 0)


def test_a_change_before_the_loops_stays_and_one_on_the_way_to_the_position_is_undone():
    model = nn.Linear(1, 1)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=1), model.weight.item()
    tracked = resuming(model=nn.Linear(1, 1), optimizer=optimizer)
    tracked.add({"model": model, "optimizer": optimizer}, 0)
    restored, optimizer.param_groups[0]["lr"] = model.weight.item(), 0.5
    tracked.begin(0)
    optimizer.param_groups[0]["lr"], tracked.state["new"] = 0.25, 1
    model.weight.data.zero_()
    tracked.arrive()
    assert (optimizer.param_groups[0]["lr"], model.weight.item(), tracked.state) == (0.5, restored, {})
    assert restored != weight
