"""A checkpoint of format 2, as users have it on their disks."""

import ast
import shutil
from pathlib import Path

import pytest

import ddpjobs
from tests.support import ROOT

DATA = ROOT / "tests/data/checkpoint-2"
ENDS = [
    [0.36060995629745873, 6.0, 6.0, 6.0, 7.686297563719787, 10.618680176181941],
    [0.36060995629745873, 10.0, 10.0, 10.0, 7.686297563719787, 10.618680176181941],
]


def test_it_resumes_to_the_end_of_an_unbroken_run(here):
    shutil.copy(DATA / "train.py", "train.py")
    # The setup line fails until the checkpoint is there, which makes a run directory without starting ranks.
    assert ddpjobs.run("train.py", ranks=2, dir="run", setup="ls run/checkpoints/*.pt").state == "failed"
    shutil.copytree(DATA, "run/checkpoints", ignore=shutil.ignore_patterns("*.py"))
    run = ddpjobs.resume("run")
    assert run.results().dense_steps["step"].tolist() == list(range(7, 12))
    for rank, end in enumerate(ENDS):
        assert ast.literal_eval(Path(f"end-{rank}.txt").read_text()) == pytest.approx(end, rel=1e-9)
