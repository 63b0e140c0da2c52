"""ddpjobs as a user installs it: in an environment of their own, away from the checkout."""

import importlib.metadata
import os
import re
import shutil
import zipfile

import pytest

from tests.scripts import LIGHT_SCRIPT
from tests.support import ROOT

LARGEST = ["torch", "sympy", "networkx", "numpy", "pandas"]
LARGEST_FOR_JOBS = ["scipy", "scikit-learn", "transformers", "matplotlib", "fonttools"]

pytestmark = pytest.mark.timeout(1200)


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def copy_packages(names, venv):
    """From this environment, with their bytecode. It takes a fraction of the time that pip and Python would."""
    (site,) = venv.glob("lib/python*/site-packages")
    for package in map(importlib.metadata.distribution, names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            source = package.locate_file(top)
            if source.is_dir():
                shutil.copytree(source, site / top, copy_function=link_or_copy)
            else:
                link_or_copy(source, site / top)


@pytest.fixture
def source(here):
    left_out = shutil.ignore_patterns(".*", "runs", "dist", "__pycache__")
    return shutil.copytree(ROOT, here.folder / "source", ignore=left_out)


@pytest.fixture
def venv(here):
    here.run("python", "-m", "venv", "--without-pip", venv := here.folder / "venv")
    copy_packages(["pip"], venv)
    yield venv
    shutil.rmtree(venv)  # pytest keeps its last folders, and this one holds a torch.


def install(here, venv, what, *, beside):
    """The user has the largest packages already. Each must be asked for all the same, and then left alone."""
    copy_packages(beside, venv)
    pip = venv / "bin/python", "-m", "pip"
    said = here.run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", what).stdout
    assert set(beside) <= set(re.findall(r"Requirement already satisfied: ([\w-]+)", said)), said


def run_unactivated(here, venv, *words, code=0):
    return here.run(venv / "bin/ddpjobs", "run", *words, env={"PATH": os.defpath}, code=code)


def test_a_wheel_gives_a_working_command(here, source, venv):
    here.run("python", "-m", "build", "--wheel", "--outdir", "dist", source)
    (wheel,) = (here.folder / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info" not in name} == {"ddpjobs"}
    install(here, venv, wheel, beside=LARGEST)
    script = here.script(LIGHT_SCRIPT, "import ddpjobs; print(ddpjobs.__file__)", name="project/train.py")
    assert f"[rank 1] {venv}" in run_unactivated(here, venv, script, "--template", "laptop").stdout
    assert "[jobs]" in run_unactivated(here, venv, "uneven-mnist", "-n", 2, code=2).stderr


@pytest.mark.release
def test_a_git_url_gives_the_example_jobs_too(here, source, venv):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "-m", "The checkout as it stands"]):
        here.run(*git, *words)
    install(here, venv, f"ddpjobs[jobs] @ git+file://localhost{source}", beside=LARGEST + LARGEST_FOR_JOBS)
    shutil.rmtree(source)
    assert (
        "completed after 20 steps" in run_unactivated(here, venv, "uneven-mnist", "-n", 2, "--", "--epochs", 1).stdout
    )
