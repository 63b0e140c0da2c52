"""Times each method, as tuning.py has tuned it, until it reaches the final held-out loss of one node with that seed.

A node is one rank on one core, and one node alone runs without DDP. Evaluations are left out of every time, and one
node's time too ends when it first reaches that loss. The link is throttled so that an all-reduce takes five times a
step's computing, which makes an epoch of plain DDP on two nodes three times as long as on one.

One node also trains with twice the batch, as two nodes do, and the shorter of its two times counts.
"""

import json
import math
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import ddpjobs
from benchmarks.common import is_on_the_cluster, spread
from benchmarks.remedies import throttled
from benchmarks.what_ifs import Trials
from ddpjobs.analysis.model.allreduce import PAYLOAD_SHARE

HERE = Path(__file__).parent
METHODS = {
    "plain DDP": "DDP",
    "torch's fp16 hook": "DDP",
    "compress and accumulate": "accumulate",
    "torch's post-local SGD": "post-local SGD",
    "sync_every": "sync_every",
    "sync_every and compress": "sync_every",
}
"""Each with its entry in tuned.json."""
SEEDS = 1, 2, 3
ACCUMULATE = 4
EXCHANGE_IN_STEPS = 5
BURST = "16kb"
"""Far below the gradients' size, or a rare exchange would pass the throttle at full speed."""
MAX_TIME = 5
"""As a multiple of one node's."""
MARGIN = 1.1
"""Lengthens each schedule that was fitted to one seed's target, so that it does not end above another seed's."""
TARGET = 1.5
WHAT_IFS = {"language": (100, (4, 32)), "images": (200, (8, 64))}
"""For each task, the link's Mbit/s and the periods to rerun with."""

Curve = list[tuple[int, float, float]]


def _submit(folder: Path, script: str, args: list[object], **keys: Any) -> ddpjobs.Run:
    run = ddpjobs.submit(
        HERE / script, args, dir=Path(tempfile.mkdtemp(dir=folder), "run"), wait=True, cpus_per_task=1, **keys
    )
    if run.state != "completed":
        raise RuntimeError(f"{script} {args}: {run.state}, {run.reason}")
    return run


def _train(folder: Path, task: str, runs: list[dict[str, Any]], nodes: int) -> dict[str, Any]:
    run = _submit(folder, "timed_job.py", [json.dumps({"task": task, "runs": runs})], nodes=nodes, watch=False)
    return dict(json.loads((run.dir / "curves.json").read_text()))


def _seconds_until(curve: Curve, target: float) -> float:
    return next((seconds for _, seconds, loss in curve if loss <= target), math.inf)


def _pace(curve: Curve) -> float:
    """The seconds for one batch on each node."""
    return curve[-1][1] / curve[-1][0]


def _compare(folder: Path, task: str, tuned: dict[str, Any], seeds: tuple[int, ...]) -> float:
    longer = {name: one | {"steps": round(one["steps"] * MARGIN)} for name, one in tuned.items()}
    ways = {"one node": tuned["one node"], "twice the batch": longer["DDP"]}
    runs = [{"method": way, "seed": seed, "accumulate": 1, **ways[way]} for seed in seeds for way in ways]
    result = _train(folder, task, runs, nodes=1)
    alone: dict[int, Curve] = dict(zip(seeds, result["curves"][::2], strict=True))
    doubled: dict[int, Curve] = dict(zip(seeds, result["curves"][1::2], strict=True))
    targets = {seed: curve[-1][2] for seed, curve in alone.items()}
    both = {seed: [_seconds_until(way[seed], targets[seed]) for way in (alone, doubled)] for seed in seeds}
    seconds = {seed: min(times) for seed, times in both.items()}
    pace = statistics.median(map(_pace, alone.values()))
    megabits = round(result["gradient_bytes"] * 8 / PAYLOAD_SHARE / (EXCHANGE_IN_STEPS * pace) / 1e6)
    print(f"  {task}, at {megabits} Mbit/s: one node reaches {spread([*targets.values()], '.3f', '')}", end="")
    print(f" in {spread([*seconds.values()])}; with its first batch size, in", end=" ")
    print(spread([first for first, _ in both.values()]), flush=True)

    runs = [
        {"method": method, "seed": seed, "accumulate": ACCUMULATE if entry == "accumulate" else 1, **longer[entry]}
        | {"target": targets[seed], "max_seconds": MAX_TIME * seconds[seed]}
        for seed in seeds
        for method, entry in random.sample(list(METHODS.items()), len(METHODS))
    ]
    with throttled(megabits, BURST):
        curves = _train(folder, task, runs, nodes=2)["curves"]
    medians = {}
    for method in METHODS:
        own = {run["seed"]: curve for run, curve in zip(runs, curves, strict=True) if run["method"] == method}
        speedups = [seconds[seed] / _seconds_until(own[seed], targets[seed]) for seed in seeds]
        each = ", ".join(f"{speedup:.2f}" if speedup else f"not reached within {MAX_TIME}x" for speedup in speedups)
        throughput = spread([2 * pace / _pace(curve) for curve in own.values()], unit="")
        print(f"    {method:<24} times as fast to that loss: {each}; times the samples a second: {throughput}")
        medians[method] = statistics.median(speedups)
    return medians["sync_every and compress"]


def time_to_loss(folder: Path, rounds: int) -> bool:
    print("two nodes on a slow link against one node, until its final held-out loss, for each seed")
    if not is_on_the_cluster():
        return False
    tasks = json.loads((HERE / "tuned.json").read_text())
    gains = [_compare(folder, task, tuned, SEEDS[:rounds]) for task, tuned in tasks.items()]
    medians = " and ".join(f"{gain:.2f}" for gain in gains)
    print(f"  with sync_every and compress, the medians are {medians}; the target is {TARGET} at least")
    return min(gains) >= TARGET


def sync_every_what_if(folder: Path, rounds: int) -> bool:
    print("the what-if sync_every beside reruns")
    if not is_on_the_cluster():
        return False
    trials = Trials()
    for task, (megabits, periods) in WHAT_IFS.items():
        with throttled(megabits, BURST):
            plain = _submit(folder, "watched_job.py", [task, 128, 0], nodes=2).results()
            for period in periods:
                rerun = _submit(folder, "watched_job.py", [task, 512, period], nodes=2).results()
                trials.add("sync_every", plain, f"sync_every={period}", rerun)
    return trials.judge()
