"""What saves and tracking cost.

save: saving_job.py has 400 MB of weights on two ranks. In one launch, it takes turns between a periodic save of
ddpjobs, a blocking `torch.save` with fsync on rank 0, and torch's `async_save`. The script itself times each stall, on
the slower rank. Memory is the rise of a rank's peak resident size over three saves, before any peer has run.
tracked-step: beside 0.1.0, which did not search for the state or save so often. The first turns are left out, since
the spare process imports torch then. That happens once in a job, and is reported apart.
"""

import json
import shutil
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

from benchmarks.common import BIN, interval, spread
from benchmarks.interleaved import STEP_SECONDS, STEPS_IN_A_TURN, TURNS, one_launch, shape_of_10_ms, under_ddpjobs
from ddpjobs.rank.monitor.restart_notes import SPARE_AFTER_SECONDS

RELEASE = "ed43430"
JOB = Path(__file__).with_name("saving_job.py")
EARLY_TURNS = round((SPARE_AFTER_SECONDS + 10) / (2 * STEPS_IN_A_TURN * STEP_SECONDS))
"""Of each of the two jobs, until the spares have started and had 10 s for their imports."""
MEMORY_SLACK_BYTES = 16e6
"""For the writer thread, its connection and the buffers of its files."""


def _prefixes(folder: Path) -> dict[str, list[str]]:
    """What stands before a command, for each version."""
    (old := folder / "0.1.0").mkdir(exist_ok=True)
    files = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", old], input=files, check=True)
    return {"0.1.0": ["env", f"PYTHONPATH={old}"], "now": []}


def save(folder: Path, rounds: int) -> bool:
    (work := folder / "saving").mkdir(exist_ok=True)
    shutil.copy(JOB, work)
    are_met = [_stalls(work, kind, rounds) for kind in ("DDP", "FSDP2")]
    return all(are_met)


def _stalls(work: Path, kind: str, rounds: int) -> bool:
    print(f"The stall for a save of 400 MB with {kind} on two ranks. Five turns in each of {rounds} launches:")
    figures = defaultdict(list)
    for number in range(rounds):
        run = work / f"{kind}-{number}"
        words = ["run", JOB.name, "-n", "2", "--device", "cpu", "--checkpoint-every", "1step", "--dir", str(run)]
        subprocess.run([BIN / "ddpjobs", *words, "--", kind], cwd=work, check=True, capture_output=True)
        for name, value in map(json.loads, (run / "figures.jsonl").read_text().splitlines()):
            figures[name].append(value)
        shutil.rmtree(run / "checkpoints")
    names = "ddpjobs", "torch.save", "async_save"
    for name in names:
        print(f"  {name:<11} {spread(figures[name], '.3f')}")
    print(f"  the first save, which allocates the memory, stalls for {spread(figures['warm-up'][::3], '.3f')}")
    ours, blocking, theirs = (statistics.median(figures[name]) for name in names)
    print(f"  that is {ours / blocking:.2f} of torch.save and {ours / theirs:.2f} of async_save; targets 0.2 and 1")
    growth, state = max(figures["growth"]), max(figures["state"])
    print(f"  memory grows by {growth / 1e6:.0f} MB at most, for a rank's state of {state / 1e6:.0f} MB")
    return bool(ours <= blocking / 5 and ours < theirs and growth <= state + MEMORY_SLACK_BYTES)


def tracked_step(folder: Path, rounds: int) -> bool:
    print(f"A step of a job that tracks its state, on two ranks. Means of {rounds} launches:")
    launcher, variant = under_ddpjobs(2, "tracked")
    ways = {name: ([*prefix, *launcher], variant) for name, prefix in _prefixes(folder).items()}
    (work := folder / "steps").mkdir(exist_ok=True)
    shape = shape_of_10_ms(work)
    launches = [one_launch(work, ways, shape, 2, EARLY_TURNS + TURNS // 2) for _ in range(rounds)]
    early, later = [launch[:EARLY_TURNS] for launch in launches], [launch[EARLY_TURNS:] for launch in launches]
    stalls = [sum(_beyond_the_median([one[name] for one in turns]) for name in ways) for turns in early]
    print(f"  the start of the spares delays the two jobs by {spread(stalls, '.1f')}, once")
    ratios = [statistics.geometric_mean(one["now"] / one["0.1.0"] for one in turns) - 1 for turns in later]
    mean, low, high = interval(ratios)
    print(f"  it takes {mean:+.2%} longer than with 0.1.0 ({low:+.2%} to {high:+.2%}); the target is no longer")
    return low <= 0


def _beyond_the_median(step_seconds: list[float]) -> float:
    return (sum(step_seconds) - len(step_seconds) * statistics.median(step_seconds)) * STEPS_IN_A_TURN
