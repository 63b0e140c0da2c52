"""32 real ranks on this machine: they start, vote, save and stop together, and go on from there.

A Job trains one layer under DDP. SIGTERM to the last rank pauses it, and after a resume job.stop on that rank ends it.
Under torchrun, a plain script takes one step of the same model.
"""

import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import ddpjobs
from benchmarks.common import BIN, spread

RANKS = 32
ROUNDS_FOR_A_TURN = 3

STOPPING = """\
import itertools, os, signal, time
import torch, ddpjobs

job = ddpjobs.init()
model = job.ddp(torch.nn.Linear(8, 1))
job.track(model=model)
first = job.step
try:
    for _ in job.steps(itertools.count()):
        model(torch.ones(8)).sum().backward()
        if job.step == first + 30 and job.rank == job.world_size - 1:
            job.log(asked=job.step)
            job.stop() if first else os.kill(os.getpid(), signal.SIGTERM)
finally:
    print("ended at step", job.step)
"""

ONE_STEP = """\
import time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
model(torch.ones(8)).sum().backward()
if not dist.get_rank():
    print(time.time())
dist.destroy_process_group()
"""


class Attempt(NamedTuple):
    start_seconds: float
    """From the request to the end of the first step."""
    step_seconds: float
    stop_steps: int
    stop_seconds: float
    """From the step with the stop request to the end of the save."""
    exit_seconds: float
    """From there until the run is over, and has its results."""
    is_together: bool


def crowd(folder: Path, rounds: int) -> bool:
    print(f"{RANKS} ranks: SIGTERM to one pauses them, and after a resume job.stop on one ends them")
    (script := folder / "crowd.py").write_text(STOPPING)
    attempts, peers = [], []
    for turn in range(max(1, rounds // ROUNDS_FOR_A_TURN)):
        began = time.time()
        run = ddpjobs.run(script, ranks=RANKS, device="cpu", dir=folder / f"crowd-{turn}")
        attempts.append(_measure(run, began, "paused"))
        files = sum(path.is_file() for path in run.dir.rglob("*") if "code" not in path.relative_to(run.dir).parts)
        began = time.time()
        run.resume()
        attempts.append(_measure(run, began, "stopped"))
        peers.append(_start_under_torchrun(folder))
    start, step, stop_steps, stop, leave, together = zip(*attempts, strict=True)
    print(f"  to the end of the first step: {spread(start, '.1f')}; torchrun {spread(peers, '.1f')}")
    print(f"  a step: {spread(step, '.3f')}")
    print(f"  from the stop request to the end of the save: {spread(stop)}, {spread(stop_steps, '.0f', ' steps')}")
    print(f"  from there to the end of the run: {spread(leave, '.1f')}")
    print(f"  an attempt leaves {files} files beside the snapshot")
    print(f"  in {sum(together)} of {len(attempts)} attempts, all ended at one step with one save; the target is all")
    return all(together)


def _measure(run: ddpjobs.Run, began: float, state: str) -> Attempt:
    ended = time.time()
    if run.state != state:
        raise RuntimeError(f"the run is {run.state}: {run.reason}")
    results = run.results()
    attempt = len(results.attempts) - 1
    steps, events = (rows[rows["attempt"] == attempt] for rows in (results.steps, results.events))
    ends = (steps["start"] + steps["seconds"]).groupby(steps["step"]).max()
    asked = int(results.metrics["value"].iloc[-1])
    saves = events[(events["name"] == "save") & (events["step"] > asked)]
    saved = (saves["start"] + saves["seconds"]).max()
    logs = sorted(run.dir.glob(f"logs/attempt-{attempt}/rank-*.log"))
    last_words = [log.read_text().splitlines()[-1] for log in logs]
    last = ends.index[-1] + 1
    is_together = last_words == [f"ended at step {last}"] * RANKS and saves["step"].tolist() == [last] * RANKS
    return Attempt(
        start_seconds=ends.iloc[0] - began,
        step_seconds=steps["seconds"].median(),
        stop_steps=ends.index[-1] - asked,
        stop_seconds=saved - ends[asked],
        exit_seconds=ended - saved,
        is_together=is_together and len(steps) == RANKS * len(ends),
    )


def _start_under_torchrun(folder: Path) -> float:
    (script := folder / "one_step.py").write_text(ONE_STEP)
    began = time.time()
    command: list[str | Path] = [BIN / "torchrun", "--standalone", "--nproc-per-node", str(RANKS), script]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout) - began
