"""A `Job` script that ddpjobs did not launch."""

import json
import os
from types import SimpleNamespace

import pytest

import ddpjobs
from ddpjobs.config.settings import Settings
from ddpjobs.launch.commands.launcher import launcher_prefix
from ddpjobs.store.manifest import read_manifest
from tests.scripts import ENDLESS
from tests.support import Host, made_run

SCRIPT = """
    import ddpjobs
    job = ddpjobs.init(os.environ.get("DIR"))
    for number in job.steps(range(3)):
        job.log(number=number)
    if job.rank == job.world_size - 1:
        exec(os.environ.get("LAST_ACT", ""))
    job.barrier()
"""
FORK_EACH_CASE = """
    import torch  # Once for all cases. Each child then runs the rest of this file as plain python would.
    codes = {}
    for name, env in json.loads(sys.argv[1]).items():
        if not (child := os.fork()):
            os.environ.update(env)
            os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT), 2)
            break
        codes[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    else:
        print(json.dumps(codes))
        sys.exit()
"""
SIGTERM_IN_A_LOOP = """
import signal, time
for step in job.steps(range(1000)):
    signal.raise_signal(signal.SIGTERM) if step == 3 else time.sleep(0.01)
"""
CASES = {
    "plain": {},
    "hard-exit": {"DIR": "hard-exit", "LAST_ACT": "os._exit(0)"},
    "hard-failure": {"DIR": "failing", "LAST_ACT": "os._exit(3)"},
    "code": {"DIR": "failing", "LAST_ACT": "sys.exit(4)"},
    "text": {"DIR": "failing", "LAST_ACT": "raise SystemExit('giving up')"},
    "caught": {"DIR": "failing", "LAST_ACT": "try: sys.exit(3)\nexcept SystemExit as e: e.code"},
    "sigterm": {"DIR": "sigterm", "LAST_ACT": SIGTERM_IN_A_LOOP},
    "refused": {"DIR": "refused", "LAST_ACT": "job.save('a')"},
    "taken": {"DIR": "taken"},
}


@pytest.fixture(scope="module")
def plain_python(tmp_path_factory):
    """The directory in which all `CASES` have run, and each case's exit code and stderr."""
    with Host(folder := tmp_path_factory.mktemp("standalone")) as host:
        before = made_run(folder / "taken").manifest.read_bytes()
        done = host.run("python", host.script(FORK_EACH_CASE, SCRIPT), json.dumps(CASES))
    errors = {name: (folder / f"{name}.err").read_text() for name in CASES}
    return SimpleNamespace(folder=folder, codes=json.loads(done.stdout), errors=errors, taken_manifest=before)


def test_plain_python_is_one_rank_with_a_run_of_its_own(plain_python):
    (folder,) = (plain_python.folder / "runs").iterdir()
    for case, run in [("plain", folder), ("hard-exit", plain_python.folder / "hard-exit")]:
        assert str(run) in plain_python.errors[case]
        results = ddpjobs.load(run / "results.h5")
        assert (plain_python.codes[case], results.state) == (0, "completed")
        assert results.metrics["value"].tolist() == [0, 1, 2]


def test_a_script_that_exits_with_an_error_has_failed_unless_it_catches_that(plain_python):
    assert [plain_python.codes[case] for case in ("hard-failure", "code", "text", "caught")] == [3, 4, 1, 0]
    attempts = ddpjobs.load(plain_python.folder / "failing").attempts
    assert attempts["state"].tolist() == ["failed"] * 3 + ["completed"]
    assert [reason.partition("code ")[2] for reason in attempts["reason"][:3]] == ["3", "4", "1: giving up"]


def test_sigterm_fails_a_script_that_tracks_nothing(plain_python):
    assert (plain_python.codes["sigterm"], ddpjobs.Run(plain_python.folder / "sigterm").state) == (1, "failed")
    assert "job.track" in plain_python.errors["sigterm"]


def test_sigterm_fails_a_launched_script_that_tracks_nothing_too(here):
    run = ddpjobs.run(here.script(SCRIPT), env={"LAST_ACT": SIGTERM_IN_A_LOOP})
    assert run.state == "failed"
    assert "job.track" in run.reason


def test_a_refusal_after_the_start_is_shown(plain_python):
    assert plain_python.codes["refused"] == 1
    assert plain_python.errors["refused"].count("job.track()") == 1


def test_another_runs_folder_is_refused(plain_python):
    assert plain_python.codes["taken"] == 2
    assert "holds another run" in plain_python.errors["taken"]
    assert "Traceback" not in plain_python.errors["taken"]
    assert (plain_python.folder / "taken/run.json").read_bytes() == plain_python.taken_manifest


def test_under_bare_mpiexec_one_ranks_exception_ends_all_and_the_folder_is_continued(here):
    script = here.script(SCRIPT)
    here.run("mpiexec", "-n", 2, "python", script, env={"DIR": "run", "LAST_ACT": "1 / 0"}, code=1)
    here.run("mpiexec", "-n", 2, "python", script, env={"DIR": "run"})
    results = ddpjobs.load("run")
    assert results.attempts[["world_size", "state"]].values.tolist() == [[2, "failed"], [2, "completed"]]
    assert "ZeroDivisionError" in results.attempts["reason"][0]
    assert len(results.steps) == 6


def test_under_torchrun_it_refuses_and_names_the_command(here):
    done = here.run("torchrun", "--standalone", "--nproc-per-node", 1, here.script(SCRIPT), code=1)
    assert "ddpjobs run train.py -n 1" in done.stderr
    assert not (here.folder / "runs").exists()


@pytest.mark.parametrize(("ending", "state"), [("cancel", "cancelled"), ("kill", "failed")])
def test_status_follows_it_to_its_end(here, ending, state):
    process = here.start("python", here.script(ENDLESS))
    here.reports(1)
    run = ddpjobs.Run(*(here.folder / "runs").iterdir())
    assert run.state == "running"
    run.cancel() if ending == "cancel" else process.kill()
    assert process.wait() != 0
    assert run.state == state


def test_bare_srun_works_across_nodes(login):
    login.run("srun", "--mpi=pmi2", "-N", 2, "python", login.script(SCRIPT), env={"DIR": "run"})
    results = ddpjobs.load("run")
    assert (results.state, results.ranks["host"].tolist(), len(results.steps)) == ("completed", ["node1", "node2"], 6)


@pytest.mark.parametrize("plugin", ["none", "pmix"])
def test_the_wrong_mpi_plugin_fails_before_any_write_and_names_the_right_one(login, plugin):
    done = login.run("srun", f"--mpi={plugin}", "-N", 2, "python", login.script(SCRIPT), code=2)
    assert done.stderr.count("srun --mpi=pmi2") == 1
    assert not (login.folder / "runs").exists()


@pytest.mark.release
def test_the_mpiexec_of_another_mpi_fails_before_any_write_and_names_the_right_one(here, open_mpi):
    manifest = read_manifest(made_run("other", ranks=1, settings=Settings(mpi="openmpi")))
    mpiexec, _ = launcher_prefix(manifest, os.environ)
    done = here.run(*mpiexec, "python", here.script(SCRIPT), code=2)
    assert "MPICH's mpiexec" in done.stderr
    assert not (here.folder / "runs").exists()
