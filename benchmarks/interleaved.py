"""Jobs that are all up at once and take turns, so that each pair of timings is only a second apart.

Between its turns, every process of a job is stopped. So its threads, samplers and launcher cost no other job anything.
"""

import random
import shutil
import socket
import statistics
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.common import BIN, interval

STEP_SECONDS, WIDTH, TURNS = 0.01, 128, 32
STEPS_IN_A_TURN = 90
"""Just under a second. A sampler's time is up whenever a turn begins, so in a longer turn it would run twice."""
SETUP = """\
import contextlib, itertools, os, socket, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

address, variant, width, length, steps = *sys.argv[1:3], *map(int, sys.argv[3:])
torch.manual_seed(0)
layers = [layer for _ in range(4 if length else 1) for layer in (nn.Linear(width, width), nn.ReLU())]
dataset, size = TensorDataset(torch.randn(6400, length or 1, width)), 32 if length else 1
if variant in ("job", "tracked"):
    import ddpjobs
    job = ddpjobs.init()
    model, backward = job.ddp(nn.Sequential(*layers)), job.backward
    loader = job.loader(dataset, global_batch_size=size * job.world_size)
    batches = (batch for _ in job.epochs(10**6) for batch, in job.steps(loader))
else:
    dist.init_process_group("gloo")
    model, backward = nn.parallel.DistributedDataParallel(nn.Sequential(*layers)), torch.Tensor.backward
    loader = DataLoader(dataset, batch_size=size, sampler=DistributedSampler(dataset))
    batches = (batch for epoch in itertools.count() for batch, in (loader.sampler.set_epoch(epoch) or loader))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
if variant == "tracked":
    job.track(model=model, optimizer=optimizer)
if variant.startswith("codecarbon="):
    sys.path.append(variant.partition("=")[2])
    from codecarbon import OfflineEmissionsTracker
    OfflineEmissionsTracker(country_iso_code="FRA", measure_power_secs=1, log_level="error").start()
if variant == "least hooks":
    import least_hooks

def train(steps):
    for _ in range(steps):
        batch = next(batches)
        optimizer.zero_grad()
        backward(model(batch).square().mean())
        optimizer.step()
"""
TAKE_TURNS = """
line = socket.socket(socket.AF_UNIX)
line.connect(address)
while line.recv(1):
    with torch.profiler.profile() if variant == "profiler" else contextlib.nullcontext():
        start = time.perf_counter()
        train(steps)
        seconds = time.perf_counter() - start
    line.sendall(f"{seconds / steps:<32}".encode())
os._exit(0)
"""

Way = tuple[Sequence[str | Path], str]
"""A launcher, and the variant of the script."""
Round = dict[str, float]
"""The seconds of a step, by way."""


class Contender:
    def __init__(self, folder: Path, launcher: Sequence[str | Path], args: Sequence[object], ranks: int) -> None:
        """`launcher` ends where the script's arguments begin."""
        (address := folder / "turns.socket").unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(address))
            server.listen()
            server.settimeout(120)
            words = [*launcher, address, *map(str, args)]
            with tempfile.TemporaryFile() as log:
                self._process = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log)
                try:
                    self._lines = [server.accept()[0] for _ in range(ranks)]
                except TimeoutError:
                    self._process.terminate()
                    log.seek(0)
                    raise RuntimeError(f"{words} did not start:\n{log.read().decode(errors='replace')}") from None
        self._family: list[psutil.Process] = []
        self.take_turn()
        self.take_turn()

    def take_turn(self) -> float:
        """The seconds of one step, on the slower rank."""
        self._wake()
        for line in self._lines:
            line.sendall(b"!")
        seconds = max(float(line.recv(32, socket.MSG_WAITALL)) for line in self._lines)
        if not self._family:
            root = psutil.Process(self._process.pid)
            self._family = [root, *root.children(recursive=True)]
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        return seconds

    def end(self) -> None:
        self._wake()
        for line in self._lines:
            line.close()
        self._process.wait()

    def _wake(self) -> None:
        for process in reversed(self._family):
            with suppress(psutil.NoSuchProcess):
                process.resume()


def write_script(folder: Path, text: str) -> None:
    (folder / "turns.py").write_text(text)
    shutil.copy(Path(__file__).with_name("least_hooks.py"), folder)


def under_torchrun(ranks: int, variant: str = "plain") -> Way:
    return [BIN / "torchrun", "--standalone", "--nproc-per-node", str(ranks), "turns.py"], variant


def under_ddpjobs(ranks: int, variant: str = "plain", *flags: str) -> Way:
    return [BIN / "ddpjobs", "run", "turns.py", "-n", str(ranks), "-c", "1", "--device", "cpu", *flags, "--"], variant


def shape_of_10_ms(folder: Path) -> list[int]:
    """The script's arguments for such a step, on two ranks under torchrun."""
    length = 20
    for _ in range(2):
        rounds = one_launch(folder, {"torchrun": under_torchrun(2)}, [WIDTH, length, 50], 2, 5)
        length = max(1, round(length * STEP_SECONDS / statistics.median(one["torchrun"] for one in rounds)))
    return [WIDTH, length, STEPS_IN_A_TURN]


def one_launch(
    folder: Path, ways: Mapping[str, Way], shape: Sequence[int], ranks: int, turns: int, rare: Collection[str] = ()
) -> list[Round]:
    """The order is drawn anew for each round. The `rare` ways, which are easy to tell apart, get every fourth turn."""
    write_script(folder, SETUP + TAKE_TURNS)
    with ExitStack() as stack:
        jobs = {}
        for name, (launcher, variant) in random.sample(list(ways.items()), len(ways)):
            jobs[name] = Contender(folder, launcher, [variant, *shape], ranks)
            stack.callback(jobs[name].end)
        fields = [[name for name in jobs if turn % 4 == 0 or name not in rare] for turn in range(turns)]
        return [{name: jobs[name].take_turn() for name in random.sample(names, len(names))} for names in fields]


def added_to_torchrun(timings: Sequence[Sequence[Round]]) -> dict[str, float]:
    """From several launches. Prints and returns what each way adds to bare torchrun's step, as a share of it."""
    launches, added = len(timings), {}
    bare = statistics.mean(one["torchrun"] for launch in timings for one in launch)
    print(f"  {'torchrun':<16} {bare * 1e6:.0f} us a step. Means of {launches} launches, with 95% intervals:")
    for name in sorted(timings[0][0].keys() - {"torchrun"}):
        pairs = [[one[name] / one["torchrun"] for one in launch if name in one] for launch in timings]
        shares = [statistics.geometric_mean(ratios) - 1 for ratios in pairs]
        mean, low, high = interval(shares)
        added[name] = mean
        print(
            f"  {name:<16} {mean:+.2%} ({low:+.2%} to {high:+.2%}),"
            f" or {mean * bare * 1e6:+.0f} us ({low * bare * 1e6:+.0f} to {high * bare * 1e6:+.0f})"
        )
    return added
