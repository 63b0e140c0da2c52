"""As many runs as cores: packed, and started by hand with `&`, beside one run alone.

Each run is gpu-neighbours on CPUs for about 4 s, and its speed is taken while all runs train. Ratios are taken within
a round, whose order is random.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ddpjobs
from benchmarks.common import spread
from concurrent_speed import WARM_UP_STEPS, steps_per_second

JOB = Path(__file__).resolve().parents[1] / "jobs" / "gpu_neighbours.py"
CORES = len(os.sched_getaffinity(0))
ON_CPUS = {"CUDA_VISIBLE_DEVICES": ""}
TRAINING_SECONDS, TRIAL_STEPS = 4, 10
ALONE, PACKED = "alone, on one core", "packed"
MIN_SPEED = 0.9

Way = Callable[[Path, list[str]], list[Path]]
"""From an empty folder and the job's arguments to the folders of its runs, once they have ended."""


def packed(count: int, folder: Path, args: list[str]) -> list[Path]:
    grid = {"seed": range(count)}
    sweep = ddpjobs.sweep(JOB, grid, args, local=True, dir=folder / "sweep", cpus_per_task=1, gpus_per_node=0)
    return [run.dir for run in sweep.runs]


def whole_machine(folder: Path, args: list[str]) -> list[Path]:
    return [ddpjobs.run(JOB, args, ranks=1, dir=folder / "run", gpus_per_node=0).dir]


def by_hand(variables: dict[str, str], folder: Path, args: list[str]) -> list[Path]:
    loop = f'for seed in $(seq 0 {CORES - 1}); do "$@" --seed $seed & done; wait'
    env = os.environ | ON_CPUS | variables
    subprocess.run(["bash", "-c", loop, "-", sys.executable, JOB, *args], cwd=folder, env=env, capture_output=True)
    if len(runs := list(folder.glob("runs/*"))) != CORES:
        raise RuntimeError(f"only {len(runs)} of {CORES} runs started. Try: {sys.executable} {JOB}")
    return runs


WAYS: dict[str, Way] = {
    ALONE: partial(packed, 1),
    "alone, on all cores": whole_machine,
    PACKED: partial(packed, CORES),
    "by hand with &": partial(by_hand, {}),
    "with & and OMP_NUM_THREADS=1": partial(by_hand, {"OMP_NUM_THREADS": "1"}),
}


def train(way: str, folder: Path, steps: int) -> list[ddpjobs.Results]:
    args = ["--max-steps", str(WARM_UP_STEPS + steps), "--epochs", "1000"]
    runs = [ddpjobs.load(run) for run in WAYS[way](Path(tempfile.mkdtemp(dir=folder)), args)]
    for run in runs:
        if run.state != "completed":
            raise RuntimeError(f"{way}: {run.state}, {run.reason}")
    return runs


def packing(folder: Path, rounds: int) -> bool:
    rounds = max(1, rounds * 2 // 3)
    print(f"gpu-neighbours on CPUs, {CORES} runs at once, in {rounds} rounds of about {TRAINING_SECONDS} s of training")
    if given := [name for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if name in os.environ]:
        print(f"  it compares the default threads too, so unset {given[0]}")
        return False
    # Threads that fight for cores make a step many times as long, so a trial gives each way its number of steps.
    trials = {way: steps_per_second(train(way, folder, TRIAL_STEPS)[:1])[0] for way in WAYS}
    steps = {way: max(TRIAL_STEPS, round(speed * TRAINING_SECONDS)) for way, speed in trials.items()}
    speeds: dict[str, list[list[float]]] = {way: [] for way in WAYS}
    for _ in range(rounds):
        for way in random.sample(list(WAYS), len(WAYS)):
            speeds[way].append(steps_per_second(train(way, folder, steps[way])))

    print("  each run's speed while all train, and its ratio to that alone on one core in the same round:")
    ratios = {}
    for way, by_round in speeds.items():
        ratios[way] = [one / alone for runs, (alone,) in zip(by_round, speeds[ALONE], strict=True) for one in runs]
        speed = spread([one for runs in by_round for one in runs], ".1f", " steps/s")
        print(f"  {way:<29} {speed:<29} {'' if way == ALONE else spread(ratios[way], unit='')}".rstrip())
    print(f"  the target for packed runs is {MIN_SPEED} at least")
    return statistics.median(ratios[PACKED]) >= MIN_SPEED
