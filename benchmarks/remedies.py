"""What `rebalance`, `compress` and `accumulate` gain on two nodes.

rebalance: uneven-mnist trains for five epochs, timed from before the samples are moved until the last step ends.
slow-link: lm-finetune --small, with the link slowed until the gradient exchange takes 60% of a plain step. The first
step is left out. Ratios are taken within a round, whose order is random.
"""

import random
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import ddpjobs
from benchmarks.common import is_on_the_cluster, spread
from studies import exchange_share, last_metric, samples_per_second, seconds_since_split

CLUSTER = Path(__file__).resolve().parents[1] / "scripts" / "cluster"
SPLITS = {"Join": ("10/90", "join"), "rebalance": ("10/90", "rebalance"), "even split": ("50/50", "proportional")}
EPOCHS = 5
LANGUAGE_MODEL = ["--small", "--length", 64, "--batch", 4]
FORWARD_PASSES, ACCUMULATE = 48, 4
MIN_EXCHANGE = 0.6


def on_two_nodes(folder: Path, job: str, args: Sequence[object], nodes: int = 2) -> ddpjobs.Results:
    where = Path(tempfile.mkdtemp(dir=folder), "run")
    run = ddpjobs.submit(job, args, dir=where, wait=True, nodes=nodes, cpus_per_task=1, checkpoint_every="never")
    if run.state != "completed":
        raise RuntimeError(f"{job} {args}: {run.state}, {run.reason}")
    return run.results()


def rebalance(folder: Path, rounds: int) -> bool:
    print(f"uneven-mnist on two nodes, {EPOCHS} epochs, from before the move until the last step's end")
    if not is_on_the_cluster():
        return False
    seconds: dict[str, list[float]] = {name: [] for name in SPLITS}
    moves = []
    for _ in range(rounds):
        for name, (split, strategy) in random.sample(list(SPLITS.items()), len(SPLITS)):
            args = ["--split", split, "--strategy", strategy, "--epochs", EPOCHS]
            seconds[name].append(seconds_since_split(results := on_two_nodes(folder, "uneven-mnist", args)))
            moves += results.spans.query("name == 'rebalance'")["seconds"].nlargest(1).tolist()
    for name, values in (*seconds.items(), ("the move", moves)):
        print(f"  {name:<11} {spread(values, '.3f')}")
    gains = [join / ours for join, ours in zip(seconds["Join"], seconds["rebalance"], strict=True)]
    gaps = [ours / even for ours, even in zip(seconds["rebalance"], seconds["even split"], strict=True)]
    print(f"  rebalance is {spread(gains, unit='')} times as fast as Join; the target is 1.5 at least")
    print(f"  it takes {spread(gaps, unit='')} times as long as an even split; the target is 1.1 at most")
    return statistics.median(gains) >= 1.5 and statistics.median(gaps) <= 1.1


@contextmanager
def throttled(megabits: int, burst: str = "256kb") -> Iterator[None]:
    subprocess.run([CLUSTER, "throttle", f"{megabits}mbit", burst], check=True)
    try:
        yield
    finally:
        subprocess.run([CLUSTER, "throttle", "off"], check=True)


def slow_link(folder: Path, rounds: int) -> bool:
    print(f"lm-finetune --small on two nodes, {FORWARD_PASSES} forward passes on each")
    if not is_on_the_cluster():
        return False
    remedy = ["--compress", "fp16", "--accumulate", ACCUMULATE, "--max-steps", FORWARD_PASSES // ACCUMULATE]
    ways = {"plain DDP": ["--max-steps", FORWARD_PASSES], "both remedies": remedy}
    runs: dict[str, list[ddpjobs.Results]] = {name: [] for name in ways}
    for megabits in (400, 280, 200, 140, 100):
        with throttled(megabits):
            trial = on_two_nodes(folder, "lm-finetune", [*LANGUAGE_MODEL, "--max-steps", 8])
        if exchange_share(trial) >= MIN_EXCHANGE + 0.02:
            break
    with throttled(megabits):
        for seed in range(rounds):
            for name, args in random.sample(list(ways.items()), len(ways)):
                runs[name].append(on_two_nodes(folder, "lm-finetune", [*LANGUAGE_MODEL, *args, "--seed", seed]))
    print(f"  the link is throttled to {megabits} Mbit/s")
    for name, results in runs.items():
        print(
            f"  {name:<14} {spread(list(map(samples_per_second, results)), '.1f', ' samples/s')},"
            f" exchange {spread(list(map(exchange_share, results)), '.0%', ' of a step')},"
            f" held-out loss {spread([last_metric(one, 'held_out_loss') for one in results], unit='')}"
        )
    gains = [samples_per_second(ours) / samples_per_second(plain) for plain, ours in zip(*runs.values(), strict=True)]
    print(f"  the remedies give {spread(gains, unit='')} times the samples a second; the target is 2 at least")
    return statistics.median(gains) >= 2 and statistics.median(map(exchange_share, runs["plain DDP"])) >= MIN_EXCHANGE
