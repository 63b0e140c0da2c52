"""Time limits and requeues on the test cluster.

Three jobs must wait for their limits, so they start first and are checked last. The tests between need one node.
"""

import json
import shutil

import pytest

import ddpjobs
from tests.launch.helpers import TRACKED, ended, manifest, runs_of, shared_login, states, submit
from tests.scripts import SLEEPER
from tests.support import outcome, wait_until, write

pytestmark = pytest.mark.usefixtures("limited")


@pytest.fixture(scope="module")
def limited(cluster, tmp_path_factory):
    """The folder of the jobs `own`, `slurms` and `pack`, once each has started its loop."""
    shorten = '[ "${SLURM_RESTART_COUNT:-0}" != 0 ] || scontrol update JobId=$SLURM_JOB_ID EndTime=now+40'
    with shared_login(tmp_path_factory) as login:
        tracked = login.script(TRACKED, name="tracked.py")
        submit(login, login.resumable(), "-N", 2, "-t", "45s", "--", "limit@1", run="own")
        submit(login, tracked, "-t", "5m", "--setup", shorten, "--", "--mishap", "limit", run="slurms")
        login.ddpjobs("sweep", tracked, "--grid", "mishap=limit,none", "--pack", "-t", "40s", "--dir", "pack")
        for run in ("own", "slurms", "pack/0-mishap=limit"):
            wait_until((login.folder / run / "logs/progress.json").exists)
        yield login.folder


@pytest.mark.release
def test_a_running_job_and_the_command_that_waits_for_it_leave_slurm_alone(login):
    calls = login.folder / "calls"
    shim = f'#!/bin/sh\n[ -e {login.folder}/began ] && echo "$*" >>{calls}\nexec {shutil.which("squeue")} "$@"'
    write("site/squeue", shim).chmod(0o755)
    body = """
        import time, ddpjobs
        for step in ddpjobs.init().steps(range(80)):
            open("began", "w").close() if step == 1 else time.sleep(0.1)
        os.remove("began")
    """
    login.run("sh", "-c", f"PATH=$PWD/site:$PATH ddpjobs submit {login.script(body)} -t 5m --wait")
    assert not calls.exists()


def test_an_array_is_split_to_fit_the_site_and_each_task_is_a_run_of_its_own(login):
    """The test cluster allows four tasks. The last of an array shares its number with the whole, and is requeued."""
    script = login.script("if 'none' in sys.argv: sys.exit()\n", TRACKED)
    options = "--grid", "mishap=none,none,none,warning,none", "--sbatch", "hold", "--sbatch", "export=NONE"
    said = login.ddpjobs("sweep", script, *options, "--dir", "sweep", env={"DDPJOBS_VERBOSE": "1"})
    runs = runs_of("sweep")
    ids = [manifest(run).job_id for run in runs]
    first, second = dict.fromkeys(one.partition("_")[0] for one in ids)
    assert ids == [*(f"{first}_{index}" for index in range(4)), f"{second}_0"]
    assert f"{first}, {second}: 5 runs" in said.stdout

    login.ddpjobs("cancel", ids[0], ids[1], second)
    login.run("scontrol", "release", first)
    login.ddpjobs("status", "sweep", "--watch")
    assert sorted(path.parent.name[0] for path in login.folder.glob("sweep/*/results.h5")) == ["2", "3"]
    assert list(map(states, runs)) == [[], [], ["completed"], ["paused", "completed"], []]
    assert [manifest(run).job_id for run in runs] == ids
    assert (runs[3] / "logs/launcher.log").read_text().count(" srun --mpi=") == 2 * 2  # At INFO and at DEBUG.

    assert ": 3 runs" in login.ddpjobs("resume", "sweep").stdout
    login.ddpjobs("cancel", "sweep")
    assert [manifest(run).state for run in runs] == [*["cancelled"] * 2, *["completed"] * 2, "cancelled"]
    assert login.run("squeue", "--noheader", "--name", "train").stdout == ""


def test_a_resume_that_sbatch_refuses_leaves_the_run_as_it_was(login):
    submit(login, login.script(TRACKED), "--max-attempts", 1, "--", "--mishap", "warning")
    before = ended()
    assert (before.state, "SIGUSR1" in before.reason, "max_attempts" in before.reason) == ("paused", True, True)
    assert "invalid partition" in login.ddpjobs("resume", "run", "-p", "nope", "--refresh-code", code=2).stderr
    assert manifest() == before
    assert (login.folder / "run/code/train.py").exists()


def test_a_limit_in_seconds_is_kept_to(login):
    submit(login, login.script(SLEEPER), "-t", "2s")
    assert (ended().state, "time limit of 2s" in manifest().reason) == ("timeout", True)


def test_a_job_that_slurm_hides_is_not_called_dead_and_one_requeued_can_be_cancelled_in_the_queue(login):
    job = submit(login, login.script(SLEEPER))
    login.reports(1)
    write("private/squeue", "#!/bin/sh").chmod(0o755)
    shown = login.run("sh", "-c", "PATH=$PWD/private:$PATH ddpjobs status run --json").stdout
    assert json.loads(shown)[0]["state"] == "running"

    login.run("scontrol", "requeuehold", job)
    wait_until(lambda: "held" in login.status()["reason"].lower())
    login.run("scancel", job)
    status = login.final_status()
    assert (status["state"], status["reason"]) == ("cancelled", "by scancel")


def test_a_job_that_needs_two_allocations_finishes_untouched(limited, unbroken):
    run = ended(limited / "own")
    assert (run.attempts[0].state, run.state) == ("paused", "completed")
    assert {attempt.job_id for attempt in run.attempts} == {run.job_id}
    assert outcome(limited / "own") == unbroken(2)


def test_a_job_pauses_at_an_end_that_slurm_has_brought_forward(limited):
    first, _ = ended(limited / "slurms").attempts
    assert states(limited / "slurms") == ["paused", "completed"]
    assert "time limit" in first.reason
    assert first.end - first.start < 60


def test_a_pack_pauses_at_its_limit_and_is_requeued_for_the_runs_that_are_left(limited):
    paused, waiting = map(ended, runs_of(limited / "pack"))
    assert (paused.attempts[0].state, paused.state, waiting.state) == ("paused", "completed", "completed")
    assert "time limit" in ddpjobs.load(limited / "pack/0-mishap=limit").attempts["reason"][0]
