"""scripts/gpu-check on the double of a GPU, and its parts that must work when a real one misbehaves."""

import importlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import ddpjobs
from tests.doubles import async_gpu
from tests.support import ROOT, Host, is_gone, wait_until, write

GPU_CHECK = ROOT / "scripts" / "gpu-check"
WHATEVER_THE_SPEED = [
    "the recorded GPU",
    "host syncs in a step",
    *(
        f"{script}: {what}"
        for script in ("torch.compile and CUDA graphs", "FSDP2 on one rank", "Trainer", "Lightning")
        for what in ("result", "records")
    ),
    "Trainer's host syncs at the script's train() line",
    "a script's own CUDA_VISIBLE_DEVICES",
    "a stop by signal",
    "a resume with convolutions and AMP",
    "its logged losses",
    "NCCL's start: the transport",
    "the network probe",
    "checksums of the ranks' weights",
    "a peer that never comes to NCCL's start",
    "a peer that never comes to a collective",
    "the flight recorder",
    "error of fp16 gradients",
    "error of bf16 gradients",
]
BY_THE_CLOCK = {
    **{f"{phase}, against torch.profiler": r"[\d.]+ ms" for phase in ("forward", "backward", "optimizer")},
    "those steps in the imported trace": r"[\d.]+ ms",
    "step, against the job's clock": r"[\d.]+ ms",
    "data, with N ms of loading behind the kernels": r"[\d.]+ ms",
    "energy, against NVML's counter": r"[\d.]+ J",
    "power, against that counter": r"[\d.]+ W",
    "a bf16 transformer": ".+",
    "GPU causes left unchecked": "none",
    "the cost of watching": r"[-+][\d.]+% on a step of [\d.]+ ms",
    "planted host syncs": ".+",
    "gain without the host syncs": r"[\d.]+x",
    "planted slow input": ".+",
    "gain from num_workers=N": r"[\d.]+x",
    "two jobs on one GPU": ".+",
    "gain from a GPU of its own": r"[\d.]+x",
    "a delay in rank N's forward": r"-?[\d.]+ ms",
    "that delay in rank N's sync": r"-?[\d.]+ ms",
    "an exit with NCCL in a live graph": r"completed after [\d.]+ s",
}
"""What each must have measured. A loaded machine can change its verdict."""
FASTER_IMPORTS = """
    import gc
    gc.set_threshold(1_000_000)  # The collector takes a quarter of each process's start.
    __file__ = {double!r}
    exec(compile(open(__file__).read(), __file__, "exec"))
"""


def table_in(output):
    """Measured and verdict, by the check."""
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return {re.sub(r"(?<=[ =])\d+", "N", row[0]): (row[1], row[-1]) for row in rows[1:]}


def check_on_the_double(here, driver, *names):
    """Without the packages for Slurm and the command line, which a machine with a GPU may lack."""
    env = driver.env | async_gpu.environment(layer_seconds=0.002, sync_seconds=0.0005, spins=False)
    write(driver.folder / "mode-0", "0")
    write("site/submitit.py", "raise ImportError"), write("site/typer.py", "raise ImportError")
    write("site/sitecustomize.py", FASTER_IMPORTS.format(double=f"{env['PYTHONPATH']}/sitecustomize.py"))
    env |= {"PYTHON": sys.executable, "PYTHONPATH": str(here.folder / "site")}
    return here.run(GPU_CHECK, "--small", "--minutes", 60, "--dir", "out", *names, env=env, code=None)


def test_a_named_check_runs_alone_and_measures(here, driver):
    done = check_on_the_double(here, driver, "host-syncs")
    table = table_in(done.stdout)
    assert table.keys() == {"planted host syncs", "host syncs in a step", "gain without the host syncs"}, done
    assert table["host syncs in a step"][1] == "pass"


@pytest.mark.release
@pytest.mark.timeout(1800)
def test_every_check_runs_and_measures_on_the_double(here, driver):
    done = check_on_the_double(here, driver)
    table, output = table_in(done.stdout), done.stdout + done.stderr
    assert table.keys() == {*WHATEVER_THE_SPEED, *BY_THE_CLOCK}, output
    assert [check for check in WHATEVER_THE_SPEED if table[check][1] != "pass"] == [], output
    assert [check for check, form in BY_THE_CLOCK.items() if not re.fullmatch(form, table[check][0])] == [], output
    verdicts = {verdict for _, verdict in table.values()}
    assert verdicts <= {"pass", "FAIL"}, output
    assert done.returncode == ("FAIL" in verdicts)
    assert done.stdout.endswith(saved := Path("out/table.md").read_text())
    assert saved.startswith("1 x Test double, driver unknown, torch 2.")
    healthy = ddpjobs.load("out/healthy/transformer-0")
    assert healthy.clocks["time"].max() > healthy.steps["start"].max(), "one rank's exit would count as `other`"


def test_without_a_gpu_it_says_so(here):
    done = here.run(GPU_CHECK, env={"PYTHON": sys.executable}, code=2)
    assert "finds no GPU. Run this on a machine with an NVIDIA GPU" in done.stderr


def test_a_python_that_is_too_old_is_refused_before_anyone_fetches_wheels_for_it(here):
    older = "import sys; sys.version_info = (3, 10, 12); exec(sys.argv[-1])"
    write("python3.10", f'#!/bin/sh\nexec {sys.executable} -c "{older}" "$@"\n').chmod(0o755)
    assert "is not Python 3.11 or newer" in here.run(GPU_CHECK, env={"PYTHON": "./python3.10"}, code=2).stderr


def test_a_python_that_lacks_packages_is_told_all_that_it_lacks_and_how_to_bring_them(here):
    here.run(sys.executable, "-m", "venv", "--without-pip", "bare")
    done = here.run(GPU_CHECK, env={"PYTHON": "bare/bin/python"}, code=2)
    (command,) = re.findall(r"pip download .* -d wheels (.*)", done.stderr)
    assert {"mpi4py", "mpich", "msgspec", "nvidia-ml-py"} <= set(command.split())
    assert not Path("runs").exists()


def with_the_checks(program, code=0):
    """The output of a program that may import them. They fork, which a process of pytest should not."""
    env = {"PYTHONPATH": str(ROOT / "scripts")}
    with Host(Path.cwd()) as host:
        return host.run(sys.executable, write("program.py", program), env=env, code=code).stdout


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = "measuring", "packages", "table"
    return SimpleNamespace(**{name: importlib.import_module(f"gpu_checks.{name}") for name in names})


@pytest.mark.slow
def test_checks_that_the_gpus_mode_forbids_say_why_and_do_not_pass():
    program = """
        import pathlib, sys, time
        from gpu_checks import checks

        facts = dict(gpu="GPU", entries=["0"], is_exclusive=True, driver="1", torch="2", nccl="3")
        checks.run_plainly = lambda job: facts
        sys.exit(checks.run_checks(["shared-gpu", "nccl"], pathlib.Path.cwd(), time.monotonic(), 600, small=False))
    """
    why = "it needs two processes on the GPU, whose compute mode admits one"
    assert table_in(with_the_checks(program, code=1)) == {"shared-gpu": (why, "not run"), "nccl": (why, "not run")}


@pytest.mark.slow
def test_wheels_go_into_an_environment_that_still_has_the_pythons_own_packages(parts, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"])
    with zipfile.ZipFile(wheel := tmp_path / "brought-1-py3-none-any.whl", "w") as archive:
        archive.writestr("brought.py", "")
        archive.writestr("brought-1.data/data/lib/libbrought.so", "")
        archive.writestr("brought-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: brought\nVersion: 1\n")
        archive.writestr("brought-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("brought-1.dist-info/RECORD", "")
    python = parts.packages.python_with([wheel], tmp_path / "venv")
    prefix = subprocess.check_output([python, "-c", "import brought, msgspec, sys; print(sys.prefix)"], text=True)
    assert Path(prefix.strip(), "lib", "libbrought.so").exists()


HANGS = """
    import os, subprocess, sys, time
    from pathlib import Path
    from gpu_checks import runner
    from gpu_checks.table import judged, markdown

    def hangs():
        detached = "setsid sleep 600 >/dev/null 2>&1 & echo $! > ../orphan; echo the last words > job.log"
        subprocess.run(detached, shell=True)
        yield judged("first half", "1", "1", True)
        time.sleep(600)

    def dies():
        yield os._exit(1)

    def meets(own, other):
        Path("..", own + "-is-here").touch()
        while not Path("..", other + "-is-here").exists():
            time.sleep(0.01)
        yield judged(own, "met", "met", True)

    class Clock:  # The test decides when time is up.
        now = 0
        monotonic = classmethod(lambda clock: clock.now)

    runner.time = Clock
    runner.wait = lambda *_: time.sleep(0.01)
    tasks = [
        runner.Task("hangs", hangs, 100),
        runner.Task("dies", dies, 100),
        runner.Task("raises", lambda: [1 / 0], 100),
        runner.Task("left", lambda: meets("left", "right"), 100, is_alone=False),
        runner.Task("right", lambda: meets("right", "left"), 100, is_alone=False),
        runner.Task("hangs-too", hangs, 1000),
        runner.Task("late", dies, 100),
    ]
    rows = []
    for task, row in runner.run_tasks(tasks, Path.cwd(), deadline=400, at_once=2):
        print(row)
        rows.append(row)
        if row.check == "first half":
            Clock.now += 200
    print(markdown("", rows))
"""


@pytest.mark.slow
def test_a_check_that_hangs_or_crashes_keeps_its_rows_leaves_no_process_and_stops_no_other():
    output = with_the_checks(HANGS)
    assert table_in(output) == {
        "first half": ("1", "pass"),
        "hangs": ("killed after 100 s", "ERROR"),
        "dies": ("the check's process died", "ERROR"),
        "raises": ("ZeroDivisionError('division by zero')", "ERROR"),
        "left": ("met", "pass"),
        "right": ("met", "pass"),
        "hangs-too": ("killed after 200 s", "ERROR"),
        "late": ("no time was left", "not run"),
    }
    assert "| the last words" in output
    wait_until(lambda: is_gone(int(Path("orphan").read_text())))


@pytest.mark.parametrize(("measured", "verdict"), [(10.4, "pass"), (10.6, "FAIL"), (float("nan"), "FAIL")])
def test_a_figure_passes_only_near_the_known_one(parts, measured, verdict):
    assert parts.table.near("step", measured, 10, "ms", 0.05).verdict == verdict


def test_an_error_message_stays_in_its_cell(parts):
    table = parts.table.markdown("", [parts.table.not_run("fsdp2", "a | b\n<c>" + "d" * 999)])
    (row,) = [line for line in table.splitlines() if "fsdp2" in line]
    assert row.startswith("| fsdp2 | a \\| b \\<c>ddd")
    assert row.endswith("d... |  | not run |")


def test_a_kernel_counts_for_the_block_that_launched_it_however_late_it_runs(parts):
    def event(category, start, length, name="", **arguments):
        return {"cat": category, "name": name, "ts": start, "dur": length, "args": arguments}

    events = [
        event("user_annotation", 0, 100, "forward"),
        event("user_annotation", 100, 100, "backward"),
        event("gpu_user_annotation", 0, 9000, "forward"),
        event("cuda_runtime", 10, 1, correlation=1),
        event("cuda_driver", 20, 1, correlation=2),
        event("cuda_runtime", 110, 1, correlation=3),
        event("gpu_memset", 1000, 500, correlation=1),
        event("kernel", 2000, 1000, correlation=2),
        event("kernel", 3000, 4000, correlation=3),
        event("kernel", 50, 10, correlation=4),
        {"ph": "M", "name": "process_name"},
    ]
    assert parts.measuring.gpu_spans(events, ["forward", "backward"]) == {"forward": [2], "backward": [4]}
