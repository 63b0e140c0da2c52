"""The life of a run on the test cluster, which has no accounting."""

import json
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import ddpjobs
from ddpjobs.launch.sbatch import submitted_id
from ddpjobs.store.manifest import editing_manifest, read_manifest
from ddpjobs.store.run_dir import RunFolder
from tests.scripts import ENDLESS, LIGHT_SCRIPT, SLEEPER
from tests.support import all_gone, kill, wait_until, write


def submit(login, script, *options, run="run", env=None):
    login.ddpjobs("submit", script, "--dir", run, *options, env=env)
    return read_manifest(RunFolder.at(run)).job_id


def test_a_queued_job_runs_the_code_and_the_words_that_were_submitted(login):
    write("helper.py", "VERSION = 'submitted'")
    script = login.script(LIGHT_SCRIPT, "import helper; print(helper.VERSION, json.dumps(sys.argv[1:]))")
    run, name, args = 'it\'s a "run" %j $(x) #1', "a 'name' #$(touch x)", ["a b", "$(touch x)", "%j", "'\""]
    run, args = f"{run} `y` |\N{LINE SEPARATOR}", [*args, "", "--", "*", "a\\\nb"]
    habits = {"SBATCH_JOB_NAME": "other", "SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "0-1"}
    job = submit(login, script, "-N", 2, "-J", name, "--sbatch", "hold", "--", *args, run=run, env=habits)
    status = login.status(run)
    assert (status["state"], status["job_id"], status["attempts"]) == ("pending", job, 0)
    assert "JobHeld" in status["reason"]
    assert login.run("squeue", "--noheader", "-j", job, "-o%j").stdout == f"{name}\n"

    write("helper.py", "VERSION = 'edited'")
    Path(script).unlink()
    login.run("scontrol", "release", job)
    followed = login.ddpjobs("logs", job, "--follow", "--rank", 1)
    assert followed.stdout == f"submitted {json.dumps(args)}\n"
    assert login.status(job)["state"] == "completed"
    assert [rank["host"] for rank in login.reports(2)] == ["node1", "node2"]
    assert json.loads(login.run("env", "--chdir=/", "ddpjobs", "status", job, "--json").stdout)[0]["name"] == name


@given(
    st.integers(1, 2**26),
    st.sampled_from(["Submitted batch job {}", "Submitted batch job {} on cluster c2", "{}", "{};c2"]),
    st.lists(st.sampled_from(["", "Your job 12 is still running", "Balance: 5000"])),
)
def test_the_id_is_found_among_what_a_sites_sbatch_adds(job_id, form, remarks):
    assert submitted_id("\n".join([*remarks, form.format(job_id), *remarks])) == str(job_id)


def test_a_partition_that_sbatch_refuses_leaves_nothing(login):
    message = login.refusal("submit", login.script(""), "-p", "nope")
    assert "invalid partition specified: nope" in message
    assert "sinfo" in message
    assert str(login.folder) not in login.run("squeue", "--noheader", "--states=all", "-o%Z").stdout


def test_a_failed_job_names_the_rank_and_the_node(login):
    script = login.script("import ddpjobs; job = ddpjobs.init(); assert job.is_main, 'boom'; job.barrier()")
    done = login.ddpjobs("submit", script, "-N", 2, "--dir", "run", "--wait", code=1)
    status = login.status()
    assert (status["state"], status["reason"]) == ("failed", "rank 1 on node2 exited with code 1: AssertionError: boom")
    assert "train.py" in done.stdout


def test_a_job_that_fails_in_its_setup_lines_says_so(login):
    login.ddpjobs("submit", login.script(""), "--setup", "module load x", "--dir", "run", "--wait", code=1)
    assert login.status()["reason"] == "a setup line failed with code 127: module load x"


def test_a_pending_job_is_cancelled_by_either_command(login):
    script = login.script("")
    jobs = [submit(login, script, "--sbatch", "hold", run=run) for run in ("ours", "slurms")]
    login.ddpjobs("cancel", jobs[0], "--now")
    login.run("scancel", jobs[1])
    assert [login.status(run)["state"] for run in ("ours", "slurms")] == ["cancelled"] * 2
    assert login.run("squeue", "--noheader", "-j", ",".join(jobs)).stdout == ""


def test_cancel_lets_a_running_script_save(login):
    job = submit(login, login.script(SLEEPER), "-N", 2, "--", "slow")
    login.reports(2)
    assert login.status()["state"] == "running"
    login.run("scancel", "--batch", "--signal=USR1", job)  # As sbatch's --signal=B:USR1 does.
    wait_until(lambda: len(list(login.folder.glob("warned-*"))) == 2)
    assert login.ddpjobs("cancel", "run").stdout == "run: cancelled\n"
    assert len(list(login.folder.glob("saved-*"))) == 2


def test_cancel_now_ends_a_script_that_will_not_end(login):
    submit(login, login.script(SLEEPER), "-N", 2, "--", "stubborn")
    reports = login.reports(2)
    assert login.ddpjobs("cancel", "run", "--now").stdout == "run: cancelled\n"
    all_gone(reports)


def test_scancel_is_told_from_a_failure_and_the_results_are_there(login):
    job = submit(login, login.script(ENDLESS), "-N", 2)
    login.reports(2)
    login.status_once("running")
    wait_until(lambda: login.status()["step"] > 5)
    login.run("scancel", job)
    assert [login.final_status()[key] for key in ("state", "reason")] == ["cancelled", "by scancel"]
    assert ddpjobs.load("run").steps["step"].max() >= 5


def test_a_job_killed_outright_is_failed_and_waiting_for_it_ends(login):
    waiting = login.start("ddpjobs", "submit", login.script(ENDLESS), "-N", 2, "--dir", "run", "--wait")
    reports = login.reports(2)
    seen = wait_until(lambda: login.status()["step"])
    kill(read_manifest(RunFolder.at("run")).holder.pid, *(rank["pid"] for rank in reports))
    waiting.communicate()
    status = login.status()
    assert (waiting.returncode, status["state"]) == (1, "failed")
    assert "killed" in status["reason"]
    assert status["step"] == ddpjobs.load("run").steps["step"].max() + 1 >= seen - 1


def test_a_job_id_that_came_round_again_is_not_mistaken_for_the_run(login):
    script = login.script("")
    old, new = (submit(login, script, "--sbatch", "hold", run=run) for run in ("old", "new"))
    login.run("scancel", old)
    with editing_manifest(RunFolder.at("old")) as manifest:
        manifest.job_id = new
    login.ddpjobs("cancel", "old", "--now")
    assert [login.status(run)["state"] for run in ("old", "new")] == ["cancelled", "pending"]


def test_a_limit_in_seconds_is_kept_to(login):
    login.ddpjobs("submit", login.script(SLEEPER), "-t", "3s", "--dir", "run", "--wait", code=1)
    assert [login.status()[key] for key in ("state", "reason")] == ["timeout", "the run reached its time limit of 3s"]


def test_a_preempted_job_starts_again_in_the_same_folder(login):
    """Once at a stroke, and once with a GraceTime, in which it ends by itself."""
    script = login.script("if os.environ.get('SLURM_RESTART_COUNT') == '2': sys.exit()\n", ENDLESS)
    options = "--template", "preemptible", "-N", 2, "--gpus-per-node", 0, "--dir", "run", "--wait"
    waiting = login.start("ddpjobs", "submit", script, *options)
    try:
        for grace in (0, 100):
            login.run("scontrol", "update", "PartitionName=preemptible", f"GraceTime={grace}")
            login.reports(2)
            for report in login.folder.glob("report-*"):
                report.unlink()
            login.run("srun", "-N", 2, "--exclusive", "true")
    finally:
        login.run("scontrol", "update", "PartitionName=preemptible", "GraceTime=0")
    waiting.communicate()
    assert waiting.returncode == 0
    attempts = ddpjobs.load("run").attempts
    assert attempts[["state", "reason"]].values.tolist() == [["failed", "Slurm preempted the job"]] * 2 + [
        ["completed", ""]
    ]


def test_a_job_submitted_from_inside_a_job_is_unaffected(login):
    inner = login.script(LIGHT_SCRIPT, name="inner.py")
    outer = login.script(f"import ddpjobs; ddpjobs.submit({inner!r}, nodes=2, dir='inner')")
    login.ddpjobs("submit", outer, "--gpus-per-node", 1, "--device", "cpu", "-c", 3, "--wait")
    assert login.final_status("inner")["state"] == "completed"
    assert [(rank["host"], rank["gpus"]) for rank in login.reports(2)] == [("node1", ""), ("node2", "")]


def test_the_python_api_submits_waits_and_loads(login):
    script = login.script("import ddpjobs; ddpjobs.init().log(answer=int(sys.argv[1]))")
    study = f"""
        import ddpjobs
        run = ddpjobs.submit({script!r}, [42], template="cpu-nodes", time="5m")
        print(run.wait(), run.dir.parent.name, run.results().metrics["value"].tolist(), ddpjobs.load(run.job_id).state)
    """
    assert login.run("python", write("study.py", study)).stdout == "completed runs [42.0, 42.0] completed\n"


def test_the_wrong_mpi_plugin_is_named_before_the_script_runs(login):
    done = login.ddpjobs("submit", login.script("report()"), "-N", 2, "--mpi", "none", "--wait", code=1)
    assert "started 2 tasks, but MPI sees 1 rank" in done.stderr
    assert 'mpi = "pmi2"' in done.stderr
    assert not list(login.folder.glob("report-*"))


def test_nodes_whose_names_resolve_to_loopback_still_meet(login):
    hosts = [
        Path(login.run("sh", "-c", "dirname $SLURM_CONF").stdout.strip(), node, "hosts") for node in ("node1", "node2")
    ]
    original = hosts[0].read_text()
    try:
        for file in hosts:
            file.write_text(
                f"127.0.1.1 {file.parent.name}\n"
                + "".join(line for line in original.splitlines(keepends=True) if file.parent.name not in line)
            )
        login.ddpjobs("submit", login.script(LIGHT_SCRIPT), "-N", 2, "--wait")
    finally:
        for file in hosts:
            file.write_text(original)
    first, second = login.reports(2)
    assert first["weights"] == second["weights"]


def test_a_job_that_slurm_hides_is_not_called_dead_and_one_requeued_can_be_cancelled_in_the_queue(login):
    job = submit(login, login.script(SLEEPER))
    login.reports(1)
    write("private/squeue", "#!/bin/sh").chmod(0o755)
    shown = login.run("sh", "-c", "PATH=$PWD/private:$PATH ddpjobs status run --json").stdout
    assert json.loads(shown)[0]["state"] == login.status()["state"] == "running"

    login.run("scontrol", "requeuehold", job)
    wait_until(lambda: "held" in login.status()["reason"].lower())
    login.run("scancel", job)
    assert [login.final_status()[key] for key in ("state", "reason")] == ["cancelled", "by scancel"]
