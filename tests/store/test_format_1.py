"""tests/data/format-1 is a run that the first release paused. Every later one must open it, and take it to its end."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import ddpjobs
from ddpjobs.cli.app import app
from tests.support import ROOT

PAUSED_AT, STEPS = 30, 44
# What the first release gave for the same script when nothing interrupted it.
WEIGHTS = [2.6282848727560855, 1.7137936131125162, 0.9247915964444331, 0.9179529095367044]
MEAN_LOSSES = [5.791657119705439, 3.968351559772551, 2.9571318068347257, 2.3253089675167047]
ROWS = {"attempts": 1, "ranks": 2, "steps": 60, "metrics": 62, "spans": 64, "events": 12, "clocks": 4, "processes": 50}
ROWS |= {"lines": 39, "nodes": 25, "gpus": 50, "gpu_processes": 0, "host_syncs": 0, "network": 8, "checksums": 48}
ROWS |= {"training": 16}


@pytest.fixture
def run():
    """A copy, since even reading a run may build its results again."""
    return Path(shutil.copytree(ROOT / "tests/data/format-1", "run"))


def typed(*words):
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def test_its_results_open_alone_and_its_journals_give_the_same_again(run):
    alone, rebuilt = ddpjobs.load((run / "results.h5").rename("alone.h5")), ddpjobs.load(run)
    assert {group: len(getattr(alone, group)) for group in ROWS} == ROWS
    with h5py.File("alone.h5") as old, h5py.File(run / "results.h5") as new:
        assert old.attrs.keys() <= new.attrs.keys()
        for group in ROWS:
            for name, dataset in old[group].items():
                assert (new[group][name].shape, new[group][name].dtype) == (dataset.shape, dataset.dtype)
            frame = getattr(alone, group)
            pd.testing.assert_frame_equal(getattr(rebuilt, group), frame, check_like=True, rtol=1e-12, atol=0)
        np.testing.assert_array_equal(alone.dense_steps["seconds"], old["steps/seconds"])
    assert (alone.state, alone.attrs["arguments"], alone.attrs["settings"]["time"]) == ("paused", ["24"], "1h")


def test_the_commands_read_it(run):
    (status,) = json.loads(typed("status", "run", "--json"))
    assert [status[key] for key in ("state", "step", "attempts", "ranks")] == ["paused", PAUSED_AT, 1, 2]
    assert f"paused at step {PAUSED_AT}" in typed("logs", "run")
    told = json.loads(typed("explain", "run", "--json"))
    assert [told[key] for key in ("state", "steps", "samples", "ranks")] == ["paused", PAUSED_AT, 170, 2]
    assert told["wall_seconds"] == pytest.approx(21.67, abs=0.01)
    assert told["step_time"].keys() >= {"data", "compute", "network", "wait", "other"}
    assert told["between_steps"].keys() >= {"eval", "checkpoint"}
    assert len(told["energy"]["by_gpu"]) == 2
    compared = json.loads(typed("compare", "run", shutil.copy(run / "results.h5", "alone.h5"), "--json"))
    assert compared["runs"][1]["speedup"] == pytest.approx(1)


@pytest.mark.slow
def test_it_resumes_to_the_weights_of_an_unbroken_run(run):
    resumed = ddpjobs.resume(run)
    assert (resumed.state, resumed.reason) == ("completed", "")
    model = torch.load(run / "checkpoints/final.pt", weights_only=True)["model"]
    assert [*model["weight"][0].tolist(), model["bias"].item()] == pytest.approx(WEIGHTS, rel=1e-9)
    results = resumed.results()
    assert results.dense_steps["attempt"].tolist() == [0] * PAUSED_AT + [1] * (STEPS - PAUSED_AT)
    means = results.metrics.query("name == 'mean_loss' and rank == 0")["value"]
    assert means.tolist() == pytest.approx(MEAN_LOSSES, rel=1e-6)
