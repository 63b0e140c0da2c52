"""What watching costs, beside bare torchrun, torch.profiler and CodeCarbon, and what it does to a rank's memory."""

import random
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from scipy import stats

import ddpjobs
from benchmarks.common import BIN
from benchmarks.turns import SCRIPT, Contender

CODECARBON = "codecarbon==3.3.3"
WIDTH, STEP_SECONDS, TURNS = 128, 0.01, 32
STEPS_IN_A_TURN = 90
"""Just under a second. A sampler's time is up whenever a turn begins, so in a longer turn it would run twice."""
MILLION_STEPS = """\
import itertools, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for epoch in range(1000):
    for batch in torch.utils.data.DataLoader(torch.ones(1000, 1)):
        model(batch).backward()
        optimizer.step()
"""

Way = tuple[Sequence[str | Path], str]
"""A launcher, and what the script is to watch itself with."""
Round = dict[str, float]
"""The seconds of a step, by way."""


def ways(folder: Path, ranks: int) -> dict[str, Way]:
    (folder / "turns.py").write_text(SCRIPT)
    if not (peer := folder / ".codecarbon").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--target", peer, CODECARBON], check=True, capture_output=True
        )
    torchrun: list[str | Path] = [BIN / "torchrun", "--standalone", "--nproc-per-node", str(ranks), "turns.py"]
    return {
        "torchrun": (torchrun, "none"),
        "ddpjobs": ([BIN / "ddpjobs", "run", "turns.py", "-n", str(ranks), "-c", "1", "--device", "cpu", "--"], "none"),
        "torch.profiler": (torchrun, "profiler"),
        "CodeCarbon": (torchrun, f"codecarbon={peer}"),
    }


def one_launch(folder: Path, ways: Mapping[str, Way], shape: Sequence[int], ranks: int, turns: int) -> list[Round]:
    """The order is drawn anew for each round. The two that are hardest to tell apart get the most turns."""
    with ExitStack() as stack:
        jobs = {}
        for name, (launcher, watcher) in random.sample(list(ways.items()), len(ways)):
            jobs[name] = Contender(folder, launcher, [watcher, *shape], ranks)
            stack.callback(jobs[name].end)
        fields = [list(jobs) if turn % 4 == 0 else list(jobs.keys() & {"torchrun", "ddpjobs"}) for turn in range(turns)]
        return [{name: jobs[name].take_turn() for name in random.sample(names, len(names))} for names in fields]


def compare(folder: Path, shape: Sequence[int], ranks: int, launches: int, turns: int) -> dict[str, float]:
    """Prints and returns what each way adds to bare torchrun's step, as a share of it."""
    contenders, added = ways(folder, ranks), {}
    timings = [one_launch(folder, contenders, shape, ranks, turns) for _ in range(launches)]
    bare = statistics.mean(one["torchrun"] for launch in timings for one in launch)
    print(f"  {'torchrun':<16} {bare * 1e6:.0f} us a step. Means of {launches} launches, with 95% intervals:")
    for name in list(contenders)[1:]:
        pairs = [[one[name] / one["torchrun"] for one in launch if name in one] for launch in timings]
        shares = [statistics.geometric_mean(ratios) - 1 for ratios in pairs]
        mean = added[name] = statistics.mean(shares)
        low, high = stats.t.interval(0.95, launches - 1, mean, stats.sem(shares))
        print(
            f"  {name:<16} {mean:+.2%} ({low:+.2%} to {high:+.2%}),"
            f" or {mean * bare * 1e6:+.0f} us ({low * bare * 1e6:+.0f} to {high * bare * 1e6:+.0f})"
        )
    return added


def overhead(folder: Path, rounds: int) -> bool:
    print("Watching a 10 ms step of a four-layer network, on two ranks")
    bare, length = {"torchrun": ways(folder, 2)["torchrun"]}, 20
    for _ in range(2):
        seconds = statistics.median(one["torchrun"] for one in one_launch(folder, bare, [WIDTH, length, 50], 2, 5))
        length = max(1, round(length * STEP_SECONDS / seconds))
    cost = compare(folder, [WIDTH, length, STEPS_IN_A_TURN], 2, rounds, TURNS)["ddpjobs"]
    print("  the target is 1% at most")
    return cost <= 0.01


def empty_step(folder: Path, rounds: int) -> bool:
    print("Watching an empty step, on one rank")
    added = compare(folder, [1, 0, 1500], 1, rounds, TURNS // 2)
    return added["ddpjobs"] < added["torch.profiler"]


def memory(folder: Path, rounds: int) -> bool:
    print("A rank's resident memory over a million steps")
    (script := folder / "million.py").write_text(MILLION_STEPS)
    results = ddpjobs.run(script, device="cpu", cpus_per_task=1, dir=folder / "million").results()
    steps, samples = results.steps, results.processes.query("role == 'rank'")
    sizes = np.interp(steps["start"].iloc[[100_000, 500_000, -1]], samples["time"], samples["memory"]) / 1e6
    print(f"  {len(steps)} steps; after a tenth, half and all of them: {', '.join(f'{mb:.1f}' for mb in sizes)} MB")
    print("  the target is to grow by 2% at most")
    return len(steps) == 10**6 and bool(sizes[-1] <= 1.02 * sizes[0])
