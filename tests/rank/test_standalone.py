"""A `Job` script that ddpjobs did not launch."""

import os

import pytest

import ddpjobs
from ddpjobs.config.settings import Settings
from ddpjobs.launch.commands.mpiexec import launch_command
from ddpjobs.store.manifest import read_manifest
from tests.scripts import ENDLESS
from tests.support import made_run

SCRIPT = """
    import ddpjobs
    job = ddpjobs.init(os.environ.get("DIR"))
    for number in job.steps(range(3)):
        job.log(number=number)
    if job.rank == job.world_size - 1:
        exec(os.environ.get("LAST_ACT", ""))
    job.barrier()
"""


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_plain_python_is_one_rank_with_a_run_of_its_own(here, ending):
    done = here.run("python", here.script(SCRIPT), env={"LAST_ACT": ending})
    (folder,) = (here.folder / "runs").iterdir()
    assert str(folder) in done.stderr
    results = ddpjobs.load(folder / "results.h5")
    assert (results.state, results.metrics["value"].tolist()) == ("completed", [0, 1, 2])


def test_a_folder_is_continued_and_each_ending_is_recorded(here):
    script = here.script(SCRIPT)
    here.run("python", script, env={"DIR": "run", "LAST_ACT": "sys.exit(4)"}, code=4)
    here.run("mpiexec", "-n", 2, "python", script, env={"DIR": "run", "LAST_ACT": "1 / 0"}, code=1)
    here.run("mpiexec", "-n", 2, "python", script, env={"DIR": "run"})
    results = ddpjobs.load("run")
    assert results.attempts[["world_size", "state"]].values.tolist() == [[1, "failed"], [2, "failed"], [2, "completed"]]
    assert "exited with code 4" in results.attempts["reason"][0]
    assert "ZeroDivisionError" in results.attempts["reason"][1]
    assert len(results.steps) == 6


def test_a_script_that_gives_up_has_failed_unless_it_catches_that(here):
    script = here.script(SCRIPT)
    here.run("python", script, env={"DIR": "run", "LAST_ACT": "raise SystemExit('giving up')"}, code=1)
    here.run("python", script, env={"DIR": "run", "LAST_ACT": "try: sys.exit(3)\nexcept SystemExit as e: e.code"})
    attempts = ddpjobs.load("run").attempts
    assert attempts["state"].tolist() == ["failed", "completed"]
    assert attempts["reason"][0].endswith("exited with code 1: giving up")


@pytest.mark.parametrize("start", ["python", "ddpjobs run"])
def test_sigterm_fails_a_script_that_tracks_nothing(here, start):
    body = """
        import signal, time, ddpjobs
        for step in ddpjobs.init().steps(range(1000)):
            signal.raise_signal(signal.SIGTERM) if step == 3 else time.sleep(0.01)
    """
    assert "Call job.track" in here.run(*start.split(), here.script(body), code=1).stderr
    assert here.status("runs")["state"] == "failed"


def test_another_runs_folder_is_refused(here):
    before = made_run("run").manifest.read_bytes()
    done = here.run("python", here.script(SCRIPT), env={"DIR": "run"}, code=2)
    assert "holds another run" in done.stderr
    assert "Traceback" not in done.stderr
    assert (here.folder / "run/run.json").read_bytes() == before


def test_under_torchrun_it_refuses_and_names_the_command(here):
    done = here.run("torchrun", "--standalone", "--nproc-per-node", 1, here.script(SCRIPT), code=1)
    assert "ddpjobs run train.py -n 1" in done.stderr
    assert not (here.folder / "runs").exists()


@pytest.mark.parametrize(("ending", "state"), [("cancel", "cancelled"), ("kill", "failed")])
def test_status_follows_it_to_its_end(here, ending, state):
    process = here.start("python", here.script(ENDLESS))
    here.reports(1)
    assert here.status("runs")["state"] == "running"
    here.ddpjobs("cancel", "runs") if ending == "cancel" else process.kill()
    assert process.wait() != 0
    assert here.status("runs")["state"] == state


def test_bare_srun_works_across_nodes(login):
    login.run("srun", "--mpi=pmi2", "-N", 2, "python", login.script(SCRIPT), env={"DIR": "run"})
    results = ddpjobs.load("run")
    assert (results.state, results.ranks["host"].tolist(), len(results.steps)) == ("completed", ["node1", "node2"], 6)


@pytest.mark.parametrize("plugin", ["none", "pmix"])
def test_the_wrong_mpi_plugin_fails_before_any_write_and_names_the_right_one(login, plugin):
    done = login.run("srun", f"--mpi={plugin}", "-N", 2, "python", login.script(SCRIPT), code=2)
    assert done.stderr.count("srun --mpi=pmi2") == 1
    assert not (login.folder / "runs").exists()


def test_the_mpiexec_of_another_mpi_fails_before_any_write_and_names_the_right_one(here, open_mpi):
    mpiexec, _ = launch_command(read_manifest(made_run("other", ranks=1, settings=Settings(mpi="openmpi"))), os.environ)
    done = here.run(*mpiexec, "python", here.script(SCRIPT), code=2)
    assert "MPICH's mpiexec" in done.stderr
    assert not (here.folder / "runs").exists()
