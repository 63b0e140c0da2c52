"""`compare` on real runs, in which each cause is planted so strongly that a loaded machine cannot hide it."""

import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest

import ddpjobs
from benchmarks.causes import PLANTS, healthy_case
from benchmarks.planted_job import Plan
from tests.doubles.nvml import Driver
from tests.support import ROOT

CORE = max(os.sched_getaffinity(0))
PLAN = {"model": "offloaded", "steps": 16, "epochs": 1, "threads": 1, "syncs": 20, "phase": "backward"}
ADDED = 0.2
"""The seconds that a plant adds to a step of 30 ms."""


@pytest.fixture(scope="module")
def train(tmp_path_factory, nvml_library):
    """Each run syncs with the doubles' GPU, and has the same arguments."""
    folder = tmp_path_factory.mktemp("interference")
    (code := folder / "code").mkdir()
    script = shutil.copy(ROOT / "benchmarks/planted_job.py", code)

    def train(name, traits=(), **interference):
        driver = Driver(nvml_library, folder / f"{name}-driver")
        for trait, text in {"clock-0": "0 1410", **dict(traits)}.items():
            (driver.folder / trait).write_text(text)
        env = {
            "CUDA_VISIBLE_DEVICES": "0",
            "DOUBLES": str(ROOT / "tests/doubles"),
            "INTERFERENCE": json.dumps(interference),
        }
        keys = {"device": "cpu", "sample_every": "100ms", "env": env | driver.env}
        run = ddpjobs.run(script, [json.dumps(PLAN)], ranks=1, dir=folder / name, **keys)
        assert run.state == "completed", run.reason
        return run

    return train


@pytest.fixture(scope="module")
def baseline(train):
    return train("baseline")


def causes(baseline, slower):
    return {cause.cause: cause for cause in ddpjobs.compare(baseline, slower).runs[1].slowdown.causes}


@pytest.mark.release
def test_busy_processes_on_its_core(train, baseline):
    assert "cores" in causes(baseline, train("cores", core=CORE, spinners=8, model="cnn"))


@pytest.mark.release
def test_real_writes_to_the_disk(train, baseline):
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:  # /tmp may be in memory.
        found = causes(baseline, train("disk", file=file.name, written_bytes=32 << 20, writing=ADDED))
    assert found["disk-wait"].figures["bytes_per_second"] > 0


def test_another_process_and_heat_on_its_gpu(train, baseline):
    found = causes(baseline, train("gpu", {"pids-0": str(os.getpid()), "clock-0": f"{0x20} 990"}, delay=ADDED))
    assert ("shared-gpu" in found, "host-sync" in found) == (True, False)
    assert "heat" in found["gpu-throttled"].evidence


@pytest.mark.release
def test_slower_syncs_in_state_d_are_no_disk_wait(here, train, baseline):
    slower = train("held", held=ADDED, sync_seconds=ADDED / 100)
    assert "D" in slower.results().processes.query("role == 'rank'")["state"].tolist()
    printed = here.ddpjobs("compare", baseline.dir, slower.dir).stdout
    assert ("host-sync" in causes(baseline, slower), "disk-wait" in causes(baseline, slower)) == (True, False)
    assert f"at {Path(slower.results().attrs['script']).name}:" in printed.partition("Slow-down")[2]


@pytest.mark.parametrize("cause", PLANTS)
def test_the_planted_job_takes_each_plan_of_the_benchmark(cause):
    case = healthy_case(draw := random.Random(0))
    PLANTS[cause](case, draw, 1.0, 0.03)
    assert case.plan.items() <= vars(Plan(**case.plan)).items()
