"""Start-up beside torchrun, `status` beside a bare Python, and the records that SIGKILL costs.

start-up: the script starts gloo, wraps one layer in DDP and passes a barrier. The two launchers alternate, after a
round that warms the caches. ddpjobs's time includes the snapshot and results.h5.
status: ten of the 100 runs are real, and the rest are copies of one.
kill: every process of a two-rank job is killed at a seeded random moment. The figure is the time from the end of the
last step that both ranks recorded until the kill.
"""

import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import ddpjobs
from benchmarks.common import BIN, TORCHRUN, spread

FINISHED_RUNS = 100

EMPTY_DDP_SCRIPT = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
dist.barrier()
dist.destroy_process_group()
"""

ENDLESS_SCRIPT = """\
import itertools
import torch
import ddpjobs

job = ddpjobs.init()
model = job.ddp(torch.nn.Linear(64, 1))
for _ in job.steps(itertools.count()):
    job.backward(model(torch.ones(64)).sum())
"""


def time_in_turn(commands: dict[str, list[str | Path]], folder: Path, rounds: int) -> list[float]:
    """Prints and returns each command's median. They take turns, after one round that warms the caches."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
    for name, (_, *times) in seconds.items():
        print(f"  {name:<16} {spread(times, '.3f')}")
    return [statistics.median(times[1:]) for times in seconds.values()]


def start_up(folder: Path, rounds: int) -> bool:
    print("An empty two-rank DDP script, from start to exit")
    (folder / "empty.py").write_text(EMPTY_DDP_SCRIPT)
    ours, theirs = time_in_turn(
        {
            "ddpjobs run": [BIN / "ddpjobs", "run", "empty.py", "-n", "2", "--device", "cpu"],
            "torchrun": [*TORCHRUN, "empty.py"],
        },
        folder,
        rounds,
    )
    print(f"  ratio {ours / theirs:.2f}; the target is 1 or less")
    return ours <= theirs


def status(folder: Path, rounds: int) -> bool:
    print(f"status on {FINISHED_RUNS} finished runs")
    if not (folder / "runs").exists():
        start_up(folder, rounds)
    real = list((folder / "runs").iterdir())
    for number in range(FINISHED_RUNS - len(real)):
        shutil.copytree(real[0], folder / "runs" / f"copy-{number}")
    traced = [sys.executable, "-X", "importtime", "-m", "ddpjobs", "status", "--json"]
    done = subprocess.run(traced, cwd=folder, check=True, capture_output=True, text=True)
    completed = sum(run["state"] == "completed" for run in json.loads(done.stdout))
    heavy = {"torch", "pandas"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    commands: dict[str, list[str | Path]] = {
        "ddpjobs status": [BIN / "ddpjobs", "status"],
        "python -c pass": [sys.executable, "-c", "pass"],
    }
    ours, bare = time_in_turn(commands, folder, rounds)
    print(f"  ratio {ours / bare:.1f}; the target is under 0.5 s")
    print(f"  it listed {completed} completed runs, and imported {', '.join(heavy) or 'neither torch nor pandas'}")
    return ours < 0.5 and not heavy and completed >= FINISHED_RUNS


def loss_at_a_kill(folder: Path, rounds: int) -> bool:
    print("Records lost when every process of a two-rank job gets SIGKILL")
    (script := folder / "endless.py").write_text(ENDLESS_SCRIPT)
    moments, lost = random.Random(0), []
    for number in range(rounds):
        run = ddpjobs.run(script, ranks=2, device="cpu", dir=folder / f"killed-{number}", wait=False)
        while not run.status().step and run.state.active:
            time.sleep(0.1)
        processes = psutil.Process().children(recursive=True)
        time.sleep(moments.uniform(0, 2))
        killed = time.time()
        for process in reversed(processes):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        run.wait()
        steps = run.results().steps
        lost.append(killed - (steps["start"] + steps["seconds"]).groupby(steps["rank"]).max().min())
    print(f"  {spread(lost)}; the target is 2 s at most")
    return bool(max(lost) <= 2)
