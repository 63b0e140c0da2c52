"""What a job of 1,024 ranks costs afterwards: building its results, explaining it, and its report.

Each figure is of a whole process, with Python's imports, and the memory is its peak. The journals come from
many_ranks.py. One rank is late, and `explain` must name it. There are no DataLoader workers, which would add rows.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import BIN, spread

RANKS, STEPS = 1024, 10_000
SIZES = {"a tenth of the ranks": (RANKS // 10, STEPS), "a tenth of the steps": (RANKS, STEPS // 10)}
MAX_SECONDS = {"build": 30, "explain": 3, "report": 8}
MAX_MEMORY, MAX_REPORT = 1e9, 5e6
ROUNDS_FOR_A_TURN = 3

# A child's peak memory starts at its parent's, so this process neither writes the journals nor reads them.
WRITE_RUN = "import sys; from benchmarks.many_ranks import *; write_run(Path(sys.argv[1]), *map(int, sys.argv[2:]))"
_BUILD = """\
import sys
from ddpjobs.store.hdf5.write import build_results
from ddpjobs.store.manifest import read_manifest
from ddpjobs.store.run_dir import RunFolder
run = RunFolder.at(sys.argv[1])
build_results(run, read_manifest(run), run.results)
"""


class Cost(NamedTuple):
    seconds: float
    memory: int
    output: str


def cost_of(*command: str | Path) -> Cost:
    """From its start to its exit, with Python's imports."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024, output)


def scale(folder: Path, rounds: int) -> bool:
    turns = max(1, rounds // ROUNDS_FOR_A_TURN)
    print(f"Synthetic journals, {turns} times each")
    tenths = {name: _measure(folder, *size, turns)[0] for name, size in SIZES.items()}
    seconds, is_met = _measure(folder, RANKS, STEPS, turns)
    for name, tenth in tenths.items():
        growth = {work: seconds[work] / tenth[work] for work in seconds}
        print(f"  from {name}, the time grows by", ", ".join(f"{g:.1f} to {work}" for work, g in growth.items()))
        is_met &= max(growth.values()) <= 10
    print(f"  the targets are {MAX_SECONDS} s, {MAX_MEMORY / 1e6:,.0f} MB, a report of 5 MB, and a growth of 10")
    return is_met


def _measure(folder: Path, ranks: int, steps: int, turns: int) -> tuple[dict[str, float], bool]:
    from benchmarks.many_ranks import straggler_among

    run = folder / f"large-{ranks}-{steps}"
    subprocess.run(
        [sys.executable, "-c", WRITE_RUN, run, str(ranks), str(steps)], cwd=Path(__file__).parents[1], check=True
    )
    os.sync()
    costs = {
        "build": [cost_of(sys.executable, "-c", _BUILD, run) for _ in range(turns)],
        "explain": [cost_of(BIN / "ddpjobs", "explain", run, "--json") for _ in range(turns)],
        "report": [cost_of(BIN / "ddpjobs", "report", run)],
    }
    journals = sum(path.stat().st_size for path in (run / "journal").iterdir())
    results, report = ((run / name).stat().st_size for name in ("results.h5", "report.html"))
    shutil.rmtree(run / "journal")
    found = [(finding["cause"], finding["ranks"]) for finding in json.loads(costs["explain"][0].output)["findings"]]
    print(
        f"  {ranks:,} ranks by {steps:,} steps: {journals / 1e6:,.0f} MB of journals, {results / 1e6:,.0f} MB of",
        end="",
    )
    print(f" results, a report of {report / 1e6:.2f} MB. It finds {found}")
    seconds = {work: statistics.median(cost.seconds for cost in each) for work, each in costs.items()}
    memory = {work: max(cost.memory for cost in each) for work, each in costs.items()}
    for work, each in costs.items():
        print(
            f"    {work}: {spread([cost.seconds for cost in each])}, at most {memory[work] / 1e6:,.0f} MB", flush=True
        )
    fits = all(seconds[work] <= most and memory[work] <= MAX_MEMORY for work, most in MAX_SECONDS.items())
    return seconds, fits and report < MAX_REPORT and found == [("straggler", [straggler_among(ranks)])]
