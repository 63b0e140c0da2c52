"""Restarts inside the allocation, on real ranks."""

import json
import re
import socket
from pathlib import Path

import ddpjobs
from ddpjobs.store.manifest import Fault
from tests.launch.helpers import manifest
from tests.support import is_gone, wait_until, write

MEETS_FAULTS = """
    import signal, time, psutil, torch, ddpjobs
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    was_preloaded = "torch.distributed.checkpoint" in sys.modules
    import torch.distributed.checkpoint as dcp, own_module
    job = ddpjobs.init()
    job.track(model=(model := torch.nn.Linear(1, 1)))
    seen = job.state.setdefault("seen", [])
    if job.is_main:
        facts = dict(monitor=os.getppid(), preloaded=was_preloaded, patched=hasattr(dcp.save, "__wrapped__"))
        with open("starts", "a") as file:
            print(json.dumps(facts | dict(left=job.time_left, own=own_module.PID == os.getpid())), file=file)
    fault, _, when = [*sys.argv[1:], *["none@-1"] * 9][attempt].partition("@")
    for batch in job.steps(job.loader(range(80), global_batch_size=2, num_workers=1)):
        seen += sum(job.comm.allgather(batch.tolist()), [])
        if job.step == int(when) and job.rank == job.world_size - 1:
            if fault == "rank":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "worker":
                next(child for child in psutil.Process().children() if child.name() == "pt_data_worker").kill()
            if fault == "cuda":
                raise RuntimeError("CUDA error: unspecified launch failure")
            assert fault != "bug", "an ordinary exception"
            time.sleep(600)
        model(torch.ones(1)).sum().backward()
    shared = [line.partition("/dev/shm/mpich_")[2] for line in open("/proc/self/maps")]
    report(shared=list(filter(None, shared)), seen=seen, server=psutil.pid_exists(int(os.environ["SERVER"])))
"""


def starts():
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]


def faults():
    return [attempt.fault and attempt.fault.kind for attempt in manifest().attempts]


def test_a_run_outlives_each_kind_of_fault_and_misses_no_sample(here):
    write("own_module.py", "import os\nPID = os.getpid()")
    plan = ["rank@5", "cuda@10", "worker@15", "rank@20", "hang@25"]  # More than max_restarts, each after a checkpoint.
    keys = {"checkpoint_every": "2steps", "hang_timeout": "3s", "time": "10m"}
    server = "tail --pid=$$ -f /dev/null & export SERVER=$!"
    run = ddpjobs.run(here.script(MEETS_FAULTS), plan, ranks=2, dir="run", setup=server, **keys)
    assert run.state == "completed", run.reason
    assert faults() == ["killed", "gpu-error", "loader-worker", "killed", "hang", None]
    assert manifest().attempts[0].fault == Fault(kind="killed", host=socket.gethostname(), step=5)
    for rank in here.reports(2):
        assert (sorted(rank["seen"]), rank["server"]) == (list(range(80)), True)
        assert [name.endswith(" (deleted)\n") for name in rank["shared"]] == [True]  # No kill can leave it behind.
    assert [start["preloaded"] for start in starts()] == [False, True, True, True, True, False]
    assert len({start["monitor"] for start in starts()}) == 2  # Only the hang needs a new launcher.
    assert all(start["patched"] and start["own"] for start in starts())
    assert [start["left"] for start in starts()] == sorted((start["left"] for start in starts()), reverse=True)
    assert all(is_gone(start["monitor"]) for start in starts())
    assert run.results().steps.query("rank == 0")["step"].tolist() == list(range(40))


def test_a_packed_run_is_not_restarted_after_an_exception_or_the_same_fault_at_the_same_step(here):
    write("own_module.py", "import os\nPID = os.getpid()")
    script = here.script("import sys; sys.argv[1:] = sys.argv[2].split('+')\n", MEETS_FAULTS)
    grid = {"plan": ["bug@5", "rank@5+rank@5"]}
    bug, twice = ddpjobs.sweep(script, grid, local=True, checkpoint_every="2steps", wait=True).runs
    assert (bug.state, bug.status().attempts) == ("failed", 1)
    assert bug.reason.endswith("an ordinary exception")
    assert (twice.state, twice.status().attempts) == ("failed", 2)
    assert twice.reason.endswith("The run was not restarted: it has failed in the same way at step 5 twice in a row.")


def test_a_job_whose_node_keeps_failing_is_requeued_without_that_node(login):
    body = """
        import signal, socket
        if not os.path.exists("bad"):
            open("bad", "w").write(socket.gethostname())
        if open("bad").read() == socket.gethostname():
            os.kill(os.getpid(), signal.SIGKILL)
    """
    options = "--on-limit", "requeue", "--max-restarts", 1, "--dir", "run"
    login.ddpjobs("submit", login.script(body), *options)
    log = login.folder / "run/logs/launcher.log"
    wait_until(lambda: log.exists() and "goes on without" in log.read_text())
    record = login.run("scontrol", "show", "job", manifest().job_id).stdout
    assert re.search(r"ExcNodeList=(\S+)", record)[1] == Path("bad").read_text()
    assert [attempt.is_restart for attempt in manifest().attempts[:2]] == [False, True]


def test_a_preloaded_import_sees_the_scripts_variables_and_leaves_the_random_numbers_as_they_were(here):
    library = "import os, random\nSEEN, ID = os.environ['CHOICE'], random.getrandbits(24)"
    write("site-packages/evaluate.py", library)
    body = """
        sys.path.insert(0, "site-packages")
        import random, types
        from ddpjobs.rank.monitor.preload import ImportWatcher, Preloader
        generator = types.SimpleNamespace(get_state=list)
        sys.modules["numpy"] = types.SimpleNamespace(random=generator)
        sys.modules["torch"] = types.SimpleNamespace(get_rng_state=lambda: memoryview(b""))
        sys.meta_path.insert(0, watcher := ImportWatcher())

        def attempt():
            os.environ["CHOICE"] = "the script's"
            import evaluate
            del os.environ["CHOICE"]
            return evaluate.SEEN, random.random()

        random.seed(0)
        watcher.note_start_of_script()
        first, imports = attempt(), watcher.take()
        del sys.modules["evaluate"]
        preloader = Preloader()
        preloader._early_modules = set(sys.modules)
        preloader.load(imports)
        assert "evaluate" in sys.modules and "CHOICE" not in os.environ
        random.seed(0)
        preloader.catch_up()
        assert attempt() == first
    """
    here.run("python", here.script(body))


def test_the_scripts_own_module_with_a_librarys_name_is_neither_preloaded_nor_replaced(here):
    for name in "evaluate.py", "datasets.py", "site-packages/datasets.py":
        write(name, "")
    write("site-packages/peft.py", "import datasets")
    body = """
        from ddpjobs.rank.monitor.preload import ImportWatcher, Preloader
        sys.path.insert(1, "site-packages")
        sys.meta_path.insert(0, watcher := ImportWatcher())
        import evaluate
        own = watcher.take()
        import peft
        library = watcher.take()
        del sys.modules["evaluate"], sys.modules["peft"], sys.modules["datasets"]
        Preloader().load(own)
        assert own and "evaluate" not in sys.modules
        del sys.path[0]
        Preloader().load(library)
    """
    done = here.run("python", here.script(body), code=1)
    assert done.stderr.endswith("datasets.py, but the script must get its own datasets\n")
