"""What is left of a run when one of the processes that serve it is killed, or cannot write."""

import errno
import os
import resource

import psutil
import pytest

import ddpjobs
import ddpjobs.api  # Imported during a test, it would keep that test's patches.
from ddpjobs.config.states import State
from ddpjobs.store import manifest
from ddpjobs.store.attempts import begin_attempt
from tests.support import all_gone, contents, is_gone, kill, made_run, record_attempt, wait_until, write

STUBBORN = """
    import signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session="apart" in sys.argv, close_fds=False)
    if fork := os.fork():
        report(rank=os.getpid(), monitor=os.getppid(), child=child.pid, fork=fork)
    time.sleep(600)
"""


@pytest.mark.parametrize("victim", ["monitor", "proxy"])
def test_a_run_is_not_over_before_the_orphans_of_a_killed_process_are(here, victim):
    run = ddpjobs.run(here.script(STUBBORN), ["apart"], hang_timeout="never", wait=False)
    (pids,) = here.reports(1)
    kill(pids["monitor"] if victim == "monitor" else psutil.Process(pids["monitor"]).ppid())
    assert run.wait(timeout=120) == "failed"
    assert all(map(is_gone, pids.values()))
    assert "FAQ" not in run.reason


def test_a_rank_that_ignores_sigterm_does_not_outlive_its_supervisor(here):
    run = ddpjobs.run(here.script(STUBBORN), hang_timeout="never", wait=False)
    (pids,) = here.reports(1)
    kill(manifest.read_manifest(run.folder).owner.pid)
    all_gone([{"pid": pid} for pid in pids.values()])
    assert "killed before" in run.reason


def test_a_server_from_the_setup_lines_outlives_the_kill_of_another(here):
    setup = ["setsid sleep 600 & echo $! > server", "sleep 600 & echo $! > monitor", "sleep 600 & echo $! > spare"]
    run = ddpjobs.run(here.script(STUBBORN), setup=setup, wait=False)
    here.reports(1)
    server, monitor, spare = (int((here.folder / name).read_text()) for name in ("server", "monitor", "spare"))
    kill(monitor)
    wait_until(lambda: not psutil.pid_exists(monitor))
    kill(spare)
    wait_until(lambda: not psutil.pid_exists(spare))  # So the supervisor is done with the first.
    assert not is_gone(server)
    run.cancel(now=True)


def killed_run():
    record_attempt(folder := made_run("run"), range(3), state=State.RUNNING)
    with manifest.editing_manifest(folder) as edited:
        edited.owner = None
    return folder


@pytest.mark.parametrize("next_use", [begin_attempt, lambda folder: ddpjobs.Run(folder.path).state], ids=["run", "ask"])
def test_what_a_killed_finaliser_had_begun_is_deleted(next_use):
    folder = killed_run()
    temporaries = [write(f"run/.{name}.0123456789ab", "half") for name in ("results.h5", "run.json")]
    next_use(folder)
    assert not any(draft.exists() for draft in temporaries)


def test_what_a_killed_reader_of_a_finished_run_had_begun_is_deleted():
    record_attempt(folder := made_run("run"), range(3))
    draft = folder.results.rename("run/.results.h5.0123456789ab")
    assert (ddpjobs.load("run").path, draft.exists()) == (folder.results, False)


@pytest.mark.parametrize(
    ("line", "state", "reason"),
    [
        ("ddpjobs: attempt 0 completed\n", "completed", ""),
        ("ddpjobs: attempt 0 paused: by SIGTERM\n", "paused", "by SIGTERM"),
        ("ddpjobs: attempt 0 paused: by SI", "failed", "the job was killed before it could record how it ended"),
    ],
)
def test_an_outcome_that_did_not_reach_the_manifest_is_taken_from_the_log(line, state, reason):
    write(killed_run().launcher_log, f"ddpjobs: starting attempt 0: mpiexec\n{line}")
    results = ddpjobs.load("run")
    assert (results.state, results.reason) == (state, reason)


@pytest.mark.parametrize("writes", [0, 1])
def test_a_disk_that_fills_at_the_start_gets_one_message(here, monkeypatch, writes):
    def fill_after(count, write_record=manifest.write_record):
        def limited(*args):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write_record(*args)

        left = iter(range(count))
        monkeypatch.setattr(manifest, "write_record", limited)

    record_attempt(made_run("old", cwd=str(here.folder)), range(3), state=State.FAILED)
    script = here.script("")
    before = contents(here.folder)
    fill_after(writes)
    with pytest.raises(ddpjobs.UsageError, match=r"cannot write in \S+/new: No space left on device"):
        ddpjobs.run(script, dir="new", setup=["exit"])
    assert contents(here.folder) == before
    fill_after(writes)
    with pytest.raises(ddpjobs.UsageError, match=r"cannot write in \S+/old: No space left on device"):
        ddpjobs.Run("old").resume(setup=["exit"])


def test_a_rank_that_cannot_open_its_log_says_why(here):
    run = ddpjobs.run(here.script(""), dir="run", setup=["mkdir -p run/logs/attempt-0/rank-0.log"])
    assert run.reason.startswith(f"cannot write in {run.folder.logs}: Is a directory.")
    assert "Traceback" not in run.folder.launcher_log.read_text()


@pytest.mark.parametrize("room", [8192, 100_000])
def test_results_that_do_not_fit_cost_one_plain_line_and_are_built_later(capsys, room):
    folder, limits = killed_run(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        state = ddpjobs.Run("run").state
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (state, folder.results.exists()) == ("failed", False)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"could not write {folder.results}: [Errno 27] File too large." in line
    assert len(ddpjobs.load("run").steps) == 6


def test_a_rank_that_dies_before_it_has_reached_mpi_does_not_leave_the_others_waiting(here):
    hook = "import os\nif os.getenv('PMI_RANK') == '0': os.register_at_fork(after_in_child=lambda: os._exit(3))"
    env = {"PYTHONPATH": str(write("site/sitecustomize.py", hook).parent.resolve())}
    run = ddpjobs.run(here.script(""), ranks=2, env=env, wait=False)
    try:
        assert run.wait(timeout=120) == "failed"
        assert "exited with code 3 while MPI started" in run.reason
    finally:
        run.cancel(now=True)
