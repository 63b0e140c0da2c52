"""How soon a job answers a crash or a stop request, and what the vote costs.

crash: from the fault in one of two ranks, each with a DataLoader worker, until the command has exited and its output is
closed. stop: from job.stop or SIGTERM on one of two ranks until it has saved and its loop has ended.
"""

import statistics
import subprocess
import time
from pathlib import Path

import ddpjobs
from benchmarks.common import BIN, TORCHRUN, spread

CRASHING = """\
import os, signal, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
for step in torch.utils.data.DataLoader(range(100), num_workers=1):
    if step == 20 and dist.get_rank() == 1:
        with open("crashed", "w") as file:
            file.write(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "SIGKILL" else 1 / 0
    model(torch.ones(8)).sum().backward()
"""

STOPPING = """\
import itertools, os, random, signal, sys, time
import torch, ddpjobs

job = ddpjobs.init()
how, step_seconds, seed = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
model = job.ddp(torch.nn.Linear(8, 1))
when = 3 + int(random.Random(seed).uniform(1, 2) / step_seconds)
job.track(model=model)
try:
    for step in job.steps(itertools.count()):
        if step == when and job.rank == 1:
            asked = time.time()
            job.stop() if how == "job.stop" else os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(step_seconds)
        model(torch.ones(8)).sum().backward()
finally:
    if job.rank == 1:
        job.log(seconds=time.time() - asked, steps=job.step - when)
"""

VOTING = """\
import sys, time
from array import array
import torch, ddpjobs
from ddpjobs.stopping.controller import StopController
from mpi4py import MPI

spent = [0.0]
def timed(vote):
    def call(*args, **kwargs):
        start = time.perf_counter()
        decision = vote(*args, **kwargs)
        spent[0] += time.perf_counter() - start
        return decision
    return call
StopController.after_step = timed(StopController.after_step)
StopController.at_boundary = timed(StopController.at_boundary)

job = ddpjobs.init()
step_seconds, steps = float(sys.argv[1]), int(sys.argv[2])
model, matrix = job.ddp(torch.nn.Linear(64, 1)), torch.ones(64, 64)
def step():
    end = time.perf_counter() + step_seconds
    while time.perf_counter() < end:
        matrix @ matrix
    model(matrix).sum().backward()

job.barrier()
for epoch in job.epochs(1):
    for _ in job.steps(range(steps)):
        step()
ours, spent[0] = spent[0], 0.0
blocking = timed(lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array("d", [0.0]), MPI.MAX))
for _ in range(steps):
    step()
    blocking()
job.log(ours=1e6 * ours / steps, blocking=1e6 * spent[0] / steps)
"""


def crash(folder: Path, rounds: int) -> bool:
    print("From one rank's crash to the exit of the command, on two ranks")
    (folder / "crashing.py").write_text(CRASHING)
    commands: dict[str, list[str | Path]] = {
        "ddpjobs run": [BIN / "ddpjobs", "run", "crashing.py", "-n", "2", "--device", "cpu", "--"],
        "torchrun": [*TORCHRUN, "crashing.py"],
    }
    met = True
    for fault in ("exception", "SIGKILL"):
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                subprocess.run([*command, fault], cwd=folder, capture_output=True)
                seconds[name].append(time.time() - float((folder / "crashed").read_text()))
        ours, theirs = seconds.values()
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"  {fault:<10} {spread(ours)}; torchrun {spread(theirs)}; ratio {ratio:.2f}; the target is 5 s")
        met &= max(ours) <= 5
    return met


def _logged(folder: Path, script: str, *args: object) -> dict[str, list[float]]:
    (file := folder / "measured.py").write_text(script)
    run = ddpjobs.run(file, args, ranks=2, device="cpu", time="1h", dir=folder / f"run-{time.time_ns()}")
    if run.state.died:
        raise RuntimeError(run.reason)
    return {str(name): rows["value"].tolist() for name, rows in run.results().metrics.groupby("name")}


def stop_request(folder: Path, rounds: int) -> bool:
    print("From a stop request on one rank to the end of its loop; the target is 1 s or two steps")
    met = True
    for step in (0.002, 0.03, 0.15, 0.35, 0.8):
        runs = [_logged(folder, STOPPING, ("job.stop", "SIGTERM")[seed % 2], step, seed) for seed in range(rounds)]
        seconds, steps = ([run[name][0] for run in runs] for name in ("seconds", "steps"))
        print(f"  steps of {step * 1000:3.0f} ms: {spread(seconds)}, {spread(steps, '.0f', ' steps')}")
        met &= all(took <= 1 or count <= 2 for took, count in zip(seconds, steps, strict=True))
    return met


def vote(folder: Path, rounds: int) -> bool:
    print("Time in the vote for each step, on two ranks; the target is under 20 us")
    met = True
    for step, steps in ((0.002, 2000), (0.01, 1000), (0.1, 100)):
        runs = [_logged(folder, VOTING, step, steps) for _ in range(max(1, rounds // 3))]
        ours, theirs = ([statistics.mean(run[name]) for run in runs] for name in ("ours", "blocking"))
        print(
            f"  steps of {step * 1000:3.0f} ms: {spread(ours, '.1f', ' us')};"
            f" a blocking Allreduce {spread(theirs, '.0f', ' us')};"
            f" ratio {statistics.median(ours) / statistics.median(theirs):.2f}"
        )
        met &= statistics.median(ours) < 20
    return met
