import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest

import ddpjobs
from tests.support import all_gone, is_gone, made_run, write

IN_A_COLLECTIVE = """
    import ctypes, signal, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    gradient = torch.ones(1)
    report(pid=os.getpid())
    dist.barrier()
    if dist.get_rank() == 1:
        {}
    dist.all_reduce(gradient)
"""

IN_DDP = """
    import ctypes, signal, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    report(pid=os.getpid())
    dist.barrier()
    if dist.get_rank() == 1:
        {}
    model(torch.ones(1)).backward()
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("1 / 0", "exited with code 1: ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "exited with code 3"),
        ("ctypes.CDLL(None)._exit(0)", "End the script with sys.exit."),
        ("ctypes.string_at(0)", "was killed by SIGSEGV (signal 11)"),
    ],
)
def test_one_ranks_fault_ends_the_job_and_is_named(here, fault, reason):
    script = here.script((IN_DDP if "Error" in reason else IN_A_COLLECTIVE).format(fault))
    done = here.ddpjobs("run", script, "-n", 2, "--dir", "run", code=1)
    status = here.status()
    assert status["state"] == "failed"
    assert status["reason"].startswith("rank 1 on ")
    assert status["reason"].endswith(reason)
    assert status["reason"] in done.stderr
    assert ddpjobs.load("run").reason == status["reason"]
    assert all(is_gone(rank["pid"]) for rank in here.reports(2))
    finding = ddpjobs.explain("run").findings[0]
    assert (finding.cause, finding.ranks) == ("crash", [1])
    if "Error" in reason:
        for shown in (done.stdout, here.ddpjobs("logs", "run").stdout):
            first, second, third, *_ = (line for line in shown.splitlines() if line.startswith("[rank"))
            assert first == f"[rank 1] ddpjobs: rank 1 on {socket.gethostname()} failed:"
            assert "Traceback" in second
            assert "train.py" in third
            assert shown.count("Traceback") == 1
    if "SEGV" in reason:
        assert 'train.py", line 13' in done.stdout
        assert finding.figures["line"] == "train.py:13"


@pytest.mark.parametrize(
    "ending", ["dist.destroy_process_group(); sys.exit(0)", pytest.param("os._exit(0)", marks=pytest.mark.release)]
)
def test_a_rank_that_leaves_quietly_does_not_hang_one_that_still_needs_it(here, ending):
    here.ddpjobs("run", here.script(IN_DDP.format(ending)), "-n", 2, "--dir", "run", code=1)
    assert "rank 1 had already left" in here.status()["reason"]
    finding = ddpjobs.explain("run").findings[0]
    assert (finding.cause, finding.ranks) == ("collective-mismatch", [1])


def test_a_file_that_the_snapshot_lacks_gets_a_hint(here):
    write(made_run("runs/old").path / "weights.bin")
    run = ddpjobs.run(here.script("open(os.path.join(os.path.dirname(__file__), 'runs/old/weights.bin'))"))
    assert run.state == "failed"
    assert f"Open {here.folder / 'runs/old/weights.bin'} by that path" in run.reason
    assert "file_calls" not in here.ddpjobs("logs", run.dir).stdout


def test_a_setup_line_that_fails_is_named(here):
    done = here.ddpjobs("run", here.script("report()"), "--setup", "true", "--setup", "module load x", code=1)
    assert "a setup line failed with code 127: module load x" in done.stderr


def test_an_mpi_that_cannot_be_loaded_is_named(here):
    run = ddpjobs.run(here.script(""), env={"MPI4PY_LIBMPI": "libnothing.so"})
    assert run.state == "failed"
    assert "cannot load libnothing.so" in run.reason


def test_a_module_above_the_snapshot_gets_a_hint_that_works_whatever_marks_the_projects_root(here, monkeypatch):
    write("shared.py"), write("exp/pyproject.toml")
    here.script("sys.path.append(os.path.dirname(os.path.dirname(__file__))); import shared", name="exp/train.py")
    monkeypatch.chdir("exp")
    run = ddpjobs.run("train.py")
    assert f"{here.folder / 'shared'}. Add the absolute path {here.folder} to sys.path" in run.reason
    here.script(f"sys.path.append({str(here.folder)!r}); import shared", name="exp/train.py")
    assert run.resume(refresh_code=True).state == "completed"


def test_a_module_that_is_newer_than_the_snapshot_gets_a_hint(here):
    run = ddpjobs.run(here.script("os.system('touch later.py'); import later"))
    assert f"does not include {here.folder / 'later'}. Resume with --refresh-code." in run.reason


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for x in job.evaluate(loader): assert job.is_main, 'boom'; dist.barrier()", "AssertionError: boom"),
        ("if job.is_main: job.mean(1.0)", "rank 1 had already left its script while rank 0"),
    ],
    ids=["an error in an evaluation", "a call on one rank"],
)
def test_a_collective_that_one_rank_never_reaches_fails_and_does_not_hang(here, body, reason):
    head = "import ddpjobs, torch.distributed as dist; job = ddpjobs.init()\n"
    script = here.script(head, "loader = job.loader(range(8), global_batch_size=2)\n", body)
    run = ddpjobs.run(script, ranks=2)
    assert run.state == "failed"
    assert reason in run.reason


@pytest.fixture
def small_memory():
    """For each of two cgroups of 1 GB below this process's own, the words that run a command in it."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, limit = (f"memory{own['memory']}", "limit_in_bytes") if "memory" in own else (f".{own['']}", "max")
    groups = [Path("/sys/fs/cgroup", parent, f"ddpjobs-test-{os.getpid()}-{number}") for number in range(2)]
    try:
        try:
            for group in groups:
                group.mkdir()
                (group / f"memory.{limit}").write_text(str(2**30))
        except OSError as error:
            pytest.skip(f"a memory cgroup cannot be made here: {error}")
        yield [["sh", "-c", 'echo 0 >"$0" && exec "$@"', str(group / "cgroup.procs")] for group in groups]
    finally:
        for group in groups:
            with suppress(OSError):
                group.rmdir()


def test_a_rank_that_is_killed_for_memory_is_named_as_such(here, small_memory):
    script = here.script(IN_A_COLLECTIVE.format("hog = [torch.ones(2**26) for _ in range(16)]"))
    here.run(*small_memory[0], "ddpjobs", "run", script, "-n", 2, "--dir", "run", code=1)
    reason = here.status()["reason"]
    assert reason.startswith(f"rank 1 on {socket.gethostname()} ran out of memory, and was killed by SIGKILL")
    assert ddpjobs.explain("run").findings[0].cause == "out-of-memory"
    assert set(ddpjobs.load("run").node_memory["limit"]) <= {2**30}


def test_a_run_that_ran_out_of_memory_gets_a_new_launcher_and_a_spare_gives_its_memory_up(here, small_memory):
    """Slurm fails a step at its end if the kernel has ever killed one of its processes for memory."""
    body = """
        import signal, psutil
        from ddpjobs.util.cgroups import available_memory
        with open("monitors", "a") as file:
            print(os.getppid(), file=file)
        if (attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) == 0:
            b"x" * 2**32
        if attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        (spare,) = (one for one in psutil.Process().parent().children() if one.name() == "ddpjobs-spare")
        hog = b"x" * (available_memory() - 2**27)
        spare.wait(120)
    """
    options = "--on-limit", "requeue", "--hang-timeout", "30s", "--dir", "run"
    here.run(*small_memory[0], "ddpjobs", "run", here.script(body), *options)
    first, second, third = Path("monitors").read_text().split()
    assert first != second == third


@pytest.mark.release
def test_another_jobs_lack_of_memory_is_not_given_as_the_reason(here, small_memory):
    hog = [*small_memory[1], "python", "-c", "b'x' * 2**32"]
    script = here.script(f"import subprocess; subprocess.run({hog!r}, check=True)")
    here.run(*small_memory[0], "ddpjobs", "run", script, "--dir", "run", code=1)
    assert here.status()["reason"].endswith("<Signals.SIGKILL: 9>.")


@pytest.mark.release
def test_only_an_error_about_a_lost_process_is_blamed_on_memory(here, small_memory):
    hog = "import subprocess; subprocess.run([sys.executable, '-c', 'bytearray(b\"x\") * 2**32'], check={})\n"
    script = here.script("import sys\n", hog.format("sys.argv[1] == 'lost'"), "raise ValueError('a typo')")
    for case in "lost", "typo":
        here.run(*small_memory[0], "ddpjobs", "run", script, "--dir", case, "--", case, code=1)
    assert "ran out of memory" in here.status("lost")["reason"]
    assert here.status("typo")["reason"].endswith("ValueError: a typo")


def test_a_dead_ranks_child_does_not_keep_the_job_alive(here):
    fault = "os.kill(os.getpid(), 9) if os.fork() else (report(pid=os.getpid()), time.sleep(600))"
    run = ddpjobs.run(here.script(IN_A_COLLECTIVE.format(fault)), ranks=2, hang_timeout="never")
    assert run.reason.startswith(f"rank 1 on {socket.gethostname()} was killed by SIGKILL (signal 9)")
    all_gone(here.reports(2))
