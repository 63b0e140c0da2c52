"""ddpjobs as a user installs it: in an environment of their own, away from the checkout."""

import os
import shutil
import zipfile

import pytest

from tests.scripts import TORCHRUN_SCRIPT
from tests.support import ROOT


@pytest.mark.timeout(1200)
def test_a_wheel_and_a_git_url_both_give_a_working_command(here):
    source, venv = here.folder / "source", here.folder / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "dist", "__pycache__"))
    here.run("python", "-m", "build", "--wheel", "--outdir", "dist", source)
    (wheel,) = (here.folder / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info" not in name} == {"ddpjobs"}
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "-m", "The checkout as it stands"]):
        here.run(*git, *words)

    here.run("python", "-m", "venv", venv)
    pip = venv / "bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"
    unactivated = {"PATH": os.defpath}
    script = here.script(TORCHRUN_SCRIPT, "import ddpjobs; print(ddpjobs.__file__)", name="project/train.py")

    def run(*words, code=0):
        return here.run(venv / "bin/ddpjobs", "run", *words, env=unactivated, code=code)

    here.run(*pip, wheel)
    assert f"[rank 1] {venv}" in run(script, "--template", "laptop").stdout
    assert "ddpjobs[jobs]" in run("uneven-mnist", "-n", 2, code=2).stderr

    here.run(venv / "bin/pip", "uninstall", "--yes", "ddpjobs")
    here.run(*pip, f"ddpjobs[jobs] @ git+file://localhost{source}")
    shutil.rmtree(source)
    assert f"[rank 1] {venv}" in run(script, "-n", 2).stdout
    assert "completed after 20 steps" in run("uneven-mnist", "-n", 2, "--", "--epochs", 1).stdout
    shutil.rmtree(venv)  # pytest keeps its last folders, and this one holds a torch.
