"""Runs that the first release left paused, or waiting in the queue, finish on this code.

earlier_release/ has their folders as that release wrote them, without results.h5 and with placeholders for two paths.
"""

import shutil
import sys
from pathlib import Path

import ddpjobs
from tests.launch.helpers import ended, runs_of, states


def restore(name):
    """Copies a run or a sweep into the working directory, and returns its one run."""
    folder = shutil.copytree(Path(__file__).with_name("earlier_release") / name, Path.cwd() / name, symlinks=True)
    for path in (*folder.rglob("*.json"), *folder.rglob("*.sbatch")):
        path.write_text(path.read_text().replace("{project}", str(Path.cwd())).replace("{python}", sys.executable))
    (run,) = runs_of(folder) or [folder]
    for empty in ("logs", "journal"):  # git keeps no empty directory.
        (run / empty).mkdir(exist_ok=True)
    return run


def test_a_paused_run_and_a_paused_pack_resume_from_their_checkpoints(here):
    runs = [restore(name) for name in ("paused-run", "paused-pack")]
    for name in ("paused-run", "paused-pack"):
        ddpjobs.resume(name, wait=False)
    for run in runs:
        assert ddpjobs.Run(run).wait() == "completed", ddpjobs.Run(run).reason
        assert states(run) == ["paused", "completed"]
        assert ddpjobs.load(run).steps["attempt"].tolist() == [0] + [1] * 99


def test_the_scripts_of_a_queued_run_array_and_pack_still_run(login):
    runs = [restore(name) for name in ("queued-run", "queued-array", "queued-pack")]
    for script in login.folder.rglob("*.sbatch"):
        login.run("sbatch", script)
    assert [ended(run).state for run in runs] == ["completed"] * 3
