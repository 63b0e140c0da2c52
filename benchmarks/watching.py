"""What watching costs, beside bare torchrun, torch.profiler and CodeCarbon, and what it does to a rank's memory.

overhead: a DataLoader feeds a four-layer network under DDP, sized to 10 ms a step. The jobs alternate as interleaved.py
describes, so each pays for its own threads and launcher. The interval is Student's, over launches. The profiler's start
and export are not timed. empty-step is the same with one weight and one sample. "least hooks" is the floor that
least_hooks.py describes.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import ddpjobs
from benchmarks import peers
from benchmarks.interleaved import TURNS, added_to_torchrun, one_launch, shape_of_10_ms, under_ddpjobs, under_torchrun

MILLION_STEPS = """\
import itertools, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for epoch in range(1000):
    for batch in torch.utils.data.DataLoader(torch.ones(1000, 1)):
        model(batch).backward()
        optimizer.step()
"""


def compare(folder: Path, shape: Sequence[int], ranks: int, launches: int, turns: int) -> tuple[float, float]:
    """What ddpjobs adds to a step: as a share of it, and in seconds."""
    others = {
        "torch.profiler": under_torchrun(ranks, "profiler"),
        "CodeCarbon": under_torchrun(ranks, f"codecarbon={peers.packages()}"),
    }
    ways = {"torchrun": under_torchrun(ranks), "ddpjobs": under_ddpjobs(ranks), **others}
    ways["least hooks"] = under_torchrun(ranks, "least hooks")
    timings = [one_launch(folder, ways, shape, ranks, turns, others) for _ in range(launches)]
    share = added_to_torchrun(timings)["ddpjobs"]
    return share, share * statistics.mean(one["torchrun"] for launch in timings for one in launch)


def overhead(folder: Path, rounds: int) -> bool:
    print("Watching a 10 ms step of a four-layer network, on two ranks")
    cost, _ = compare(folder, shape_of_10_ms(folder), 2, rounds, TURNS)
    print("  the target is 1% at most")
    return cost <= 0.01


def empty_step(folder: Path, rounds: int) -> bool:
    print("Watching an empty step, on one rank")
    _, seconds = compare(folder, [1, 0, 1500], 1, rounds, TURNS // 2)
    print("  the target is 50 us at most")
    return seconds <= 50e-6


def memory(folder: Path, rounds: int) -> bool:
    print("A rank's resident memory over a million steps")
    (script := folder / "million.py").write_text(MILLION_STEPS)
    results = ddpjobs.run(script, device="cpu", cpus_per_task=1, dir=folder / "million").results()
    steps, samples = results.steps, results.processes.query("role == 'rank'")
    sizes = np.interp(steps["start"].iloc[[100_000, 500_000, -1]], samples["time"], samples["memory"]) / 1e6
    print(f"  {len(steps)} steps; after a tenth, half and all of them: {', '.join(f'{mb:.1f}' for mb in sizes)} MB")
    print("  the target is to grow by 2% at most")
    return len(steps) == 10**6 and bool(sizes[-1] <= 1.02 * sizes[0])
