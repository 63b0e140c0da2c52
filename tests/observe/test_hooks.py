import os
import signal
import subprocess

import pytest
import torch
from torch.utils.data import DataLoader

from tests.observe.conftest import Watched
from tests.support import write


def test_each_kind_of_progress_sets_the_pulse_until_the_patches_are_undone(patches, watched):
    model, pulse = torch.nn.Linear(1, 1), watched.pulse
    works = [lambda: model(torch.ones(1)), torch.optim.SGD(model.parameters()).step, lambda: list(DataLoader([1]))]

    def beats():
        return [(work(), pulse.take_beat(1))[1] for work in works]

    assert beats() == [True] * 3
    patches.undo()
    assert beats() == [False] * 3


def test_every_patch_finds_its_place_in_this_torch(patches, monkeypatch):
    """One that does not is passed over in silence, and most of the names are private."""
    found = {}
    monkeypatch.setattr(patches, "_wrap", lambda owner, name, _: found.update({(owner, name): name in vars(owner)}))
    Watched(patches)
    patches.around_join(print, print)
    patches.before_a_group_is_made(print)
    patches.choose_stores(print)
    patches.before_files_are_used(print, print)
    patches.before_backward(print)
    patches.shield_workers()
    patches.steady_persistent_loaders()
    assert [place for place, is_there in found.items() if not is_there] == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_outlives_stop_signals_and_can_still_be_ended_by_its_rank(patches, method):
    patches.shield_workers()
    batches = iter(DataLoader(range(9), num_workers=1, multiprocessing_context=method, persistent_workers=True))
    (worker,) = batches._workers
    for number in batches:
        os.kill(worker.pid, signal.SIGTERM if number % 2 else signal.SIGUSR1)
    assert number == 8
    worker.terminate()
    worker.join()
    assert worker.exitcode == 0


def test_a_program_that_a_worker_starts_can_be_terminated(patches):
    def run_and_end(_):
        program = subprocess.Popen(["sleep", "20"])
        program.terminate()
        return program.wait()

    patches.shield_workers()
    assert list(DataLoader([0], num_workers=1, collate_fn=run_and_end)) == [-signal.SIGTERM]


def test_a_stack_sample_imports_nothing(here):
    """It runs on a thread beside the script's own imports."""
    program = """
        import sys
        from ddpjobs.observe.stack_frames import main_frame, place_of
        before = set(sys.modules)
        print(place_of(main_frame()).inside, set(sys.modules) - before)
    """
    assert here.run("python", write("sample.py", program)).stdout.endswith("sample.py) set()\n")
