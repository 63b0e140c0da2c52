"""A short form of scripts/soak.py, with each victim once."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT

FAULTS = """
    supervisor@start-up disk-files@start-up mpiexec@start-up proxy@start-up command@start-up monitor@start-up
    everything@start-up sampler@training rank@save finaliser@build worker@training disk-bytes@build
""".split()  # noqa: SIM905


@pytest.fixture
def soak(here):
    if not shutil.which("unshare") or here.run("unshare", "-rm", "true", code=None).returncode:
        pytest.skip("this machine allows no mount namespace")
    return lambda *words, code=0, **env: (
        here.run("python", ROOT / "scripts/soak.py", *words, code=code, env={"TMPDIR": str(here.folder)} | env).stdout
    )


@pytest.mark.release
@pytest.mark.timeout(900)
def test_a_run_that_meets_each_kind_of_fault_ends_on_the_same_weights(here, soak):
    tally = soak("--seed", 45, *FAULTS)  # By this seed, the start-ups are cut short early, which saves time.
    assert "10 kills and 2 full disks" in tally
    assert len(re.findall(r"(?m)^[a-z-]+(?: +-)* +1(?: +-)*$", tally)) == len(FAULTS)
    assert not list(here.folder.glob("soak-*"))


def test_a_soak_that_fails_names_its_seed_and_keeps_its_runs(soak):
    verdict, kept = soak("--seed", 7, code=1, MPI4PY_LIBMPI="libnothing.so").splitlines()
    assert verdict == "Failed with seed 7: the undisturbed run is failed"
    assert "libnothing.so" in Path(kept.removeprefix("The runs are kept in "), "undisturbed/run.json").read_text()
