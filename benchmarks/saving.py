"""What finding the state and comparing the ranks cost, beside 0.1.0, which did neither."""

import random
import statistics
import subprocess
from pathlib import Path

import torch

import ddpjobs
from benchmarks.common import BIN, interval, spread
from benchmarks.interleaved import TURNS, one_launch, shape_of_10_ms, under_ddpjobs

RELEASE, SAVES = "ed43430", 6
SAVING = f"""\
import torch, ddpjobs
job = ddpjobs.init()
model = job.ddp(torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(100))))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
job.track(model=model, optimizer=optimizer)
for x in job.steps(torch.ones({SAVES}, 1, 1000)):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""


def _prefixes(folder: Path) -> dict[str, list[str]]:
    """What stands before a command, for each version."""
    (old := folder / "0.1.0").mkdir(exist_ok=True)
    files = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", old], input=files, check=True)
    return {"0.1.0": ["env", f"PYTHONPATH={old}"], "now": []}


def save(folder: Path, rounds: int) -> bool:
    print(f"A save of a replicated model of 400 MB on two ranks. Each of {rounds} launches gives a median:")
    prefixes, seconds = _prefixes(folder), dict[str, list[float]]()
    (work := folder / "saving").mkdir(exist_ok=True)
    (work / "saving.py").write_text(SAVING)
    for number in range(rounds):
        for name in random.sample(list(prefixes), 2):
            run = work / f"{name} {number}"
            words = ["run", "saving.py", "-n", "2", "--device", "cpu", "--checkpoint-every", "1step", "--dir", str(run)]
            subprocess.run([*prefixes[name], BIN / "ddpjobs", *words], cwd=work, check=True, capture_output=True)
            saves = ddpjobs.load(run).events.query("name == 'save' and rank == 0")
            seconds.setdefault(name, []).append(statistics.median(saves["seconds"]))
            for path in (run / "checkpoints").glob("*.pt"):
                assert torch.load(path, mmap=True)["ddpjobs"]["format"] == (1 if name == "0.1.0" else 2)
                path.unlink()
    for name, values in seconds.items():
        print(f"  {name:<6} {spread(values)}")
    mean, low, high = interval([now / old - 1 for now, old in zip(seconds["now"], seconds["0.1.0"], strict=True)])
    print(f"  it takes {mean:+.1%} longer ({low:+.1%} to {high:+.1%}); the target is 10% at most")
    return mean <= 0.1


def tracked_step(folder: Path, rounds: int) -> bool:
    print(f"A step of a job that tracks its state, on two ranks. Means of {rounds} launches:")
    launcher, variant = under_ddpjobs(2, "tracked")
    ways = {name: ([*prefix, *launcher], variant) for name, prefix in _prefixes(folder).items()}
    (work := folder / "steps").mkdir(exist_ok=True)
    shape = shape_of_10_ms(work)
    launches = [one_launch(work, ways, shape, 2, TURNS // 2) for _ in range(rounds)]
    ratios = [statistics.geometric_mean(one["now"] / one["0.1.0"] for one in launch) - 1 for launch in launches]
    mean, low, high = interval(ratios)
    print(f"  it takes {mean:+.2%} longer than with 0.1.0 ({low:+.2%} to {high:+.2%}); the target is no longer")
    return low <= 0
