"""Times each method, as tuning.py has tuned it, until it reaches the final held-out loss of one node with that seed.

A node is one rank on one core, and one node alone runs without DDP. The two cores slow each other down, so both run it,
and the mean of their times counts. Evaluations are left out of every time, and one node's time too ends when it first
reaches that loss. The link is throttled so that an all-reduce takes five times a step's computing, which makes an epoch
of plain DDP on two nodes three times as long as on one. All methods take turns in one launch.
"""

import json
import math
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import ddpjobs
from benchmarks.common import is_on_the_cluster, spread
from benchmarks.remedies import throttled
from benchmarks.what_ifs import Trials
from ddpjobs.analysis.findings.slow_network import SYNC_EVERY
from ddpjobs.analysis.model.allreduce import PAYLOAD_SHARE

HERE = Path(__file__).parent
METHODS = {
    "one node, twice the batch": "DDP",
    "plain DDP": "DDP",
    "torch's fp16 hook": "DDP",
    "compress and accumulate": "accumulate",
    "torch's post-local SGD": "post-local SGD",
    "sync_every": "sync_every",
    "sync_every and compress": "sync_every",
}
"""Each with its entry in tuned.json."""
SEEDS = 1, 2, 3
"""The rounds take them in turn."""
ACCUMULATE = 4
TRIAL_STEPS = 640
"""Of one node, to set the link by."""
EXCHANGE_IN_STEPS = 5
BURST = "16kb"
"""Far below the gradients' size, or a rare exchange would pass the throttle at full speed."""
MAX_TIME = 6
"""As a multiple of one node's."""
MARGIN = 1.1
"""A schedule that is fitted to the mean loss would end above the targets of half of the seeds."""
TARGET = 1.5
WHAT_IFS = {"language": (40, (4, 16, 32)), "images": (50, (8, 16, 64))}
"""For each task, the link's Mbit/s and the periods to rerun with. The fix that `explain` gives is rerun too."""

Curve = list[tuple[int, float, float]]


def _submit(folder: Path, script: str, args: list[object], **keys: Any) -> ddpjobs.Run:
    run = ddpjobs.submit(
        HERE / script, args, dir=Path(tempfile.mkdtemp(dir=folder), "run"), wait=True, cpus_per_task=1, **keys
    )
    if run.state != "completed":
        raise RuntimeError(f"{script} {args}: {run.state}, {run.reason}")
    return run


def _train(folder: Path, task: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
    plan = json.dumps({"task": task, "runs": runs, "max_time": MAX_TIME})
    run = _submit(folder, "timed_job.py", [plan], nodes=2, watch=False)
    return dict(json.loads((run.dir / "curves.json").read_text()))


def _seconds_until(curve: Curve, target: float) -> float:
    return next((seconds for _, seconds, loss in curve if loss <= target), math.inf)


def _pace(curve: Curve) -> float:
    """The seconds for one batch on each node."""
    return curve[-1][1] / curve[-1][0]


def _compare(folder: Path, task: str, tuned: dict[str, Any], seeds: tuple[int, ...]) -> dict[str, float]:
    """Each method's median speed-up."""
    one_node = {"method": "one node", "accumulate": 1, **tuned["one node"]}
    trial = _train(folder, task, [one_node | {"seed": 0, "steps": TRIAL_STEPS}])
    exchange = EXCHANGE_IN_STEPS * _pace(trial["curves"][0])
    megabits = round(trial["gradient_bytes"] * 8 / PAYLOAD_SHARE / exchange / 1e6)
    others = [
        {"method": method, "accumulate": ACCUMULATE if entry == "accumulate" else 1}
        | {"rate": tuned[entry]["rate"], "steps": round(tuned[entry]["steps"] * MARGIN)}
        for method, entry in METHODS.items()
    ]
    runs = [run | {"seed": seed} for seed in seeds for run in (one_node, *random.sample(others, len(others)))]
    with throttled(megabits, BURST):
        curves = _train(folder, task, runs)["curves"]
    by_method: dict[str, list[Curve]] = defaultdict(list)
    for run, curve in zip(runs, curves, strict=True):
        by_method[str(run["method"])].append(curve)
    alone = by_method["one node"]
    targets, pace = [curve[-1][2] for curve in alone], statistics.median(map(_pace, alone))
    seconds = list(map(_seconds_until, alone, targets))
    print(f"  {task}, at {megabits} Mbit/s: one node reaches {spread(targets, '.3f', '')} in {spread(seconds)}")
    medians = {}
    for method in METHODS:
        own = map(_seconds_until, by_method[method], targets)
        speedups = [theirs / ours for theirs, ours in zip(seconds, own, strict=True)]
        each = ", ".join(f"{speedup:.2f}" if speedup else f"not reached within {MAX_TIME}x" for speedup in speedups)
        throughput = spread([2 * pace / _pace(curve) for curve in by_method[method]], unit="")
        print(f"    {method:<26} times as fast to that loss: {spread(speedups, unit='')}, from {each}")
        print(f"    {'':<26} times the samples a second: {throughput}")
        medians[method] = statistics.median(speedups)
    return medians


def time_to_loss(folder: Path, rounds: int) -> bool:
    print("two nodes on a slow link against one node, until its final held-out loss, for each round")
    if not is_on_the_cluster():
        return False
    tasks = json.loads((HERE / "tuned.json").read_text())
    medians = [_compare(folder, task, tuned, (SEEDS * rounds)[:rounds]) for task, tuned in tasks.items()]
    gains = [one["sync_every and compress"] for one in medians]
    listed = " and ".join(f"{gain:.2f}" for gain in gains)
    print(f"  with sync_every and compress, the medians are {listed}")
    print(f"  the target is {TARGET} at least, and more than compress and accumulate")
    return min(gains) >= TARGET and all(one["sync_every"] > one["compress and accumulate"] for one in medians)


def sync_every_what_if(folder: Path, rounds: int) -> bool:
    print("the what-if sync_every beside reruns")
    if not is_on_the_cluster():
        return False
    trials = Trials()
    for task, (megabits, periods) in WHAT_IFS.items():
        with throttled(megabits, BURST):
            plain = _submit(folder, "watched_job.py", [task, 48, 0], nodes=2).results()
            for period in periods:
                rerun = _submit(folder, "watched_job.py", [task, 256, period], nodes=2).results()
                trials.add("sync_every", plain, f"sync_every={period}", rerun)
            rerun = _submit(folder, "watched_job.py", [task, 256, SYNC_EVERY, "fp16"], nodes=2).results()
            trials.add("sync_every", plain, f"sync_every={SYNC_EVERY} compress=fp16", rerun)
    return trials.judge()
