"""The life of a run on this machine."""

import shutil
import signal
import socket

import psutil
import pytest

import ddpjobs
from ddpjobs.store.manifest import Script, read_manifest
from tests.scripts import ENDLESS, LIGHT_SCRIPT, SLEEPER
from tests.support import all_gone, kill, made_run, record_attempt, wait_until, write


def test_a_running_job_can_be_read_and_one_killed_outright_keeps_its_records(here):
    script = here.script(
        """
        import time, ddpjobs
        job = ddpjobs.init()
        for number in job.steps(range(50)):
            job.log(number=number)
        report(pid=os.getpid())
        time.sleep(600)
        """
    )
    run = ddpjobs.run(script, ranks=2, dir="run", wait=False)
    reports = here.reports(2)
    wait_until(lambda: len(run.results().metrics) == 100 and run.status().step == 50)
    assert run.results().state == run.state == "running"
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)

    supervisor = psutil.Process(read_manifest(run.folder).owner.pid)
    kill(supervisor.pid, *(process.pid for process in supervisor.children(recursive=True)))
    all_gone(reports)
    assert run.wait() == "failed"
    assert (here.status()["step"], len(ddpjobs.load("run").steps)) == (50, 100)


@pytest.mark.parametrize("victim", ["command", "supervisor"])
def test_no_rank_outlives_what_started_it(here, victim):
    command = here.start("ddpjobs", "run", here.script(ENDLESS), "--dir", "run")
    reports = here.reports(1)
    run = ddpjobs.Run("run")
    kill(command.pid if victim == "command" else read_manifest(run.folder).owner.pid)
    all_gone(reports)
    assert run.wait() == "failed"
    assert "killed" in run.reason


@pytest.mark.smoke
def test_ctrl_c_lets_the_script_save_and_a_second_one_kills_it(here):
    command = here.start("ddpjobs", "run", here.script(SLEEPER), "-n", 2, "--dir", "run", "--", "stubborn")
    reports = here.reports(2)
    command.send_signal(signal.SIGINT)
    wait_until(lambda: len(list(here.folder.glob("saved-*"))) == 2)
    command.send_signal(signal.SIGINT)
    assert command.wait() == 1
    assert here.status()["state"] == "cancelled"
    all_gone(reports)


def test_cancel_now_does_not_wait_for_a_save(here):
    run = ddpjobs.run(here.script(SLEEPER), dir="run", wait=False)
    reports = here.reports(1)
    follower = here.start("ddpjobs", "logs", "run", "--follow")
    assert here.ddpjobs("cancel", "run", "--now").stdout == "run: cancelled\n"
    all_gone(reports)
    assert not list(here.folder.glob("saved-*"))
    assert "attempt 0 cancelled" in follower.communicate()[0]
    assert run.results().state == "cancelled"
    assert here.ddpjobs("cancel", "run").stdout == "run: already cancelled\n"


def test_a_run_can_be_cancelled_in_its_setup_lines(here):
    run = ddpjobs.run(here.script("report()"), setup=["touch began", "sleep 600"], wait=False)
    wait_until((here.folder / "began").exists)
    run.cancel()
    assert run.state == "cancelled"


def test_the_time_limit_holds_without_slurm(here):
    run = ddpjobs.run(here.script("import time; time.sleep(600)"), time="1s")
    assert (run.state, "time limit of 1s" in run.reason) == ("timeout", True)


def test_a_wrong_request_from_python_raises_and_makes_nothing(here):
    script = here.script("")
    with pytest.raises(ddpjobs.UsageError, match="Did you mean nodes"):
        ddpjobs.run(script, node=1)
    with pytest.raises(ddpjobs.UsageError, match="must be a list"):
        ddpjobs.submit(script, "--epochs 3")
    assert not (here.folder / "runs").exists()


def test_a_rank_that_is_saving_outlives_one_that_has_obeyed_sigterm_under_either_mpi(here, open_mpi, monkeypatch):
    """The two runs also share the machine, and a MASTER_PORT that is taken."""
    script = LIGHT_SCRIPT.replace("report(", "dict(") + "os.chdir(os.environ['DDPJOBS_RUN_DIR'])\n" + SLEEPER
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", port := str(taken.getsockname()[1]))
        options = {"ranks": 2, "env": {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}, "wait": False}
        runs = [ddpjobs.run(here.script(script), ["slow"], mpi=mpi, **options) for mpi in ("auto", "openmpi")]
        for run in runs:
            wait_until(lambda run=run: len(list(run.dir.glob("report-*.json"))) == 2)
            run.cancel(wait=False)
    assert [(run.wait(), len(list(run.dir.glob("saved-*")))) for run in runs] == [("cancelled", 2)] * 2
    assert "--oversubscribe" in runs[1].folder.launcher_log.read_text()


def test_setup_is_judged_by_each_whole_command(here):
    write("site.sh", "grep -q absent /dev/null\nexport SITE=yes")
    setup = ["# modules", "source site.sh", "if true; then", "  echo $SITE \\", ">seen", "fi", "cd nowhere && true"]
    run = ddpjobs.run(here.script(""), setup=setup)
    assert run.reason == "a setup line failed with code 1: cd nowhere && true"
    assert (here.folder / "seen").read_text() == "yes\n"


@pytest.mark.smoke
def test_a_run_whose_journals_were_deleted_keeps_its_records_when_it_goes_on(here):
    script = Script(given="train.py", path="train.py", source=str(here.folder))
    folder = made_run("run", cwd=str(here.folder), script=script, ranks=1)
    record_attempt(folder, range(3), ranks=1)
    shutil.rmtree(folder.journals)
    here.script("import ddpjobs\nddpjobs.init().log(more=1)")
    here.ddpjobs("resume", "run", "--refresh-code")
    assert [path.name for path in folder.path.glob("*.h5")] == ["results.h5"]
    results = ddpjobs.load("run")
    assert (len(results.steps), sorted(results.metrics["name"])) == (3, ["loss"] * 3 + ["more"])
    assert [path.name for path in folder.code.iterdir()] == ["train.py"]
