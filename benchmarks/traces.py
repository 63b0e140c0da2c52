"""Importing and explaining profiler traces, beside HolisticTraceAnalysis, and beside only parsing their JSON.

HolisticTraceAnalysis loads the traces with its defaults, and makes only its temporal breakdown. Each tool has a fresh
process, in which one job goes untimed first. Ratios are taken within a round, whose order is random. The traces are the
real ones in ../shared/data, less two without kernels. A checkout without them gets synthetic ones, which favour
ddpjobs.
"""

import gzip
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import peers
from benchmarks.common import spread
from benchmarks.synthetic_traces import write_traces

TARGET = 3
REAL = Path(__file__).resolve().parents[2] / "shared" / "data" / "traces"
WITHOUT_KERNELS = "cpu-only.json.gz", "no-rank.json.gz"
"""The peer cannot break these down."""

# Each defines `work`, for the traces of one job. The peer gets its defaults, which fork a process for each core, and
# makes only its breakdown of time, with no plot and no log.
WAYS = {
    "ddpjobs": """\
import ddpjobs
def work(files):
    assert ddpjobs.explain(ddpjobs.import_logs(files, "imported.h5")).wall_seconds > 0
""",
    "HolisticTraceAnalysis": """\
import logging, os
from hta.trace_analysis import TraceAnalysis
logging.disable()
def work(files):
    analysis = TraceAnalysis(dict(enumerate(files)), os.path.dirname(files[0]))
    assert len(analysis.get_temporal_breakdown(visualize=False)) == len(files)
""",
    "gzip and json.loads": """\
import gzip, json
def work(files):
    for file in files:
        with gzip.open(file) as stream:
            json.loads(stream.read())
""",
}
# The job that is not timed brings in the modules that are imported late.
_TIMER = """
import gc, json, sys, time
jobs = json.loads(sys.argv[1])
work(jobs[0])
for files in jobs:
    gc.collect()
    start = time.perf_counter()
    work(files)
    print(time.perf_counter() - start)
"""


def traces(folder: Path, rounds: int) -> bool:
    jobs = _real_jobs() if REAL.is_dir() else _made_up_jobs(folder)
    print(f"{'Real' if REAL.is_dir() else 'Made-up'} profiler traces, without Python's imports")
    timings = [
        {way: _seconds(way, jobs, folder) for way in random.sample(list(WAYS), len(WAYS))} for _ in range(rounds)
    ]
    for name, files in jobs.items():
        size = sum(len(gzip.decompress(file.read_bytes())) for file in files)
        _show(f"{name}, {size / 1e6:.2f} MB", [{way: one[way][name] for way in WAYS} for one in timings])
    ratio = _show("all together", [{way: sum(one[way].values()) for way in WAYS} for one in timings])
    print(f"  the target is {TARGET} times as fast, on all together")
    return ratio >= TARGET


def _real_jobs() -> dict[str, list[Path]]:
    paths = (path for path in sorted(REAL.iterdir()) if path.name not in WITHOUT_KERNELS)
    return {path.name.partition(".")[0]: sorted(path.iterdir()) if path.is_dir() else [path] for path in paths}


def _made_up_jobs(folder: Path) -> dict[str, list[Path]]:
    """About the sizes of the real ones."""
    shapes = {"one short rank": (1, 1), "eight short ranks": (8, 2), "one long rank": (1, 60)}
    return {name: write_traces(folder / name.replace(" ", "-"), *shape) for name, shape in shapes.items()}


def _seconds(way: str, jobs: dict[str, list[Path]], folder: Path) -> dict[str, float]:
    python = peers.python() if way == "HolisticTraceAnalysis" else sys.executable
    command = [str(python), "-c", WAYS[way] + _TIMER, json.dumps(list(jobs.values()), default=str)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{way} failed:\n{done.stderr}")
    return dict(zip(jobs, map(float, done.stdout.split()), strict=True))


def _show(title: str, rounds: list[dict[str, float]]) -> float:
    """Returns how many times as fast as the peer ddpjobs is. Ratios are taken within a round."""
    ratios = {way: [one["HolisticTraceAnalysis"] / one[way] for one in rounds] for way in WAYS}
    print(f"  {title}")
    for way in WAYS:
        speed = "" if way == "HolisticTraceAnalysis" else f", {spread(ratios[way], unit=' times')} as fast as the peer"
        print(f"    {way:<22} {spread([one[way] for one in rounds], '.3f')}{speed}")
    return statistics.median(ratios["ddpjobs"])
