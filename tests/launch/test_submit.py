"""The life of a run on the test cluster, which has no accounting."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ddpjobs
from ddpjobs.launch.sbatch import submitted_id
from ddpjobs.store.attempts import step_count
from ddpjobs.store.manifest import editing_manifest
from ddpjobs.store.run_dir import RunFolder
from tests.launch.helpers import ended, manifest, resolving, shared_login, submit
from tests.scripts import ENDLESS, LIGHT_SCRIPT, SLEEPER
from tests.support import all_gone, kill, wait_until, write


def test_a_queued_job_runs_the_code_and_the_words_that_were_submitted(login):
    write("helper.py", "VERSION = 'submitted'")
    script = login.script(
        "report(host=os.uname().nodename); import helper; print(helper.VERSION, json.dumps(sys.argv[1:]))"
    )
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
    assert [rank["host"] for rank in login.reports(2)] == ["node1", "node2"]
    (status,) = json.loads(login.run("env", "--chdir=/", "ddpjobs", "status", job, "--json").stdout)
    assert (status["name"], status["state"]) == (name, "completed")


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


@pytest.fixture(scope="module")
def failed(cluster, tmp_path_factory):
    """The folder of three jobs that fail, and what `submit --wait` printed for each."""
    with shared_login(tmp_path_factory) as login:
        boom = "import ddpjobs; job = ddpjobs.init(); assert job.is_main, 'boom'; job.barrier()"
        jobs = {
            "boom": [login.script(boom), "-N", 2],
            "setup": [login.script("report()", name="other.py"), "--setup", "module load x"],
            "mpi": ["other.py", "-N", 2, "--mpi", "pmix"],
        }
        commands = {run: login.start("ddpjobs", "submit", *job, "--dir", run, "--wait") for run, job in jobs.items()}
        printed = {run: command.communicate() for run, command in commands.items()}
        assert [command.returncode for command in commands.values()] == [1] * 3, printed
    return login.folder, printed


def test_a_failed_job_names_the_rank_and_the_node(failed):
    folder, printed = failed
    run = manifest(folder / "boom")
    assert (run.state, run.reason) == ("failed", "rank 1 on node2 exited with code 1: AssertionError: boom")
    assert "train.py" in printed["boom"][0]


def test_a_job_that_fails_in_its_setup_lines_says_so(failed):
    assert manifest(failed[0] / "setup").reason == "a setup line failed with code 127: module load x"


def test_the_wrong_mpi_plugin_is_named_before_the_script_runs(failed):
    folder, printed = failed
    for part in ("does not match the MPI library", 'mpi = "pmi2"'):
        assert part in printed["mpi"][1]
    assert not list(folder.glob("report-*"))


def test_a_pending_job_is_cancelled_by_either_command_and_a_reused_id_is_not_mistaken_for_it(login):
    ours, slurms = (submit(login, login.script(""), "--sbatch", "hold", run=run) for run in ("ours", "slurms"))
    login.run("scancel", slurms)
    shutil.copytree("slurms", "old")
    with editing_manifest(RunFolder.at("old")) as old:
        old.job_id = ours
    login.ddpjobs("cancel", "old", "--now")
    statuses = json.loads(login.ddpjobs("status", "old", "slurms", "ours", "--json").stdout)
    assert [status["state"] for status in statuses] == ["cancelled", "cancelled", "pending"]
    login.ddpjobs("cancel", "ours", "--now")
    assert manifest("ours").state == "cancelled"
    assert login.run("squeue", "--noheader", "-j", f"{ours},{slurms}").stdout == ""


def test_cancel_lets_a_running_script_save_and_cancel_now_ends_one_that_will_not_end(login):
    job = submit(login, login.script(SLEEPER), "-N", 2, "--", "slow")
    write("other/train.py", Path("train.py").read_text())
    login.run("env", "--chdir=other", "ddpjobs", "submit", "train.py", "--dir", "run", "--", "stubborn")
    login.reports(2)
    login.run("scancel", "--batch", "--signal=USR1", job)  # As sbatch's --signal=B:USR1 does.
    wait_until(lambda: len(list(login.folder.glob("warned-*"))) == 2)
    wait_until(Path("other/report-0.json").exists)
    now = login.start("ddpjobs", "cancel", "other/run", "--now")
    assert login.ddpjobs("cancel", job).stdout == "run: cancelled\n"
    assert len(list(login.folder.glob("saved-*"))) == 2
    assert now.communicate()[0] == "other/run: cancelled\n"
    all_gone([json.loads(Path("other/report-0.json").read_text())])


def test_scancel_is_told_from_a_kill_and_both_keep_their_results(login):
    job = submit(login, login.script(ENDLESS), run="cancelled")
    waiting = login.start("ddpjobs", "submit", "train.py", "--dir", "run", "--wait")
    for run in ("cancelled", "run"):
        wait_until(Path(run, "run.json").exists)
        seen = wait_until(lambda run=run: (step := step_count(RunFolder.at(run), manifest(run))) > 5 and step)
    login.run("scancel", job)
    kill(manifest().owner.pid, *ddpjobs.load("run").ranks["pid"])

    assert (ended("cancelled").state, manifest("cancelled").reason) == ("cancelled", "by scancel")
    assert ddpjobs.load("cancelled").steps["step"].max() >= 5
    waiting.communicate()
    assert (waiting.returncode, manifest().state) == (1, "failed")
    assert "killed" in manifest().reason
    assert manifest().step == ddpjobs.load("run").steps["step"].max() + 1 >= seen - 1


@pytest.mark.release
def test_a_job_submitted_from_inside_a_job_is_unaffected(login):
    inner = login.script("report(host=os.uname().nodename, gpus=os.environ['CUDA_VISIBLE_DEVICES'])", name="inner.py")
    outer = login.script(f"import ddpjobs; ddpjobs.submit({inner!r}, nodes=2, dir='inner')")
    submit(login, outer, "--gpus-per-node", 1, "--device", "cpu", "-c", 3)
    assert (ended().state, ended("inner").state) == ("completed", "completed")
    assert [(rank["host"], rank["gpus"]) for rank in login.reports(2)] == [("node1", ""), ("node2", "")]


ACROSS_THE_LINK = """
import psutil, ddpjobs
job = ddpjobs.init()
def received():
    return sum(card.bytes_recv for name, card in psutil.net_io_counters(True).items() if name != "lo")
before = received()
job.comm.Barrier()
job.comm.Bcast(bytearray(20_000_000))
job.log(answer=int(sys.argv[1]), received=received() - before)
"""


@pytest.fixture(scope="module")
def studied(cluster, tmp_path_factory):
    """A job on two nodes whose names resolve to loopback, and what the Python script that submitted it printed."""
    study = """
        import ddpjobs
        run = ddpjobs.submit("train.py", [42], template="cpu-nodes", time="5m", dir="run")
        print(run.wait(), run.results().metrics.query("name == 'answer'")["value"].tolist())
        print(ddpjobs.load(run.job_id).state)
    """
    with shared_login(tmp_path_factory) as login:
        login.script(LIGHT_SCRIPT.replace("dist.destroy_process_group()", ""), ACROSS_THE_LINK)
        with resolving(login, lambda node, line: f"127.0.1.1 {node}" if node in line else line):
            printed = login.run("python", write(login.folder / "study.py", study)).stdout
    return login, printed


def test_the_python_api_submits_waits_and_loads(studied):
    assert studied[1] == "completed [42.0, 42.0]\ncompleted\n"


def test_nodes_whose_names_resolve_to_loopback_still_meet(studied):
    first, second = studied[0].reports(2)
    assert first["weights"] == second["weights"]


def test_mpi_between_two_nodes_crosses_the_link(studied):
    metrics = ddpjobs.load(studied[0].folder / "run").metrics
    assert metrics.query("name == 'received' and rank == 1")["value"].item() >= 20_000_000
