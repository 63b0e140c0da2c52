"""What watching costs, beside bare torchrun, torch.profiler and CodeCarbon, and what it does to a rank's memory."""

import random
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import ddpjobs
from benchmarks.common import BIN
from benchmarks.turns import SCRIPT, Contender

CODECARBON = "codecarbon==3.3.3"
WIDTH, STEP_SECONDS, TURNS = 128, 0.01, 16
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


def one_launch(
    folder: Path, ways: Mapping[str, Way], shape: Sequence[int], ranks: int, turns: int
) -> dict[str, list[float]]:
    """Each way's seconds of a step, turn by turn. The order is drawn anew for each."""
    with ExitStack() as stack:
        jobs = {}
        for name, (launcher, watcher) in random.sample(list(ways.items()), len(ways)):
            jobs[name] = Contender(folder, launcher, [watcher, *shape], ranks)
            stack.callback(jobs[name].end)
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(turns):
            for name in random.sample(list(jobs), len(jobs)):
                seconds[name].append(jobs[name].take_turn())
    return seconds


def with_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean over launches, and a 95% interval for it by the bootstrap."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return statistics.mean(values), low, high


def compare(folder: Path, shape: Sequence[int], ranks: int, rounds: int, turns: int) -> dict[str, tuple[float, ...]]:
    """Prints and returns what each way adds to bare torchrun's step, as a share of it."""
    launches = [one_launch(folder, ways(folder, ranks), shape, ranks, turns) for _ in range(rounds)]
    bare = statistics.median(step for launch in launches for step in launch["torchrun"])
    print(
        f"  {'torchrun':<16} {bare * 1e6:.0f} us a step; {rounds} launches of {turns} turns; means, with 95% intervals"
    )
    added: dict[str, tuple[float, ...]] = {}
    for name in list(launches[0])[1:]:
        shares = [float(np.median(np.divide(launch[name], launch["torchrun"]))) - 1 for launch in launches]
        mean, low, high = added[name] = with_interval(shares)
        print(
            f"  {name:<16} {mean:+.2%} ({low:+.2%} to {high:+.2%}),"
            f" or {mean * bare * 1e6:+.0f} us ({low * bare * 1e6:+.0f} to {high * bare * 1e6:+.0f})"
        )
    return added


def overhead(folder: Path, rounds: int) -> bool:
    print("Watching a 10 ms step of a four-layer network, on two ranks")
    bare, length = {"torchrun": ways(folder, 2)["torchrun"]}, 20
    for _ in range(3):
        seconds = statistics.median(one_launch(folder, bare, [WIDTH, length, 50], 2, 3)["torchrun"])
        length = max(1, round(length * STEP_SECONDS / seconds))
    cost, *_ = compare(folder, [WIDTH, length, 100], 2, rounds, TURNS)["ddpjobs"]
    print("  the target is 1% at most")
    return cost <= 0.01


def empty_step(folder: Path, rounds: int) -> bool:
    print("Watching an empty step, on one rank")
    added = compare(folder, [1, 0, 2000], 1, rounds, TURNS // 2)
    return added["ddpjobs"][0] < added["torch.profiler"][0]


def memory(folder: Path, rounds: int) -> bool:
    print("A rank's resident memory over a million steps")
    (script := folder / "million.py").write_text(MILLION_STEPS)
    results = ddpjobs.run(script, device="cpu", cpus_per_task=1, dir=folder / "million").results()
    steps, samples = results.steps, results.processes.query("role == 'rank'")
    sizes = np.interp(steps["start"].iloc[[100_000, 500_000, -1]], samples["time"], samples["memory"]) / 1e6
    print(f"  {len(steps)} steps; after a tenth, half and all of them: {', '.join(f'{mb:.1f}' for mb in sizes)} MB")
    print("  the target is to grow by 2% at most")
    return len(steps) == 10**6 and bool(sizes[-1] <= 1.02 * sizes[0])
