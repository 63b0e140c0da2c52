"""How much of a 60 s limit is used, beside the rule that people write by hand.

Two ranks take steps of 10 to 500 ms, in epochs of 4 to 15 s, and save in 0 to 3 s. Steps and saves get their length
from a sleep. Times count from the start of the command. About seven runs overlap, so starts and exits are slower and
less even than on an idle machine.
"""

import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import BIN, TORCHRUN, spread

LIMIT = 60
RUNS = 20
STAGGER_SECONDS = 9.0
"""Runs overlap, since their steps mostly sleep. They start apart, since a start takes both cores."""

HEAD = """\
import itertools, os, random, sys, time
import torch, torch.distributed as dist

step_seconds, save_seconds, steps, started, out = *map(float, sys.argv[1:5]), sys.argv[5]
draws = random.Random(os.environ["RANK"])
trained_until = 0

class SlowDisk:
    def state_dict(self):
        time.sleep(save_seconds if trained_until else 0)  # job.track also looks at the state before the first step.
        return {}
    def load_state_dict(self, state):
        pass

def step():
    global trained_until
    time.sleep(step_seconds * draws.uniform(0.8, 1.2))
    model(torch.ones(8)).sum().backward()
    trained_until = time.time() - started

def report():
    if os.environ["RANK"] == "0":
        open(out, "w").write(str(trained_until))
"""
OURS = """\
import ddpjobs
job = ddpjobs.init()
model = job.ddp(torch.nn.Linear(8, 1))
job.track(model=model, disk=SlowDisk())
try:
    for epoch in job.epochs(10**6):
        for _ in job.steps(range(int(steps))):
            step()
        time.sleep(0.5)
finally:
    report()
"""
BY_HAND = f"""\
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
epochs, goes_on = [], torch.ones(1)
while goes_on:
    began = time.time()
    for _ in range(int(steps)):
        step()
    time.sleep(0.5)
    epochs.append(time.time() - began)
    goes_on[0] = time.time() - started + sum(epochs[-3:]) / len(epochs[-3:]) < {LIMIT}
    dist.broadcast(goes_on, 0)
SlowDisk().state_dict()
report()
dist.destroy_process_group()
"""


class Outcome(NamedTuple):
    trained: float
    """The end of the last step, as a share of the limit."""
    seconds: float
    code: int


def _run(folder: Path, name: str, command: list[str | Path], step: float, save: float, steps: int) -> Outcome:
    started = time.time()
    args = [str(step), str(save), str(steps), str(started), name]
    code = subprocess.run([*command, *args], cwd=folder, capture_output=True).returncode
    seconds = time.time() - started
    return Outcome(float((folder / name).read_text()) / LIMIT, seconds, code)


def _ours(folder: Path, *options: str) -> list[str | Path]:
    (folder / "limited.py").write_text(HEAD + OURS)
    return [BIN / "ddpjobs", "run", "limited.py", "-n", "2", "--device", "cpu", "-t", f"{LIMIT}s", *options, "--"]


def use_of_the_limit(folder: Path, rounds: int) -> bool:
    print(f"{RUNS} two-rank runs with a limit of {LIMIT} s, steps of 10 to 500 ms and saves of up to 3 s")
    (folder / "by_hand.py").write_text(HEAD + BY_HAND)
    commands = {"ddpjobs": _ours(folder), "by hand": [*TORCHRUN, "by_hand.py"]}
    draws = random.Random(0)
    with ThreadPoolExecutor(2 * RUNS) as pool:
        futures = {name: [] for name in commands}  # type: ignore[var-annotated]
        for number in range(RUNS):
            step = 0.01 * 50 ** (number / (RUNS - 1))
            case = step, draws.uniform(0, 3), round(draws.uniform(4, 15) / step)
            for name, command in commands.items():
                futures[name].append(pool.submit(_run, folder, f"{name}-{number}", command, *case))
                time.sleep(STAGGER_SECONDS)
    outcomes = {name: [future.result() for future in futures[name]] for name in commands}
    for name, runs in outcomes.items():
        print(
            f"  {name:<8} trained until {spread([100 * run.trained for run in runs], '.1f', '%')};"
            f" exited after {spread([run.seconds for run in runs], '.1f')};"
            f" {sum(run.seconds > LIMIT for run in runs)} overran"
        )
    print("  the target is no overrun, and a median of 85% or more")
    ours = outcomes["ddpjobs"]
    in_time = all(run.seconds <= LIMIT and run.code == 75 for run in ours)
    return in_time and statistics.median(run.trained for run in ours) >= 0.85


def long_save(folder: Path, rounds: int) -> bool:
    print(f"A save of 20 s in a limit of {LIMIT} s")
    resume: list[str | Path] = [BIN / "ddpjobs", "resume", "long-save", "--"]
    cases = {
        "requeue": (_ours(folder, "--dir", "long-save"), 75),
        "resumed": (resume, 75),
        "stop": (_ours(folder, "--on-limit", "stop"), 0),
    }
    met = []
    for name, (command, code) in cases.items():
        run = _run(folder, name, command, 0.1, 20, 50)
        print(f"  {name:<8} trained until {run.trained:.1%}; exited after {run.seconds:.1f} s with code {run.code}")
        met.append(run.seconds <= LIMIT and run.code == code)
    return all(met)
