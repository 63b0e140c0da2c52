import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

import ddpjobs
from tests.analysis.synthetic import Made
from tests.support import ROOT, made_run, write

SWEEP, ANALYSIS = ROOT / "scripts" / "example_sweep.py", ROOT / "scripts" / "example_analysis.py"


def analyse(here, *paths):
    """What it prints and its table, from a copy that can import neither ddpjobs nor torch."""
    for name in ("ddpjobs", "torch"):
        write(f"copied/{name}.py", "raise ImportError")
    strict = ["-W", "error"]
    if np.__version__ == "1.24.0":  # It alone warns when NaN becomes text.
        strict += ["-W", "ignore:invalid value encountered in cast"]
    done = here.run("python", *strict, shutil.copy(ANALYSIS, "copied"), *paths, "--csv", "table.csv")
    return done.stdout, pd.read_csv("table.csv", index_col="run")


def test_the_sweep_lists_the_best_run_first_and_the_analysis_agrees(here):
    text = write("text.txt", "Simple is better than complex.\n" * 200)
    grid = "--lr", "0.0001", "0.03", "0", "--hidden", 16
    done = here.run("python", SWEEP, "--local", "--dir", "sweep", *grid, "--", "--text", text, "--epochs", 1, code=1)
    _, _, best, worst, failed, advice = done.stdout.splitlines()
    assert (best.split()[:2], worst.split()[:2]) == (["0.03", "16"], ["0.0001", "16"])
    assert "failed" in failed
    assert "ddpjobs resume" in advice

    table = analyse(here, "sweep")[1].set_index("--lr")
    assert table["state"].to_dict() == {0.0001: "completed", 0.03: "completed", 0: "failed"}
    assert table["held_out_loss"][0.03] == pytest.approx(float(best.split()[2]), rel=1e-3)


def test_the_analysis_copes_with_all_that_may_be_absent(here):
    whole = Made("runs/whole").attempt(10, state="paused", gpus=["a", "b"])
    whole.add("gpus", uuid=["a", "a", "b"], energy=[0, 100, np.nan])
    whole.attempt(10, ranks=3, first=10).add("gpus", uuid="a", energy=[0, 20])
    whole.add("metrics", 0, name="loss", step=[18, 19], value=[9, 1], count=30)
    whole.add("metrics", 1, name="loss", step=19, value=5, count=10)
    unwatched = Made("runs/unwatched").attempt(watched=False, state="failed")
    unwatched.add("metrics", name="loss", step=[0, 1], value=[1, np.nan], count=-1)
    for run in (whole, unwatched):
        ddpjobs.load(run.dir)
    made_run("runs/pending")
    with h5py.File(shutil.copy("runs/whole/results.h5", "older.h5"), "a") as file:
        del file["gpus"], file["metrics"], file["steps/data"]

    said, table = analyse(here, "runs", "older.h5", write("torn.h5", "torn"))
    figures = table[["steps", "ms a step", "data %", "loss", "GPU joules"]].round(1).fillna(-1)
    assert figures.T.to_dict("list") == {
        "runs/pending": [-1] * 5,
        "runs/unwatched": [50, 99, -1, -1, -1],
        "runs/whole": [20, 99, 1, 2, 120],
        "older.h5": [20, 99, -1, -1, -1],
        "torn.h5": [-1] * 5,
    }
    assert "runs/pending: no readable results.h5" in said
    assert "is not a sweep" in here.run("python", ANALYSIS, "nowhere", code=2).stderr
