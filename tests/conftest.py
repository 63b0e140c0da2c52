import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

from ddpjobs.cluster.env import without_job  # noqa: E402
from tests.doubles import nvml  # noqa: E402
from tests.support import CLUSTER, Host, outcome, wait_until  # noqa: E402

_SLOW_FIXTURES = {"here", "login", "unbroken"}

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks each test by its fixtures, for the tiers and for pytest-xdist.

    Tests on the cluster preempt jobs and take nodes down, so they all run in one process. Tests that share a launch,
    through a fixture of their module, also run in one process, or each process would repeat the launch.
    """
    longest = "test_gpu_check.py", "test_install.py", "test_lightning.py", "test_trainer.py"
    items.sort(key=lambda item: item.path.name not in longest)  # They must not be left to run alone.
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs
        shared = sorted(name for name, (*_, fixture) in fixtures.items() if fixture.scope == "module")
        if "cluster" in fixtures:
            item.add_marker(pytest.mark.cluster)
        if "cluster" in fixtures or "small_memory" in fixtures:  # The nodes would count its OOM kills as their own.
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif shared:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{shared[0]}"))
        if shared or "cluster" in fixtures or _SLOW_FIXTURES & fixtures.keys():
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("DDPJOBS_NO_SKIPS") and "shared data" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"DDPJOBS_NO_SKIPS is set: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def plain_environment(tmp_path_factory):
    """The same on a laptop, on a GPU machine and inside someone's Slurm job."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # After a shell's `&` it is ignored, in children too.
    home = tmp_path_factory.mktemp("home")
    kept = {name for name in without_job(os.environ) if not name.startswith(("SLURM_", "SBATCH_", "PYTHON"))}
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - kept | {"OMP_NUM_THREADS", "FORCE_COLOR"}:
            patch.delenv(name, raising=False)
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def here(tmp_path):
    with Host(tmp_path) as host:
        yield host


@pytest.fixture(scope="session")
def cluster(plain_environment):
    """The cluster that is up, or else one for these tests alone."""
    if subprocess.run([CLUSTER, "status"], capture_output=True).returncode == 0:
        yield
        return
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDPJOBS_CLUSTER", f"{scratch}/cluster")
        try:
            started = subprocess.run([CLUSTER, "up"], capture_output=True, text=True)
            if started.returncode:
                pytest.skip(started.stderr.strip())
            yield
        finally:
            subprocess.run([CLUSTER, "down"], check=True)


@pytest.fixture
def login(cluster, tmp_path):
    """The cluster's login host. The jobs that a test leaves there are cancelled."""

    def own_jobs():
        lines = host.run("squeue", "--noheader", "--all", "-o%A %Z").stdout.splitlines()
        return [line.split()[0] for line in lines if str(tmp_path) in line]

    with Host(tmp_path, enter=[CLUSTER, "exec"]) as host:
        yield host
    if left := own_jobs():
        host.run("scancel", *left, code=None)
        wait_until(lambda: not own_jobs())


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The outcome of tests/resumable.py with no mishap, by the number of ranks."""

    @functools.cache
    def on(ranks):
        with Host(tmp_path_factory.mktemp("unbroken")) as host:
            host.ddpjobs("run", host.resumable(), "-n", ranks, "--dir", "run")
            return outcome(host.folder / "run")

    return on


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(nvml_library, tmp_path):
    """A double of NVIDIA's driver, for the processes that get its `env`."""
    return nvml.Driver(nvml_library, tmp_path / "driver")


@pytest.fixture
def open_mpi():
    if not shutil.which("ompi_info"):
        pytest.skip("Open MPI is missing. Run: apt-get install libopenmpi3 openmpi-bin")


@pytest.fixture
def h5dump():
    if not shutil.which("h5dump"):
        pytest.skip("h5dump is missing. Run: apt-get install hdf5-tools")
    return lambda *words: subprocess.run(["h5dump", *words], capture_output=True, text=True, check=True).stdout
