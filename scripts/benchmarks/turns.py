"""Jobs that are all up at once and take turns, so that each pair of timings is only a second apart.

Between its turns, every process of a job is stopped. So its threads, samplers and launcher cost no other job anything.
"""

import socket
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

SCRIPT = """\
import contextlib, itertools, os, socket, sys, time
import torch
import torch.distributed as dist
from torch import nn

address, watcher, width, length, steps = *sys.argv[1:3], *map(int, sys.argv[3:])
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [layer for _ in range(4 if length else 1) for layer in (nn.Linear(width, width), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
dataset = torch.utils.data.TensorDataset(torch.randn(3200, length or 1, width))
loader = torch.utils.data.DataLoader(dataset, batch_size=32 if length else 1, shuffle=True)
batches = (batch for _ in itertools.count() for batch, in loader)
if watcher.startswith("codecarbon="):
    sys.path.append(watcher.partition("=")[2])
    from codecarbon import OfflineEmissionsTracker
    OfflineEmissionsTracker(country_iso_code="FRA", measure_power_secs=1, log_level="error").start()

line = socket.socket(socket.AF_UNIX)
line.connect(address)
while line.recv(1):
    with torch.profiler.profile() if watcher == "profiler" else contextlib.nullcontext():
        start = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        seconds = time.perf_counter() - start
    line.sendall(f"{seconds / steps:<32}".encode())
os._exit(0)
"""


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
