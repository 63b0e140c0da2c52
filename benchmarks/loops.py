"""What a `Job` loop costs beside a hand-written one, where the data are even.

job-loop: both loops train one model in one job, alternating every five steps. The hand-written loop has a DataLoader
with a DistributedSampler. job-and-watching is measured as `overhead` is.
"""

import statistics
from pathlib import Path

import ddpjobs
from benchmarks.common import interval
from benchmarks.interleaved import TURNS, added_to_torchrun, one_launch, shape_of_10_ms, under_ddpjobs, under_torchrun

PAIRS, STEPS_IN_A_TURN = 250, 5
BOTH_LOOPS = """\
import itertools, random, sys, time
import torch, ddpjobs
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

width, length, pairs, steps = map(int, sys.argv[1:])
job = ddpjobs.init()
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(6400, length, width))
model = job.ddp(nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU()))))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
ours = job.loader(dataset, global_batch_size=32 * job.world_size)
theirs = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
loops = {
    "job": ((x for _ in job.epochs(10**6) for x, in job.steps(ours)), job.backward),
    "hand": ((x for n in itertools.count() for x, in (theirs.sampler.set_epoch(n) or theirs)), torch.Tensor.backward),
}
order, seconds = random.Random(job.comm.bcast(time.time())), dict.fromkeys(loops, 0.0)
for pair in range(-10, pairs):
    for name in order.sample(list(loops), 2):
        (batches, backward), start = loops[name], time.perf_counter()
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            backward(model(batch).square().mean())
            optimizer.step()
        seconds[name] += (time.perf_counter() - start) / (pairs * steps) * (pair >= 0)
job.log(**seconds)
"""


def job_loop(folder: Path, rounds: int) -> bool:
    print(f"A Job loop and a hand-written one take turns in one job, on two ranks. Means of {rounds} launches:")
    (script := folder / "both_loops.py").write_text(BOTH_LOOPS)
    args, met = [*shape_of_10_ms(folder)[:2], PAIRS, STEPS_IN_A_TURN], True
    for name, watch in (("both watched", True), ("neither watched", False)):
        keys = {"device": "cpu", "cpus_per_task": 1, "watch": watch, "hang_timeout": "10m" if watch else "never"}
        runs = [ddpjobs.run(script, args, ranks=2, dir=folder / f"{name} {n}", **keys) for n in range(rounds)]  # type: ignore[arg-type]
        means = [run.results().metrics.groupby("name")["value"].mean() for run in runs]
        mean, low, high = interval([one["job"] / one["hand"] - 1 for one in means])
        step = statistics.mean(one["hand"] for one in means)
        print(f"  {name:<16} Job adds {mean:+.2%} ({low:+.2%} to {high:+.2%}) to a step of {step * 1e3:.1f} ms")
        met &= mean <= 0.02
    print("  the target is 2% at most")
    return met


def job_and_watching(folder: Path, rounds: int) -> bool:
    print("A watched Job loop beside a hand-written one under bare torchrun, on two ranks")
    ways, shape = {"torchrun": under_torchrun(2), "Job": under_ddpjobs(2, "job")}, shape_of_10_ms(folder)
    added = added_to_torchrun([one_launch(folder, ways, shape, 2, TURNS) for _ in range(rounds)])
    print("  the target is 1.5% at most")
    return added["Job"] <= 0.015
