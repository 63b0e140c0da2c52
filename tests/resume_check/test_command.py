"""`ddpjobs check-resume` on real scripts. A check is four launches, so each plants as much as it can."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import ddpjobs
from tests.support import ROOT, contents, is_gone, wait_until, write

TRACKED = """
    import torch, ddpjobs

    job = ddpjobs.init()
    inputs = torch.linspace(-1, 1, 96).reshape(24, 4)
    loader = job.loader(torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), global_batch_size=4)
    model = job.ddp(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    job.track()
    for epoch in job.epochs(10**6):
        for x, y in job.steps(loader):
            optimizer.zero_grad()
            job.backward((model(x) - y).square().mean())
            optimizer.step()
"""


@pytest.fixture
def script(here):
    return Path(shutil.copy(Path(__file__).with_name("own_checkpoints.py"), here.folder)).name


def test_forgotten_state_is_named_and_the_checkpoints_of_a_finished_run_stay_as_they_are(here, script):
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    here.run(sys.executable, script, env=alone)
    before = contents(here.folder)
    assert here.folder / "out/ckpt-0024.pt" in before

    done = here.ddpjobs("check-resume", script, "-n", 1, "--json", "--", "optimizer", "scheduler", "sampler", code=1)
    result = json.loads(done.stdout)
    assert (result["agrees"], result["first_step"]) == (False, 9)
    assert result["differs"] == ["data-order", "optimizer", "learning-rate", "weights"]
    assert "hid" in result["notes"][0]
    assert contents(here.folder) == before


@pytest.mark.release
def test_an_endless_unseeded_job_script_passes_when_checked_from_python(here):
    result = ddpjobs.check_resume(write("train.py", TRACKED), ranks=1, steps=3)
    assert (result.agrees, result.differs, result.noise) == (True, [], 0)
    assert any("does not seed" in note for note in result.notes)
    assert [path.name for path in here.folder.iterdir()] == ["train.py"]


@pytest.mark.release
def test_an_unchanged_trainer_script_passes_and_writes_no_output(here):
    for name in ("with_trainer.py", "fingerprint.py"):
        shutil.copy(ROOT / "tests/unchanged" / name, here.folder)
    before = contents(here.folder)
    done = here.ddpjobs("check-resume", "with_trainer.py", "-n", 1, "--env", "OUTPUT=out")
    assert "the run agrees with an unbroken one" in done.stdout  # How far it compares depends on the clock.
    assert contents(here.folder) == before


def test_a_script_that_crashes_is_shown_with_its_own_line(here, script):
    output = here.ddpjobs("check-resume", script, "-n", 1, "--", "crashes", code=1).stdout
    assert f'File "{here.folder / script}"' in output
    assert "The script failed before any stop" in output
    assert output.strip().endswith("no label for sample 17.")
    assert [path.name for path in here.folder.iterdir()] == [script]


def test_ctrl_c_leaves_no_file_and_no_process(here, script):
    command = here.start("ddpjobs", "check-resume", script, "-n", 1, "--", "stalls", stderr=subprocess.DEVNULL)
    wait_until(lambda: list(here.folder.glob("runs/*/*.files/**/best.pt")))
    processes = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(signal.SIGINT)
    assert command.wait() == 130
    assert [path.name for path in here.folder.iterdir()] == [script]
    wait_until(lambda: all(is_gone(process.pid) for process in processes))


def test_a_wrong_request_starts_nothing(here, script):
    assert "steps" in here.refusal("check-resume", script, "--steps", 0)
    assert "does not exist" in here.refusal("check-resume", "missing.py")
